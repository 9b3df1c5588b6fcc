"""Each column's unit and resolution, as a sample shows them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskgmm._summaries.sample import Sample
from daskgmm._summaries.survey import Columns
from daskgmm._types import FloatArray


@dataclass(frozen=True)
class Scales:
    """Each column's local scale s, and its step: 0 for a continuous one."""

    local: FloatArray
    step: FloatArray

    @classmethod
    def of(cls, sample: Sample, columns: Columns) -> Scales:
        local, step = np.sqrt(columns.variance), np.zeros_like(columns.mean)
        for i in np.flatnonzero(~columns.constant):
            present = ~np.isnan(sample.values[:, i])
            values, counts = sample.values[present, i], sample.counts[present]
            levels = np.unique(np.r_[columns.low[i], values, columns.high[i]])
            local[i] = min(local[i], _local_scale(levels))
            if counts.sum() >= 20:  # fewer rows are no evidence of a grid
                step[i] = _grid_step(levels) or _level_step(levels, values, counts)
        return cls(np.where(local > 0, local, 1.0), step)

    def bulk_variance(self, columns: Columns) -> FloatArray:
        """Each column's variance, unless far clusters or sentinel values inflate it."""
        return np.minimum(columns.variance, (3 * self.local) ** 2)


def _local_scale(levels: FloatArray) -> float:
    """The sd of a normal whose windows of 0.5% of the distinct values are typically as wide."""
    window = max(len(levels) // 200, 1)
    widths = levels[window:] - levels[:-window]
    return 0.318 * float(np.quantile(widths, 0.5, method="lower")) * len(levels) / window


def _grid_step(levels: FloatArray) -> float:
    gaps = np.diff(levels)
    multiples = gaps / gaps.min()
    on_grid = (abs(multiples - np.round(multiples)) < 0.01) & (multiples < 1e6)
    return float(gaps.min()) if on_grid.mean() >= 0.9 else 0.0


def _level_step(levels: FloatArray, values: FloatArray, counts: FloatArray) -> float:
    """For a few uneven levels (doses, logs of counts, ratings with an imputed mean), their gap."""
    if len(levels) > 0.2 * counts.sum() + 202:
        return 0.0
    held = np.bincount(np.searchsorted(levels, values), counts, len(levels))
    common = held >= max(5, 0.005 * counts.sum())
    if common.sum() < 3 or held[common].sum() < 0.8 * counts.sum():
        return 0.0
    return float(np.quantile(np.diff(levels[common]), 0.5, method="lower"))
