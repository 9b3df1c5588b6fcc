"""The fused E-step and moments: one sweep over complete rows, a tile at a time.

It evaluates every component for every row. Responsibilities live only as long as their tile.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import product

import numpy as np
from numba import types

from daskgmm._kernels.compiled.compiler import block, grouped, kernel, method
from daskgmm._kernels.compiled.forms import Diagonal, Narrow, SharedOrDiagonal, Triangular
from daskgmm._kernels.compiled.layout import (
    OVERHANG,
    ROWS,
    Buffers,
    ByRow,
    Components,
    SingleArray,
    Sums,
)
from daskgmm._kernels.compiled.softmax import LABEL, LOG_DENSITY, WEIGHT, find_likeliest, softmax
from daskgmm._kernels.compiled.terms import NoTerms, Terms
from daskgmm._kernels.compiled.vectors import (
    WIDTH,
    load_down,
    prefetch,
    store,
    width_for,
    zeros_for,
)
from daskgmm._types import FloatArray

_ROUNDED = "constants", "means", "panels", "scales", "white_means"  # for a sweep in float32

_log_joint, _add_moments = method("log_joint"), method("add_moments")
_add_terms, _count_levels = method("add_to_tile"), method("count_tile")


@block
def _transpose(values: FloatArray | SingleArray, centre: FloatArray, tile: FloatArray) -> None:
    # Eight rows at a time use whole cache lines on both sides, in C and in Fortran order.
    whole, ahead = len(values) // 8 * 8, 8 + 512 // values.shape[1]
    for t in range(0, whole, 8):
        for i in range(values.shape[1]):
            prefetch(values, t + ahead + (i & 7), i)
            store(tile, i, t, load_down(values, t, i) - centre[i])
    for t in range(whole, len(values)):
        for i in range(values.shape[1]):
            tile[i, t] = values[t, i] - centre[i]


def _sweep(
    doubles: FloatArray,
    singles: SingleArray,
    weights: FloatArray,
    terms: Terms | NoTerms,
    components: Components,
    buffers: Buffers,
    sums: Sums,
    by_row: ByRow,
    first_row: int,
) -> None:
    """Score the rows from `first_row` on, and add up their moments."""
    tile, _, _, per_row, joint, _, _ = buffers
    log_density, labels, proba = by_row
    n_rows = max(len(doubles), len(singles))
    step = tile.shape[1] - OVERHANG * width_for(tile) // WIDTH
    for start in range(first_row, n_rows, step):
        count = min(step, n_rows - start)
        if len(doubles):
            _transpose(doubles[start : start + count], components.centre, tile)
        else:
            _transpose(singles[start : start + count], components.centre, tile)
        for t in range(0, count, width_for(tile)):
            store(per_row, WEIGHT, t, zeros_for(tile) + 1.0)
        for t in range(count if len(weights) else 0):
            per_row[WEIGHT, t] = weights[np.uint64(start + t)]
        # Copies of the first row, with no weight, fill the last vector.
        n = count + -count % width_for(tile)
        for t in range(count, n):
            per_row[WEIGHT, t] = 0.0
            for i in range(len(tile)):
                tile[i, t] = tile[i, 0]

        _log_joint(components, n, buffers)
        _add_terms(terms, start, count, joint)
        find_likeliest(joint, n, per_row)
        for t in range(count if len(labels) else 0):
            labels[np.uint64(start + t)] = int(per_row[LABEL, t])
        if not len(sums.totals):  # only the labels are wanted
            continue

        softmax(joint, n, per_row, sums.totals)
        _count_levels(terms, count, joint)
        for t in range(count if len(log_density) else 0):
            log_density[np.uint64(start + t)] = per_row[LOG_DENSITY, t]
        for t in range(count if len(proba) else 0):
            own = proba[start + t]
            for j in range(len(joint)):
                own[j] = joint[j, t]
        if len(sums.weight):
            _add_moments(components, n, buffers, sums)


def _kernel(form: type, terms: type, in_float32: bool) -> Callable[..., None]:
    components = grouped(form, _ROUNDED if in_float32 else ())
    buffers = grouped(Buffers, Buffers._fields[:-1] if in_float32 else ())
    results = grouped(Sums), grouped(ByRow)
    return kernel(*ROWS, grouped(terms), components, buffers, *results, types.intp)(_sweep)


# A kernel for each form, kind of terms and precision, so that a fit compiles only what it uses.
_VARIANTS: list[tuple[type, type, bool]] = [
    *product((Narrow, Triangular, SharedOrDiagonal), (NoTerms, Terms), [False]),
    *product((Narrow, Triangular, Diagonal), [NoTerms], [True]),
]
SWEEPS = {variant: _kernel(*variant) for variant in _VARIANTS}
