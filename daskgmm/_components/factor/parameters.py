"""The parameters of factor analysers: x = μ + Λz + ε, with z ~ N(0, I) and ε ~ N(0, diag ψ).

Woodbury's identity gives all that is needed of Σ = ΛΛᵀ + Ψ through the (q, q) matrix
M = I + ΛᵀΨ⁻¹Λ. Loadings are held transposed, as (k, q, d), so that a factor is a row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskgmm._components.statistics import DegenerateError
from daskgmm._types import Clusters, FloatArray

# When factors are chosen, a factor and a column's own noise each get at least this share of the
# other's variance. EM is slow to leave a smaller one, and never leaves 0.
LEAST_SHARE = 1e-3


@dataclass(frozen=True)
class Factors:
    means: FloatArray  # (k, d)
    loadings: FloatArray  # (k, q, d): Λᵀ
    uniquenesses: FloatArray  # (k, d): ψ

    def __reduce__(self) -> tuple[type[Factors], tuple[FloatArray, ...]]:
        return type(self), self._arrays  # without what is cached

    def __getitem__(self, components: Clusters) -> Factors:
        return Factors(*(array[components] for array in self._arrays))

    @classmethod
    def concatenate(cls, parts: Sequence[Factors]) -> Factors:
        return cls(*map(np.concatenate, zip(*(part._arrays for part in parts), strict=True)))

    def equals(self, other: Factors) -> bool:
        return self is other or all(map(np.array_equal, self._arrays, other._arrays))

    @property
    def _arrays(self) -> tuple[FloatArray, ...]:
        return self.means, self.loadings, self.uniquenesses

    @cached_property
    def variances(self) -> FloatArray:
        """(k, d)"""
        return self.uniquenesses + column_squares(self.loadings)

    @cached_property
    def posterior_roots(self) -> FloatArray:
        """(k, q, q): triangular R with RᵀR = M⁻¹, the covariance of z given a row."""
        if not self.uniquenesses.min() > 0:
            raise DegenerateError
        precisions = (self.loadings / self.uniquenesses[:, None]) @ self.loadings.mT
        try:
            return np.linalg.inv(np.linalg.cholesky(precisions + np.eye(precisions.shape[1])))
        except np.linalg.LinAlgError:
            raise DegenerateError from None

    @property
    def woodbury_factor(self) -> FloatArray:
        """(k, q, d): V with Σ⁻¹ = Ψ⁻¹ - VᵀV."""
        factor = self.posterior_roots @ self.loadings
        factor /= self.uniquenesses[:, None]
        return factor

    @cached_property
    def probes(self) -> FloatArray:
        """(k, q, d): B with E[z | x] = B (x - μ)."""
        return self.posterior_roots.mT @ self.woodbury_factor

    @cached_property
    def latent_log_dets(self) -> FloatArray:
        """(k,): log|M⁻¹|"""
        return 2 * np.log(self.posterior_roots.diagonal(axis1=1, axis2=2)).sum(axis=1)

    @cached_property
    def log_peaks(self) -> FloatArray:
        """(k,): each component's log density at its mean."""
        return (self.latent_log_dets - np.log(math.tau * self.uniquenesses).sum(axis=1)) / 2

    @cached_property
    def conditional_variances(self) -> FloatArray:
        """(k, d): each column's variance given all others."""
        precisions = 1 / self.uniquenesses - column_squares(self.woodbury_factor)
        return 1 / np.maximum(precisions, 1 / self.variances)  # the difference may have rounded

    def projected_covariances(self, basis: FloatArray) -> FloatArray:
        """(k, m, m): BᵀΣⱼB for a (d, m) basis."""
        seen = self.loadings @ basis
        return seen.mT @ seen + np.einsum("da,kd,db->kab", basis, self.uniquenesses, basis)


def column_squares(loadings: FloatArray) -> FloatArray:
    """(k, d): the diagonal of ΛΛᵀ."""
    return np.einsum("kqd,kqd->kd", loadings, loadings)


def pooled(a: Factors, b: Factors, share: FloatArray) -> Factors:
    """One component for each pair, in which a has this share of the rows.

    Together they have 2q + 1 factors. The q strongest stay, and the rest join the uniquenesses.
    """
    q, own = a.loadings.shape[1], share[:, None]
    gaps = a.means - b.means
    parts = (a.loadings, own), (b.loadings, 1 - own), (gaps[:, None], own * (1 - own))
    factors = np.concatenate([part * np.sqrt(weight)[:, None] for part, weight in parts], axis=1)
    uniquenesses = own * a.uniquenesses + (1 - own) * b.uniquenesses
    common = column_squares(factors)
    units = positive(uniquenesses + LEAST_SHARE * common)  # so that no one column decides
    axes = np.linalg.eigh((factors / units[:, None]) @ factors.mT)[1][:, :, -q:]
    # Of all rotations of the factors, the nearest to a's own lets statistics of the two still add.
    left, _, right = np.linalg.svd(axes[:, :q])
    loadings = left @ right @ axes.mT @ factors
    uniquenesses += (common - column_squares(loadings)).clip(min=0)
    return Factors(b.means + own * gaps, loadings, uniquenesses)


def positive(variances: FloatArray) -> FloatArray:
    """With 1 for a column that does not vary, and so has no loadings for its unit to matter to."""
    return np.where(variances > 0, variances, 1.0)
