"""Categorical columns in an E-step: look up each level's log probability, and count the levels."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from daskgmm._kernels.vectors import LANES
from daskgmm._types import FloatArray, IntArray


class LevelTables(NamedTuple):
    """Each has a row for each slot and a last one for missing values.

    There is a column for each component, and further columns that fill the last register.
    """

    log_proba: FloatArray
    counts: FloatArray  # receives Σ w r; it has no rows if no counts are wanted


class Lookup(NamedTuple):
    """The categorical columns of some rows."""

    codes: FloatArray  # (n, c): slots, or NaN
    tables: LevelTables

    @classmethod
    def of(cls, codes: FloatArray, log_proba: FloatArray, counted: bool) -> Lookup:
        """`log_proba` comes from `padded`."""
        counts = np.zeros((len(log_proba) if counted else 0, log_proba.shape[1]))
        return cls(codes, LevelTables(log_proba, counts))

    # The same in NumPy, for an E-step that is no sweep.

    def only(self, rows: IntArray) -> Lookup:
        return self if self is NO_LOOKUP else Lookup(self.codes[rows], self.tables)

    def slots(self) -> IntArray:
        """(n, c)"""
        return as_slots(self.codes, hole=len(self.tables.log_proba) - 1)

    def log_probs(self, k: int) -> FloatArray:
        """(n, k)"""
        return reduce(np.add, (self.tables.log_proba[own, :k] for own in self.slots().T))

    def add_counts(self, rows: IntArray, resp: csr_array) -> None:
        """Add some rows to the counts, if any are wanted, given their weighted responsibilities."""
        if len(counts := self.tables.counts):
            counts[:, : resp.shape[0]] += count_slots(self.only(rows).slots(), resp, len(counts)).T


def as_slots(codes: FloatArray, hole: int) -> IntArray:
    return np.where(np.isnan(codes), hole, codes).astype(np.int64)


def count_slots(slots: IntArray, resp: csr_array, n_slots: int) -> FloatArray:
    """(k, slots), from (n, c) slots and (k, n) weighted responsibilities."""
    n, c = slots.shape
    indicators = csr_array((np.ones(n * c), slots.ravel(), np.arange(n + 1) * c), (n, n_slots))
    return (resp @ indicators).toarray()


def padded(log_proba: FloatArray) -> FloatArray:
    """(k, slots) log probabilities as a table."""
    k, n_slots = log_proba.shape
    table = np.zeros((n_slots + 1, k + -k % LANES))
    table[:-1, :k] = log_proba.T
    return table


NO_LOOKUP = Lookup.of(np.empty((0, 0)), np.empty((0, 0)), counted=False)
