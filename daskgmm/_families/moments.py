"""The sufficient statistics of Gaussians."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskgmm._families.covariance import CovarianceModel
from daskgmm._families.family import DegenerateError
from daskgmm._families.statistics import Statistics
from daskgmm._types import FloatArray

# Shares of the total weight. A component is empty below the first. Rounding in a difference of
# moments may leave a weight as low as the second.
_EMPTY, _ROUNDING = 1e-30, -1e-9


@dataclass(frozen=True)
class Moments(Statistics):
    """Weighted sums for k components, each about a centre near its mean so that none cancels."""

    first: FloatArray  # (k, d): Σ r (x - c)
    second: FloatArray  # a scatter: Σ r (x - c)(x - c)ᵀ
    centre: FloatArray  # (k, d): c
    model: CovarianceModel  # gives the scatter's layout

    def about(self, centre: FloatArray) -> Moments:
        """Move the centres by δ: f' = f - wδ, and S' = S - δfᵀ - f'δᵀ."""
        if centre is self.centre:
            return self
        shift, outer = centre - self.centre, self.model.outer
        first = self.first - self.weight[:, None] * shift
        second = self.second - outer(shift, self.first)
        second -= outer(first, shift)
        return Moments(self.weight, first, second, centre, self.model)

    def centred(self) -> Moments:
        """About the means, where `second` is the scatter. Empty components keep their centres."""
        weight, first, second = self.weight, self.first, self.second
        total = weight.sum()
        if not weight.min() > _EMPTY * total:
            if not weight.min() > _ROUNDING * total:
                raise DegenerateError
            filled = weight > _EMPTY * total
            weight, first = np.where(filled, weight, _EMPTY * total), first * filled[:, None]
            if not self.model.shared:
                second = second * self.model.expand(filled)
        shift = first / weight[:, None]
        scatter = self.model.outer(-shift, first)
        scatter += second
        return Moments(weight, np.zeros_like(first), scatter, self.centre + shift, self.model)

    def __add__(self, other: Moments) -> Moments:
        other = other.about(self.centre)
        sums = self.weight + other.weight, self.first + other.first, self.second + other.second
        return Moments(*sums, self.centre, self.model)

    def __mul__(self, factor: float) -> Moments:
        scaled = self.weight * factor, self.first * factor, self.second * factor
        return Moments(*scaled, self.centre, self.model)

    def __getitem__(self, components: np.ndarray) -> Moments:
        """Of a pooled scatter, components take their share by weight."""
        own = self.centred() if self.model.shared else self
        weight = own.weight[components]
        if self.model.shared:
            second = own.second * (weight.sum() / own.weight.sum())
        else:
            second = own.second[components]
        return Moments(weight, own.first[components], second, own.centre[components], own.model)

    @classmethod
    def concatenate(cls, parts: Sequence[Moments]) -> Moments:
        model = parts[0].model
        fields = zip(*((p.weight, p.first, p.second, p.centre) for p in parts), strict=True)
        weight, first, second, centre = map(np.concatenate, fields)
        if model.shared:
            second = second.sum(axis=0, keepdims=True)
        return cls(weight, first, second, centre, model)
