"""The base of the estimators that hold several mixtures, each cloned from one template."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any, ClassVar

import pandas as pd
from sklearn.base import clone

from daskgmm._estimators.base import COMMON, Estimator, draw_seed
from daskgmm._estimators.constraints import COUNT, COVARIANCE_TYPE
from daskgmm._estimators.features import inherited_categories
from daskgmm._estimators.members import Member
from daskgmm._estimators.mixture import GaussianMixture
from daskgmm._estimators.mixture_base import MixtureEstimator
from daskgmm._model.registry import ModelType


class Composite(Estimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **Estimator._parameter_constraints,
        "n_components": [COUNT, dict, None],
        "covariance_type": [COVARIANCE_TYPE, None],
        "mixture": [MixtureEstimator, None],
    }
    _default_components: ClassVar[int]

    n_components: Any
    covariance_type: str | None
    mixture: MixtureEstimator | None

    def _validate_params(self) -> None:
        if type(self.mixture).__module__.startswith("sklearn.mixture"):
            name = type(self.mixture).__name__
            raise ValueError(f"mixture is scikit-learn's {name}: import that from daskgmm instead.")
        super()._validate_params()

    def _member(self, key: Hashable = None, **parameters: Any) -> Member:
        """An unfitted mixture for one class or column."""
        default = GaussianMixture(self._default_components)
        own = {
            "n_components": self._given_components(key),
            "covariance_type": self.covariance_type,
            "random_state": self.random_state,
        }
        chosen = {name: value for name, value in own.items() if value is not None}
        common = {name: getattr(self, name) for name in COMMON}
        common["categorical_features"], common["log_features"] = self._declarations()
        template = default if self.mixture is None else self.mixture
        return Member.of(template, common | chosen | parameters)

    def _members(self, keys: Sequence[Hashable]) -> list[Member]:
        """One for each class or column. Copying is far quicker than cloning and checking again."""
        keys_by_size = {self._given_components(key): key for key in keys}
        by_size = {size: self._member(key) for size, key in keys_by_size.items()}
        return [Member(copy(by_size[self._given_components(key)].estimator)) for key in keys]

    def _given_components(self, key: Hashable) -> Any:
        """The `n_components` for one class or column, or None for the template's."""
        k = self.n_components
        return k.get(key) if isinstance(k, dict) else k

    def _declarations(self) -> tuple[Any, Any]:
        """The template's categorical and log-scaled columns, unless this estimator names any."""
        categorical, logs = super()._declarations()
        if self.mixture is not None:
            categorical = inherited_categories(categorical, self.mixture.categorical_features)
            logs = self.mixture.log_features if logs is None else logs
        return categorical, logs

    def _grid(self) -> list[tuple[int, ModelType]]:
        return self._member().grid

    def _seed(self) -> int:
        if self.random_state is None and self.mixture is not None:
            return draw_seed(clone(self.mixture).random_state)
        return super()._seed()

    def _check_width(self, d: int) -> None:
        for key in [None, *(self.n_components if isinstance(self.n_components, dict) else ())]:
            self._member(key).check(d)

    def _check_keys(self, known: Sequence[Hashable], kind: str) -> None:
        given = self.n_components if isinstance(self.n_components, dict) else {}
        if unknown := [key for key in given if key not in known]:
            raise ValueError(
                f"n_components names {unknown}, but the {kind} are {list(known)[:20]}."
            )


def check_members(mixtures: Iterable[MixtureEstimator], d: int) -> None:
    if any(mixture.n_features_in_ != d for mixture in mixtures):
        raise ValueError("a mixture has other features than its model")


def stack_summaries(summaries: Mapping[Hashable, pd.DataFrame], name: str) -> pd.DataFrame:
    """One row a component, with columns `name` and `component` in front."""
    table = pd.concat([each.reset_index() for each in summaries.values()], ignore_index=True)
    table.insert(0, name, [key for key, each in summaries.items() for _ in range(len(each))])
    return table
