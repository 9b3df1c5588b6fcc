"""Finds the few factor analysers that matter to each row, from all distances in float32.

    (x - μ)ᵀΣ⁻¹(x - μ) = D - ‖Vx - Vμ‖²,    where D = Σ (x - μ)²/ψ and Σ⁻¹ = Ψ⁻¹ - VᵀV

Rows and means are moved to a common origin first. With M = Σ μ²/ψ, each Vx is then off by about
ε(√D + √M), and ‖Vx - Vμ‖² ≤ D, so the distance is off by about ε(D + √(DM) + εM).
"""

from __future__ import annotations

import math

import numpy as np

from daskgmm._kernels.layout import PANEL, aligned
from daskgmm._kernels.loader import compiled
from daskgmm._kernels.vectors import WIDTH
from daskgmm._types import BoolArray, FloatArray

_SINGLE_WIDTH = 2 * WIDTH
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
        self.projections = np.zeros((lines + -lines % PANEL, d + 1), np.float32)  # V, then -Vμ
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
        beaten, tile = np.empty((k, n), bool), aligned((d, _SINGLE_WIDTH), np.float32)
        size = max(_PAIRS // k // _SINGLE_WIDTH, 1) * _SINGLE_WIDTH
        components = self.origin, self.scales, self.means, self.inverse_sds, self.projections
        with np.errstate(over="ignore", invalid="ignore"):  # what overflows is never beaten
            for at in range(0, n, size):
                rows = values[at : at + size]
                padded = np.zeros((2, k, len(rows) + -len(rows) % _SINGLE_WIDTH), np.float32)
                compiled().sum_factor_squares(rows, *components, self.q, tile, *padded)
                whole, explained = padded[:, :, : len(rows)]
                doubled = explained - whole + self.doubled_constants
                errors = whole + np.sqrt(whole * self.mean_squares) + epsilon * self.mean_squares
                errors *= epsilon
                lowest = (doubled - errors).max(axis=0) - 2 * margin
                lowest[~np.isfinite(lowest)] = np.nan
                np.less(doubled + errors, lowest, out=beaten[:, at : at + size])
        return ~beaten
