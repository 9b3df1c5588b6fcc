"""The compiled form of `_kernels/grouped.py`."""

from __future__ import annotations

import numpy as np
from numba import types

from daskgmm._kernels.compiled.compiler import block, given, kernel, written
from daskgmm._kernels.compiled.softmax import LOG_DENSITY, WEIGHT, find_likeliest, softmax
from daskgmm._kernels.compiled.vectors import WIDTH, load, splat, store, total
from daskgmm._types import FloatArray, IntArray

# So many rows are worked on at once, which keeps them in the processor's first cache.
_TILE = 128


def sweep_runs(*arrays: np.ndarray) -> None:
    """The arrays are the fields of the runs, of their components and of the results."""
    _, k, d = arrays[6].shape
    _sweep_runs(*arrays, *(np.zeros((height, _TILE + WIDTH)) for height in (d, d, 4, k)))


@block
def _centre(tile: FloatArray, n: int, mean: FloatArray, centred: FloatArray) -> None:
    for a in range(len(tile)):
        for t in range(0, n, WIDTH):
            store(centred, a, t, load(tile, a, t) - mean[a])


@block
def _log_joint(
    centred: FloatArray, n: int, factor: FloatArray, constant: float, joint: FloatArray, j: int
) -> None:
    d = len(centred)
    for t in range(0, n, WIDTH):
        square = splat(0.0)
        for b in range(d):
            if len(factor) == d:
                white = splat(0.0)
                for a in range(b + 1):
                    white += load(centred, a, t) * factor[a, b]
            else:
                white = load(centred, b, t) * factor[0, b]
            square += white * white
        store(joint, j, t, constant - 0.5 * square)


@block
def _add_moments(
    centred: FloatArray, n: int, resp: FloatArray, j: int, first: FloatArray, second: FloatArray
) -> None:
    d = len(centred)
    dense = len(second) == d
    for a in range(d):
        sums, squares = splat(0.0), splat(0.0)
        for t in range(0, n, WIDTH):
            weighted = load(resp, j, t) * load(centred, a, t)
            sums += weighted
            squares += weighted * load(centred, a, t)
        first[a] += total(sums)
        second[a if dense else 0, a] += total(squares)
        for b in range(a if dense else 0):
            products = splat(0.0)
            for t in range(0, n, WIDTH):
                products += load(resp, j, t) * load(centred, a, t) * load(centred, b, t)
            second[a, b] += total(products)
            second[b, a] = second[a, b]


_RUNS = given(2), given(2, types.int64), given(1), given(1, types.int64), given(1, types.int64)
_COMPONENTS = given(2), given(3), given(4), given(3)
_RESULTS = written(2), written(2), written(3), written(4), written(3), written(2), written(1)


@kernel(*_RUNS, *_COMPONENTS, *_RESULTS, *[written(2)] * 4)
def _sweep_runs(
    numbers: FloatArray,
    slots: IntArray,
    weights: FloatArray,
    starts: IntArray,
    stops: IntArray,
    constants: FloatArray,
    means: FloatArray,
    factors: FloatArray,
    log_proba: FloatArray,
    totals: FloatArray,
    weight: FloatArray,
    first: FloatArray,
    second: FloatArray,
    counts: FloatArray,
    terms: FloatArray,
    log_density: FloatArray,
    tile: FloatArray,
    centred: FloatArray,
    per_row: FloatArray,
    joint: FloatArray,
) -> None:
    for run in range(len(starts)):
        for start in range(starts[run], stops[run], _TILE):
            count = min(_TILE, stops[run] - start)
            # The last vector is filled with copies of the first row, which have no weight.
            n = count + -count % WIDTH
            for a in range(len(tile)):
                column, copy = numbers[a, start:], tile[a]
                for t in range(count):
                    copy[t] = column[t]
                for t in range(count, n):
                    copy[t] = column[0]
            for t in range(n):
                per_row[WEIGHT, t] = weights[start + t] if t < count else 0.0

            for j in range(len(joint)):
                _centre(tile, n, means[run, j], centred)
                _log_joint(centred, n, factors[run, j], constants[run, j], joint, j)
                for c in range(len(slots)):
                    for t in range(count):
                        joint[j, t] += log_proba[run, j, slots[c, start + t]]
            for j in range(len(terms)):
                for t in range(count):
                    terms[j, start + t] = joint[j, t]
            find_likeliest(joint, n, per_row)
            softmax(joint, n, per_row, totals[run])
            for t in range(count if len(log_density) else 0):
                log_density[start + t] = per_row[LOG_DENSITY, t]

            for j in range(len(joint) if len(weight) else 0):
                size = splat(0.0)
                for t in range(0, n, WIDTH):
                    size += load(joint, j, t)
                weight[run, j] += total(size)
                _centre(tile, n, means[run, j], centred)
                _add_moments(centred, n, joint, j, first[run, j], second[run, j])
                for c in range(len(slots)):
                    for t in range(count):
                        counts[run, j, slots[c, start + t]] += joint[j, t]


@kernel(given(2), *[given(1, types.int64)] * 2, given(3), given(4), given(3), written(3))
def regress_runs(
    numbers: FloatArray,
    starts: IntArray,
    stops: IntArray,
    centres: FloatArray,
    slopes: FloatArray,
    intercepts: FloatArray,
    out: FloatArray,
) -> None:
    """A run's last vector reaches into the next run, which then overwrites it."""
    for run in range(len(starts)):
        for j in range(len(out)):
            centre, matrix, own = centres[run, j], slopes[run, j], out[j]
            for t in range(starts[run], stops[run], WIDTH):
                for a in range(len(numbers)):
                    mean = splat(0.0)
                    for b in range(len(numbers)):
                        mean += (load(numbers, b, t) - centre[b]) * matrix[a, b]
                    store(own, a, t, mean + intercepts[run, j, a])
