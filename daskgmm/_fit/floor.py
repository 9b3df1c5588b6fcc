"""`reg_covar="auto"`: a variance floor that follows each column's unit and resolution.

    Σ ← Σ + 1e-9 diag(Σ) + 1e-12 diag(s²),   then clamped to Σ ⪰ diag(step²/4)

The first term keeps collinear columns invertible. The second keeps a component of equal rows
finite; s is a local scale, which far clusters and sentinel values do not inflate. The clamp keeps
components off the single levels of columns on a grid, such as counts, flags and ratings.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from daskgmm._model.covariance import DIAGONAL, FULL, Structure
from daskgmm._model.moments import Moments
from daskgmm._model.sample import Sample
from daskgmm._model.survey import Columns
from daskgmm._types import BoolArray, FloatArray

OWN_SHARE = 1e-9
SCALE_SHARE = 1e-12
CONSTANT_VARIANCE = 1e-6  # of a constant column, in every component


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


@dataclass(frozen=True)
class Floor:
    """What keeps covariances of one type from collapsing."""

    share: float  # of a variance, added to itself
    added: FloatArray  # (d,)
    least: FloatArray | None  # one covariance, which none may be narrower than
    collapsed: FloatArray  # (d,): a variance this small is the floor's doing, not the data's
    constant: BoolArray  # (d,)

    @classmethod
    def fixed(cls, reg_covar: float, constant: BoolArray) -> Floor:
        """scikit-learn's."""
        added = np.full(len(constant), float(reg_covar))
        return cls(0.0, added, None, 2 * added, constant)

    @classmethod
    def automatic(
        cls, structure: Structure, k: int, sample: Sample, columns: Columns, scales: Scales
    ) -> Floor:
        added = np.where(columns.constant, CONSTANT_VARIANCE, SCALE_SHARE * scales.local**2)
        if structure.restrict(added).size < len(added):  # one variance serves all columns
            added = np.where(columns.constant & ~columns.constant.all(), 0.0, added)
        # With no more rows than columns most directions are empty, and rounding would fill them.
        share = 100 * OWN_SHARE if structure.dense and len(sample) <= len(added) else OWN_SHARE
        floor = cls(share, added, None, 2 * added, columns.constant)
        grid = np.minimum(scales.step**2 / 4, columns.variance)
        # One component cannot pick a level, and k distinct rows are point masses indeed.
        if k == 1 or len(sample) <= k or not grid.any():
            return floor
        least = _within_covariance(grid, sample, columns) if structure.dense else grid
        fine = scales.step < scales.local / 20  # to sit on one level of many is a collapse
        collapsed = floor.collapsed + 1.001 * grid * fine
        return replace(floor, least=structure.restrict(least), collapsed=collapsed)

    def widen(self, structure: Structure, covariances: FloatArray) -> FloatArray:
        return structure.widen(covariances, self.share, self.added)

    def clamp(self, structure: Structure, covariances: FloatArray) -> FloatArray:
        return covariances if self.least is None else structure.clamp(covariances, self.least)

    def thawed(self, moments: Moments) -> Floor:
        """For a stream: give a column that was constant until now a floor in its own unit."""
        spread = (FULL if moments.structure.dense else DIAGONAL).diagonal(moments.second)
        variance = spread.sum(axis=0) / moments.weight.sum()
        moved = self.constant & (variance > 0)
        added = np.where(moved, SCALE_SHARE * variance, self.added)
        return replace(self, added=added, constant=self.constant & ~moved)


def _within_covariance(grid: FloatArray, sample: Sample, columns: Columns) -> FloatArray:
    """diag(grid), cut back in directions where all rows together vary less, as a total does."""
    on = np.flatnonzero(grid)
    unit = np.sqrt(grid[on])
    centred = np.nan_to_num(sample.values[:, on] - columns.mean[on]) / unit
    centred = centred.clip(-1e4, 1e4) if abs(centred).max() > 1e7 else centred  # sentinels
    scatter = centred.T @ (centred * sample.weights[:, None]) / sample.weight
    seen = np.sqrt(np.maximum(columns.weight[on] / columns.weight.max(), 1e-12))
    spreads, axes = np.linalg.eigh(scatter / np.outer(seen, seen))
    least = np.zeros((len(grid), len(grid)))
    least[np.ix_(on, on)] = (axes * spreads.clip(0, 1)) @ axes.T * np.outer(unit, unit)
    return least
