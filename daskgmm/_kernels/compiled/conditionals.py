"""The loops of `_kernels/conditionals.py`, which describes what they compute.

Arrays have a column for each row, so that a vector's lanes are rows. The last vector overlaps the
one before it, so only fewer rows than one vector need padding.
"""

from __future__ import annotations

import math

from numba import types

from daskgmm._kernels.compiled.bits import bits_at_most
from daskgmm._kernels.compiled.compiler import ANY_MATRIX, block, given, inlined, kernel, written
from daskgmm._kernels.compiled.softmax import exp, log
from daskgmm._kernels.compiled.vectors import WIDTH, Vector, load, splat, store, where_less
from daskgmm._kernels.layout import PANEL
from daskgmm._types import FloatArray

_ALONE = 50.0  # a component whose log density leads by this leaves the others lost in rounding


@inlined
def _finish(
    cells: FloatArray,
    i: int,
    t: int,
    gradient: Vector,
    centre: FloatArray,
    variances: FloatArray,
    means: FloatArray,
) -> Vector:
    """Write cell i's mean, and return its part of the square."""
    if i >= len(cells):
        return splat(0.0)
    x = load(cells, i, t)
    store(means, i, t, x - gradient * variances[i])
    return gradient * (x - centre[i])


@kernel(given(2), given(2), given(4), given(2), written(3), written(2))
def regress(
    cells: FloatArray,
    centres: FloatArray,
    panels: FloatArray,
    variances: FloatArray,
    means: FloatArray,
    squares: FloatArray,
) -> None:
    d, n = cells.shape
    for j in range(len(centres)):
        own = min(j, len(panels) - 1)
        centre, variance, out = centres[j], variances[own], means[j]
        for start in range(0, n, WIDTH):
            t, square = min(start, n - WIDTH), splat(0.0)
            for p in range(panels.shape[1]):
                panel = panels[own, p]
                g0 = g1 = g2 = g3 = splat(0.0)
                for i in range(d):
                    centred = load(cells, i, t) - centre[i]
                    g0 += centred * panel[i, 0]
                    g1 += centred * panel[i, 1]
                    g2 += centred * panel[i, 2]
                    g3 += centred * panel[i, 3]
                square += _finish(cells, PANEL * p, t, g0, centre, variance, out)
                square += _finish(cells, PANEL * p + 1, t, g1, centre, variance, out)
                square += _finish(cells, PANEL * p + 2, t, g2, centre, variance, out)
                square += _finish(cells, PANEL * p + 3, t, g3, centre, variance, out)
            store(squares, j, t, square)


@inlined
def _at(array: FloatArray, j: int, i: int, t: int) -> Vector:
    return splat(array[j, i, 0]) if array.shape[2] == 1 else load(array[j], i, t)


@block
def _find_peaks(
    cells: FloatArray,
    joint: FloatArray,
    means: FloatArray,
    sds: FloatArray,
    i: int,
    room: FloatArray,
) -> None:
    """Write each aⱼ of column i. A missing value has z = 0."""
    n = cells.shape[1]
    for j in range(len(joint)):
        scale = splat(1 / sds[j, i, 0])
        for start in range(0, n, WIDTH):
            t = min(start, n - WIDTH)
            x = load(cells, i, t)
            if sds.shape[2] > 1:
                scale = 1.0 / load(sds[j], i, t)
            z = (x - _at(means, j, i, t)) * scale
            store(room, j, t, load(joint, j, t) + where_less(x, math.inf, 0.5 * z * z, 0.0))


@inlined
def _two_highest(matrix: FloatArray, t: int) -> tuple[Vector, Vector]:
    top = second = splat(-math.inf)
    for j in range(len(matrix)):
        value = load(matrix, j, t)
        lower = where_less(top, value, top, value)
        top, second = where_less(top, value, value, top), where_less(second, lower, lower, second)
    return top, second


@kernel(
    given(2),
    given(2),
    given(3),
    given(3),
    written(2),
    written(2),
    types.Array(types.float64, 3, "A"),
)
def surprises(
    cells: FloatArray,
    joint: FloatArray,
    means: FloatArray,
    sds: FloatArray,
    log_density: FloatArray,
    peaks: FloatArray,
    out: FloatArray,
) -> None:
    (d, n), k = cells.shape, len(joint)
    for start in range(0, n, WIDTH):
        t, mass = min(start, n - WIDTH), splat(0.0)
        top, _ = _two_highest(joint, t)
        for j in range(k):
            mass += exp(load(joint, j, t) - top)
        store(log_density, 0, t, top + log(mass))
    for i in range(d):
        _find_peaks(cells, joint, means, sds, i, peaks)
        results = out[i]
        for start in range(0, n, WIDTH):
            t = min(start, n - WIDTH)
            x, (top, second) = load(cells, i, t), _two_highest(peaks, t)
            contested = bits_at_most(top - _ALONE, second) != 0  # in any of these rows
            height = mass = expected = splat(0.0)
            for j in range(k):
                lag = where_less(load(peaks, j, t), top, load(peaks, j, t) - top, 0.0)
                share = where_less(lag, -_ALONE, 0.0, exp(lag) if contested else splat(1.0))
                weight = where_less(x, math.inf, share * _at(sds, j, i, t), share)
                height += share
                mass += weight
                expected += weight * _at(means, j, i, t)
            surprise = (top + log(height) if contested else top) - load(log_density, 0, t)
            surprise = where_less(surprise, 0.0, 0.0, surprise)
            store(results, 0, t, expected / mass)
            store(results, 1, t, where_less(x, math.inf, surprise, math.nan))


@kernel(ANY_MATRIX, written(2))
def highest(matrix: FloatArray, found: FloatArray) -> None:
    n = matrix.shape[1]
    for start in range(0, n, WIDTH):
        t, top, place = min(start, n - WIDTH), splat(-math.inf), splat(-1.0)
        for i in range(len(matrix)):
            value = load(matrix, i, t)
            place = where_less(top, value, float(i), place)
            top = where_less(top, value, value, top)
        store(found, 0, t, top)
        store(found, 1, t, place)
