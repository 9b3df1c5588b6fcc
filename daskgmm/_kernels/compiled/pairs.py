"""Lists of (component, row) pairs, in which the pairs of a component stand together.

`rows` holds a batch in C order. A diagonal pair takes its features a register at a time. The pairs
of a dense component are gathered into a tile, for the blocks that a plain sweep uses.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from daskgmm._kernels.compiled.bits import NOT_NEGATIVE
from daskgmm._kernels.compiled.compiler import block, inlined
from daskgmm._kernels.compiled.layout import TILE, Components, Floats2, Integers1, Singles2, Sums
from daskgmm._kernels.compiled.vectors import (
    LANES,
    Vector,
    load_register,
    store,
    total,
    transpose_four,
    where_less,
    width_for,
    zero_register,
)
from daskgmm._types import FloatArray, IntArray

ROW_BITS = 16  # a pair is one integer, with the row in its lowest bits
GROUP = 8  # components are bounded so many at a time, so that their bounds stay in the cache

# Rows of `Batch.marks`.
NORM = 0  # the squared norm of the rounded row, from which rounding errors are bounded
FLOOR = 1  # the least bound with which a component can still matter to the row
GUESS = 2  # the component that is evaluated first
ESTIMATE = 3  # of that component's log joint density


class Batch(NamedTuple):
    """Room for b rows. Lists of pairs have room for all pairs, and for one more vector."""

    rows: Floats2  # (b, pitch), padded with zeros
    bounds: Singles2  # (k, b or more)
    group: Singles2  # (GROUP, b or more): the bounds that are being worked out
    marks: Singles2  # (4, b or more)
    per_row: Floats2  # (4, b or more): see `screened`
    labels: Integers1  # (b,)
    starts: Integers1  # (k + 1,)
    pairs: Integers1
    values: Floats2  # (1, ·): the pairs' log joint densities, and then their responsibilities


@inlined
def component_of(pair: int) -> int:
    return (pair >> ROW_BITS) & NOT_NEGATIVE


@inlined
def row_of(pair: int) -> int:
    return pair & (2**ROW_BITS - 1)


@inlined
def lowered(floor: float) -> float:
    """Allows for the rounding to float32 of a floor, and of a bound that is near it."""
    return floor - abs(floor) * 2.0**-22


@block
def run_length(pairs: IntArray) -> int:
    """How many leading pairs share a component, have their rows in order, and fit a tile."""
    most = min(len(pairs), TILE)
    following = (component_of(pairs[0]) + 1) << ROW_BITS
    for length in range(1, most):
        if not pairs[(length - 1) & NOT_NEGATIVE] < pairs[length & NOT_NEGATIVE] < following:
            return length
    return most


@block
def gather(rows: FloatArray, pairs: IntArray, tile: FloatArray) -> int:
    """Copy the pairs' rows to the tile, repeat the last to fill a vector, and count them all."""
    n, last = len(pairs) + -len(pairs) % width_for(tile), len(pairs) - 1
    for t in range(0, n, 4):
        four = (
            row_of(pairs[min(t, last)]),
            row_of(pairs[min(t + 1, last)]),
            row_of(pairs[min(t + 2, last)]),
            row_of(pairs[min(t + 3, last)]),
        )
        for i in range(0, len(tile), 4):
            transpose_four(rows, four, i, tile, t)
    return n


@block
def transpose(rows: FloatArray, start: int, count: int, tile: FloatArray, at: int) -> None:
    """`tile[:, at : at + count] = rows[start : start + count].T`, for whole blocks of four."""
    for t in range(0, count, 4):
        four = start + t, start + t + 1, start + t + 2, start + t + 3
        for i in range(0, len(tile), 4):
            transpose_four(rows, four, i, tile, at + t)


@inlined
def centred(rows: FloatArray, t: int, means: FloatArray, j: int, i: int) -> Vector:
    """A register of x - μ from feature i on, with 0 for a missing value."""
    x = load_register(rows, t, i)
    return where_less(x, math.inf, x - load_register(means, j, i), 0.0)


@block
def evaluate_diagonal(
    rows: FloatArray, pairs: IntArray, components: Components, out: FloatArray
) -> None:
    """Add each pair's c - ½‖y‖². Pairs go two at a time, so that no sum waits for itself."""
    constants, means, _, scales, _, _, _ = components
    for p in range(0, len(pairs), 2):
        q = min(p + 1, len(pairs) - 1)
        a, b = component_of(pairs[p]), component_of(pairs[q])
        s, t = row_of(pairs[p]), row_of(pairs[q])
        square_a = square_b = zero_register(rows)
        for i in range(0, means.shape[1], LANES):
            ya = centred(rows, s, means, a, i) * load_register(scales, a, i)
            yb = centred(rows, t, means, b, i) * load_register(scales, b, i)
            square_a += ya * ya
            square_b += yb * yb
        out[p] += constants[a] - 0.5 * total(square_a)
        if q > p:
            out[q] += constants[b] - 0.5 * total(square_b)


@block
def add_diagonal(
    rows: FloatArray, pairs: IntArray, resp: FloatArray, means: FloatArray, sums: Sums
) -> None:
    """Add the pairs' first and second moments, of the values that their rows have."""
    first, second = sums.first, sums.second[0]
    for p in range(len(pairs)):
        j, t, share = component_of(pairs[p]), row_of(pairs[p]), resp[p]
        for i in range(0, means.shape[1], LANES):
            gap = centred(rows, t, means, j, i)
            weighted = share * gap
            store(first, j, i, load_register(first, j, i) + weighted)
            store(second, j, i, load_register(second, j, i) + weighted * gap)
