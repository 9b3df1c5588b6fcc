"""One column's distribution in each of n rows."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri, softmax

from daskgmm._families.conditional import Conditional
from daskgmm._types import FloatArray

_MOST_STEPS = 200  # of a quantile's search: bisection alone would end long before
_SETTLED = 1e-13  # the error in a quantile's probability, as a share of the nearer tail's


@dataclass(frozen=True)
class Numbers:
    """A mixture of normals and, with noise, a last component that is uniform."""

    weights: FloatArray  # (k, n)
    means: FloatArray  # (k, n)
    sds: FloatArray  # (k, n)
    ends_in_uniform: bool = False

    @classmethod
    def of(cls, conditional: Conditional, offsets: FloatArray, i: int) -> Numbers:
        """Column i, given the other cells of each row."""
        joint, cells = conditional.log_density + offsets[:, None], conditional.cells[i]
        means, sds = (
            np.broadcast_to(a[:, i], joint.shape) for a in (conditional.means, conditional.sds)
        )
        present = ~np.isnan(cells)
        if present.any():
            own = ((cells - means) / sds) ** 2 / 2 + np.log(sds * math.sqrt(math.tau))
            joint += np.where(present, own, 0.0)
        if (noise := conditional.noise) is None:
            return cls(softmax(joint, axis=0), means, sds)
        width, ones = noise.box.widths[i], np.ones_like(cells)
        return cls(
            softmax(np.vstack([joint, noise.log_joint + np.where(present, math.log(width), 0)]), 0),
            np.vstack([means, noise.box.centre[i] * ones]),
            np.vstack([sds, width / math.sqrt(12) * ones]),
            ends_in_uniform=True,
        )

    @property
    def mean(self) -> FloatArray:
        return (self.weights * self.means).sum(axis=0)

    @property
    def sd(self) -> FloatArray:
        return np.sqrt((self.weights * (self.sds**2 + (self.means - self.mean) ** 2)).sum(axis=0))

    def quantile(self, probability: float | FloatArray) -> FloatArray:
        """By Newton's method, kept between the components' own quantiles by bisection."""
        # The upper tail is the lower one of the mirror image, where nothing rounds to 1.
        signs = np.where(np.broadcast_to(probability, self.weights.shape[1]) > 0.5, -1.0, 1.0)
        tails = np.where(signs < 0, 1 - probability, probability)
        means = self.means * signs
        own = means + self.sds * ndtri(tails)
        if self.ends_in_uniform:
            own[-1] = means[-1] + self.sds[-1] * math.sqrt(12) * (tails - 0.5)
        low, high, found = own.min(axis=0), own.max(axis=0), (self.weights * own).sum(axis=0)
        moves, rows = high - low, np.flatnonzero(low < high)
        for _ in range(_MOST_STEPS):
            if not len(rows):
                break
            x, left = (
                found[rows],
                Numbers(
                    self.weights[:, rows], means[:, rows], self.sds[:, rows], self.ends_in_uniform
                ),
            )
            below, slope = left._cdf_and_density(x)
            excess = below - tails[rows]
            low[rows] = np.where(excess < 0, x, low[rows])
            high[rows] = np.where(excess < 0, high[rows], x)
            newton = x - excess / np.maximum(slope, 1e-300)
            trusted = (low[rows] <= newton) & (newton <= high[rows])
            trusted &= abs(newton - x) <= moves[rows] / 2
            after = np.where(trusted, newton, (low[rows] + high[rows]) / 2)
            goes_on = (abs(excess) > _SETTLED * tails[rows]) & (after != x)
            moves[rows], found[rows] = abs(after - x), np.where(goes_on, after, x)
            rows = rows[goes_on]
        return found * signs

    def _cdf_and_density(self, x: FloatArray) -> tuple[FloatArray, FloatArray]:
        z = (x - self.means) / self.sds
        below, heights = ndtr(z), np.exp(-(z**2) / 2) / math.sqrt(math.tau)
        if self.ends_in_uniform:
            below[-1] = np.clip(z[-1] / math.sqrt(12) + 0.5, 0, 1)
            heights[-1] = np.where(abs(z[-1]) < math.sqrt(3), 1 / math.sqrt(12), 0.0)
        return (self.weights * below).sum(axis=0), (self.weights * heights / self.sds).sum(axis=0)
