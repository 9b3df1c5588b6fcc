"""Validates `frozen`, holds the named parameters fixed, and leaves them out of BIC's count."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from daskgmm._em.frozen import Frozen
from daskgmm._model.model import Model
from daskgmm._model.registry import ModelType, easier_relatives
from daskgmm._types import BoolArray

GIVEN_BY = {"weights": "weights_init", "means": "means_init", "covariances": "precisions_init"}
_ATTRIBUTES = {
    "weights": ("weights_",),
    "means": ("means_",),
    "covariances": (
        "covariances_",
        "precisions_",
        "precisions_cholesky_",
        "loadings_",
        "uniquenesses_",
    ),
}


def checked_frozen(given: Mapping[Any, Any] | None, k: int, kind: ModelType) -> Frozen | None:
    """None if nothing is frozen."""
    if unknown := [name for name in given or () if name not in GIVEN_BY]:
        raise ValueError(f"frozen names {unknown[0]!r}. It can hold only {list(GIVEN_BY)}.")
    frozen = Frozen(**{name: _mask((given or {}).get(name, False), name, k) for name in GIVEN_BY})
    if frozen.weights.any() and kind.noise:
        raise ValueError(
            'frozen names "weights", but with noise the weights share their total with the '
            "background, which is fitted. Leave the weights free, or use noise=False."
        )
    shared = (kind.structure and kind.structure.shared) or easier_relatives(
        Model((kind.component(2),))
    )
    if shared and frozen.covariances.any() and not frozen.covariances.all():
        raise ValueError(
            f'frozen names some "covariances", but with covariance_type={kind.covariance_type!r} '
            "they share parameters with the free ones. Freeze all of them with True, or use a type "
            'such as "full" or "diag".'
        )
    return frozen if any(mask.any() for mask in vars(frozen).values()) else None


def check_given(frozen: Frozen, parameters: Mapping[str, Any]) -> None:
    """For a fit that does not continue from a fitted model."""
    for name, source in GIVEN_BY.items():
        if getattr(frozen, name).any() and parameters[source] is None:
            raise ValueError(
                f'frozen names "{name}", but there are no values to keep. Give {source}, or fit '
                "first and continue with warm_start=True or partial_fit."
            )


def with_kept_bits(
    frozen: Frozen, fitted: Mapping[str, Any], earlier: Mapping[str, Any]
) -> dict[str, Any]:
    """The fitted attributes with frozen parts, as they were earlier to the last bit."""
    kept = {}
    for kind, names in _ATTRIBUTES.items():
        mask = getattr(frozen, kind)
        for name in names if mask.any() else ():
            if name in fitted and earlier.get(name) is not None:
                kept[name] = np.array(earlier[name], float)
                if not mask.all():
                    kept[name][~mask] = fitted[name][~mask]
    return kept


def n_frozen_parameters(frozen: Frozen, model: Model) -> int:
    k, first = len(frozen.means), model.components[0]
    n_frozen = int(frozen.covariances.sum())
    covariances = first.n_parameters(n_frozen) - n_frozen * first.d if n_frozen else 0
    return min(int(frozen.weights.sum()), k - 1) + int(frozen.means.sum()) * first.d + covariances


def _mask(given: Any, name: str, k: int) -> BoolArray:
    if isinstance(given, bool | np.bool_):
        return np.full(k, bool(given))
    numbers: list[Any] = list(given) if np.iterable(given) else [None]
    if not all(
        isinstance(j, Integral) and not isinstance(j, bool) and 0 <= int(j) < k for j in numbers
    ):
        raise ValueError(
            f"frozen[{name!r}] must be True, or a list of component numbers from 0 to {k - 1}, not "
            f"{given!r}."
        )
    return np.isin(np.arange(k), numbers)
