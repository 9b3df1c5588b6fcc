"""The query that describes any columns by cluster, in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from daskgmm._encoding.levels import MAX_LEVELS, Factorized, Levels
from daskgmm._summaries.queries import Position, collect
from daskgmm._summaries.ranks import Ranks, RankScores
from daskgmm._types import FloatArray, Groups, InputError, IntArray, Rows, RowsWithColumns

# More ranks and levels are more exact, and make larger results. All clusters share these budgets.
_ALL_RANKS, _FEWEST_RANKS, _MOST_RANKS = 2**21, 2**7, 2**12
_ALL_LEVELS = 2**17  # of one column

_NUMBERS = "floating", "integer", "mixed-integer-float", "decimal"  # as pandas infers them
_MICROSECOND = np.timedelta64(1, "us")  # floats count them exactly for centuries


@dataclass(frozen=True)
class Quantities:
    """A tally of numbers, or of times as microseconds from an origin."""

    ranks: Ranks
    total: float  # Σ w x
    origin: pd.Timestamp | pd.Timedelta | None

    @classmethod
    def join(cls, parts: Sequence[Quantities], limit: int) -> Quantities:
        ranks = Ranks.join([part.ranks for part in parts], limit)
        return cls(ranks, sum(part.total for part in parts), parts[0].origin)

    @property
    def weight(self) -> float:
        return float(self.ranks.weights.sum())

    @property
    def median(self) -> Any:
        return self._in_own_type(self.ranks.median())

    @property
    def mean(self) -> Any:
        return self._in_own_type(self.total / self.weight)

    def _in_own_type(self, value: float) -> Any:
        return value if self.origin is None else self.origin + round(value) * _MICROSECOND


Tally = Quantities | Levels


@dataclass(frozen=True)
class Segment:
    """Some rows, such as a cluster's."""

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
        labels = pd.Series(self.clusters(rows))
        members = labels.groupby(labels).indices
        weights = {j: None if rows.weights is None else rows.weights[i] for j, i in members.items()}
        tallies: dict[int, dict[int, Tally]] = {j: {} for j in members}
        for place, column in enumerate(rows.columns):
            values, origin = self._read(place, column)
            for j, own in members.items():
                if (tally := self._tally(values, origin, own, weights[j])).weight:
                    tallies[j][place] = tally
        sizes = rows.explicit_weights()
        return {int(j): Segment(float(sizes[own].sum()), tallies[j]) for j, own in members.items()}

    def merge(self, results: Sequence[Mapping[int, Segment]]) -> dict[int, Segment]:
        return {j: self.join(parts) for j, parts in collect(results).items()}

    def join(self, parts: Sequence[Segment], n_clusters: int = 1) -> Segment:
        """Of disjoint rows, with as much detail as so many clusters have."""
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
    def _n_ranks(self) -> int:
        return min(max(_ALL_RANKS // (self.k * len(self.names)), _FEWEST_RANKS), _MOST_RANKS)

    @property
    def _n_levels(self) -> int:
        return max(_ALL_LEVELS // self.k, MAX_LEVELS)

    def _read(self, place: int, column: pd.Series) -> tuple[FloatArray | Factorized, Any]:
        """A block's column as levels, or as floats and their origin."""
        kind = "category" if place in self.categorical else pd.api.types.infer_dtype(column)
        if kind in _NUMBERS:
            return column.to_numpy(float, na_value=np.nan), None
        if kind != "category" and (times := _as_times(column, kind)) is not None:
            is_date = isinstance(times, pd.DatetimeIndex)
            origin = (
                pd.Timestamp(0, unit="us", tz=times.tz)
                if is_date
                else pd.Timedelta(0 * _MICROSECOND)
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
        rows = Rows(values[own, None], weights, True).column(0)
        with np.errstate(invalid="ignore", over="ignore"):  # a column that is not fitted may hold ∞
            total = float((rows.values[:, 0] * rows.explicit_weights()).sum())
        return Quantities(RankScores(_first, self._n_ranks)(rows), total, origin)


def _first(rows: Rows) -> FloatArray:
    return rows.values[:, 0]


def _as_times(column: pd.Series, kind: str) -> pd.DatetimeIndex | pd.TimedeltaIndex | None:
    if column.dtype.kind == "m" or kind == "timedelta":
        return pd.TimedeltaIndex(column)
    if kind == "datetime":  # objects, each of which may have its own zone
        return pd.DatetimeIndex(pd.to_datetime(column, utc=bool(column.dropna().iloc[0].tzinfo)))
    return pd.DatetimeIndex(column) if column.dtype.kind == "M" or kind == "date" else None
