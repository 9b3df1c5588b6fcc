"""Coordinates for the discriminants, in which any table is a matrix of comparable numbers.

A numeric column is seen in one of three ways:

- "standard": less its mean, over its standard deviation;
- "ranks": as the normal quantile of its rank, which removes skew and outliers;
- "ramps": as several ramps between its quantiles, so that a linear model can bend along it.

A fourth view, "relevant", has only those of the ranks that decide the class.

Levels, flags and missing values become indicators. These are not standardised, so a ridge shrinks
a rare one more than a common one. Coordinates are (width, n) arrays, and 0 where a cell is missing.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from scipy.special import ndtri

from daskgmm._types import BoolArray, FloatArray, IntArray

View = Literal["standard", "ranks", "ramps", "relevant"]

_FARTHEST = 100.0  # standard deviations; a value beyond that says no more
_RANK_GRID = np.linspace(-4, 4, 49)  # the normal quantiles between which ranks are interpolated
_MOST_RAMPS_A_COLUMN = 9
_MOST_RAMPS = 400  # for all columns together, unless there are more columns
_RAMP_REACH = 2.0  # the outermost ramps start at this normal quantile
_RAMP_HEIGHT = 0.7
_MOST_INDICATORS = 400
# A class's variance of a rarer indicator is mostly noise, so only the linear models see it.
_COMMON_SHARE = 0.01
# So many values are computed at once, which keeps them in the processor's cache.
_CACHED_VALUES = 2**17
_FEWEST_PIECE_ROWS = 512


@dataclass(frozen=True)
class Curves:
    """The numeric columns that have more than two values."""

    columns: IntArray
    means: FloatArray
    sds: FloatArray
    knots: list[FloatArray]  # for each column, (2, m): some of its values, and their quantiles
    ramp_columns: IntArray  # for each ramp, a position among `columns`
    ramp_ends: FloatArray  # (2, ramps), as normal quantiles

    def standard(self, cells: FloatArray) -> FloatArray:
        scaled = (cells[self.columns] - self.means[:, None]) / self.sds[:, None]
        return _zero_if_missing(scaled.clip(-_FARTHEST, _FARTHEST, out=scaled))

    def ranks(self, cells: FloatArray) -> FloatArray:
        ranks = cells[self.columns]
        for own, knots in zip(ranks, self.knots, strict=True):
            own[:] = np.interp(own, *knots)
        return _zero_if_missing(ranks)

    def ramps(self, ranks: FloatArray) -> FloatArray:
        ramps, (low, high) = ranks[self.ramp_columns], self.ramp_ends[:, :, None]
        ramps -= low
        ramps *= _RAMP_HEIGHT / (high - low)
        return ramps.clip(0, _RAMP_HEIGHT, out=ramps)


@dataclass(frozen=True)
class Indicators:
    """Whether a cell has some value, less the share of the rows that do. The common come first."""

    columns: IntArray
    # (3, indicators): the ends of the range that counts, and the highest code that is known. A
    # higher one is a new level, which says nothing. All are NaN for whether a cell is missing.
    limits: FloatArray
    shares: FloatArray
    heights: FloatArray  # such that any two levels of a column are equally far apart
    n_common: int

    def __call__(self, cells: FloatArray, width: int) -> FloatArray:
        """The first `width` indicators."""
        if not width:
            return cells[:0]
        own, (low, high, highest) = cells[self.columns[:width]], self.limits[:, :width, None]
        found = ((own >= low) & (own <= high)) - self.shares[:width, None]
        found *= own <= highest
        of_missing = np.flatnonzero(np.isnan(low))
        found[of_missing] = np.isnan(own[of_missing]) - self.shares[of_missing, None]
        return np.multiply(found, self.heights[:width, None], out=found)


@dataclass(frozen=True)
class Coordinates:
    curves: Curves
    indicators: Indicators
    complete: BoolArray  # the columns in which the sample lacked no value
    relevant: IntArray = field(default_factory=lambda: np.empty(0, np.int64))  # among the ranks

    @classmethod
    def of(cls, values: FloatArray, weights: FloatArray, n_numeric: int) -> Coordinates:
        """From a sample of a model's rows, whose columns after the numeric ones are codes."""
        shares, is_missing = weights / weights.sum(), np.isnan(values)
        tallies = [
            _tally(column[~absent], shares[~absent])
            for column, absent in zip(values.T, is_missing.T, strict=True)
        ]
        curved = {i: tallies[i] for i in range(n_numeric) if len(tallies[i][0]) > 2}
        discrete = {i: tally for i, tally in enumerate(tallies) if i not in curved}
        # Columns that the same rows lack share one indicator.
        patterns = {own.tobytes(): i for i, own in enumerate(is_missing.T) if own.any()}
        missing = {i: shares @ is_missing[:, i] for i in patterns.values()}
        indicators = _indicators(discrete, missing, n_numeric)
        return cls(_curves(curved), indicators, np.asarray(~is_missing.any(axis=0)))

    def width(self, view: View) -> int:
        if view == "relevant":
            return len(self.relevant)
        if view == "ramps":
            return len(self.curves.ramp_columns) + len(self.indicators.columns)
        return len(self.curves.columns) + self.indicators.n_common

    def to_fields(self) -> dict[str, Any]:
        return vars(self) | {"curves": vars(self.curves), "indicators": vars(self.indicators)}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Coordinates:
        curves, indicators = Curves(**fields["curves"]), Indicators(**fields["indicators"])
        return cls(**{**fields, "curves": curves, "indicators": indicators})


class Points:
    """Some rows in each view, which is computed when it is first asked for."""

    def __init__(self, coordinates: Coordinates, values: FloatArray) -> None:
        self._curves, self._indicators = coordinates.curves, coordinates.indicators
        self.relevant = coordinates.relevant
        self._cells = np.ascontiguousarray(values.T, float)
        self._views: dict[View, FloatArray] = {}

    def __getitem__(self, view: View) -> FloatArray:
        if view not in self._views:
            self._views[view] = np.concatenate(self._parts(view))
        return self._views[view]

    def _parts(self, view: View) -> list[FloatArray]:
        if view == "relevant":
            return [self["ranks"][self.relevant]]
        if view == "ramps":
            every = self._indicators(self._cells, len(self._indicators.columns))
            return [self._curves.ramps(self._ranks), every]
        return [
            self._ranks if view == "ranks" else self._curves.standard(self._cells),
            self._common,
        ]

    @cached_property
    def _ranks(self) -> FloatArray:
        return self._curves.ranks(self._cells)

    @cached_property
    def _common(self) -> FloatArray:
        return self._indicators(self._cells, self._indicators.n_common)


def pieces(n_rows: int, width: int) -> list[slice]:
    """Runs of rows whose values, so many for each, fit in the processor's cache."""
    step = max(_CACHED_VALUES // width, _FEWEST_PIECE_ROWS)
    return [slice(start, start + step) for start in range(0, n_rows, step)]


Tally = tuple[FloatArray, FloatArray]  # a column's sorted values, and the share of each


def _tally(column: FloatArray, shares: FloatArray) -> Tally:
    levels, places = np.unique(column, return_inverse=True)
    return levels, np.bincount(places, shares).astype(float)


def _curves(tallies: Mapping[int, Tally]) -> Curves:
    n_ramps = int(np.clip(_MOST_RAMPS // max(len(tallies), 1), 1, _MOST_RAMPS_A_COLUMN))
    # The bends are spread evenly, so few ramps stay near the median and many reach the tails.
    bends = (
        np.linspace(-1, 1, n_ramps - 1) * _RAMP_REACH * (n_ramps - 2) / (_MOST_RAMPS_A_COLUMN - 2)
    )
    moments, knots, ramps = [], [], []
    for place, (levels, weights) in enumerate(tallies.values()):
        shares = weights / weights.sum()
        mean = shares @ levels
        moments.append((mean, np.sqrt(shares @ (levels - mean) ** 2)))
        quantiles = ndtri((shares.cumsum() - shares / 2).clip(1e-9, 1 - 1e-9))
        # The values on both sides of each grid point keep the jump at a value that many rows have.
        above = np.searchsorted(quantiles, _RANK_GRID)
        kept = _with_ends(np.append(above - 1, above), len(levels))
        knots.append(np.array([levels[kept], quantiles[kept]]))
        if len(levels) > n_ramps + 1:
            quantiles = quantiles[_with_ends(np.searchsorted(quantiles, bends), len(levels))]
        ends = np.unique(quantiles)
        ramps += [(place, low, high) for low, high in pairwise(ends)]
    means, sds = np.reshape(moments, (-1, 2)).T
    table = np.reshape(ramps, (-1, 3)).T
    columns = np.array(list(tallies), np.int64)
    return Curves(columns, means, sds, knots, table[0].astype(np.int64), table[1:])


def _with_ends(positions: IntArray, length: int) -> IntArray:
    return np.unique(np.append(positions, [0, length - 1]).clip(0, length - 1))


def _indicators(
    tallies: Mapping[int, Tally], missing: Mapping[int, float], n_numeric: int
) -> Indicators:
    """From the discrete columns, and the share of the rows that lack each incomplete column."""
    # Each entry has a column, three limits, a share and a height.
    found = [(column, np.nan, np.nan, np.nan, share, 1.0) for column, share in missing.items()]
    for column, (levels, weights) in tallies.items():
        shares = weights / weights.sum()
        if len(levels) == 2:
            highest = np.inf if column < n_numeric else levels[1]
            found.append((column, levels.mean(), highest, highest, shares[1], np.sqrt(2)))
        elif len(levels) > 2:
            pairs = zip(levels, shares, strict=True)
            found += [(column, level, level, levels[-1], share, 1.0) for level, share in pairs]
    table = np.reshape(found, (-1, 6))
    minorities = np.minimum(table[:, 4], 1 - table[:, 4]).round(9)  # rounding breaks no tie
    kept = np.argsort(-minorities, kind="stable")[:_MOST_INDICATORS]
    table, n_common = table[kept].T, int((minorities[kept] >= _COMMON_SHARE).sum())
    return Indicators(table[0].astype(np.int64), table[1:4], table[4], table[5], n_common)


def _zero_if_missing(cells: FloatArray) -> FloatArray:
    np.copyto(cells, 0.0, where=np.isnan(cells))
    return cells
