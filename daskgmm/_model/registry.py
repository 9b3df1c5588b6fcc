"""From an estimator's parameters to a model."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskgmm._components.categorical.component import Categorical
from daskgmm._components.component import Component
from daskgmm._components.factor.codec import FACTOR
from daskgmm._components.factor.component import FactorAnalyzer, default_n_factors
from daskgmm._components.gaussian.component import Gaussian
from daskgmm._components.gaussian.covariance import COVARIANCE_STRUCTURES, FULL, CovarianceStructure
from daskgmm._components.gaussian.mclust import (
    MCLUST_NAMES,
    mclust_component,
    mclust_structure,
    unconstrained_relatives,
)
from daskgmm._components.prior import Prior
from daskgmm._encoding.encoding import Encoding
from daskgmm._model.background import background_of, box_around
from daskgmm._model.density import SMALL_WORK
from daskgmm._model.model import Model
from daskgmm._summaries.summary import DataSummary

_ALL_TYPES: Mapping[str, Any] = ChainMap[str, Any](
    dict.fromkeys([*MCLUST_NAMES, FACTOR]), COVARIANCE_STRUCTURES
)
COVARIANCE_TYPES = _ALL_TYPES.keys()  # a view, so that structures registered later count too


@dataclass(frozen=True)
class ModelType:
    """What a user asks for, before the columns are known."""

    covariance_type: str
    n_factors: int | str = "auto"
    noise: bool | float = False  # or the background's volume

    def __post_init__(self) -> None:
        if self.covariance_type not in COVARIANCE_TYPES:
            raise ValueError(
                f"covariance_type must be one of {list(COVARIANCE_TYPES)}, not "
                f"{self.covariance_type!r}."
            )

    @property
    def structure(self) -> CovarianceStructure | None:
        """How the covariances are stored. Factor analysers store none."""
        if self.covariance_type in MCLUST_NAMES:
            return mclust_structure(self.covariance_type)
        return COVARIANCE_STRUCTURES.get(self.covariance_type)

    def check_width(self, d: int) -> None:
        if (
            self.structure is None
            and not isinstance(self.n_factors, str)
            and self.n_factors > d > 1
        ):
            raise ValueError(
                f"n_factors={self.n_factors} is more than the {d} features. Use fewer factors, or "
                'covariance_type="full".'
            )

    def component(self, d: int) -> Component:
        """For d numeric columns. With none, all types are the same: latent class analysis."""
        name, structure = self.covariance_type, self.structure
        if not d:
            return Gaussian(0, FULL, FULL.name)
        if structure is not None:
            return (
                mclust_component(name, d) if name in MCLUST_NAMES else Gaussian(d, structure, name)
            )
        if isinstance(self.n_factors, str):
            return FactorAnalyzer(d, default_n_factors(d))
        return FactorAnalyzer(d, min(int(self.n_factors), d), f"{self.n_factors}-{FACTOR}")

    def for_columns(self, encoding: Encoding) -> Model:
        """Enough for counting: it has no prior, and any background has a unit box."""
        components = [self.component(encoding.n_numeric)]
        if not encoding.is_plain:
            components.append(Categorical(len(encoding.coded), encoding.slot_table))
        model = Model(tuple(components), encoding)
        if not self.noise:
            return model
        box = np.outer([0.0, 1.0], np.ones(encoding.n_numeric))
        return replace(model, background=background_of(model, box, self._volume))

    def for_rows(self, summary: DataSummary, k: int, reg_covar: float | str = "auto") -> Model:
        """Ready to fit k clusters to these rows."""
        model, structure = self.for_columns(summary.encoding), self.structure
        if isinstance(reg_covar, str):
            prior = Prior.automatic(summary, k, correlated=bool(structure and structure.dense))
        else:
            prior = Prior.fixed(reg_covar)
        background = None
        if self.noise:
            background = background_of(
                model, box_around(summary, prior, self._volume), self._volume
            )
        # Under a constraint, a rare column's regression is not free to follow its own rows.
        free = structure is not None and not unconstrained_relatives(self.covariance_type)
        rare = summary.rare_columns if free and isinstance(reg_covar, str) else ()
        small = summary.n_rows * summary.n_alike * k * summary.d <= SMALL_WORK
        return Model(model.components, model.encoding, background, prior, rare, small)

    @property
    def _volume(self) -> float | None:
        return None if isinstance(self.noise, bool | np.bool_) else float(self.noise)


def with_covariance_type(model: Model, covariance_type: str) -> Model:
    """The same model and prior, with another type for the numeric columns."""
    wanted = ModelType(covariance_type)
    first, prior = wanted.component(model.components[0].d), model.prior
    if not (wanted.structure and wanted.structure.dense):
        prior = replace(prior, null=None)
    return replace(model, components=(first, *model.components[1:]), prior=prior)


def easier_relatives(model: Model) -> list[Model]:
    """Models without this one's constraint on the covariances, whose clusters it may start from."""
    names = unconstrained_relatives(model.components[0].name)
    return [with_covariance_type(model, name) for name in names]


def shares_one_unit(model: Model) -> bool:
    """Whether all numeric columns have one variance, so that a start must not rescale them."""
    name = model.components[0].name
    structure = ModelType(name).structure if name in COVARIANCE_TYPES else None
    return bool(structure and structure.isotropic)
