"""The levels of all coded columns, side by side in one table.

Each column has a slot for each of its levels, and a last one for everything else: a level that was
pooled or never seen, or a negative value in a log-scaled column. A code is the number of a slot.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from daskgmm._encoding.levels import Levels
from daskgmm._types import PIECE_VALUES, BoolArray, FloatArray, IntArray

# The log probability of a negative value in a log-scaled column. It is finite and the same in every
# cluster, so the row scores far below all others and is assigned by its other columns.
_IMPOSSIBLE = -1000.0


class CodedColumn(NamedTuple):
    name: Hashable
    levels: Levels
    slots: slice  # those of its levels, without its last slot
    is_log_scaled: bool  # then its levels say whether the value is 0
    is_implied: bool  # by another column, so that its levels are counted but are no evidence


@dataclass(frozen=True, eq=False)
class Slots:
    """Tables of clusters have the shape (k, slots)."""

    columns: Sequence[CodedColumn]

    @cached_property
    def starts(self) -> IntArray:
        """Each column's first slot, and then the number of slots."""
        return np.array([0, *(column.slots.stop + 1 for column in self.columns)])

    @cached_property
    def shares(self) -> FloatArray:
        """(slots,): each level's share among the rows that have a listed level."""
        weights = np.zeros(self.starts[-1])
        for column in self.columns:
            weights[column.slots] = column.levels.weights
        return self.normalized(weights[None])[0]

    @cached_property
    def listed(self) -> BoolArray:
        """(slots,): the levels that clusters tell apart. Any other says nothing about them."""
        return self.shares > 0

    @cached_property
    def informative(self) -> BoolArray:
        """(slots,): the listed levels that count as evidence of a row's cluster."""
        return self.listed & ~np.repeat([each.is_implied for each in self.columns], self._widths)

    @cached_property
    def lifts(self) -> FloatArray:
        """(slots + 1,): added to a level's log probability when rows are judged as outliers.

        With it, no fitted level makes a row more unusual than a level that was never seen.
        """
        least = [np.append(column.levels.least_shares, 0.0) for column in self.columns]
        ratios = np.concatenate(least) / np.where(self.informative, self.shares, np.inf)
        return np.append(np.log(np.maximum(ratios, 1)), 0.0)

    def of(self, codes: FloatArray) -> IntArray:
        """The codes as integers. A missing one gets an extra slot after all others."""
        return np.where(np.isnan(codes), self.starts[-1], codes).astype(np.int64)

    def indicators(self, codes: FloatArray) -> csr_array:
        """(n, slots): a 1 for each level that each of (n, c) rows has."""
        present = ~np.isnan(codes)
        starts = np.append(0, present.sum(axis=1).cumsum())
        entries = np.ones(starts[-1]), codes[present].astype(np.int64), starts
        return csr_array(entries, shape=(len(codes), self.starts[-1]))

    def counts(self, codes: FloatArray, resp: FloatArray | csr_array) -> FloatArray:
        """(k, slots): how much of each cluster's (k, n) weight has each level."""
        n, n_slots = len(codes), self.starts[-1]
        if isinstance(resp, csr_array):
            return (resp @ self.indicators(codes)).toarray()
        if 8 * n * n_slots > PIECE_VALUES:
            return resp @ self.indicators(codes)
        dense = np.zeros((n, n_slots + 1))  # for a few rows, this is much quicker to build
        dense[np.arange(n)[:, None], self.of(codes)] = 1.0
        return resp @ dense[:, :-1]

    def totals(self, table: FloatArray) -> FloatArray:
        """In each slot, the sum over the slots of its column."""
        return np.add.reduceat(table, self.starts[:-1], axis=1).repeat(self._widths, axis=1)

    def normalized(self, odds: FloatArray) -> FloatArray:
        return odds / self.totals(odds)

    def expected(self, counts: FloatArray) -> FloatArray:
        """The counts that clusters of these sizes would have if all had the same levels."""
        return self.totals(counts * self.listed) * self.shares

    def log_proba(self, proba: FloatArray) -> FloatArray:
        """What a value in each slot adds to a row's log density."""
        with np.errstate(divide="ignore"):
            return np.log(np.where(self.informative, proba, 1.0)) + self._log_factors

    def moved(self, table: FloatArray, earlier: Slots, new: FloatArray | float) -> FloatArray:
        """A table of earlier slots in these, with `new` for the levels that it lacks."""
        moved = np.zeros((len(table), len(self.shares)))
        for column, old in zip(self.columns, earlier.columns, strict=True):
            moved[:, column.slots] = table[:, old.slots.start + old.levels.find(column.levels.keys)]
        return np.where(moved > 0, moved, new) * self.listed

    @cached_property
    def _log_factors(self) -> FloatArray:
        """(slots,): the log probability of having a listed level, or of having none."""
        levels = [column.levels for column in self.columns]
        listed = np.repeat([1 - own.pooled / own.weight for own in levels], self._widths)
        unseen = np.repeat([own.unseen_proba for own in levels], self._widths)
        factors = np.log(np.where(self.listed, listed, unseen))
        factors[[each.slots.stop for each in self.columns if each.is_log_scaled]] = _IMPOSSIBLE
        return factors

    @cached_property
    def _widths(self) -> IntArray:
        return np.diff(self.starts)
