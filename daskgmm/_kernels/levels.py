"""Categorical columns in a sweep: look up each level's log probability, and count the levels.

Tables have a row for each slot and a column for each component, so a register's lanes are
components.
"""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from daskgmm._kernels.compiler import block, inlined
from daskgmm._kernels.layout import TILE, Floats2, Integers2, pitch_of
from daskgmm._kernels.vectors import LANES, load_register, store, zero_register
from daskgmm._types import FloatArray, IntArray


class LevelTables(NamedTuple):
    """Each has a last row for holes, and is padded to whole registers."""

    log_proba: Floats2  # (slots + 1, pitch)
    counts: Floats2  # (slots + 1, pitch): gets Σ w r
    slots: Integers2  # (TILE, c): room for those of a tile's rows
    lanes: Floats2  # (TILE, LANES): room for some components of a tile's rows


class Lookup(NamedTuple):
    """The categorical columns of some rows."""

    codes: FloatArray  # (n, c): slots, or NaN
    tables: LevelTables

    @classmethod
    def of(cls, codes: FloatArray, log_proba: FloatArray, counted: bool) -> Lookup:
        """`log_proba` comes from `padded`."""
        counts = np.zeros((len(log_proba) if counted else 0, log_proba.shape[1]))
        room = np.empty((TILE, codes.shape[1]), np.int64), np.empty((TILE, LANES))
        return cls(codes, LevelTables(log_proba, counts, *room))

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
    table = np.zeros((n_slots + 1, pitch_of(k)))
    table[:-1, :k] = log_proba.T
    return table


NO_LOOKUP = Lookup.of(np.empty((0, 0)), np.empty((0, 0)), counted=False)


@inlined
def find_slots(codes: FloatArray, row: int, tables: LevelTables, t: int) -> None:
    """Those of one row, which is at t in its tile."""
    hole = len(tables.log_proba) - 1
    for i in range(codes.shape[1]):
        code = codes[row, i]
        tables.slots[t, i] = int(code) if 0 <= code < hole else hole


@block
def add_log_proba(tables: LevelTables, count: int, joint: FloatArray) -> None:
    log_proba, _, slots, lanes = tables
    for first in range(0, log_proba.shape[1], LANES):
        for t in range(count):
            total = zero_register()
            for i in range(slots.shape[1]):
                total += load_register(log_proba, slots[t, i], first)
            store(lanes, t, 0, total)
        for j in range(first, min(first + LANES, len(joint))):
            for t in range(count):
                joint[j, t] += lanes[t, j - first]


@block
def count_levels(tables: LevelTables, count: int, resp: FloatArray) -> None:
    _, counts, slots, lanes = tables
    for first in range(0, counts.shape[1] if len(counts) else 0, LANES):
        for j in range(first, min(first + LANES, len(resp))):
            for t in range(count):
                lanes[t, j - first] = resp[j, t]
        for t in range(count):
            shares = load_register(lanes, t, 0)
            for i in range(slots.shape[1]):
                store(
                    counts, slots[t, i], first, load_register(counts, slots[t, i], first) + shares
                )
