"""Each column's unit and resolution, and the directions in which the rows do not vary at all."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from daskgmm._summaries.columns import Columns
from daskgmm._summaries.sample import Sample
from daskgmm._types import FloatArray

SCALE_ROWS = 3000  # that scales are measured on
_REPEATS = 5  # rows on one value that make it a level of a discrete column
_FEW_LEVELS = 12  # in a column with no more, every value is a level
_GRID_ROWS = 20  # fewer rows are no evidence of a grid
_FINE = 1 / 20  # of the local scale: a finer step is rounding, and no count or flag
# Of the squared local scale. Less variance is rounding error, even in float32.
_NO_VARIANCE = 1e-10
# What such a direction gets in every component. With less, the rounding of a covariance would
# decide where a row that is slightly off goes.
NULL_VARIANCE = 1e-5

Levels = tuple[int, FloatArray, FloatArray]  # a column, some of its values, and the step at each


@dataclass(frozen=True)
class Scales:
    local: FloatArray  # (d,): like an sd, but far clusters and sentinel values do not inflate it
    step: FloatArray  # (d,): of the grid that a column's values lie on, or 0
    uneven: Sequence[Levels] = ()  # columns whose step varies, such as logs of counts

    @classmethod
    def of(cls, sample: Sample, columns: Columns, logged: Collection[int] = ()) -> Scales:
        sample = sample.thin(SCALE_ROWS, np.random.default_rng(0))
        local, step, uneven = np.sqrt(columns.variance), np.zeros_like(columns.mean), []
        ordered = np.sort(np.vstack([columns.low, sample.values, columns.high]).T, axis=1)
        repeated_rows = sample.counts.max() > 1
        for i in np.flatnonzero(~columns.constant).tolist():
            gaps = np.diff(ordered[i])  # NaN sorts last
            levels = ordered[i, np.append(True, gaps > 0)]
            local[i] = min(local[i], _local_scale(levels))
            if repeated_rows or (gaps[1:-1] == 0).any():
                present = ~np.isnan(sample.values[:, i])
                places = np.searchsorted(levels, sample.values[present, i])
                counts = np.bincount(places, sample.counts[present], len(levels))
                step[i] = _grid_step(levels) if counts.sum() >= _GRID_ROWS else 0.0
                steps = np.maximum(_level_steps(levels, counts), step[i])
                if i in logged:  # a step of 1 from x is 1/x on a log scale, and not log(1 + 1/x)
                    steps = np.minimum(np.expm1(steps), steps / math.log(2))
                local[i] = max(local[i], steps[counts.argmax()])  # a rare flag has a tiny sd
                if steps.max() > 1.01 * step[i]:
                    uneven.append((i, *_knots(levels, steps, step[i])))
        return cls(np.where(local > 0, local, 1.0), step, uneven)

    def steps_at(self, points: FloatArray) -> FloatArray:
        """The distance between neighbouring levels near each of (k, d) points."""
        if not self.uneven:
            return self.step
        steps = np.tile(self.step, (len(points), 1))
        for i, levels, own in self.uneven:
            steps[:, i] = np.interp(points[:, i], levels, own)
        return steps

    @property
    def rounding(self) -> FloatArray:
        """(d,): the step of each column that is a rounded measurement, and else 0."""
        return np.where(self.step < _FINE * self.local, self.step, 0.0)

    def bulk_variance(self, columns: Columns) -> FloatArray:
        """Each column's variance, unless far clusters or sentinel values inflate it."""
        return np.minimum(columns.variance, (3 * self.local) ** 2)


def _local_scale(levels: FloatArray) -> float:
    """The sd of a normal whose windows of 0.5% of the distinct values are typically as wide."""
    window = max(len(levels) // 200, 1)
    return 0.318 * _lower_median(levels[window:] - levels[:-window]) * len(levels) / window


def _lower_median(values: FloatArray) -> float:
    middle = (len(values) - 1) // 2
    return float(np.partition(values, middle)[middle])


def _grid_step(levels: FloatArray) -> float:
    gaps = np.diff(levels)
    multiples = gaps / gaps.min()
    on_grid = (abs(multiples - np.round(multiples)) < 0.01) & (multiples < 1e6)
    return float(gaps.min()) if on_grid.mean() >= 0.9 else 0.0


def _level_steps(levels: FloatArray, counts: np.ndarray) -> FloatArray:
    """For each level of a discrete column, the gap to the nearest other. Elsewhere 0."""
    is_level = (counts >= _REPEATS) | (len(levels) <= min(_FEW_LEVELS, counts.sum() / 4))
    between_levels = is_level[1:] & is_level[:-1]
    if not between_levels.any():
        return np.zeros(len(levels))
    gaps = np.where(between_levels, np.diff(levels), np.inf)
    nearest = np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps))
    # Two levels that happen to be close, such as 3 and an imputed 3.1, are no finer than the rest.
    return np.where(nearest < np.inf, np.maximum(nearest, _lower_median(gaps[between_levels])), 0)


def _knots(levels: FloatArray, steps: FloatArray, grid: float) -> tuple[FloatArray, FloatArray]:
    """The levels with a step of their own, between two points where it has fallen to the grid's."""
    own = steps > grid
    first, last = np.flatnonzero(own)[[0, -1]]
    on_grid = ~own & (np.roll(own, 1) | np.roll(own, -1))  # neighbours end each stretch
    levels_kept, steps_kept = levels[own | on_grid], steps[own | on_grid]
    low = min(levels[first] - steps[first], levels_kept[0])
    high = max(levels[last] + steps[last], levels_kept[-1])
    return np.r_[low, levels_kept, high], np.r_[grid, steps_kept, grid]


@dataclass(frozen=True)
class NullSpace:
    """Directions without variance: a total, a one-hot block, a column repeated in another unit."""

    normals: FloatArray  # (m, d): V, with V (x - origin) = 0 for every row x
    directions: FloatArray  # (m, d): B, with V Bᵀ = I
    origin: FloatArray  # (d,)
    variances: FloatArray  # (m,): of V x, in every component

    @classmethod
    def of(cls, sample: Sample, scales: Scales, variance: float) -> NullSpace | None:
        """None if the complete rows vary in every direction, or are too few to tell."""
        values = sample.values
        if sample.rows.has_holes:
            values = values[~np.isnan(values).any(axis=1)]
        d = values.shape[1]
        if d < 2 or len(values) < d + _GRID_ROWS:
            return None
        # A direction that a few rows vary in is ruled out cheaply.
        few = values[:: max(len(values) // (4 * d + 200), 1)]
        if len(few) < len(values) and not len(_flat_normals(few, scales)):
            return None
        if not len(flat := _flat_normals(values, scales)):
            return None
        basis = np.linalg.qr((flat * scales.local).T)[0].T  # orthonormal in local units
        normals = basis / scales.local
        residuals = (values - values[0]) @ normals.T
        origin = values[0] + residuals.mean(axis=0) @ (basis * scales.local)
        return cls(normals, basis * scales.local, origin, residuals.var(axis=0) + variance)

    def filled(self, covariances: FloatArray) -> FloatArray:
        """With ample variance in these directions, so that the others can be judged."""
        return covariances + self.directions.T @ self.directions

    def levelled(self, means: FloatArray, covariances: FloatArray) -> tuple[FloatArray, FloatArray]:
        """With the same mean and variance in these directions, and no correlation with others.

        For P = I - BᵀV, that is PΣPᵀ + Bᵀ diag(variances) B.
        """
        normals, directions = self.normals, self.directions
        means = means - (means - self.origin) @ normals.T @ directions
        covariances = covariances - covariances @ normals.T @ directions
        covariances -= directions.T @ (normals @ covariances)
        covariances += (directions.T * self.variances) @ directions
        return means, (covariances + covariances.mT) / 2


def _flat_normals(values: FloatArray, scales: Scales) -> FloatArray:
    """(m, d): the combinations of the varying columns that vary by no more than their rounding."""
    varying = np.flatnonzero(np.ptp(values, axis=0))
    tolerance = np.sqrt(_NO_VARIANCE * scales.local**2 + scales.rounding**2 / 4)[varying]
    middle = np.median(values[:: len(values) // 64 + 1, varying], axis=0)
    centred = values[:, varying] - middle
    # Any weights keep a direction flat. These keep far rows from drowning the others in rounding.
    weights = 1 / (
        1 + ((centred / scales.local[varying]) ** 2).sum(axis=1) / (9 * len(varying) + 9)
    )
    centred -= weights @ centred / weights.sum()
    centred /= tolerance
    variances, axes = np.linalg.eigh(centred.T @ (centred * weights[:, None]) / weights.sum())
    axes = axes[:, variances < 1]
    axes = axes[:, (centred @ axes).var(axis=0) < 1]  # far rows must agree
    normals = np.zeros((axes.shape[1], values.shape[1]))
    normals[:, varying] = axes.T / tolerance
    return normals
