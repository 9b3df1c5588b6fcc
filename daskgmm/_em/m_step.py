"""From statistics to the next mixture. Workers know nothing of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from scipy.sparse import csr_array

from daskgmm._families.family import DegenerateError, Density, Family
from daskgmm._families.mixture import Mixture
from daskgmm._families.statistics import Statistics
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FloatArray, IntArray

_EMPTY = 1e-30  # the share of the weight that an empty component keeps


@dataclass(frozen=True)
class MStep:
    """Maximum likelihood. Variational Bayes overrides what it does differently.

    EM climbs its objective: the log-likelihood under `density`, plus `penalty`.
    """

    family: Family
    may_collapse: ClassVar[bool] = True

    def update(self, statistics: Statistics, previous: Mixture | None = None) -> Mixture:
        parameters = self.family.maximize(statistics, previous and previous.parameters)
        return Mixture(self.family, sizes_of(statistics), parameters)

    def update_from(self, values: FloatArray, resp: FloatArray | csr_array) -> Mixture:
        """The M-step on complete rows, given their (k, n) weighted responsibilities."""
        return self.update(self.family.statistics(values, csr_array(resp)))

    def density(self, mixture: Mixture) -> Density:
        """What the E-step scores rows with."""
        return mixture.density

    def weights(self, mixture: Mixture) -> FloatArray:
        return mixture.shares

    def penalty(self, mixture: Mixture) -> float:
        return 0.0

    def lower_bound(self, objective: float, scored: Mixture, statistics: Statistics) -> float:
        """scikit-learn's `lower_bound_` for an iteration that had this `objective` per row."""
        return objective

    def own_bound(self, objective: float, scored: Mixture, weight: float) -> float:
        """The same for the mixture that was scored, with no step after it."""
        return objective

    def bound_scale(self, weight: float) -> float:
        """By how much the bound moves if the objective gains a nat a row."""
        return 1.0

    def order(self, mixture: Mixture) -> IntArray:
        """How to number the fitted components."""
        return mixture.ascending()

    def defects(self, mixture: Mixture, summary: DataSummary) -> list[str]:
        rows = mixture.weights * summary.weight / summary.row_weight
        return self.family.defects(mixture.parameters, rows, summary)

    def adopt(self, mixture: Mixture, sample: Sample) -> Mixture:
        """A start, which is by maximum likelihood, as a mixture of this M-step's."""
        return mixture

    def simplify(self, mixture: Mixture, summary: DataSummary, seed: int) -> Mixture:
        """`adopt` a start, and make the moves that this M-step's own steps are too slow for."""
        return mixture


def sizes_of(statistics: Statistics) -> FloatArray:
    weight = statistics.weight
    if not weight.min() > -1e-9 * weight.sum():  # more than rounding: an extrapolation overshot
        raise DegenerateError
    return weight.clip(min=_EMPTY * weight.sum())
