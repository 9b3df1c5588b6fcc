"""What a sweep adds to the log joint densities: log probabilities of levels, and given offsets.

A table has a row for each slot and a column for each component, so here a register's lanes are
components.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from daskgmm._kernels.compiled.compiler import block
from daskgmm._kernels.compiled.layout import TILE, Floats2, Integers2
from daskgmm._kernels.compiled.vectors import LANES, load_register, store, zero_register
from daskgmm._kernels.levels import NO_LOOKUP, Lookup
from daskgmm._types import FloatArray, IntArray


class Terms(NamedTuple):
    """A `Lookup`, with room for the work on b rows at a time."""

    codes: Floats2  # (n, c)
    offsets: Floats2  # (n, k), or no rows
    log_proba: Floats2  # (slots + 1, k or more)
    counts: Floats2  # the same shape, or no rows
    slots: Integers2  # (b, c)
    lanes: Floats2  # (b, LANES)

    def add_to_tile(self, start: int, count: int, joint: FloatArray) -> None:
        find_slots(self, start, count)
        add_terms(self, start, count, 0, joint)

    def count_tile(self, count: int, resp: FloatArray) -> None:
        """Add a tile's weighted responsibilities to the counts of its rows' levels."""
        _, _, _, counts, slots, lanes = self
        for first in range(0, len(resp) if len(counts) else 0, LANES):
            for j in range(first, min(first + LANES, len(resp))):
                for t in range(count):
                    lanes[t, j - first] = resp[j, t]
            for t in range(count):
                shares = load_register(lanes, t, 0)
                for i in range(slots.shape[1]):
                    slot = slots[t, i]
                    store(counts, slot, first, load_register(counts, slot, first) + shares)


class NoTerms(NamedTuple):
    """Takes the place of `Terms` in the plain sweeps of most fits, which then compile sooner."""

    def add_to_tile(self, start: int, count: int, joint: FloatArray) -> None:
        pass

    def count_tile(self, count: int, resp: FloatArray) -> None:
        pass


_NOTHING = np.empty((0, 0))
_EMPTY_TERMS = Terms(_NOTHING, _NOTHING, _NOTHING, _NOTHING, np.empty((0, 0), np.int64), _NOTHING)


def terms_of(lookup: Lookup, b: int = TILE) -> Terms:
    if lookup is NO_LOOKUP:
        return _EMPTY_TERMS
    codes, offsets = (np.require(a, float, ["C", "W"]) for a in (lookup.codes, lookup.offsets))
    room = np.empty((b, codes.shape[1]), np.int64), np.zeros((b, LANES))
    return Terms(codes, offsets, *lookup.tables, *room)


@block
def find_slots(terms: Terms, start: int, count: int) -> None:
    """Fill `slots` for the rows from `start` on. A missing value has the last slot."""
    last = len(terms.log_proba) - 1
    for i in range(terms.codes.shape[1]):
        for t in range(count):
            code = terms.codes[start + t, i]
            terms.slots[t, i] = int(code) if 0 <= code < last else last


@block
def add_table_rows(
    table: FloatArray, slots: IntArray, lanes: FloatArray, first: int, joint: FloatArray
) -> None:
    """joint[j, t] += Σ table[slots[t], first + j]. A negative slot ends a row's list."""
    for group in range(0, len(joint), LANES):
        for t in range(len(slots)):
            total = zero_register(table)
            for i in range(slots.shape[1]):
                if slots[t, i] < 0:
                    break
                total += load_register(table, slots[t, i], first + group)
            store(lanes, t, 0, total)
        for j in range(group, min(group + LANES, len(joint))):
            for t in range(len(slots)):
                joint[j, t] += lanes[t, j - group]


@block
def add_terms(terms: Terms, start: int, count: int, first: int, joint: FloatArray) -> None:
    """Add the terms of the rows from `start` on, for the components from `first` on."""
    if terms.codes.shape[1]:
        add_table_rows(terms.log_proba, terms.slots[:count], terms.lanes, first, joint)
    for t in range(count if len(terms.offsets) else 0):
        for j in range(len(joint)):
            joint[j, t] += terms.offsets[start + t, first + j]
