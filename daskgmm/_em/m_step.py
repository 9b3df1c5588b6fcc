"""From statistics to the next mixture. It runs on the driver, and workers know nothing of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from daskgmm._components.component import Responsibilities
from daskgmm._components.statistics import EMPTY, DegenerateError, Statistics
from daskgmm._model.defects import defects
from daskgmm._model.density import Density
from daskgmm._model.mixture import Mixture
from daskgmm._model.model import Model
from daskgmm._model.values import ModelStatistics
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import ROUNDING, FloatArray, IntArray


@dataclass(frozen=True)
class MStep:
    """Maximum likelihood. Variational Bayes overrides what it does differently.

    EM climbs its objective, which is the log-likelihood under `density`, plus `penalty`.
    """

    model: Model
    may_collapse: ClassVar[bool] = True
    is_separable: ClassVar[bool] = True  # whether the model's M-step is all that it does

    def update(self, statistics: ModelStatistics, previous: Mixture | None = None) -> Mixture:
        parameters = self.model.maximize(statistics, previous.parameters if previous else None)
        return Mixture(self.model, sizes_of(statistics), parameters)

    def update_from(
        self, values: FloatArray, resp: Responsibilities, expected: FloatArray | None = None
    ) -> Mixture:
        """The M-step on groups of rows. `expected` may hold guesses for missing values."""
        return self.update(self.model.statistics(values, resp, expected))

    def density(self, mixture: Mixture) -> Density:
        """What the E-step scores rows with."""
        return mixture.density

    def weights(self, mixture: Mixture) -> FloatArray:
        return mixture.shares

    def penalty(self, mixture: Mixture) -> float:
        return 0.0

    def lower_bound(self, objective: float, scored: Mixture, statistics: ModelStatistics) -> float:
        """scikit-learn's `lower_bound_` for an iteration that had this `objective` per row."""
        return objective

    def own_bound(self, objective: float, scored: Mixture, weight: float) -> float:
        """The same for the mixture that was scored, without an M-step after it."""
        return objective

    def bound_scale(self, weight: float) -> float:
        """How far the bound moves when the objective per row rises by 1."""
        return 1.0

    def order(self, mixture: Mixture) -> IntArray:
        """How to number the fitted clusters."""
        return mixture.ascending()

    def defects(self, mixture: Mixture, summary: DataSummary) -> list[str]:
        return defects(mixture, summary)

    def adopt(self, mixture: Mixture, sample: Sample) -> Mixture:
        """Starts work by maximum likelihood. This turns one into a mixture of this M-step's."""
        return mixture

    def simplify(self, mixture: Mixture, summary: DataSummary, seed: int) -> Mixture:
        """`adopt` a start, and make the moves that this M-step's own steps are too slow for."""
        return mixture


def sizes_of(statistics: Statistics) -> FloatArray:
    weight = statistics.weight
    total, least = weight.sum(), weight.min()
    if least > EMPTY * total:
        return weight
    if not least > -ROUNDING * total:  # an extrapolation has overshot
        raise DegenerateError
    return weight.clip(min=EMPTY * total)
