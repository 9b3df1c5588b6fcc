"""The sufficient statistics of categorical columns."""

from __future__ import annotations

from dataclasses import dataclass

from daskgmm._components.statistics import Statistics
from daskgmm._types import FloatArray


@dataclass(frozen=True)
class LevelCounts(Statistics):
    counts: FloatArray  # (k, slots): the weight of each cluster's rows that have each level

    def squared_size(self, proba: FloatArray) -> FloatArray:
        """As in a chi-squared test. The mean over clusters keeps a near-empty level from ruling."""
        expected = proba + proba.mean(axis=0)
        return (self.counts**2 / (expected + (expected == 0))).sum(axis=1)
