"""Factor analysers on chosen pairs of a row and a component, at O(d·q) a pair.

Component j has the rows `members[starts[j] : starts[j + 1]]`. With u = x - μ, a row's expected
factors are z = Bu, for the component's (q, d) probes B.
"""

from __future__ import annotations

import numpy as np
from numba import types
from scipy.sparse import csr_array

from daskgmm._kernels.compiler import block, given, kernel, written
from daskgmm._kernels.layout import aligned
from daskgmm._kernels.vectors import (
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


def pair_distances(
    values: FloatArray,
    starts: IntArray,
    members: IntArray,
    means: FloatArray,
    probes: FloatArray,
    loadings: FloatArray,
    precisions: FloatArray,
) -> FloatArray:
    """Squared Mahalanobis distances, as ‖u - Λz‖²/ψ + ‖z‖², in which nothing cancels."""
    d, q = means.shape[1], probes.shape[1]
    out = np.empty(len(members))
    pairs = _checked_pairs(values, starts, members, means)
    components = map(_in_registers, (means, probes, loadings, precisions))
    _distances(*pairs, *components, *_buffers(d, q), out)
    return out


def probed_moments(
    values: FloatArray, resp: csr_array, centres: FloatArray, probes: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Σ r u and Σ r u², (k, d), and Σ r z uᵀ, (k, q, d), for (k, n) responsibilities."""
    k, q, d = probes.shape
    pairs = _checked_pairs(values, resp.indptr, resp.indices, centres)
    first, second, cross = (_zeros(rows, d) for rows in (k, k, k * q))
    components = map(_in_registers, (centres, probes))
    shares = np.ascontiguousarray(resp.data, float)
    _add_moments(*pairs, shares, *components, *_buffers(d, q), first, second, cross)
    return first[:, :d], second[:, :d], cross.reshape(k, q, -1)[:, :, :d]


def _checked_pairs(
    values: FloatArray, starts: IntArray, members: IntArray, means: FloatArray
) -> tuple[FloatArray, IntArray, IntArray]:
    k, d = means.shape
    if values.shape[1:] != (d,) or len(starts) != k + 1 or members.max(initial=-1) >= len(values):
        raise ValueError(f"Rows of shape {values.shape} do not fit means of shape {means.shape}.")
    starts, members = (np.ascontiguousarray(each, np.int64) for each in (starts, members))
    return np.ascontiguousarray(values, float), starts, members


def _zeros(n_rows: int, d: int) -> FloatArray:
    zeros = aligned((n_rows, d + -d % LANES))
    zeros.fill(0.0)
    return zeros


def _in_registers(array: FloatArray) -> FloatArray:
    """As a matrix whose rows are padded with zeros to whole registers."""
    d = array.shape[-1]
    if d % LANES == 0:
        return np.ascontiguousarray(array, float).reshape(-1, d)
    padded = _zeros(array.size // d, d)
    padded[:, :d] = array.reshape(-1, d)
    return padded


def _buffers(d: int, q: int) -> tuple[FloatArray, FloatArray]:
    """For DEPTH rows: their u, and their z with one more number each."""
    return _zeros(DEPTH, d), np.zeros((q + 1, DEPTH))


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
def _distances(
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
def _add_moments(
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
