"""Each cell given the other cells of its row.

Arrays have a column for each row, so that a vector's lanes are rows. The last vector overlaps the
one before it, so only fewer rows than one vector need padding.
"""

from __future__ import annotations

import math

import numpy as np
from numba import types

from daskgmm._kernels.bits import bits_not_less
from daskgmm._kernels.compiler import ANY_MATRIX, block, given, inlined, kernel, written
from daskgmm._kernels.distances import PANEL
from daskgmm._kernels.layout import aligned, width_of
from daskgmm._kernels.softmax import exp, log
from daskgmm._kernels.vectors import WIDTH, Vector, load, splat, store, where_less
from daskgmm._types import FloatArray, IntArray

_ALONE = 50.0  # nats by which a component must lead for the others to be lost in rounding


def in_panels(matrices: FloatArray) -> FloatArray:
    """(k, d, d) as `regress` takes it: PANEL columns at a time."""
    k, d, _ = matrices.shape
    padded = np.pad(matrices, ((0, 0), (0, 0), (0, width_of(d) - d)))
    return np.ascontiguousarray(
        padded.reshape(k, d, width_of(d) // PANEL, PANEL).transpose(0, 2, 1, 3)
    )


def regress(
    cells: FloatArray, centres: FloatArray, panels: FloatArray, variances: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """With g = Λ(x - μ): the (k, d, n) means xᵢ - gᵢ/Λᵢᵢ, and the (k, n) squares gᵀ(x - μ).

    The (d, n) cells are complete. `panels` holds Λ and `variances` 1/Λᵢᵢ, for each or for all.
    """
    (k, d), n = centres.shape, cells.shape[1]
    if len(cells) != d or panels.shape[2] != d or variances.shape != (len(panels), d):
        raise ValueError(f"Cells of shape {cells.shape} do not fit means of shape {(k, d)}.")
    means, squares = aligned((k, d, max(n, WIDTH))), np.empty((k, max(n, WIDTH)))
    _regress(
        padded(cells), *map(np.ascontiguousarray, (centres, panels, variances)), means, squares
    )
    return means[:, :, :n], squares[:, :n]


def surprises(
    cells: FloatArray, joint: FloatArray, means: FloatArray, sds: FloatArray, out: FloatArray
) -> None:
    """Write each cell's expected value and its surprise, NaN for a hole, to (d, 2, n) `out`.

    With lⱼ the (k, n) log joint densities and zⱼ a cell's z-scores, aⱼ = lⱼ + zⱼ²/2 is what lⱼ
    would be with the cell at its mean. The surprise is log Σ exp aⱼ - log Σ exp lⱼ, and without the
    cell a component's weight is sdⱼ exp aⱼ. `means` and `sds` are (k, d, n), or (k, d, 1).
    """
    (d, n), k = cells.shape, len(joint)
    shapes = (k, d, n), (k, d, 1)
    if means.shape not in shapes or sds.shape not in shapes or joint.shape != (k, n):
        raise ValueError(f"Cells of shape {cells.shape} do not fit means of shape {means.shape}.")
    if out.shape != (d, 2, n) or (out.size > 2 * d and out.strides[2] != out.itemsize):
        raise ValueError(f"The results need {(d, 2, n)} places, with the rows side by side.")
    room = out if n >= WIDTH else np.empty((d, 2, WIDTH))
    by_cell = (np.ascontiguousarray(a) if a.shape[2] == 1 else padded(a) for a in (means, sds))
    spare = np.empty((1, max(n, WIDTH))), aligned((k, max(n, WIDTH)))
    _surprises(padded(cells), padded(joint), *by_cell, *spare, room)
    if room is not out:
        out[:] = room[:, :, :n]


def highest(matrix: FloatArray) -> tuple[FloatArray, IntArray]:
    """`np.nanmax` and `np.nanargmax` along the first axis: -inf and -1 where all is NaN."""
    n = matrix.shape[1]
    found = np.empty((2, max(n, WIDTH)))
    _highest(matrix if n >= WIDTH and matrix.strides[1] == 8 else padded(matrix), found)
    return found[0, :n], found[1, :n].astype(np.int64)


def padded(array: FloatArray) -> FloatArray:
    n = array.shape[-1]
    if n >= WIDTH:
        return np.ascontiguousarray(array)
    padded = np.ones((*array.shape[:-1], WIDTH))
    padded[..., :n] = array
    return padded


@inlined
def _finish(
    cells: FloatArray,
    i: int,
    t: int,
    pull: Vector,
    centre: FloatArray,
    variances: FloatArray,
    means: FloatArray,
) -> Vector:
    """Write cell i's mean, and return its part of the square."""
    if i >= len(cells):
        return splat(0.0)
    x = load(cells, i, t)
    store(means, i, t, x - pull * variances[i])
    return pull * (x - centre[i])


@kernel(given(2), given(2), given(4), given(2), written(3), written(2))
def _regress(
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
    """Write each aⱼ of column i. A hole has z = 0."""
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
def _surprises(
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
            contested = bits_not_less(second, top - _ALONE) != 0  # in any of these rows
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
def _highest(matrix: FloatArray, found: FloatArray) -> None:
    n = matrix.shape[1]
    for start in range(0, n, WIDTH):
        t, top, place = min(start, n - WIDTH), splat(-math.inf), splat(-1.0)
        for i in range(len(matrix)):
            value = load(matrix, i, t)
            place = where_less(top, value, float(i), place)
            top = where_less(top, value, value, top)
        store(found, 0, t, top)
        store(found, 1, t, place)
