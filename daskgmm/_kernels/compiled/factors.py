"""Factor analysers on chosen pairs of a row and a component, at O(d·q) a pair.

Component j has the rows `members[starts[j] : starts[j + 1]]`. With u = x - μ, a row's expected
factors are z = Bu, for the component's (q, d) probes B.
"""

from __future__ import annotations

from numba import types

from daskgmm._kernels.compiled.compiler import block, given, kernel, written
from daskgmm._kernels.compiled.vectors import (
    DEPTH,
    LANES,
    add_sums,
    load_register,
    repeat,
    splat,
    spread,
    stack,
    store,
)
from daskgmm._types import FloatArray, IntArray

_PAIRS = given(2), given(1, types.int64), given(1, types.int64)


@block
def _project(
    values: FloatArray,
    rows: IntArray,
    j: int,
    means: FloatArray,
    probes: FloatArray,
    tile: FloatArray,
    latent: FloatArray,
) -> None:
    """Fill the buffers. If there are too few rows, the last one is repeated."""
    q = len(latent) - 1
    for t in range(DEPTH):
        row = rows[min(t, len(rows) - 1)]
        for i in range(values.shape[1]):
            tile[t, i] = values[row, i] - means[j, i]
        for f in range(q + 1):
            latent[f, t] = 0.0
    for f in range(q):
        products = splat(0.0)
        for i in range(0, tile.shape[1], LANES):
            products += stack(tile, 0, i) * repeat(probes, j * q + f, i)
        add_sums(latent, f, 0, products)


@kernel(*_PAIRS, given(2), given(2), given(2), given(2), written(2), written(2), written(1))
def factor_distances(
    values: FloatArray,
    starts: IntArray,
    members: IntArray,
    means: FloatArray,
    probes: FloatArray,
    loadings: FloatArray,
    precisions: FloatArray,
    tile: FloatArray,
    latent: FloatArray,
    out: FloatArray,
) -> None:
    q = len(latent) - 1
    for j in range(len(means)):
        for start in range(starts[j], starts[j + 1], DEPTH):
            count = min(DEPTH, starts[j + 1] - start)
            _project(values, members[start : start + count], j, means, probes, tile, latent)
            squares = splat(0.0)
            for i in range(0, tile.shape[1], LANES):
                residual = stack(tile, 0, i)
                for f in range(q):
                    residual = residual - spread(latent, f, 0) * repeat(loadings, j * q + f, i)
                squares += residual * repeat(precisions, j, i) * residual
            add_sums(latent, q, 0, squares)
            for t in range(count):
                distance = latent[q, t]
                for f in range(q):
                    distance += latent[f, t] * latent[f, t]
                out[start + t] = distance


@kernel(*_PAIRS, given(1), given(2), given(2), *[written(2)] * 5)
def add_factor_moments(
    values: FloatArray,
    starts: IntArray,
    members: IntArray,
    shares: FloatArray,
    centres: FloatArray,
    probes: FloatArray,
    tile: FloatArray,
    latent: FloatArray,
    first: FloatArray,
    second: FloatArray,
    cross: FloatArray,
) -> None:
    q = len(latent) - 1
    for j in range(len(centres)):
        for start in range(starts[j], starts[j + 1], DEPTH):
            count = min(DEPTH, starts[j + 1] - start)
            _project(values, members[start : start + count], j, centres, probes, tile, latent)
            for t in range(count):
                latent[q, t] = shares[start + t]
            for i in range(0, tile.shape[1], LANES):
                sums, squares = load_register(first, j, i), load_register(second, j, i)
                for t in range(DEPTH):
                    centred = load_register(tile, t, i)
                    weighted = centred * latent[q, t]
                    sums += weighted
                    squares += weighted * centred
                    store(tile, t, i, weighted)
                store(first, j, i, sums)
                store(second, j, i, squares)
            for f in range(q):
                for i in range(0, tile.shape[1], LANES):
                    sums = load_register(cross, j * q + f, i)
                    for t in range(DEPTH):
                        sums += load_register(tile, t, i) * latent[f, t]
                    store(cross, j * q + f, i, sums)
