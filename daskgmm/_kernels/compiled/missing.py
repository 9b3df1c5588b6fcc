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
from typing import NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from daskgmm._kernels.compiled import distances, scatter
from daskgmm._kernels.compiled.compiler import (
    ANY_MATRIX,
    ANY_SINGLES,
    block,
    grouped,
    kernel,
    written,
)
from daskgmm._kernels.compiled.layout import (
    OVERHANG,
    Buffers,
    ByRow,
    Components,
    Floats1,
    Floats2,
    Floats3,
    Integers1,
    Integers2,
    SingleArray,
    Sums,
)
from daskgmm._kernels.compiled.levels import LevelTables, add_log_proba, count_levels, find_slots
from daskgmm._kernels.compiled.softmax import LABEL, LOG_DENSITY, WEIGHT, softmax
from daskgmm._kernels.compiled.sweep import ROWS_AND_LEVELS, SHARED, is_dense, pad, take
from daskgmm._kernels.compiled.vectors import WIDTH, load, splat, store, where_less
from daskgmm._types import FloatArray, IntArray

# Columns of the `runs` buffer, which has a row for each run of like rows.
START, STOP, COUNT, HOLES = range(4)


class Holes(NamedTuple):
    """What a sweep over rows with holes needs besides."""

    order: Integers1  # (n,): the rows, sorted by pattern
    precisions: Floats3  # (k or 1, d, d), or (k, 1, pitch) for diagonals
    covariance: Floats2  # (d, d): room for C
    runs: Integers2  # (TILE, HOLES + d)
    entropy: Floats1  # (n,): gets Σ r ½ log|2πeC|
    imputed: Floats2  # (n, d): gets Σ r x̂


@kernel(ANY_MATRIX, ANY_SINGLES, written(1, types.uint16))
def hash_patterns(doubles: FloatArray, singles: SingleArray, keys: NDArray[np.uint16]) -> None:
    """Give rows with the same holes the same key. A collision only shortens runs."""
    for row in range(len(keys)):
        key = 0
        for i in range(max(doubles.shape[1], singles.shape[1])):
            key = 2 * key + math.isnan(doubles[row, i] if len(doubles) else singles[row, i])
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
    components: Components,
    j: int,
    buffers: Buffers,
    n: int,
    holes: Holes,
    runs: IntArray,
    resp: FloatArray,
    second: FloatArray,
) -> None:
    """Copy the tile with component j's filling, and keep each row's ½ log|2πC|.

    Given the rows' responsibilities `resp`, also add Σ r C to `second`.
    """
    tile, spare, filled, _, _, log_volumes = buffers
    dense = is_dense(components.form)
    mean, covariance = components.means[j], holes.covariance
    precision = holes.precisions[0 if components.form == SHARED else j]
    for i in range(len(tile)):
        for t in range(0, n, WIDTH):
            cells = load(tile, i, t)
            store(filled, i, t, where_less(cells, math.inf, cells, mean[i]))
    for index in range(len(runs)):
        run = runs[index]
        absent = run[HOLES : HOLES + run[COUNT]]
        share = 0.0
        for t in range(run[START], min(run[STOP], len(resp))):
            share += resp[t]
        log_volume = 0.0
        if dense:
            log_volume = _condition(precision, absent, covariance)
            _regress(filled, run, mean, precision, covariance, spare)
        for a in range(len(absent)):
            if not dense:
                log_volume += 0.5 * math.log(2 * math.pi / precision[0, absent[a]])
            if share > 0 and dense:
                for b in range(a + 1):
                    second[absent[a], absent[b]] += share * covariance[a, b]
            elif share > 0:
                second[0, absent[a]] += share / precision[0, absent[a]]
        for t in range(run[START], run[STOP]):
            log_volumes[j, t] = log_volume


@kernel(*ROWS_AND_LEVELS, *map(grouped, (Components, Buffers, Sums, ByRow, Holes)))
def sweep_holes(
    doubles: FloatArray,
    singles: SingleArray,
    weights: FloatArray,
    codes: FloatArray,
    levels: LevelTables,
    components: Components,
    buffers: Buffers,
    sums: Sums,
    by_row: ByRow,
    holes: Holes,
) -> None:
    """`sweep`, for rows with holes."""
    form, constants, means, panels, scales, _, _, _ = components
    tile, spare, filled, per_row, joint, log_volumes = buffers
    totals, weight, first, second = sums
    log_density, labels, proba = by_row
    order, _, _, runs, entropy, imputed = holes
    d, dense = imputed.shape[1], is_dense(form)
    step = tile.shape[1] - OVERHANG
    for start in range(0, len(order), step):
        rows = order[start : start + step]
        take(doubles, singles, rows, tile)
        for t in range(len(rows)):
            per_row[WEIGHT, t] = weights[rows[t]] if len(weights) else 1.0
            find_slots(codes, rows[t], levels, t)
        n = pad(tile, len(rows), per_row)
        found = runs[: _find_runs(tile, len(rows), d, runs)]

        for j in range(len(means)):
            one, own = slice(j, j + 1), 0 if form == SHARED else j
            _complete(components, j, buffers, n, holes, found, joint[j][:0], spare)
            if dense:
                distances.triangular(filled, n, means[j], panels[own], constants[j], joint, j)
            else:
                distances.diagonal(filled, n, means[one], scales[one], constants[one], joint[one])
            for t in range(0, n, WIDTH):
                store(joint, j, t, load(joint, j, t) + load(log_volumes, j, t))
        add_log_proba(levels, len(rows), joint)
        softmax(joint, n, per_row, totals)
        count_levels(levels, len(rows), joint)

        for j in range(len(weight)):
            one, own = slice(j, j + 1), 0 if form == SHARED else j
            sink = second[own] if dense else second[0][one]
            weight[j] += scatter.row_sum(joint, n, j)
            _complete(components, j, buffers, n, holes, found, joint[j], sink)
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
