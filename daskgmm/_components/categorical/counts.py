"""The sufficient statistics of categorical columns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskgmm._components.statistics import Statistics
from daskgmm._types import FloatArray


@dataclass(frozen=True)
class LevelCounts(Statistics):
    counts: FloatArray  # (k, slots): the weight of each cluster's rows that have each level

    def extrapolated(self, earlier: LevelCounts) -> LevelCounts:
        """A falling count goes on falling by the same factor, since EM could never leave a 0."""
        now, before = self.counts, earlier.counts
        counts = 2 * now - before
        np.divide(now * now, before, out=counts, where=(now > 0) & (now < before))
        return LevelCounts(2 * self.weight - earlier.weight, counts)
