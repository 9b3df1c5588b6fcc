"""The fused E-step and moments: one sweep over complete rows, a tile at a time.

Responsibilities live only as long as their tile.
"""

from __future__ import annotations

from numba import types

from daskgmm._kernels.compiled import distances, scatter
from daskgmm._kernels.compiled.compiler import (
    ANY_MATRIX,
    ANY_SINGLES,
    ANY_VECTOR,
    block,
    grouped,
    kernel,
)
from daskgmm._kernels.compiled.layout import OVERHANG, Buffers, ByRow, Components, SingleArray, Sums
from daskgmm._kernels.compiled.levels import LevelTables, add_log_proba, count_levels, find_slots
from daskgmm._kernels.compiled.softmax import LABEL, LOG_DENSITY, WEIGHT, softmax
from daskgmm._kernels.compiled.vectors import WIDTH, prefetch, width_for
from daskgmm._kernels.sweep import DIAGONAL, SHARED, TRIANGULAR
from daskgmm._types import FloatArray, IntArray

# Below this share of a component's weight in a tile, a row is lost in the rounding of its sums.
_NEGLIGIBLE = 1e-20
_WIDE = 16  # features from which it pays to leave such rows out

# The rows come as float64 and as float32, of which one is empty, and then their weights.
ROWS = ANY_MATRIX, ANY_SINGLES, ANY_VECTOR
ROWS_AND_LEVELS = *ROWS, ANY_MATRIX, grouped(LevelTables)


@block
def is_dense(form: int) -> bool:
    return form <= SHARED


@block
def pad(tile: FloatArray, count: int, per_row: FloatArray) -> int:
    """Fill the last vector with weightless copies of the first row, and return the new count."""
    n = count + -count % width_for(tile)
    for t in range(count, n):
        per_row[WEIGHT, t] = 0.0
        for i in range(len(tile)):
            tile[i, t] = tile[i, 0]
    return n


@block
def take(doubles: FloatArray, singles: SingleArray, rows: IntArray, tile: FloatArray) -> None:
    """Copy the given rows to the tile."""
    for t in range(len(rows)):
        for i in range(doubles.shape[1]):
            tile[i, t] = doubles[rows[t], i]
        for i in range(singles.shape[1]):
            tile[i, t] = singles[rows[t], i]


@block
def _transpose(values: FloatArray | SingleArray, centre: FloatArray, tile: FloatArray) -> None:
    # Eight rows at a time use whole cache lines on both sides, in C and in Fortran order.
    whole, ahead = len(values) // 8, 8 + 512 // values.shape[1]
    for group in range(whole):
        for i in range(values.shape[1]):
            prefetch(values, 8 * group + ahead + i % 8, i)
            shift = centre[i]
            for t in range(8):
                tile[i, 8 * group + t] = values[8 * group + t, i] - shift
    for t in range(8 * whole, len(values)):
        for i in range(values.shape[1]):
            tile[i, t] = values[t, i] - centre[i]


def _sweep(
    doubles: FloatArray,
    singles: SingleArray,
    weights: FloatArray,
    codes: FloatArray,
    levels: LevelTables,
    components: Components,
    buffers: Buffers,
    sums: Sums,
    by_row: ByRow,
    first_row: int,
) -> None:
    """Score the rows from `first_row` on, and add up their moments."""
    form, constants, means, panels, scales, origin, white_means, centre = components
    tile, spare, kept, per_row, joint, _ = buffers
    totals, weight, first, second = sums
    log_density, labels, proba = by_row
    n_rows = max(len(doubles), len(singles))
    step = tile.shape[1] - OVERHANG * width_for(tile) // WIDTH
    for start in range(first_row, n_rows, step):
        stop = min(start + step, n_rows)
        if len(doubles):
            _transpose(doubles[start:stop], centre, tile)
        else:
            _transpose(singles[start:stop], centre, tile)
        for t in range(stop - start):
            per_row[WEIGHT, t] = weights[start + t] if len(weights) else 1.0
        n = pad(tile, stop - start, per_row)

        if form == TRIANGULAR:
            for j in range(len(means)):
                distances.triangular(tile, n, means[j], panels[j], constants[j], joint, j)
        elif form == SHARED:
            distances.whiten(tile, n, means[origin], panels[0], spare)
            distances.isotropic(spare, n, white_means, scales, constants, joint)
        elif form == DIAGONAL:
            distances.diagonal(tile, n, means, scales, constants, joint)
        else:
            distances.isotropic(tile, n, means, scales, constants, joint)
        for t in range(min(stop, len(codes)) - start):
            find_slots(codes, start + t, levels, t)
        add_log_proba(levels, stop - start, joint)
        softmax(joint, n, per_row, totals)
        count_levels(levels, stop - start, joint)

        for t in range(min(stop, len(labels)) - start):
            log_density[start + t] = per_row[LOG_DENSITY, t]
            labels[start + t] = int(per_row[LABEL, t])
        for t in range(min(stop, len(proba)) - start):
            for j in range(len(means)):
                proba[start + t, j] = joint[j, t]

        for j in range(len(weight)):
            share = scatter.row_sum(joint, n, j)
            weight[j] += share
            if form == TRIANGULAR and 0 < panels.shape[2] <= distances.NARROW:
                scatter.add_narrow(tile, n, joint, means, j, first, second[j])
            elif form == TRIANGULAR and share > 0:
                rows, count, least = tile, n, _NEGLIGIBLE * share
                if len(tile) >= _WIDE and scatter.count_above(joint, n, j, least) < n / 4:
                    rows, count = kept, scatter.keep_above(tile, n, joint, j, least, kept)
                scatter.add_dense(rows, count, joint, means, j, spare, first, second[j])
        if len(weight) and form == SHARED:
            scatter.add_pooled(tile, n, joint, means, origin, spare, first, second[0])
        elif len(weight) and form != TRIANGULAR:
            scatter.add_diagonal(tile, n, joint, means, first, second[0])
    if len(weight) and form == SHARED:
        scatter.finish_pooled(means, origin, first, second[0])


ROUNDED = "constants", "means", "panels", "scales", "white_means"  # for a sweep in float32
_RESULTS = grouped(Sums), grouped(ByRow)
_SINGLE_COMPONENTS = grouped(Components, ROUNDED)
_SINGLE_BUFFERS = grouped(Buffers, Buffers._fields)
sweep = kernel(*ROWS_AND_LEVELS, grouped(Components), grouped(Buffers), *_RESULTS, types.intp)(
    _sweep
)
sweep_in_float32 = kernel(
    *ROWS_AND_LEVELS, _SINGLE_COMPONENTS, _SINGLE_BUFFERS, *_RESULTS, types.intp
)(_sweep)
