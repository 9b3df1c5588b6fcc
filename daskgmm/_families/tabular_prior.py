"""A variational prior for components with coded columns.

Levels keep their smoothed probabilities, since the expected log probability of a rare level would
overrule the other columns. The bound gets what a Dirichlet prior would cost.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from daskgmm._families.categorical import Categorical
from daskgmm._families.family import Family
from daskgmm._families.tabular import Tabular
from daskgmm._families.tabular_density import TabularParameters, TabularStatistics
from daskgmm._families.wishart import NormalWishart
from daskgmm._types import FloatArray


@dataclass(frozen=True)
class TabularPrior:
    numbers: NormalWishart
    levels: Categorical

    def posterior(self, statistics: TabularStatistics) -> TabularParameters:
        proba = self.levels.estimate(statistics.counts)
        return TabularParameters(self.numbers.posterior(statistics.numbers), proba)

    def offsets(self, sizes: FloatArray) -> FloatArray:
        return self.numbers.offsets(sizes)

    def penalty(self, parameters: TabularParameters, sizes: FloatArray) -> float:
        own = self.levels.log_evidence_lost(parameters.proba, sizes)
        return own + self.numbers.penalty(parameters.numbers, sizes)

    def ridge_cost(self, parameters: TabularParameters, sizes: FloatArray) -> float:
        return self.numbers.ridge_cost(parameters.numbers, sizes)

    def to_attributes(self, sizes: FloatArray) -> dict[str, Any]:
        return self.numbers.to_attributes(sizes)


ComponentPrior = NormalWishart | TabularPrior


def for_family(prior: NormalWishart, family: Family) -> ComponentPrior:
    """The prior for a family, given that for its numeric columns."""
    return TabularPrior(prior, family.levels) if isinstance(family, Tabular) else prior
