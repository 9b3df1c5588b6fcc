"""The sufficient statistics of categorical columns."""

from __future__ import annotations

from dataclasses import dataclass

from daskgmm._components.statistics import Statistics
from daskgmm._types import FloatArray


@dataclass(frozen=True)
class LevelCounts(Statistics):
    counts: FloatArray  # (k, slots): the weight of each cluster's rows that have each level
