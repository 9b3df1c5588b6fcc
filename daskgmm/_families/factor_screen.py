"""Finds the few components that matter to each row, by matrix products in float32.

    (x - μ)ᵀΣ⁻¹(x - μ) = Σ x²/ψ - 2 Σ xμ/ψ + Σ μ²/ψ - ‖Vx - Vμ‖²

No term exceeds twice Σ (x² + μ²)/ψ, so a multiple of that sum allows for their rounding.
"""

from __future__ import annotations

import math

import numpy as np

from daskgmm._families.loadings import Factors
from daskgmm._types import BoolArray, FloatArray

_PRODUCTS = 2**21  # that are held at once; fewer would repack the components more often
_MOST_ROWS = 1024  # at once, so that a small model's products stay in the cache
# Rounding errors grow as the root of the number of terms. In units of float32's rounding times
# √d + 8, these are about twenty standard deviations, and for a rough E-step two.
_SLACK, _ROUGH_SLACK = 2.0, 0.2


class Screen:
    def __init__(self, own: Factors, constants: FloatArray) -> None:
        """`constants` are the joint log densities at the means."""
        k, q, d = own.loadings.shape
        self.origin = np.sort(own.means, axis=0)[k // 2]
        self.scales = own.uniquenesses.min(axis=0) ** -0.5
        centred, explained = own.means - self.origin, own.explained
        pulls = centred / own.uniquenesses
        self.linear = np.empty((k, q + 1, d + 1), np.float32)  # rows get a last column of ones
        with np.errstate(over="ignore"):
            np.divide(explained, self.scales, out=self.linear[:, :q, :d], casting="same_kind")
            self.linear[:, :q, d:] = -(explained @ centred[:, :, None])
            self.linear[:, q, :d], self.linear[:, q, d] = 2 * pulls / self.scales, 2 * constants
            self.quadratic = np.column_stack(
                [1 / (own.uniquenesses * self.scales**2), (pulls * centred).sum(axis=1)]
            ).astype(np.float32)
        self.linear[:, q, d].clip(min=-1e30, out=self.linear[:, q, d])  # a weight may be 0

    def candidates(self, values: FloatArray, margin: float, rough: bool) -> BoolArray:
        """(k, n): the components that may be within `margin` nats of each row's likeliest."""
        (k, width, _), (n, d) = self.linear.shape, values.shape
        slack = 2 * (_ROUGH_SLACK if rough else _SLACK) * 2.0**-24 * (math.sqrt(d) + 8)
        size = min(max(_PRODUCTS // (k * width), 64), _MOST_ROWS)
        beaten, points = np.empty((k, n), bool), np.ones((min(size, n), d + 1), np.float32)
        products = np.empty(k * width * len(points), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):  # a row that overflows beats none
            for at in range(0, n, size):
                centred = values[at : at + size] - self.origin
                x = points[: len(centred)]
                np.multiply(centred, self.scales, out=x[:, :d], casting="same_kind")
                linear = products[: k * width * len(x)].reshape(k, width, -1)
                np.matmul(self.linear.reshape(k * width, -1), x.T, out=linear.reshape(-1, len(x)))
                sizes = self.quadratic @ np.square(x).T
                doubled = np.einsum("kqn,kqn->kn", linear[:, :-1], linear[:, :-1])
                doubled += linear[:, -1]
                doubled -= sizes
                sizes *= slack
                lowest = (doubled - sizes).max(axis=0) - 2 * margin
                lowest[~np.isfinite(lowest)] = np.nan
                doubled += sizes
                np.less(doubled, lowest, out=beaten[:, at : at + size])
        return ~beaten
