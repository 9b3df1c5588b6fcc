"""The sufficient statistics of Gaussians."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskgmm._components.gaussian.covariance import CovarianceStructure
from daskgmm._components.statistics import EMPTY, DegenerateError, Statistics
from daskgmm._types import ROUNDING, SUM_ERROR, BoolArray, Clusters, FloatArray


@dataclass(frozen=True)
class Moments(Statistics):
    """Weighted sums for k clusters. Each is about a centre near its mean, so no digits cancel."""

    first: FloatArray  # (k, d): Σ r (x - c)
    second: FloatArray  # a scatter: Σ r (x - c)(x - c)ᵀ
    centre: FloatArray  # (k, d): c
    structure: CovarianceStructure  # gives the scatter's layout

    @classmethod
    def about_means(
        cls,
        weight: FloatArray,
        means: FloatArray,
        scatter: FloatArray,
        structure: CovarianceStructure,
    ) -> Moments:
        return cls(weight, np.zeros(means.shape), scatter, means, structure)

    def about(self, centre: FloatArray) -> Moments:
        """Moves the centres by δ: f' = f - wδ, and S' = S - δfᵀ - f'δᵀ."""
        if centre is self.centre:
            return self
        shift, outer = centre - self.centre, self.structure.outer
        first = self.first - self.weight[:, None] * shift
        second = self.second - outer(shift, self.first)
        second -= outer(first, shift)
        return Moments(self.weight, first, second, centre, self.structure)

    def centred(self) -> Moments:
        """About the means, where `second` is the scatter. Empty clusters keep their centres."""
        weight, first, second = self.weight, self.first, self.second
        total, least = weight.sum(), weight.min()
        if not least > EMPTY * total:
            if not least > -ROUNDING * total:
                raise DegenerateError
            filled = weight > EMPTY * total
            weight, first = np.where(filled, weight, EMPTY * total), first * filled[:, None]
            if not self.structure.shared:
                second = second * self.structure.expand(filled)
        shift = first / weight[:, None]
        # If a mean has moved by millions of sds, the difference below is all rounding error. Taking
        # slightly less off the variances keeps them positive, and the next step finds their digits.
        scatter = self.structure.widen(self.structure.outer(-shift, first), -SUM_ERROR, 0.0)
        scatter += second
        return Moments.about_means(weight, self.centre + shift, scatter, self.structure)

    def __add__(self, other: Moments) -> Moments:
        other = other.about(self.centre)
        sums = self.weight + other.weight, self.first + other.first, self.second + other.second
        return Moments(*sums, self.centre, self.structure)

    def extrapolated(self, earlier: Moments) -> Moments:
        earlier = earlier.about(self.centre)
        weight, first = 2 * self.weight - earlier.weight, 2 * self.first - earlier.first
        return Moments(weight, first, 2 * self.second - earlier.second, self.centre, self.structure)

    def __mul__(self, factor: float) -> Moments:
        scaled = self.weight * factor, self.first * factor, self.second * factor
        return Moments(*scaled, self.centre, self.structure)

    def __getitem__(self, clusters: Clusters) -> Moments:
        """Clusters take their share of a pooled scatter by their weight."""
        own = self.centred() if self.structure.shared else self
        weight = own.weight[clusters]
        if self.structure.shared:
            second = own.second * (weight.sum() / own.weight.sum())
        else:
            second = own.second[clusters]
        return Moments(weight, own.first[clusters], second, own.centre[clusters], own.structure)

    @classmethod
    def concatenate(cls, parts: Sequence[Moments]) -> Moments:
        structure = parts[0].structure
        fields = zip(*((p.weight, p.first, p.second, p.centre) for p in parts), strict=True)
        weight, first, second, centre = map(np.concatenate, fields)
        if structure.shared:
            second = second.sum(axis=0, keepdims=True)
        return cls(weight, first, second, centre, structure)

    def with_fixed_means(self, means: FloatArray, fixed: BoolArray) -> Moments:
        """The M-step then gives the `fixed` clusters these means, and their scatter about them."""
        own = self.centred()
        centres = np.where(fixed[:, None], means, own.centre)
        return Moments.about_means(own.weight, centres, own.about(centres).second, self.structure)

    def with_regression_from(self, other: Moments, columns: BoolArray) -> Moments:
        """These columns y get the regression on the rest x, y = μ + Bᵀx + ε, from `other`."""
        structure, own, theirs = self.structure, self.centred(), other.centred()
        if structure.isotropic:  # one variance for all columns is not a regression's
            return self
        ratio = own.weight / theirs.weight
        if structure.shared:
            ratio = own.weight.sum(keepdims=True) / theirs.weight.sum()
        means, scatter = np.where(columns, theirs.centre, own.centre), own.second.copy()
        lent = theirs.second * structure.expand(ratio)
        if not structure.dense:
            scatter[:, columns] = lent[:, columns]
            return Moments.about_means(own.weight, means, scatter, structure)
        x, y = np.flatnonzero(~columns), np.flatnonzero(columns)
        xx, xy, yx, yy = (np.s_[:, a[:, None], b] for a in (x, y) for b in (x, y))
        slopes = _solve_least_squares(lent[xx], lent[xy])
        means[:, y] += ((own.centre - theirs.centre)[:, None, x] @ slopes)[:, 0]
        scatter[xy] = scatter[xx] @ slopes
        scatter[yx] = scatter[xy].mT
        scatter[yy] = lent[yy] + slopes.mT @ (scatter[xy] - lent[xy])
        return Moments.about_means(own.weight, means, scatter, structure)


def _solve_least_squares(scatter: FloatArray, products: FloatArray) -> FloatArray:
    """Slopes that do not depend on units, and are 0 along any direction without variance."""
    variances = scatter.diagonal(axis1=1, axis2=2)
    sds = np.sqrt(np.where(variances > 0, variances, 1.0))[:, :, None]
    inverse = np.linalg.pinv(scatter / (sds * sds.mT), rtol=1e-10, hermitian=True)
    return inverse @ (products / sds) / sds
