"""What each numeric column is: constant, continuous or discrete, with its scale, levels and heaps.

It is decided once, from the survey. The prior, the background, the start and `sample` read it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from daskgmm._summaries.columns import Columns
from daskgmm._summaries.heaps import HEAP_SHARE, heap_bound
from daskgmm._summaries.sample import FEWEST_ROWS, SOME_ROWS, Sample
from daskgmm._types import BoolArray, FloatArray

FINE = 1 / 20  # a step below this share of the scale is rounding, and not that of a count or a flag
_REPEATS = 5  # so many rows on one value make it a level
FEW_LEVELS = 12  # in a column with no more distinct values, each of them is a level
_VERY_FEW_LEVELS = 4  # so few levels are not a scale that clusters could lie along
BULK_SCALES = 3  # a column's sd may be this many times its scale before far values are blamed


class Curve(NamedTuple):
    """A quantity that varies along one column, and is linear between some corners."""

    column: int
    corners: FloatArray
    heights: FloatArray


@dataclass(frozen=True)
class ColumnTypes:
    scale: FloatArray  # (d,): like an sd, but far clusters and fill values do not inflate it
    step: FloatArray  # (d,): of the grid that a column's values lie on, or 0
    constant: BoolArray  # (d,)
    uneven: Sequence[Curve] = ()  # the step, where it varies, as it does for logarithms of counts
    heaps: Sequence[Curve] = ()  # the least sd of a cluster, in the columns that have heaps

    @classmethod
    def of(cls, sample: Sample, columns: Columns, logged: Collection[int] = ()) -> ColumnTypes:
        if len(sample) > SOME_ROWS:
            sample = sample.thin(SOME_ROWS, np.random.default_rng(0))
        sds, constant = np.sqrt(columns.variance), columns.constant
        scale, step, uneven, heaps = sds.copy(), np.zeros(len(sds)), [], []
        ordered = np.sort(np.vstack([columns.low, sample.values, columns.high]).T, axis=1)
        gaps = np.diff(ordered, axis=1)  # NaN sorts last, and makes no gap
        repeats = (gaps[:, 1:-1] == 0).any(axis=1) | (sample.counts.max() > 1)
        if (plain := (gaps[:, 1:-1] > 0).all(axis=1) & ~repeats).any() and len(sample) > 1:
            scale[plain] = np.minimum(sds[plain], _local_scale(ordered[plain, 1:-1]))
        for i in np.flatnonzero(~constant & ~plain).tolist():
            levels = ordered[i, np.append(True, gaps[i] > 0)]
            scale[i] = min(sds[i], _local_scale(levels))
            if not repeats[i]:
                continue
            counts = _counts(levels, sample, i)
            step[i] = _grid_step(levels) if counts.sum() >= FEWEST_ROWS else 0.0
            steps = np.maximum(_level_steps(levels, counts, scale[i]), step[i])
            if i in logged:  # a step of 1 from x is 1/x on a log scale, and not log(1 + 1/x)
                steps = np.minimum(np.expm1(steps), steps / math.log(2))
            else:
                steps = _with_outer_gaps(steps, levels, counts)
            scale[i] = max(scale[i], steps[counts.argmax()])  # a rare flag has a tiny sd
            if steps.max() > 1.01 * step[i]:
                uneven.append(Curve(i, *_corners(levels, steps, step[i])))
            bulk_sd = min(sds[i], BULK_SCALES * scale[i])
            is_count = i not in logged and steps[0] >= FINE * scale[i]
            if bound := heap_bound(levels, counts, bulk_sd, scale[i], is_count):
                heaps.append(Curve(i, *bound))
        return cls(np.where(scale > 0, scale, 1.0), step, constant, uneven, heaps)

    @cached_property
    def n_varying(self) -> int:
        return int((~self.constant).sum())

    @property
    def is_discrete(self) -> BoolArray:
        """(d,): the flags, ratings and counts. A rounded measurement is none of them."""
        return self.step >= FINE * self.scale

    @property
    def rounding(self) -> FloatArray:
        """(d,): the step of each column that is a rounded measurement, and otherwise 0."""
        return np.where(self.is_discrete, 0.0, self.step)

    def bulk_variance(self, columns: Columns) -> FloatArray:
        """(d,): each column's variance, unless far clusters or fill values inflate it."""
        return np.minimum(columns.variance, (BULK_SCALES * self.scale) ** 2)

    def steps_at(self, points: FloatArray) -> FloatArray:
        """The distance between neighbouring levels near each of (k, d) points."""
        return _raised(self.step, self.uneven, points)

    def resolution_at(self, points: FloatArray) -> FloatArray:
        """The least sd of a cluster at each of (k, d) points: half a step, or more near a heap."""
        return _raised(self.steps_at(points) / 2, self.heaps, points)

    def updated(self, batch: ColumnTypes, rows: Columns, share: float) -> ColumnTypes:
        """For a stream whose newest batch has these types, and this share of all its weight.

        A batch says nothing of a column that is constant in it, or of values outside its range.
        """
        shares = share * ~batch.constant

        def faded(old: FloatArray, new: FloatArray, weight: np.ndarray) -> FloatArray:
            return np.sqrt((1 - weight) * old**2 + weight * np.minimum(old, new) ** 2)

        def faded_curve(curve: Curve, sds_a_height: float) -> Curve:
            i, corners, heights = curve
            points = np.outer(corners, np.ones(len(shares)))
            new = np.broadcast_to(batch.resolution_at(points), points.shape)[:, i] / sds_a_height
            within = (rows.low[i] - heights <= corners) & (corners <= rows.high[i] + heights)
            return Curve(i, corners, faded(heights, new, shares[i] * within))

        return replace(
            self,
            scale=faded(self.scale, batch.scale, shares),
            step=faded(self.step, batch.step, shares),
            uneven=[faded_curve(curve, 1 / 2) for curve in self.uneven],
            heaps=[faded_curve(curve, 1) for curve in self.heaps],
        )


@dataclass(frozen=True)
class JoinedTypes(ColumnTypes):
    """For several mixtures with rows of their own. `scale` and `step` are (k, d)."""

    curved: Sequence[tuple[slice, ColumnTypes]] = ()  # the mixtures whose types have curves

    @classmethod
    def of_members(cls, types: Sequence[ColumnTypes], members: Sequence[slice]) -> JoinedTypes:
        """`members` are each mixture's clusters. All must have the same constant columns."""
        ks = [own.stop - own.start for own in members]
        scale, step = np.repeat([[t.scale for t in types], [t.step for t in types]], ks, axis=1)
        curved = [(own, t) for own, t in zip(members, types, strict=True) if t.uneven or t.heaps]
        return cls(scale, step, types[0].constant, curved=curved)

    def resolution_at(self, points: FloatArray) -> FloatArray:
        resolution = self.step / 2
        for own, types in self.curved:
            resolution[own] = types.resolution_at(points[own])
        return resolution


def _raised(base: FloatArray, curves: Sequence[Curve], points: FloatArray) -> FloatArray:
    """The larger of a base and the curves, at (k, d) points. Without curves it may be (d,)."""
    if not curves:
        return base
    raised = base * np.ones((len(points), 1))
    for i, corners, heights in curves:
        raised[:, i] = np.maximum(raised[:, i], np.interp(points[:, i], corners, heights))
    return raised


def _counts(levels: FloatArray, sample: Sample, i: int) -> FloatArray:
    """How many of the sample's rows have each of a column's distinct values."""
    present = ~np.isnan(sample.values[:, i])
    places = np.searchsorted(levels, sample.values[present, i])
    return np.bincount(places, sample.counts[present], len(levels)).astype(float)


def _local_scale(levels: FloatArray) -> FloatArray:
    """The sd of a normal whose windows of 0.5% of the distinct values are typically as wide.

    The sorted values lie along the last axis.
    """
    n = levels.shape[-1]
    window = max(n // 200, 1)
    return _lower_median(levels[..., window:] - levels[..., :-window]) * n / window / math.pi


def _lower_median(values: FloatArray) -> FloatArray:
    middle = (values.shape[-1] - 1) // 2
    return np.partition(values, middle)[..., middle]


def _grid_step(levels: FloatArray) -> float:
    """The smallest gap, if nine in ten gaps are whole multiples of it. Otherwise 0."""
    gaps = np.diff(levels)
    multiples = gaps / gaps.min()
    on_grid = (abs(multiples - np.round(multiples)) < 0.01) & (multiples < 1e6)
    return float(gaps.min()) if on_grid.mean() >= 0.9 else 0.0


def _level_steps(levels: FloatArray, counts: FloatArray, scale: float) -> FloatArray:
    """For each value that is a level, the gap to the nearest other level. For other values 0."""
    is_level = (counts >= _REPEATS) | (len(levels) <= min(FEW_LEVELS, counts.sum() / 4))
    between_levels = is_level[1:] & is_level[:-1]
    if len(levels) > FEW_LEVELS:  # a fill value such as -999 is not a step away from the others
        between_levels &= np.diff(levels) <= BULK_SCALES * scale
    if not between_levels.any():
        return np.zeros(len(levels))
    gaps = np.where(between_levels, np.diff(levels), np.inf)
    nearest = np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps))
    # Two levels that happen to be close, such as 3 and an imputed 3.1, are no finer than the rest.
    return np.where(nearest < np.inf, np.maximum(nearest, _lower_median(gaps[between_levels])), 0)


def _with_outer_gaps(steps: FloatArray, levels: FloatArray, counts: FloatArray) -> FloatArray:
    """A gap that sets an outermost level apart, as log(x + 0.1) does to 0, holds on both its sides.

    Otherwise the levels beyond it would make a narrow cluster of their own. The gap must be at most
    half of the range, unless there are too few levels for clusters to lie along them.
    """
    for outer, inner in (0, 1), (-1, -2):
        distances, span = abs(levels - levels[inner]), levels[-1] - levels[0]
        common = min(counts[outer], counts[inner]) >= HEAP_SHARE * counts.sum()
        if common and (len(levels) <= _VERY_FEW_LEVELS or 2 * distances[outer] <= span):
            steps = np.where(steps > 0, np.maximum(steps, steps[outer] - distances), 0)
    return steps


def _corners(levels: FloatArray, steps: FloatArray, grid: float) -> tuple[FloatArray, FloatArray]:
    """The levels with a step of their own, between two points where it has fallen to the grid's."""
    own = steps > grid
    first, last = np.flatnonzero(own)[[0, -1]]
    on_grid = ~own & (np.roll(own, 1) | np.roll(own, -1))  # neighbours end each stretch
    levels_kept, steps_kept = levels[own | on_grid], steps[own | on_grid]
    low = min(levels[first] - steps[first], levels_kept[0])
    high = max(levels[last] + steps[last], levels_kept[-1])
    return np.r_[low, levels_kept, high], np.r_[grid, steps_kept, grid]
