"""Sums by column, at the same speed for rows in C and in Fortran order."""

from __future__ import annotations

import math
from collections.abc import Iterator

from daskgmm._kernels.compiled.compiler import ANY_MATRIX, ANY_VECTOR, kernel, written
from daskgmm._kernels.compiled.layout import SingleArray
from daskgmm._types import FloatArray

_STRETCH = 512  # rows that stay in the cache while each of their columns is read
_PIECE = 2**17  # float32 cells converted at a time: few calls, and a copy that stays in the cache


def add_power_sums(values: FloatArray | SingleArray, sums: FloatArray) -> None:
    """Add each column's Σ x and Σ x² to the two rows of `sums`."""
    for rows in _pieces(values):
        _add_power_sums(values[rows].astype(float, copy=False), sums)


def describe(values: FloatArray | SingleArray, weights: FloatArray, out: FloatArray) -> None:
    """Update each column's weight, mean, scatter, minimum and maximum in `out`, skipping NaN."""
    for rows in _pieces(values):
        _describe(values[rows].astype(float, copy=False), weights[rows], out)


def _pieces(values: FloatArray | SingleArray) -> Iterator[slice]:
    """Float64 rows all at once, and others in whole stretches, which gives the same bits."""
    if values.dtype == float:
        yield slice(None)
        return
    size = _STRETCH * max(_PIECE // (_STRETCH * max(values.shape[1], 1)), 1)
    for start in range(0, len(values), size):
        yield slice(start, start + size)


@kernel(ANY_MATRIX, written(2))
def _add_power_sums(values: FloatArray, sums: FloatArray) -> None:
    for start in range(0, len(values), _STRETCH):
        stretch = values[start : start + _STRETCH]
        for i in range(values.shape[1]):
            # Two of each sum, so that neither waits for its last addition.
            even = odd = even_square = odd_square = 0.0
            for t in range(len(stretch) // 2):
                x, y = stretch[2 * t, i], stretch[2 * t + 1, i]
                even, even_square = even + x, even_square + x * x
                odd, odd_square = odd + y, odd_square + y * y
            last = stretch[-1, i] if len(stretch) % 2 else 0.0
            sums[0, i] += even + odd + last
            sums[1, i] += even_square + odd_square + last * last


@kernel(ANY_MATRIX, ANY_VECTOR, written(2))
def _describe(values: FloatArray, weights: FloatArray, out: FloatArray) -> None:
    for start in range(0, len(values), _STRETCH):
        stretch, masses = values[start : start + _STRETCH], weights[start : start + _STRETCH]
        for i in range(values.shape[1]):
            centre, low, high = out[1, i], out[3, i], out[4, i]
            weight, first, second = out[0, i], 0.0, 0.0
            for t in range(len(stretch)):
                x, w = stretch[t, i], masses[t] if len(masses) else 1.0
                if not math.isnan(x):
                    if weight == 0:
                        centre = x
                    weight += w
                    first += w * (x - centre)
                    second += w * (x - centre) * (x - centre)
                    low, high = x if x < low else low, x if x > high else high
            if weight > 0:
                out[0, i], out[1, i] = weight, centre + first / weight
                out[2, i] += max(second - first * first / weight, 0.0)
                out[3, i], out[4, i] = low, high
