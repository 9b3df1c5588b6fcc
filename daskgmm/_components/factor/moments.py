"""The sufficient statistics of factor analysers: expected sums over rows x and their factors z."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from daskgmm._components.factor.parameters import (
    LEAST_SHARE,
    Factors,
    column_squares,
    pooled,
    positive,
)
from daskgmm._components.gaussian.covariance import DIAGONAL
from daskgmm._components.gaussian.moments import Moments
from daskgmm._components.statistics import EMPTY, DegenerateError, Statistics
from daskgmm._kernels.factors import probed_moments
from daskgmm._types import ROUNDING, BoolArray, Clusters, FloatArray


@dataclass(frozen=True)
class FactorMoments(Statistics):
    """Sums of u = x - μ and of z, where the `frame` says what μ and z are.

    Sums in different frames add once they are in the same, as moments about different centres do.
    """

    first: FloatArray  # (k, d): Σ r u
    second: FloatArray  # (k, d): Σ r u²
    latent: FloatArray  # (k, q): Σ r z
    latent_second: FloatArray  # (k, q, q): Σ r z zᵀ
    cross: FloatArray  # (k, q, d): Σ r z uᵀ
    log_det: FloatArray  # (k,): Σ r log|Cov(z | x)|, for the entropy of the factors
    frame: Factors

    @classmethod
    def of_rows(cls, frame: Factors, values: FloatArray, resp: csr_array) -> FactorMoments:
        """Of complete rows, given their (k, n) weighted responsibilities."""
        sums = probed_moments(values, resp, frame.means, frame.probes)
        return cls.of_sums(frame, resp.sum(axis=1), *sums)

    @classmethod
    def of_sums(
        cls,
        frame: Factors,
        weight: FloatArray,
        first: FloatArray,
        second: FloatArray,
        cross: FloatArray,
    ) -> FactorMoments:
        """Given a complete or completed row, z is linear in u. So its sums follow from these."""
        probes, roots = frame.probes, frame.posterior_roots
        latent_second = cross @ probes.mT + weight[:, None, None] * (roots.mT @ roots)
        latent, log_det = _times(probes, first), weight * frame.latent_log_dets
        return cls(weight, first, second, latent, latent_second, cross, log_det, frame)

    @classmethod
    def expected(cls, own: Factors, weight: FloatArray) -> FactorMoments:
        """What this weight of rows from each component would give. `estimate` undoes it."""
        k, q, d = own.loadings.shape
        least = positive(ROUNDING * own.variances)  # a frame must be invertible
        frame = replace(own, uniquenesses=np.maximum(own.uniquenesses, least))
        each = weight[:, None, None]
        sums = np.zeros((k, d)), weight[:, None] * own.variances, np.zeros((k, q)), each * np.eye(q)
        return cls(weight, *sums, each * own.loadings, weight * frame.latent_log_dets, frame)

    @property
    def columns(self) -> Moments:
        """The sums of each column alone."""
        return Moments(self.weight, self.first, self.second, self.frame.means, DIAGONAL)

    def about(self, frame: Factors) -> FactorMoments:
        """In another frame, whose factors z' = Az + b stand for the same point μ + Λz.

        That is as far as the new frame can tell: factors too weak to be seen stay as they are.
        """
        old = self.frame
        if frame.equals(old):
            return self
        columns, shift = self.columns.about(frame.means), frame.means - old.means
        turn = frame.probes @ (old.loadings - frame.loadings).mT + np.eye(self.latent.shape[1])
        offset, turned = -_times(frame.probes, shift), _times(turn, self.latent)
        latent = turned + self.weight[:, None] * offset
        latent_second = turn @ self.latent_second @ turn.mT
        latent_second += _outer(turned, offset) + _outer(offset, latent)
        cross = turn @ self.cross
        cross += np.stack([offset, -turned], axis=2) @ np.stack([columns.first, shift], axis=1)
        log_det = self.log_det + 2 * self.weight * np.linalg.slogdet(turn)[1]
        sums = columns.first, columns.second, latent, latent_second, cross, log_det
        return FactorMoments(self.weight, *sums, frame)

    def estimate(self) -> Factors:
        """The M-step, with no floor: regress x on z, then give z zero mean and unit covariance.

        The second part (parameter expansion; Liu, Rubin and Wu, 1998) saves EM many slow steps.
        """
        columns = self.columns.centred()
        filled = self.weight > EMPTY * self.weight.sum()
        per_row = np.where(filled, 1 / columns.weight, 0.0)
        latent = self.latent * per_row[:, None]
        covariances = self.latent_second * per_row[:, None, None] - _outer(latent, latent)
        covariances[~filled] = np.eye(latent.shape[1])
        if not np.isfinite(covariances).all():
            raise DegenerateError
        spreads, axes = np.linalg.eigh(covariances)
        if not spreads.min() > 0:
            raise DegenerateError
        whitening = (axes * (per_row[:, None] / np.sqrt(spreads))[:, None]) @ axes.mT
        loadings = whitening @ (self.cross - _outer(latent, self.first))
        uniquenesses = columns.second * per_row[:, None] - column_squares(loadings)
        scales = self.frame.variances + abs(self.second) * per_row[:, None]
        if (uniquenesses < -LEAST_SHARE * scales).any():  # momentum has overshot
            raise DegenerateError
        return Factors(columns.centre, loadings, uniquenesses.clip(min=0))

    def lower_bound(self, own: Factors) -> FloatArray:
        """(k,): Σ r (E log p(x, z) + the entropy of z), which is Σ r log p(x) in its own frame."""
        sums, q = self.about(own), self.latent.shape[1]
        fitted = sums.latent_second @ own.loadings - 2 * sums.cross
        residuals = sums.second + np.einsum("kqd,kqd->kd", fitted, own.loadings)
        squares = (residuals / own.uniquenesses).sum(axis=1)
        squares += np.trace(sums.latent_second, axis1=1, axis2=2)
        constants = q - np.log(math.tau * own.uniquenesses).sum(axis=1)
        return (sums.weight * constants + sums.log_det - squares) / 2

    def merged_with(self, other: FactorMoments) -> FactorMoments:
        """Two components' factors have nothing in common, so their sums cannot just be added."""
        weight = self.weight + other.weight
        share = (self.weight / positive(weight)).clip(0, 1)
        both = FactorMoments.concatenate([self, other]).estimate()
        own = np.arange(len(weight))
        return self.expected(pooled(both[own], both[own + len(own)], share), weight)

    def with_fixed_means(self, means: FloatArray, fixed: BoolArray) -> FactorMoments:
        """The M-step then gives the `fixed` clusters these means, as it fits no intercept."""
        own = self.about(
            replace(self.frame, means=np.where(fixed[:, None], means, self.frame.means))
        )
        return replace(own, first=own.first * ~fixed[:, None], latent=own.latent * ~fixed[:, None])

    @property
    def _sums(self) -> tuple[FloatArray, ...]:
        by_column = self.weight, self.first, self.second
        return *by_column, self.latent, self.latent_second, self.cross, self.log_det

    def __add__(self, other: FactorMoments) -> FactorMoments:
        return _of(list(map(np.add, self._sums, other.about(self.frame)._sums)), self.frame)

    def __mul__(self, factor: float) -> FactorMoments:
        return _of([sums * factor for sums in self._sums], self.frame)

    def __getitem__(self, components: Clusters) -> FactorMoments:
        return _of([sums[components] for sums in self._sums], self.frame[components])

    @classmethod
    def concatenate(cls, parts: Sequence[FactorMoments]) -> FactorMoments:
        fields = zip(*(part._sums for part in parts), strict=True)
        frame = Factors.concatenate([part.frame for part in parts])
        return _of(list(map(np.concatenate, fields)), frame)


def _of(sums: Sequence[FloatArray], frame: Factors) -> FactorMoments:
    weight, first, second, latent, latent_second, cross, log_det = sums
    return FactorMoments(weight, first, second, latent, latent_second, cross, log_det, frame)


def _times(matrices: FloatArray, vectors: FloatArray) -> FloatArray:
    return (matrices @ vectors[:, :, None])[:, :, 0]


def _outer(a: FloatArray, b: FloatArray) -> FloatArray:
    return a[:, :, None] * b[:, None, :]
