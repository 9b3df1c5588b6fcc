"""The sweep over rows with missing cells.

Each component fills a row's holes M with their conditional mean, and the complete-row blocks do
the rest. With Λ the precision and O the observed cells:

    C = (Λ_MM)⁻¹                      the holes' conditional covariance
    x̂_M = μ_M - C Λ_MO (x_O - μ_O)    their conditional mean
    log p(x_O) = log p(x̂) + ½ log|2πC|
    E[(x - μ)(x - μ)ᵀ] = (x̂ - μ)(x̂ - μ)ᵀ + C

Rows come sorted by pattern, so C is found once for each run of like rows in a tile, and no table
of patterns is kept.
"""

from __future__ import annotations

import math

import numpy as np
from numba import types
from numpy.typing import NDArray

from daskgmm._kernels import distances, scatter
from daskgmm._kernels.compiler import ANY_MATRIX, block, given, kernel, written
from daskgmm._kernels.softmax import LABEL, LOG_DENSITY, WEIGHT, softmax
from daskgmm._kernels.sweep import ARGUMENTS, DIAGONAL, TILE, pad
from daskgmm._kernels.vectors import WIDTH, load, splat, store, where_less
from daskgmm._types import FloatArray, IntArray

# Columns of the `runs` buffer, which has a row for each run of like rows.
START, STOP, COUNT, HOLES = range(4)


@kernel(ANY_MATRIX, written(1, types.uint16))
def hash_patterns(values: FloatArray, keys: NDArray[np.uint16]) -> None:
    """Give rows with the same holes the same key. A collision only shortens runs."""
    for row in range(len(values)):
        key = 0
        for i in range(values.shape[1]):
            key = 2 * key + math.isnan(values[row, i])
            key = (key & 0xFFFF) + (key >> 16) * 0x1021
        keys[row] = key


@block
def _find_runs(tile: FloatArray, count: int, d: int, runs: IntArray) -> int:
    found = 0
    for t in range(count):
        differs = t == 0
        for i in range(d):
            differs |= math.isnan(tile[i, t]) != math.isnan(tile[i, max(t - 1, 0)])
        if differs:
            runs[found, START], runs[found, COUNT] = t, 0
            for i in range(d):
                if math.isnan(tile[i, t]):
                    runs[found, HOLES + runs[found, COUNT]] = i
                    runs[found, COUNT] += 1
            found += 1
        runs[found - 1, STOP] = t + 1
    return found


@block
def _condition(precision: FloatArray, holes: IntArray, covariance: FloatArray) -> float:
    """Write C = (Λ_MM)⁻¹ by Gauss-Jordan elimination, and return ½ log|2πC|."""
    m = len(holes)
    for a in range(m):
        for b in range(m):
            covariance[a, b] = precision[holes[a], holes[b]]
    log_volume = 0.0
    for p in range(m):
        pivot = 1 / covariance[p, p]
        log_volume += 0.5 * math.log(2 * math.pi * pivot)
        covariance[p, p] = 1.0
        for b in range(m):
            covariance[p, b] *= pivot
        for a in range(m):
            if a != p:
                multiple, covariance[a, p] = covariance[a, p], 0.0
                for b in range(m):
                    covariance[a, b] -= multiple * covariance[p, b]
    return log_volume


@block
def _regress(
    filled: FloatArray,
    run: IntArray,
    mean: FloatArray,
    precision: FloatArray,
    covariance: FloatArray,
    spare: FloatArray,
) -> None:
    """Move a run's holes from μ_M to μ_M - C Λ_MO (x_O - μ_O)."""
    for a in range(run[COUNT]):
        pull = precision[run[HOLES + a]]
        for t in range(run[START], run[STOP], WIDTH):
            gradient = splat(0.0)
            for i in range(len(pull)):
                gradient += (load(filled, i, t) - mean[i]) * pull[i]
            store(spare, a, t, gradient)
    for a in range(run[COUNT]):
        for t in range(run[START], run[STOP]):
            shift = 0.0
            for b in range(run[COUNT]):
                shift += covariance[a, b] * spare[b, t]
            filled[run[HOLES + a], t] -= shift


@block
def _complete(
    tile: FloatArray,
    n: int,
    runs: IntArray,
    dense: bool,
    mean: FloatArray,
    precision: FloatArray,
    resp: FloatArray,
    filled: FloatArray,
    log_volumes: FloatArray,
    second: FloatArray,
    covariance: FloatArray,
    spare: FloatArray,
) -> None:
    """Fill the tile for one component, and keep each row's ½ log|2πC|.

    Given the rows' responsibilities `resp`, also add Σ r C to `second`.
    """
    for i in range(len(tile)):
        for t in range(0, n, WIDTH):
            cells = load(tile, i, t)
            store(filled, i, t, where_less(cells, math.inf, cells, mean[i]))
    for index in range(len(runs)):
        run = runs[index]
        holes = run[HOLES : HOLES + run[COUNT]]
        share = 0.0
        for t in range(run[START], min(run[STOP], len(resp))):
            share += resp[t]
        log_volume = 0.0
        if dense:
            log_volume = _condition(precision, holes, covariance)
            _regress(filled, run, mean, precision, covariance, spare)
        for a in range(len(holes)):
            if not dense:
                log_volume += 0.5 * math.log(2 * math.pi / precision[0, holes[a]])
            if share > 0 and dense:
                for b in range(a + 1):
                    second[holes[a], holes[b]] += share * covariance[a, b]
            elif share > 0:
                second[0, holes[a]] += share / precision[0, holes[a]]
        for t in range(run[START], run[STOP]):
            log_volumes[t] = log_volume


@kernel(
    *ARGUMENTS,
    *(given(1, types.int64), given(3)),
    *(written(2), written(2), written(2), written(2, types.int64)),
    *(written(1), written(2)),
)
def sweep_holes(
    values: FloatArray,
    weights: FloatArray,
    form: int,
    constants: FloatArray,
    means: FloatArray,
    panels: FloatArray,
    scales: FloatArray,
    tile: FloatArray,
    spare: FloatArray,
    joint: FloatArray,
    per_row: FloatArray,
    sums: FloatArray,
    weight: FloatArray,
    first: FloatArray,
    second: FloatArray,
    log_density: FloatArray,
    labels: IntArray,
    proba: FloatArray,
    order: IntArray,
    precisions: FloatArray,
    filled: FloatArray,
    log_volumes: FloatArray,
    covariance: FloatArray,
    runs: IntArray,
    entropy: FloatArray,
    imputed: FloatArray,
) -> None:
    """`sweep`, in the given `order`. Can add up Σ r ½ log|2πeC| and Σ r x̂ for each row too."""
    d, dense = values.shape[1], form < DIAGONAL
    for start in range(0, len(values), TILE):
        rows = order[start : start + TILE]
        for t in range(len(rows)):
            per_row[WEIGHT, t] = weights[rows[t]] if len(weights) else 1.0
            for i in range(d):
                tile[i, t] = values[rows[t], i]
        n = pad(tile, len(rows), per_row)
        found = runs[: _find_runs(tile, len(rows), d, runs)]

        for j in range(len(means)):
            one, own = slice(j, j + 1), min(j, len(precisions) - 1)  # tied ones share a matrix
            _complete(
                tile, n, found, dense, means[j], precisions[own], joint[j][:0],
                filled, log_volumes[j], second[0], covariance, spare,
            )  # fmt: skip
            if dense:
                distances.triangular(filled, n, means[j], panels[own], constants[j], joint, j)
            else:
                distances.diagonal(filled, n, means[one], scales[one], constants[one], joint[one])
            for t in range(0, n, WIDTH):
                store(joint, j, t, load(joint, j, t) + load(log_volumes, j, t))
        softmax(joint, n, per_row, sums)

        for j in range(len(weight)):
            one, own = slice(j, j + 1), min(j, len(precisions) - 1)
            sink = second[own] if dense else second[0][one]
            weight[j] += scatter.row_sum(joint, n, j)
            _complete(
                tile, n, found, dense, means[j], precisions[own], joint[j],
                filled, log_volumes[j], sink, covariance, spare,
            )  # fmt: skip
            if dense:
                scatter.add_dense(filled, n, joint, means, j, spare, first, sink)
            else:
                scatter.add_diagonal(filled, n, joint[one], means[one], first[one], sink)
            for t in range(min(len(rows), len(imputed))):
                for i in range(d):
                    imputed[rows[t], i] += joint[j, t] * filled[i, t]

        for index in range(min(len(found), len(labels))):
            for t in range(found[index, START], found[index, STOP]):
                row = rows[t]
                log_density[row], labels[row] = per_row[LOG_DENSITY, t], int(per_row[LABEL, t])
                entropy[row] = 0.5 * found[index, COUNT]
                for j in range(len(means)):
                    entropy[row] += joint[j, t] / per_row[WEIGHT, t] * log_volumes[j, t]
                    if len(proba):
                        proba[row, j] = joint[j, t]
