"""Float64 work on lists of (component, row) pairs, sorted by component.

`rows` holds a batch in C order. A diagonal pair takes its features a register at a time. The pairs
of a triangular component are gathered into a tile, for the blocks that a plain sweep uses.
"""

from __future__ import annotations

from daskgmm._kernels.compiled import distances, scatter
from daskgmm._kernels.compiled.compiler import block, inlined
from daskgmm._kernels.compiled.layout import TILE, Buffers, Components, Sums
from daskgmm._kernels.compiled.vectors import (
    LANES,
    WIDTH,
    load_register,
    splat,
    store,
    total,
    transpose_four,
    zero_register,
)
from daskgmm._types import FloatArray, IntArray

ROW_BITS = 16  # a pair is one integer, with the row in its lowest bits


@inlined
def component_of(pair: int) -> int:
    return (pair >> ROW_BITS) & 0xFFFFFFFF  # the mask spares each index a test for its sign


@inlined
def row_of(pair: int) -> int:
    return pair & (2**ROW_BITS - 1)


@block
def gather(rows: FloatArray, pairs: IntArray, tile: FloatArray) -> int:
    """Copy the pairs' rows to the tile, repeat the last to fill a vector, and count them all."""
    n, last = (len(pairs) + WIDTH - 1) // WIDTH * WIDTH, len(pairs) - 1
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
def _run_length(pairs: IntArray) -> int:
    """How many leading pairs share a component and fit a tile."""
    most = min(len(pairs), TILE)
    for length in range(most):
        if component_of(pairs[length]) != component_of(pairs[0]):
            return length
    return most


@block
def evaluate_triangular(
    rows: FloatArray, pairs: IntArray, components: Components, buffers: Buffers, out: FloatArray
) -> None:
    """Each pair's log joint density."""
    _, constants, means, panels, _, _, _, _ = components
    while len(pairs):
        j, length = component_of(pairs[0]), _run_length(pairs)
        n = gather(rows, pairs[:length], buffers.tile)
        distances.triangular(buffers.tile, n, means[j], panels[j], constants[j], buffers.joint, 0)
        for t in range(length):
            out[t] = buffers.joint[0, t]
        pairs, out = pairs[length:], out[length:]


@block
def evaluate_diagonal(
    rows: FloatArray, pairs: IntArray, components: Components, out: FloatArray
) -> None:
    """Each pair's log joint density."""
    _, constants, means, _, scales, _, _, _ = components
    for p in range(len(pairs)):
        j, t = component_of(pairs[p]), row_of(pairs[p])
        square = zero_register()
        for i in range(0, means.shape[1], LANES):
            y = (load_register(rows, t, i) - load_register(means, j, i)) * load_register(
                scales, j, i
            )
            square += y * y
        out[p] = constants[j] - 0.5 * total(square)


@block
def add_triangular(
    rows: FloatArray,
    pairs: IntArray,
    resp: FloatArray,
    means: FloatArray,
    buffers: Buffers,
    sums: Sums,
) -> None:
    """Add the pairs' moments."""
    tile, spare, _, _, shares, _ = buffers
    while len(pairs):
        j, length = component_of(pairs[0]), _run_length(pairs)
        n = gather(rows, pairs[:length], tile)
        store(shares, 0, n - WIDTH, splat(0.0))
        for t in range(length):
            shares[0, t] = resp[t]
        sums.weight[j] += scatter.row_sum(shares, n, 0)
        one = slice(j, j + 1)
        scatter.add_dense(tile, n, shares, means[one], 0, spare, sums.first[one], sums.second[j])
        pairs, resp = pairs[length:], resp[length:]


@block
def add_diagonal(
    rows: FloatArray, pairs: IntArray, resp: FloatArray, means: FloatArray, sums: Sums
) -> None:
    """Add the pairs' moments."""
    first, second = sums.first, sums.second[0]
    for p in range(len(pairs)):
        j, t, share = component_of(pairs[p]), row_of(pairs[p]), resp[p]
        sums.weight[j] += share
        for i in range(0, means.shape[1], LANES):
            centred = load_register(rows, t, i) - load_register(means, j, i)
            weighted = share * centred
            store(first, j, i, load_register(first, j, i) + weighted)
            store(second, j, i, load_register(second, j, i) + weighted * centred)
