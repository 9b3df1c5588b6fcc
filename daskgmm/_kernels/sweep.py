"""The fused E-step and moments: one sweep over complete rows, a tile at a time.

Responsibilities live only as long as their tile. An output without rows is not wanted.
"""

from __future__ import annotations

from numba import types

from daskgmm._kernels import distances, scatter
from daskgmm._kernels.compiler import ANY_MATRIX, ANY_VECTOR, block, given, kernel, written
from daskgmm._kernels.softmax import LABEL, LOG_DENSITY, WEIGHT, softmax
from daskgmm._kernels.vectors import WIDTH, prefetch
from daskgmm._types import FloatArray, IntArray

TILE = 256  # rows a tile

# Below this share of a component's weight in a tile, a row is lost in the rounding of its sums.
_NEGLIGIBLE = 1e-20
_WIDE = 16  # features from which it pays to leave such rows out

# The forms that a precision factor takes.
TRIANGULAR, SHARED, DIAGONAL, ISOTROPIC = range(4)

ARGUMENTS = (
    *(ANY_MATRIX, ANY_VECTOR),  # rows
    *(types.intp, given(1), given(2), given(4), given(2)),  # density
    *(written(2),) * 4,  # buffers
    *(written(1), written(1), written(2), written(3)),  # sums
    *(written(1), written(1, types.int64), written(2)),  # results by row
)


@block
def pad(tile: FloatArray, count: int, per_row: FloatArray) -> int:
    """Fill the last vector with weightless copies of the first row, and return the new count."""
    n = (count + WIDTH - 1) // WIDTH * WIDTH
    for t in range(count, n):
        per_row[WEIGHT, t] = 0.0
        for i in range(len(tile)):
            tile[i, t] = tile[i, 0]
    return n


@block
def _gather(values: FloatArray, weights: FloatArray, tile: FloatArray, per_row: FloatArray) -> int:
    # Eight rows at a time use whole cache lines on both sides, in C and in Fortran order.
    whole, ahead = len(values) // 8, 8 + 512 // values.shape[1]
    for group in range(whole):
        for i in range(values.shape[1]):
            prefetch(values, 8 * group + ahead + i % 8, i)
            for t in range(8):
                tile[i, 8 * group + t] = values[8 * group + t, i]
    for t in range(8 * whole, len(values)):
        for i in range(values.shape[1]):
            tile[i, t] = values[t, i]
    for t in range(len(values)):
        per_row[WEIGHT, t] = weights[t] if len(weights) else 1.0
    return pad(tile, len(values), per_row)


@kernel(*ARGUMENTS, types.intp, given(2), written(2))
def sweep(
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
    origin: int,
    white_means: FloatArray,
    kept: FloatArray,
) -> None:
    """Score `values` and add up their moments. A shared factor whitens about `means[origin]`."""
    for start in range(0, len(values), TILE):
        stop = min(start + TILE, len(values))
        n = _gather(values[start:stop], weights[start:stop], tile, per_row)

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
        softmax(joint, n, per_row, sums)

        for t in range(min(stop, len(labels)) - start):
            log_density[start + t] = per_row[LOG_DENSITY, t]
            labels[start + t] = int(per_row[LABEL, t])
        for t in range(min(stop, len(proba)) - start):
            for j in range(len(means)):
                proba[start + t, j] = joint[j, t]

        for j in range(len(weight)):
            share = scatter.row_sum(joint, n, j)
            weight[j] += share
            if share > 0 and form == TRIANGULAR:
                rows, count, least = tile, n, _NEGLIGIBLE * share
                if len(tile) >= _WIDE and scatter.count_above(joint, n, j, least) < n / 4:
                    rows, count = kept, scatter.keep_above(tile, n, joint, j, least, kept)
                scatter.add_dense(rows, count, joint, means, j, spare, first, second[j])
        if len(weight) and form == SHARED:
            scatter.add_pooled(tile, n, joint, means, origin, spare, first, second[0])
        elif len(weight) and form >= DIAGONAL:
            scatter.add_diagonal(tile, n, joint, means, first, second[0])
