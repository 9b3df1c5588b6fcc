"""Sufficient statistics: all that an M-step needs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskgmm._model.covariance import DegenerateError, Structure
from daskgmm._types import FloatArray


@dataclass(frozen=True)
class Moments:
    """Weighted sums for k components, each about a centre near its mean so that none cancels.

    About the same centres they are linear: blocks add, and samples scale and subtract.
    """

    structure: Structure
    centre: FloatArray  # (k, d): c
    weight: FloatArray  # (k,): Σ r
    first: FloatArray  # (k, d): Σ r (x - c)
    second: FloatArray  # a scatter: Σ r (x - c)(x - c)ᵀ

    @classmethod
    def of(cls, structure: Structure, values: FloatArray, resp: FloatArray) -> Moments:
        """The moments of complete rows, given their (k, n) weighted responsibilities."""
        centre = values[resp.argmax(axis=1)]  # a real row: a constant column gets exact zeros
        first = np.empty_like(centre)
        k, d = centre.shape
        second = np.zeros((1 if structure.shared else k, *(d,) * (1 + structure.dense)))
        for j, shares in enumerate(resp):
            rows = np.flatnonzero(shares)
            centred = values[rows] - centre[j]
            weighted = centred * shares[rows, None]
            first[j] = shares[rows] @ centred
            second[j % len(second)] += (
                weighted.T @ centred if structure.dense else (weighted * centred).sum(axis=0)
            )
        return cls(structure, centre, resp.sum(axis=1), first, second)

    def about(self, centre: FloatArray) -> Moments:
        """Move the centres by δ: f' = f - wδ, and S' = S - δfᵀ - f'δᵀ."""
        if centre is self.centre:
            return self
        shift, outer = centre - self.centre, self.structure.outer
        first = self.first - self.weight[:, None] * shift
        second = self.second - outer(shift, self.first) - outer(first, shift)
        return Moments(self.structure, centre, self.weight, first, second)

    def centred(self) -> Moments:
        """About the means, where `second` is the scatter. Empty components keep their centres."""
        tiny = 1e-30 * self.weight.sum()
        weight, first, second = self.weight, self.first, self.second
        if not weight.min() > tiny:
            if not weight.min() > -1e-9 * weight.sum():
                raise DegenerateError
            filled = weight > tiny
            weight, first = np.where(filled, weight, tiny), first * filled[:, None]
            second = second if self.structure.shared else second * self.structure.expand(filled)
        shift = first / weight[:, None]
        scatter = second - self.structure.outer(shift, first)
        return Moments(self.structure, self.centre + shift, weight, np.zeros_like(first), scatter)

    def __add__(self, other: Moments) -> Moments:
        other = other.about(self.centre)
        sums = self.weight + other.weight, self.first + other.first, self.second + other.second
        return Moments(self.structure, self.centre, *sums)

    def __mul__(self, factor: float) -> Moments:
        scaled = self.weight * factor, self.first * factor, self.second * factor
        return Moments(self.structure, self.centre, *scaled)

    def __sub__(self, other: Moments) -> Moments:
        return self + other * -1

    def reorder(self, order: np.ndarray) -> Moments:
        second = self.second if self.structure.shared else self.second[order]
        parts = self.centre[order], self.weight[order], self.first[order]
        return Moments(self.structure, *parts, second)


@dataclass(frozen=True)
class Totals:
    """What one E-step finds."""

    moments: Moments
    log_likelihood: float  # Σ w log p(x)
    doubt: float  # -Σ w log max r, which ICL adds to BIC

    def __add__(self, other: Totals) -> Totals:
        return Totals(
            self.moments + other.moments,
            self.log_likelihood + other.log_likelihood,
            self.doubt + other.doubt,
        )
