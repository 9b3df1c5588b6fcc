"""The query that describes any columns by cluster, in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from daskgmm._encoding.levels import MAX_LEVELS, Factorized, Levels
from daskgmm._summaries.queries import Position, collect
from daskgmm._types import NOISE, FloatArray, Groups, InputError, IntArray, Rows, RowsWithColumns

# Keeping more distinct values is more exact, and takes more memory. All clusters and columns share
# this budget.
_ALL_VALUES = 2**21
# A tally is exact for at most this many distinct numbers.
_MOST_RANKS = 2**12
# Any tally may keep this many. A block with too many to be exact keeps no more, since the errors of
# blocks average out, and small tallies are quick to join.
_FEWEST_RANKS = 2**8

# The kinds of numbers, as pandas infers them.
_NUMBERS = "floating", "integer", "mixed-integer-float", "decimal"


@dataclass(frozen=True)
class Quantities:
    """A tally of numbers, or of times as microseconds, which floats count exactly for centuries."""

    values: FloatArray  # ascending
    weights: FloatArray  # that each value stands for
    total: float  # Σ w x
    origin: pd.Timestamp | pd.Timedelta | None  # of times

    @classmethod
    def of(
        cls, values: FloatArray, weights: FloatArray | None, origin: Any, limit: int
    ) -> Quantities:
        """Of one block. It is exact for up to `limit` distinct values, and skips missing ones."""
        values, weights = _ascending(values, weights)
        total = float((values if weights is None else values * weights).sum())
        return cls(*_thinned(values, weights, limit, _FEWEST_RANKS), total, origin)

    @classmethod
    def join(cls, parts: Sequence[Quantities], limit: int) -> Quantities:
        values = np.concatenate([part.values for part in parts])
        weights = np.concatenate([part.weights for part in parts])
        total = sum(part.total for part in parts)
        return cls(*_thinned(*_ascending(values, weights), limit, limit), total, parts[0].origin)

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def weight(self) -> float:
        return float(self.weights.sum())

    @cached_property
    def median(self) -> Any:
        """It lies midway between two values if half of the weight is on each side."""
        shares = self._shares_below[1:].astype(np.float32)  # This rounds off the sums' errors.
        low, high = np.count_nonzero(shares < 0.5), np.count_nonzero(shares <= 0.5)
        return self._in_own_type((self.values.item(low) + self.values.item(high)) / 2)

    @property
    def mean(self) -> Any:
        return self._in_own_type(self.total / self.weight)

    def dominance(self, other: Quantities) -> float:
        """Cliff's delta, P(x > y) - P(x < y), for x from these values and y from the others."""
        below = other._shares_below[other.values.searchsorted(self.values, "left")]
        above = 1 - other._shares_below[other.values.searchsorted(self.values, "right")]
        return float((below - above) @ self.weights) / self.weight

    @cached_property
    def _shares_below(self) -> FloatArray:
        """For each value, the share of the weight before it. A last entry is 1."""
        cumulative = np.concatenate([[0.0], self.weights.cumsum()])
        return cumulative / cumulative[-1]

    def _in_own_type(self, value: float) -> Any:
        return value if self.origin is None else self.origin + np.timedelta64(round(value), "us")


Tally = Quantities | Levels


@dataclass(frozen=True)
class Segment:
    """The tallies of some rows, such as those of one cluster."""

    weight: float
    tallies: Mapping[int, Tally]  # by column, if it has any value here


@dataclass(frozen=True)
class Profiles:
    """The query. It gives a `Segment` for each cluster that has rows."""

    clusters: Callable[[Rows], IntArray]
    k: int
    names: Sequence[Hashable]
    categorical: Collection[int]  # columns whose numbers are codes

    @property
    def size(self) -> int:
        return 2 * self.k * len(self.names) * self._n_ranks

    def map(self, groups: Groups, position: Position) -> dict[int, Segment]:
        if not groups:
            return {}
        rows = groups[None]
        assert isinstance(rows, RowsWithColumns)
        order, members = _grouped(self.clusters(rows))
        weights = {
            j: None if rows.weights is None else rows.weights[order[at]] for j, at in members
        }
        tallies: dict[int, dict[int, Tally]] = {j: {} for j in weights}
        for place, column in enumerate(rows.columns):
            values, origin = self._read(place, column)
            # A column that was not fitted may hold infinities.
            with np.errstate(invalid="ignore", over="ignore"):
                for j, at in members:
                    if len(tally := self._tally(values, origin, order[at], weights[j])):
                        tallies[j][place] = tally
        sizes = rows.explicit_weights()[order]
        return {j: Segment(float(sizes[at].sum()), tallies[j]) for j, at in members}

    def merge(self, results: Sequence[Mapping[int, Segment]]) -> dict[int, Segment]:
        return {j: self.join(parts) for j, parts in collect(results).items()}

    def join(self, parts: Sequence[Segment], n_clusters: int = 1) -> Segment:
        """Join segments that share no rows, and keep as much detail as `n_clusters` would."""
        tallies: dict[int, Tally] = {}
        columns: dict[int, list[Any]] = collect([part.tallies for part in parts])
        for place, own in columns.items():
            if len({(type(each), type(getattr(each, "origin", None))) for each in own}) > 1:
                raise InputError(
                    f"Column {self.names[place]!r} mixes numbers, times or text. Convert it to one "
                    "type, as with astype(str), or leave it out with `columns=`."
                )
            if isinstance(own[0], Levels):
                tallies[place] = Levels.join(own).commonest(n_clusters * self._n_levels)
            else:
                tallies[place] = Quantities.join(own, n_clusters * self._n_ranks)
        return Segment(sum(part.weight for part in parts), tallies)

    @property
    def _budget(self) -> int:
        """For one column in one cluster."""
        return _ALL_VALUES // (self.k * len(self.names))

    @cached_property
    def _n_ranks(self) -> int:
        return min(max(self._budget, _FEWEST_RANKS), _MOST_RANKS)

    @property
    def _n_levels(self) -> int:
        return max(self._budget, MAX_LEVELS)

    def _read(self, place: int, column: pd.Series) -> tuple[FloatArray | Factorized, Any]:
        """A block's column as levels, or as floats and their origin."""
        kind = "category" if place in self.categorical else pd.api.types.infer_dtype(column)
        if kind in _NUMBERS:
            with np.errstate(invalid="ignore"):  # Converting a signalling NaN would warn.
                return column.to_numpy(float, na_value=np.nan), None
        if kind != "category" and (times := _as_times(column, kind)) is not None:
            is_date = isinstance(times, pd.DatetimeIndex)
            origin = (
                pd.Timestamp(0, unit="us", tz=times.tz)
                if is_date
                else pd.Timedelta(0).as_unit("us")
            )
            return (times.as_unit("us").asi8 + np.where(times.isna(), np.nan, 0.0)), origin
        if kind != "complex":
            with suppress(InputError, NotImplementedError):
                return Factorized.of(column, self.names[place]), None
        text = column.astype(object).map(str, na_action="ignore")  # of lists and their like
        return Factorized.of(text, self.names[place]), None

    def _tally(
        self,
        values: FloatArray | Factorized,
        origin: Any,
        own: IntArray,
        weights: FloatArray | None,
    ) -> Tally:
        if isinstance(values, Factorized):
            levels = Factorized(values.positions[own], values.labels).tally(weights)
            return levels.commonest(self._n_levels)
        return Quantities.of(values[own], weights, origin, self._n_ranks)


def _ascending(
    values: FloatArray, weights: FloatArray | None
) -> tuple[FloatArray, FloatArray | None]:
    """The values that are not missing, in ascending order, and their weights."""
    if weights is None:
        values = np.sort(values)
    else:
        order = values.argsort()
        values, weights = values[order], weights[order]
    present = slice(values.searchsorted(np.nan))  # NaN is sorted last.
    return values[present], None if weights is None else weights[present]


def _thinned(
    values: FloatArray, weights: FloatArray | None, limit: int, size: int
) -> tuple[FloatArray, FloatArray]:
    """Up to `limit` distinct ascending values with their weights, or `size` evenly spaced ranks."""
    if len(values) <= size:
        return values, np.ones(len(values)) if weights is None else weights
    is_first = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_first[1:])
    if np.count_nonzero(is_first) <= limit:
        (firsts,) = is_first.nonzero()
        own = np.ones(len(values)) if weights is None else weights
        return values[firsts], np.add.reduceat(own, firsts)
    step = (len(values) if weights is None else weights.sum()) / size
    middles = (np.arange(size) + 0.5) * step
    kept = middles.astype(int) if weights is None else weights.cumsum().searchsorted(middles)
    return values[kept], np.full(size, step)


def _grouped(labels: IntArray) -> tuple[IntArray, list[tuple[int, slice]]]:
    """An order of the rows by label, and each label that occurs with its part of that order."""
    shifted = labels - NOISE
    # NumPy sorts small integers in linear time.
    order = shifted.astype(np.min_scalar_type(shifted.max())).argsort(kind="stable")
    bounds = pairwise([0, *np.bincount(shifted).cumsum().tolist()])
    return order, [(j, slice(a, b)) for j, (a, b) in enumerate(bounds, NOISE) if b > a]


def _as_times(column: pd.Series, kind: str) -> pd.DatetimeIndex | pd.TimedeltaIndex | None:
    if column.dtype.kind == "m" or kind == "timedelta":
        return pd.TimedeltaIndex(column)
    if kind == "datetime":  # objects, each of which may have its own zone
        return pd.DatetimeIndex(pd.to_datetime(column, utc=bool(column.dropna().iloc[0].tzinfo)))
    return pd.DatetimeIndex(column) if column.dtype.kind == "M" or kind == "date" else None
