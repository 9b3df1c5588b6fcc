"""Reads the estimators of format versions 1 and 2 as records of today's.

Those files hold each estimator's attributes by their names of the time, as `state`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from daskgmm._storage.format import LAYOUTS, SETTINGS, Record
from daskgmm._storage.values import Reader

_RENAMED = {
    "_structure_name": "covariance_type",
    "_scatter": "scatter",
    "_floor": "floor",
    "_label_dtype": "label_dtype",
    "_method": "method",
    "_leads": "leads",
    "_stray_level": "stray_level",
    "_mode": "mode",
    "_deviation": "deviation",
}
_DERIVED = "n_features_in_", "feature_names_in_"  # from the columns


class OldReader(Reader):
    def build(self, kind: str, content: Any) -> Any:
        if kind == "schema":
            return self.named(content)
        if kind == "floor":
            return _floor(**self.named(content))
        if kind == "random_state":  # of another generator than MT19937, the state was not kept
            state = self.decode(content)
            return _twister(state) if state[0] == "MT19937" else None
        return super().build(kind, content)

    def record(self, content: Mapping[str, Any]) -> Record:
        state = self.named(content["state"])
        fields = state.pop("_schema", {})
        fields["transform_output"] = state.pop("_sklearn_output_config", {}).get("transform")
        fields |= {_RENAMED.get(name, name): state[name] for name in state if name not in _DERIVED}
        if "light_" in fields and not fields.get("leads"):  # version 1 had a fixed markdown
            fields["leads"] = [np.zeros(len(light)) for light in fields["light_"]]
        layout = LAYOUTS[content["class"]]
        # A subclass's own parameters and attributes were written too. They meant nothing here.
        parameters = _declared(self.named(content["parameters"]), layout.parameters)
        if "categorical_features" in layout.parameters:  # These versions refused text.
            parameters.setdefault("categorical_features", "from_dtype")
        fields = _declared(fields, {*SETTINGS, *layout.fields})
        present = {name: value for name, value in fields.items() if value is not None}
        return Record(content["class"], parameters, present)


def _declared(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}


def _floor(
    share: float, added: np.ndarray, least: np.ndarray | None, constant: np.ndarray, **_: Any
) -> dict[str, Any] | None:
    """The automatic floor then was 1e-12 of each squared scale, and one least covariance."""
    if not share:  # a numeric `reg_covar`, which the parameters hold
        return None
    none = np.zeros_like(added)
    if least is not None:
        least = none + (least[0].diagonal() if least.ndim == 3 else least[0])
    return {
        "added": added,
        "scales": {"local": np.where(constant, 1.0, np.sqrt(added / 1e-12)), "step": none},
        "constant": constant,
        "row_weight": 1.0,
        "least": none if least is None else least,
    }


def _twister(state: list[Any]) -> np.random.RandomState:
    generator = np.random.RandomState()
    generator.set_state(tuple(state))
    return generator
