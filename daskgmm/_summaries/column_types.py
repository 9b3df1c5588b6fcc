"""What each numeric column is: constant, continuous or discrete, with its scale and resolution."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskgmm._summaries.columns import Columns
from daskgmm._summaries.sample import Sample
from daskgmm._types import BoolArray, FloatArray

SCALE_ROWS = 3000  # that scales are measured on
_REPEATS = 5  # rows on one value that make it a level of a discrete column
_FEW_LEVELS = 12  # in a column with no more, every value is a level
GRID_ROWS = 20  # fewer rows are no evidence of a grid
FINE = 1 / 20  # of the local scale: a finer step is rounding, and no count or flag
_COMMON = 0.03  # of the rows, on one level
_STEPS_APART = 4  # levels: so few are no scale that clusters could lie along

Levels = tuple[int, FloatArray, FloatArray]  # a column, some of its values, and the step at each


@dataclass(frozen=True)
class ColumnTypes:
    scale: FloatArray  # (d,): like an sd, but far clusters and sentinel values do not inflate it
    step: FloatArray  # (d,): of the grid that a column's values lie on, or 0
    constant: BoolArray  # (d,)
    uneven: Sequence[Levels] = ()  # columns whose step varies, such as logs of counts

    @classmethod
    def of(cls, sample: Sample, columns: Columns, logged: Collection[int] = ()) -> ColumnTypes:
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
                step[i] = _grid_step(levels) if counts.sum() >= GRID_ROWS else 0.0
                steps = np.maximum(_level_steps(levels, counts), step[i])
                if i in logged:  # a step of 1 from x is 1/x on a log scale, and not log(1 + 1/x)
                    steps = np.minimum(np.expm1(steps), steps / math.log(2))
                else:
                    steps = _with_outer_gaps(steps, levels, counts)
                local[i] = max(local[i], steps[counts.argmax()])  # a rare flag has a tiny sd
                if steps.max() > 1.01 * step[i]:
                    uneven.append((i, *_knots(levels, steps, step[i])))
        return cls(np.where(local > 0, local, 1.0), step, columns.constant, uneven)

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
        return np.where(self.step < FINE * self.scale, self.step, 0.0)

    def resolution_at(self, points: FloatArray) -> FloatArray:
        """The least sd of a cluster at each of (k, d) points: half the distance between levels."""
        return self.steps_at(points) / 2

    @cached_property
    def n_varying(self) -> int:
        return int((~self.constant).sum())

    @property
    def is_discrete(self) -> BoolArray:
        """(d,): the flags, ratings and counts. A rounded measurement is none of them."""
        return self.step >= FINE * self.scale

    def as_continuous(self) -> ColumnTypes:
        return replace(self, step=np.zeros_like(self.step), uneven=())

    def updated(self, batch: ColumnTypes, rows: Columns, share: float) -> ColumnTypes:
        """For a stream whose newest batch has these types, and this share of all its weight.

        A batch says nothing of a column that is constant in it, or of values outside its range.
        """
        shares = share * ~batch.constant

        def blend(old: FloatArray, new: FloatArray, weight: np.ndarray) -> FloatArray:
            return np.sqrt((1 - weight) * old**2 + weight * np.minimum(old, new) ** 2)

        uneven = []
        for i, levels, steps in self.uneven:
            new = batch.steps_at(np.outer(levels, np.ones(len(shares)))) * np.ones((len(levels), 1))
            within = (rows.low[i] - steps <= levels) & (levels <= rows.high[i] + steps)
            uneven.append((i, levels, blend(steps, new[:, i], shares[i] * within)))
        scale, step = blend(self.scale, batch.scale, shares), blend(self.step, batch.step, shares)
        return ColumnTypes(scale, step, self.constant, uneven)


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


def _with_outer_gaps(steps: FloatArray, levels: FloatArray, counts: np.ndarray) -> FloatArray:
    """A gap that sets an outermost level apart, as log(x + 0.1) does 0, holds on both its sides.

    Else the levels beyond it would make a narrow component of their own. It fades with distance.
    """
    for outer, inner in (0, 1), (-1, -2):
        distances, span = abs(levels - levels[inner]), levels[-1] - levels[0]
        common = min(counts[outer], counts[inner]) >= _COMMON * counts.sum()
        if common and (len(levels) <= _STEPS_APART or 2 * distances[outer] <= span):
            steps = np.where(steps > 0, np.maximum(steps, steps[outer] - distances), 0)
    return steps


def _knots(levels: FloatArray, steps: FloatArray, grid: float) -> tuple[FloatArray, FloatArray]:
    """The levels with a step of their own, between two points where it has fallen to the grid's."""
    own = steps > grid
    first, last = np.flatnonzero(own)[[0, -1]]
    on_grid = ~own & (np.roll(own, 1) | np.roll(own, -1))  # neighbours end each stretch
    levels_kept, steps_kept = levels[own | on_grid], steps[own | on_grid]
    low = min(levels[first] - steps[first], levels_kept[0])
    high = max(levels[last] + steps[last], levels_kept[-1])
    return np.r_[low, levels_kept, high], np.r_[grid, steps_kept, grid]
