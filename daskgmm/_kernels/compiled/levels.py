"""Categorical columns in a sweep: look up each level's log probability, and count the levels.

Tables have a row for each slot and a column for each component, so a register's lanes are
components.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from daskgmm._kernels.compiled.compiler import block, inlined
from daskgmm._kernels.compiled.layout import TILE, Floats2, Integers2
from daskgmm._kernels.compiled.vectors import LANES, load_register, store, zero_register
from daskgmm._types import FloatArray


class LevelTables(NamedTuple):
    """Each has a last row for holes, and is padded to whole registers."""

    log_proba: Floats2  # (slots + 1, pitch)
    counts: Floats2  # (slots + 1, pitch): gets Σ w r
    slots: Integers2  # (TILE, c): room for those of a tile's rows
    lanes: Floats2  # (TILE, LANES): room for some components of a tile's rows


NO_CODES = np.empty((0, 0))


def level_tables(log_proba: FloatArray, counts: FloatArray, n_columns: int) -> LevelTables:
    room = np.empty((TILE, n_columns), np.int64), np.empty((TILE, LANES))
    return LevelTables(log_proba, counts, *room)


NO_LEVELS = NO_CODES, level_tables(NO_CODES, NO_CODES, 0)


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
    for first in range(0, len(joint) if len(log_proba) else 0, LANES):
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
    for first in range(0, len(resp) if len(counts) else 0, LANES):
        for j in range(first, min(first + LANES, len(resp))):
            for t in range(count):
                lanes[t, j - first] = resp[j, t]
        for t in range(count):
            shares = load_register(lanes, t, 0)
            for i in range(slots.shape[1]):
                store(
                    counts, slots[t, i], first, load_register(counts, slots[t, i], first) + shares
                )
