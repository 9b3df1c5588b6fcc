"""Conditions a Gaussian on the values that each row has, a vector of rows at a time.

It is the fast path of the E-step for `_components/normal/conditioning.py`, which has the
mathematics. Here Λ is the precision, M a row's missing features, O its observed ones, and
C = (Λ_MM)⁻¹ the covariance of the missing values.

A vector's lanes are rows, and each may lack other features. Rows come sorted by how many they lack
and then by which, so that little of a vector is padding and equal patterns share one inversion.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from daskgmm._kernels.compiled import pairs
from daskgmm._kernels.compiled.bits import NOT_NEGATIVE
from daskgmm._kernels.compiled.compiler import block, inlined
from daskgmm._kernels.compiled.layout import Floats2, Integers1, Integers2
from daskgmm._kernels.compiled.pairs import row_of
from daskgmm._kernels.compiled.softmax import log
from daskgmm._kernels.compiled.vectors import (
    LANES,
    WIDTH,
    Vector,
    load,
    load_register,
    splat,
    store,
    total,
    where_less,
    zero_register,
)
from daskgmm._types import FloatArray, IntArray


class Workspace(NamedTuple):
    """The patterns of a batch of b rows, which lack at most m features each, and room for work."""

    features: Integers2  # (b, d + 1): a row's missing features in order, and then -1
    groups: Integers1  # (b,): the same number for neighbours that lack the same features
    centred: Floats2  # (WIDTH, pitch): x - μ, with 0 for a missing value
    gradients: Floats2  # (m, WIDTH): Λ_MO (x_O - μ_O)
    matrix: Floats2  # (m (m + 1) / 2, WIDTH): the lower triangle of Λ_MM, and then of -C
    column: Floats2  # (m, WIDTH)
    log_volumes: Floats2  # (1, TILE or more): receives ½ log|C| for the rows of a tile


@inlined
def packed(a: int, b: int) -> int:
    """The place of entry (a, b) of a symmetric matrix among the rows of its lower triangle."""
    return a * (a + 1) // 2 + b if a > b else b * (b + 1) // 2 + a


@block
def _take_block(
    precision: FloatArray, features: IntArray, m: int, matrix: FloatArray, lane: int
) -> None:
    """Write one row's Λ_MM, padded to m × m with the identity, which changes no result."""
    at = 0
    for a in range(m):
        for b in range(a + 1):
            entry = 1.0 if a == b else 0.0
            if a < len(features):
                entry = precision[features[a] & NOT_NEGATIVE, features[b] & NOT_NEGATIVE]
            matrix[at & NOT_NEGATIVE, lane & NOT_NEGATIVE] = entry
            at += 1


@block
def _subtract_block(
    matrix: FloatArray, lane: int, features: IntArray, share: float, second: FloatArray
) -> None:
    """second_MM -= share × one lane's matrix."""
    at = 0
    for a in range(len(features)):
        row = second[features[a] & NOT_NEGATIVE]
        for b in range(a + 1):
            row[features[b] & NOT_NEGATIVE] -= share * matrix[at & NOT_NEGATIVE, lane]
            at += 1


@block
def invert(matrix: FloatArray, column: FloatArray, m: int) -> Vector:
    """Replace each lane's matrix A by -A⁻¹ with the sweep operator, and return -½ log|A|."""
    log_volume = splat(0.0)
    for p in range(m):
        for a in range(m):
            store(column, a, 0, load(matrix, packed(a, p), 0))
        pivot = 1.0 / load(column, p, 0)
        log_volume += 0.5 * log(pivot)
        for a in range(m):
            multiple, row = load(column, a, 0) * pivot, a * (a + 1) // 2
            for b in range(a + 1):
                store(matrix, row + b, 0, load(matrix, row + b, 0) - multiple * load(column, b, 0))
        for a in range(m):
            store(matrix, packed(a, p), 0, load(column, a, 0) * pivot)
        store(matrix, packed(p, p), 0, 0.0 - pivot)
    return log_volume


@block
def _gradients_together(
    tile: FloatArray, at: int, precision: FloatArray, features: IntArray, gradients: FloatArray
) -> None:
    """For a vector of centred rows that all lack these features."""
    for a in range(len(features)):
        slopes, gradient = precision[features[a] & NOT_NEGATIVE], splat(0.0)
        for i in range(len(precision)):
            gradient += load(tile, i, at) * slopes[i]
        store(gradients, a, 0, gradient)


@block
def _gradients_alone(
    centred: FloatArray, lane: int, precision: FloatArray, features: IntArray, out: FloatArray
) -> None:
    """For one centred row. `out` has zeros for any further features that other rows lack."""
    for a in range(len(out)):
        gradient = zero_register(centred)
        for i in range(0, precision.shape[1] if a < len(features) else 0, LANES):
            gradient += load_register(precision, features[a], i) * load_register(centred, lane, i)
        out[a, lane & NOT_NEGATIVE] = total(gradient)


@block
def complete(
    space: Workspace,
    mean: FloatArray,
    precision: FloatArray,
    counts: IntArray,
    rows: FloatArray,
    run: IntArray,
    tile: FloatArray,
    resp: FloatArray,
    second: FloatArray,
) -> int:
    """Write x̂ - μ of a run of rows to the tile, and return its length in whole vectors.

    μ is the first row of `mean`. Only the leading features that `precision` covers are used, and
    `counts` says how many of those each row lacks. If the rows' responsibilities `resp` are given,
    Σ r C is added to `second`.
    """
    features, groups, centred, gradients, matrix, column, log_volumes = space
    n = pairs.gather(rows, run, tile)
    for i in range(len(tile)):
        for at in range(0, n, WIDTH):
            x = load(tile, i, at)
            store(tile, i, at, where_less(x, math.inf, x - mean[0, i], 0.0))
    inverted, log_volume = -1, splat(0.0)  # the group whose -C is in all lanes, if there is one
    for at in range(0, n, WIDTH):
        own = run[at : at + WIDTH]
        first = row_of(own[0])
        group, m = groups[first] if groups[first] == groups[row_of(own[-1])] else -1, counts[first]
        if group >= 0:
            _gradients_together(tile, at, precision, features[first][:m], gradients)
        if group < 0 or group != inverted:
            for lane in range(len(own)):
                m = max(m, counts[row_of(own[lane])])
            for lane in range(WIDTH):
                t = row_of(own[min(lane, len(own) - 1)])
                _take_block(precision, features[t][: counts[t]], m, matrix, lane)
                if group < 0:
                    for i in range(0, precision.shape[1], LANES):
                        store(centred, lane, i, pairs.centred(rows, t, mean, 0, i))
                    _gradients_alone(
                        centred, lane, precision, features[t][: counts[t]], gradients[:m]
                    )
            inverted, log_volume = group, invert(matrix, column, m)
        store(log_volumes, 0, at, log_volume)

        for a in range(m):
            shift = splat(0.0)
            for b in range(m):
                shift += load(matrix, packed(a, b), 0) * load(gradients, b, 0)
            if group >= 0:
                store(tile, features[first, a], at, shift)
            else:
                store(column, a, 0, shift)
        share = 0.0
        for lane in range(len(own) if group < 0 or len(resp) else 0):
            t = row_of(own[lane])
            for a in range(counts[t] if group < 0 else 0):
                tile[features[t, a] & NOT_NEGATIVE, at + lane] = column[a, lane]
            if len(resp):
                share += resp[at + lane]
                if group < 0 or lane == len(own) - 1:
                    _subtract_block(matrix, lane, features[t][: counts[t]], share, second)
                    share = 0.0
    return n
