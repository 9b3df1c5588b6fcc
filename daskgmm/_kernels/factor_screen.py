"""Finds the few factor analysers that matter to each row, from all distances in float32.

    (x - μ)ᵀΣ⁻¹(x - μ) = D - ‖Vx - Vμ‖²,    where D = Σ (x - μ)²/ψ and Σ⁻¹ = Ψ⁻¹ - VᵀV

Rows and means are moved to a common origin first. With M = Σ μ²/ψ, each Vx is then off by about
ε(√D + √M), and ‖Vx - Vμ‖² ≤ D, so the distance is off by about ε(D + √(DM) + εM).
"""

from __future__ import annotations

import math

import numpy as np
from numba import types

from daskgmm._kernels.compiler import given, inlined, kernel, written
from daskgmm._kernels.layout import SingleArray, aligned
from daskgmm._kernels.vectors import SINGLE_WIDTH, Vector, load, store, zeros_for
from daskgmm._types import BoolArray, FloatArray

_PANEL = 4  # rows of V whose sums fill the registers
_PAIRS = 2**16  # that are judged at once, so that they stay in the cache
# Rounding errors grow as the root of the number of terms. ε is float32's rounding times √d + 8
# times one of these: dozens of standard deviations, or for a rough E-step a few.
_SLACK, _ROUGH_SLACK = 4.0, 0.5


class FactorScreen:
    def __init__(
        self,
        constants: FloatArray,
        means: FloatArray,
        uniquenesses: FloatArray,
        explained: FloatArray,
    ) -> None:
        """`constants` are the joint log densities at the means, and `explained` is V, (k, q, d)."""
        k, self.q, d = explained.shape
        self.origin, self.scales = np.sort(means, axis=0)[k // 2], uniquenesses.min(axis=0) ** -0.5
        centred, inverse_sds, lines = means - self.origin, uniquenesses**-0.5, k * self.q
        self.projections = np.zeros((lines + -lines % _PANEL, d + 1), np.float32)  # V, then -Vμ
        with np.errstate(over="ignore"):
            self.projections[:lines, :d] = (explained / self.scales).reshape(lines, d)
            self.projections[:lines, d] = -(explained @ centred[:, :, None]).ravel()
            self.inverse_sds = (inverse_sds / self.scales).astype(np.float32, order="C")
            self.means = (centred * inverse_sds).astype(np.float32, order="C")
            self.mean_squares = np.square(self.means).sum(axis=1, keepdims=True)
        self.doubled_constants = 2 * (constants - constants.max()).astype(np.float32)[:, None]

    def candidates(self, values: FloatArray, margin: float, rough: bool) -> BoolArray:
        """(k, n): the components that may be within `margin` nats of each row's likeliest."""
        k, (n, d) = len(self.means), values.shape
        epsilon = (_ROUGH_SLACK if rough else _SLACK) * 2.0**-24 * (math.sqrt(d) + 8)
        beaten, tile = np.empty((k, n), bool), aligned((d, SINGLE_WIDTH), np.float32)
        size = max(_PAIRS // k // SINGLE_WIDTH, 1) * SINGLE_WIDTH
        components = self.origin, self.scales, self.means, self.inverse_sds, self.projections
        with np.errstate(over="ignore", invalid="ignore"):  # what overflows is never beaten
            for at in range(0, n, size):
                rows = values[at : at + size]
                padded = np.zeros((2, k, len(rows) + -len(rows) % SINGLE_WIDTH), np.float32)
                _sum_squares(rows, *components, self.q, tile, *padded)
                whole, explained = padded[:, :, : len(rows)]
                doubled = explained - whole + self.doubled_constants
                errors = whole + np.sqrt(whole * self.mean_squares) + epsilon * self.mean_squares
                errors *= epsilon
                lowest = (doubled - errors).max(axis=0) - 2 * margin
                lowest[~np.isfinite(lowest)] = np.nan
                np.less(doubled + errors, lowest, out=beaten[:, at : at + size])
        return ~beaten


@inlined
def _add_square(out: SingleArray, j: int, at: int, projected: Vector) -> None:
    if j < len(out):  # the last panel is padded
        store(out, j, at, load(out, j, at) + projected * projected)


@kernel(
    *(given(2), given(1), given(1), *[given(2, types.float32)] * 3),
    *(types.intp, *[written(2, types.float32)] * 3),
)
def _sum_squares(
    values: FloatArray,
    origin: FloatArray,
    scales: FloatArray,
    means: SingleArray,
    inverse_sds: SingleArray,
    projections: SingleArray,
    q: int,
    tile: SingleArray,
    whole: SingleArray,
    explained: SingleArray,
) -> None:
    """D into `whole`, and ‖Vx - Vμ‖² onto `explained`. A vector holds one column of many rows."""
    n, d = values.shape
    for at in range(0, n, SINGLE_WIDTH):
        for t in range(SINGLE_WIDTH):
            row = min(at + t, n - 1)
            for i in range(d):
                tile[i, t] = (values[row, i] - origin[i]) * scales[i]
        for j in range(0, len(means), 2):
            other = min(j + 1, len(means) - 1)
            first = second = zeros_for(tile)
            for i in range(d):
                x = load(tile, i, 0)
                u = x * inverse_sds[j, i] - means[j, i]
                v = x * inverse_sds[other, i] - means[other, i]
                first += u * u
                second += v * v
            store(whole, j, at, first)
            store(whole, other, at, second)
        for line in range(0, len(projections), _PANEL):
            a = b = c = e = zeros_for(tile)
            for i in range(d):
                x = load(tile, i, 0)
                a += x * projections[line, i]
                b += x * projections[line + 1, i]
                c += x * projections[line + 2, i]
                e += x * projections[line + 3, i]
            _add_square(explained, line // q, at, a + projections[line, d])
            _add_square(explained, (line + 1) // q, at, b + projections[line + 1, d])
            _add_square(explained, (line + 2) // q, at, c + projections[line + 2, d])
            _add_square(explained, (line + 3) // q, at, e + projections[line + 3, d])
