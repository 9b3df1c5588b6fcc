"""A quantile of each row's own mixture of normals, with a vector's lanes as rows.

For z ≤ 0 the normal distribution function is Φ(z) = exp(-z²/2) t g(t), with t = 1 / (1 + |z|/c).
g is smooth from t = 0 to 1, so one polynomial gives Φ with a small relative error in all the tail.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
from numba import types
from numpy.polynomial import chebyshev
from scipy.special import erfcx

from daskgmm._kernels.compiled.bits import bits_at_most
from daskgmm._kernels.compiled.compiler import given, inlined, kernel, written
from daskgmm._kernels.compiled.softmax import exp
from daskgmm._kernels.compiled.vectors import WIDTH, Vector, load, splat, store, where_less
from daskgmm._kernels.newton import MOST_STEPS, PEAK, SETTLED, UNIFORM_PEAK
from daskgmm._types import FloatArray

_KNEE = 5.0  # c
_N_TERMS = 22  # of g: an even number, with which Φ is right to 1e-14

# Rows of a search's table.
_TAIL, _LOW, _HIGH, _GUESS = range(4)


def search_quantiles(*arrays: FloatArray, n_normals: int, found: FloatArray) -> None:
    _search(*arrays, n_normals, _tail_series(), found)


@cache
def _tail_series() -> FloatArray:
    """g as a polynomial in 2t - 1, with the highest power first."""

    def g(centred: Any) -> Any:
        t = (centred + 1) / 2
        return erfcx(_KNEE * (1 / t - 1) / math.sqrt(2)) / (2 * t)

    return np.array(chebyshev.cheb2poly(chebyshev.chebinterpolate(g, _N_TERMS - 1))[::-1], float)


@inlined
def _abs(x: Vector) -> Vector:
    return where_less(x, 0.0, 0.0 - x, x)


@inlined
def _normal(z: Vector, series: FloatArray) -> tuple[Vector, Vector]:
    """The standard normal's distribution function and density."""
    root = exp(-0.25 * z * z)  # its square reaches further into the tail than `exp` does
    t = _KNEE / (_KNEE + _abs(z))
    centred = 2.0 * t - 1.0
    square, odd, even = centred * centred, splat(series[0]), splat(series[1])
    for term in range(2, _N_TERMS, 2):  # two sums, so that neither waits for the other
        odd, even = odd * square + series[term], even * square + series[term + 1]
    tail = root * root * t * (odd * centred + even)
    return where_less(z, 0.0, tail, 1.0 - tail), root * root * PEAK


@inlined
def _uniform(z: Vector) -> tuple[Vector, Vector]:
    below = z * UNIFORM_PEAK + 0.5
    density = where_less(_abs(below - 0.5), 0.5, UNIFORM_PEAK, 0.0)
    return where_less(below, 0.0, 0.0, where_less(below, 1.0, below, 1.0)), density


@kernel(given(2), given(2), given(2), given(2), types.intp, given(1), written(2))
def _search(
    weights: FloatArray,
    means: FloatArray,
    scales: FloatArray,
    table: FloatArray,
    n_normals: int,
    series: FloatArray,
    found: FloatArray,
) -> None:
    """Newton's method, kept in its bracket by bisection. A settled lane waits, and stays put."""
    k, n = weights.shape
    for start in range(0, n, WIDTH):
        t = min(start, n - WIDTH)
        tail, x = load(table, _TAIL, t), load(table, _GUESS, t)
        low, high = load(table, _LOW, t), load(table, _HIGH, t)
        move = high - low
        for _ in range(MOST_STEPS):
            if not bits_at_most(splat(1.0), where_less(0.0, move, 1.0, 0.0)):
                break
            excess, slope = 0.0 - tail, splat(1e-300)
            for j in range(k):
                z = (x - load(means, j, t)) * load(scales, j, t)
                below, density = _normal(z, series) if j < n_normals else _uniform(z)
                excess += load(weights, j, t) * below
                slope += load(weights, j, t) * load(scales, j, t) * density
            low, high = where_less(excess, 0.0, x, low), where_less(excess, 0.0, high, x)
            newton, middle = x - excess / slope, 0.5 * (low + high)
            after = where_less(newton, low, middle, where_less(high, newton, middle, newton))
            after = where_less(0.5 * move, _abs(newton - x), middle, after)
            after = where_less(SETTLED * tail, _abs(excess), after, x)
            after = where_less(0.0, move, after, x)
            x, move = after, _abs(after - x)
        store(found, 0, t, x)
