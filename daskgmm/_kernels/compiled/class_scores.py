"""The loops of `_kernels/class_scores.py`, which describes what they compute.

With p = (f + d)/2 and uⱼ = exp(-cⱼ/p) (f + ‖Uⱼᵀ(x - μⱼ)‖²), a class's sum is Σ uⱼ ^ -p. About the
smallest u it is u ^ -p Σ (u/uⱼ) ^ p, which takes no logarithm or exponential for each component.
"""

from __future__ import annotations

import math

import numpy as np
from numba import types

from daskgmm._kernels.compiled.compiler import block, given, inlined, kernel, written
from daskgmm._kernels.compiled.distances import triangular
from daskgmm._kernels.compiled.softmax import exp, log
from daskgmm._kernels.compiled.vectors import (
    WIDTH,
    Vector,
    load,
    splat,
    square_root,
    store,
    where_less,
)
from daskgmm._kernels.layout import aligned
from daskgmm._types import FloatArray, IntArray

# So many rows are worked on at once, which keeps them in the processor's first cache.
_TILE = 128
# Terms are raised to the exponential of this, since subnormal numbers would be slow.
_NEGLIGIBLE = -100.0


def student_mixtures(*arrays: np.ndarray, degrees_of_freedom: int, scores: FloatArray) -> None:
    d, most = len(arrays[0]), np.diff(arrays[-1]).max()
    tile, terms = aligned((d, _TILE)), aligned((most, _TILE))
    tile[:] = 0.0
    least_ratio = math.exp(2 * _NEGLIGIBLE / (degrees_of_freedom + d))
    _student_mixtures(*arrays, degrees_of_freedom, least_ratio, tile, terms, scores)


@inlined
def _half_power(base: Vector, twice_the_power: int) -> Vector:
    """By repeated squaring."""
    result, power = square_root(base) if twice_the_power & 1 else splat(1.0), twice_the_power >> 1
    while power:
        if power & 1:
            result = result * base
        base, power = base * base, power >> 1
    return result


@block
def _sum_terms(
    terms: FloatArray, n: int, scales: FloatArray, twice_the_power: int, least_ratio: float
) -> None:
    """From each component's -(f + ‖y‖²)/2 to the class's score, in the first row."""
    for t in range(0, n, WIDTH):
        least = splat(math.inf)
        for j in range(len(scales)):
            own = load(terms, j, t) * (-2.0 * scales[j])
            store(terms, j, t, own)
            least = where_less(own, least, own, least)
        score = log(least) * (-0.5 * twice_the_power)
        if len(scales) > 1:
            mass = splat(0.0)
            for j in range(len(scales)):
                ratio = least / load(terms, j, t)
                ratio = where_less(ratio, least_ratio, least_ratio, ratio)
                mass += _half_power(ratio, twice_the_power)
            score += log(mass)
        store(terms, 0, t, score)


_MODEL = given(2), given(4), given(1), given(1, types.int64), types.int64, types.float64


@kernel(given(2), *_MODEL, written(2), written(2), written(2))
def _student_mixtures(
    points: FloatArray,
    means: FloatArray,
    panels: FloatArray,
    scales: FloatArray,
    bounds: IntArray,
    degrees_of_freedom: int,
    least_ratio: float,
    tile: FloatArray,
    terms: FloatArray,
    scores: FloatArray,
) -> None:
    d, n_rows = points.shape
    for start in range(0, n_rows, _TILE):
        n = min(_TILE, n_rows - start)
        for a in range(d):
            source, copy = points[a, start:], tile[a]
            for t in range(n):
                copy[t] = source[t]
        for c in range(len(scores)):
            first, stop = bounds[c], bounds[c + 1]
            for j in range(first, stop):
                own = terms[j - first :]
                triangular(tile, n, means[j], panels[j], 0, -0.5 * degrees_of_freedom, own)
            _sum_terms(terms, n, scales[first:stop], degrees_of_freedom + d, least_ratio)
            summed, target = terms[0], scores[c, start:]
            for t in range(n):
                target[t] = summed[t]


@kernel(given(2), types.float64, written(2))
def log_softmax(scores: FloatArray, lowest: float, log_proba: FloatArray) -> None:
    """The last vector overlaps the one before it."""
    n = scores.shape[1]
    for start in range(0, n, WIDTH):
        t, top, mass = min(start, n - WIDTH), splat(-math.inf), splat(0.0)
        for c in range(len(scores)):
            top = where_less(top, load(scores, c, t), load(scores, c, t), top)
        for c in range(len(scores)):
            mass += exp(load(scores, c, t) - top)
        log_mass = log(mass)
        for c in range(len(scores)):
            own = load(scores, c, t) - top - log_mass
            store(log_proba, c, t, where_less(own, lowest, lowest, own))
