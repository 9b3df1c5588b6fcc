"""Rows sorted by group, so that each group's mixture meets only its own rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskgmm._encoding.encoding import Encoding
from daskgmm._encoding.keys import scrambled
from daskgmm._types import BoolArray, FloatArray, IntArray, Rows


@dataclass(frozen=True)
class ColumnMoments:
    """Each group's numeric columns, over the values that it has. The arrays are (G, d)."""

    weights: FloatArray
    means: FloatArray
    variances: FloatArray


@dataclass(frozen=True)
class GroupedRows:
    """n rows of G groups. A *run* is the rows of one group that lack the same numeric columns."""

    n_groups: int
    places: IntArray  # (n,): where each row was before it was sorted
    groups: IntArray  # (n,), ascending
    numbers: FloatArray  # (d, n), with 0 for a missing value
    absent: BoolArray | None  # (d, n), or None if no number is missing
    slots: IntArray  # (c, n): the levels of the coded columns; a missing one has an extra slot
    weights: FloatArray  # (n,)

    @classmethod
    def of(cls, rows: Rows, groups: IntArray, n_groups: int, encoding: Encoding) -> GroupedRows:
        """From a model's rows in any order, and the group of each."""
        d, ranks, absent = encoding.n_numeric, groups, None
        if rows.has_missing and (missing := np.isnan(rows.values[:, :d])).any():
            absent = missing.T
            patterns = np.packbits(missing, axis=1).copy().view(f"V{-(-d // 8)}").ravel()
            found, kinds = np.unique(patterns, return_inverse=True)
            ranks = groups * len(found) + kinds
        places = stable_order(ranks)
        columns = np.empty(rows.values.shape[::-1])
        for column, source in zip(columns, rows.values.T, strict=True):
            column[:] = source[places]
        if absent is not None:
            absent = absent[:, places]
            columns[:d][absent] = 0.0
        slots = np.where(np.isnan(columns[d:]), encoding.starts[-1], columns[d:]).astype(np.int64)
        weights = np.ones(len(rows)) if rows.weights is None else rows.weights[places]
        return cls(n_groups, places, groups[places], columns[:d], absent, slots, weights)

    @classmethod
    def side_by_side(cls, parts: Sequence[GroupedRows]) -> GroupedRows:
        """Parts of the same rows as one batch, in which each part's groups have new numbers."""
        first = parts[0]

        def joined(name: str) -> np.ndarray:
            return np.concatenate([getattr(part, name) for part in parts], axis=-1)

        return cls(
            len(parts) * first.n_groups,
            joined("places"),
            np.concatenate([part.groups + i * first.n_groups for i, part in enumerate(parts)]),
            joined("numbers"),
            None if first.absent is None else joined("absent"),
            joined("slots"),
            joined("weights"),
        )

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, own: slice) -> GroupedRows:
        return GroupedRows(
            self.n_groups,
            self.places[own],
            self.groups[own],
            self.numbers[:, own].copy(),
            None if self.absent is None else self.absent[:, own],
            self.slots[:, own].copy(),
            self.weights[own],
        )

    def where(self, kept: BoolArray) -> GroupedRows:
        """Some of the rows. The groups keep their numbers, so some may be left without rows."""
        return GroupedRows(
            self.n_groups,
            self.places[kept],
            self.groups[kept],
            self.numbers.compress(kept, axis=1),
            None if self.absent is None else self.absent[:, kept],
            self.slots.compress(kept, axis=1),
            self.weights[kept],
        )

    def of_groups(self, chosen: BoolArray) -> GroupedRows:
        """The rows of some groups, which are numbered from 0 again."""
        if chosen.all():
            return self
        rows = self.where(chosen[self.groups])
        return replace(rows, n_groups=int(chosen.sum()), groups=chosen.cumsum()[rows.groups] - 1)

    def between(self, first: int, stop: int) -> GroupedRows:
        """The rows of a range of groups, which are numbered from 0 again."""
        rows = self[self.bounds[first] : self.bounds[stop]]
        return replace(rows, n_groups=stop - first, groups=rows.groups - first)

    def unsorted(self, values: np.ndarray) -> np.ndarray:
        """Values with a last axis of all rows, in the order that the rows came in."""
        return values.take(self._positions, axis=-1)

    @cached_property
    def _positions(self) -> IntArray:
        """(n,): the inverse of `places`. To gather by it is faster than to scatter."""
        positions = np.empty_like(self.places)
        positions[self.places] = np.arange(len(self))
        return positions

    @cached_property
    def run_bounds(self) -> IntArray:
        """(R + 1,): the first row of each run, and then n."""
        changes = self.groups[1:] != self.groups[:-1]
        if self.absent is not None:
            changes |= (self.absent[:, 1:] != self.absent[:, :-1]).any(axis=0)
        return np.flatnonzero(np.r_[True, changes, True]) if len(self) else np.zeros(1, np.int64)

    @cached_property
    def bounds(self) -> IntArray:
        """(G + 1,): the first row of each group, and then n."""
        return np.searchsorted(self.groups, np.arange(self.n_groups + 1))

    @property
    def turns(self) -> IntArray:
        """(n,): each row's position within its group."""
        return np.arange(len(self)) - self.bounds[self.groups]

    @cached_property
    def sizes(self) -> FloatArray:
        """(G,): the weight of each group."""
        return self.reduce(np.add, self.weights)

    @cached_property
    def columns(self) -> ColumnMoments:
        weights = self.weights if self.absent is None else self.weights * ~self.absent
        totals = np.broadcast_to(self.reduce(np.add, weights), (len(self.numbers), self.n_groups))
        divisors = np.where(totals > 0, totals, 1.0)
        means = self.reduce(np.add, weights * self.numbers) / divisors
        squares = weights * (self.numbers - means.repeat(np.diff(self.bounds), axis=1)) ** 2
        return ColumnMoments(totals.T, means.T, (self.reduce(np.add, squares) / divisors).T)

    def log_jacobian(self, encoding: Encoding) -> FloatArray:
        """(n,): the density of a log-scaled value x is that of log x, divided by x."""
        return -self.numbers[[encoding.number_column[i] for i in encoding.log_scaled]].sum(axis=0)

    def reduce(self, operation: np.ufunc, values: np.ndarray) -> FloatArray:
        """Reduce a last axis of rows to one of groups. A group without rows gets 0."""
        filled = np.diff(self.bounds) > 0
        reduced = np.zeros((*values.shape[:-1], self.n_groups))
        reduced[..., filled] = operation.reduceat(values, self.bounds[:-1][filled], axis=-1)
        return reduced

    def count_distinct(self, limit: int) -> IntArray:
        """(G,): how many different rows each group has, up to `limit`."""
        prints = np.zeros(len(self), np.uint64)
        for column in (*self.numbers, *self.slots):
            prints = scrambled(prints ^ column.view(np.uint64))
        left, counts = (prints >> 12).astype(float), np.zeros(self.n_groups, np.int64)
        for _ in range(limit):
            least = self.reduce(np.minimum, left)
            counts += (least < np.inf) & (self.sizes > 0)
            left[left == least[self.groups]] = np.inf
        return counts

    def uniforms(self, seeds: IntArray) -> FloatArray:
        """(n,) random numbers in [0, 1), which depend on a row's group alone, given (G,) seeds."""
        bits = scrambled(scrambled(seeds.view(np.uint64))[self.groups] + self.turns.view(np.uint64))
        return (bits >> 11) * 2.0**-53


def stable_order(ranks: IntArray) -> IntArray:
    """A stable argsort. To sort each rank with its position attached is several times faster."""
    bits = len(ranks).bit_length()
    if int(ranks.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(ranks, kind="stable")
    tagged = (ranks << bits) | np.arange(len(ranks))
    tagged.sort()
    return tagged & ((1 << bits) - 1)
