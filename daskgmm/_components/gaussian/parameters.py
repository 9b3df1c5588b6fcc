"""The parameters of k Gaussians."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskgmm._components.gaussian.covariance import CovarianceStructure
from daskgmm._components.gaussian.normals import Correlated, Uncorrelated
from daskgmm._types import Clusters, FloatArray


@dataclass(frozen=True)
class GaussianParameters:
    """`covariance.py` gives the shapes of the covariances and of their factors."""

    structure: CovarianceStructure
    means: FloatArray  # (k, d)
    covariances: FloatArray
    factors: FloatArray  # U, with U Uᵀ = Σ⁻¹

    @classmethod
    def of(
        cls, structure: CovarianceStructure, means: FloatArray, covariances: FloatArray
    ) -> GaussianParameters:
        return cls(structure, means, covariances, structure.factorize(covariances))

    def __reduce__(self) -> tuple[type[GaussianParameters], tuple[object, ...]]:
        # What is cached need not travel to workers.
        return type(self), (self.structure, self.means, self.covariances, self.factors)

    def __getitem__(self, clusters: Clusters) -> GaussianParameters:
        own = slice(None) if self.structure.shared else clusters
        return GaussianParameters(
            self.structure, self.means[clusters], self.covariances[own], self.factors[own]
        )

    @property
    def variances(self) -> FloatArray:
        """(k, d)"""
        return self.for_each_column(self.structure.diagonal(self.covariances))

    def for_each_column(self, variances: FloatArray) -> FloatArray:
        """(k, d), from variances that clusters or columns may share."""
        if variances.shape == self.means.shape:
            return variances
        return np.broadcast_to(variances, self.means.shape)

    @property
    def log_peaks(self) -> FloatArray:
        """(k,): each cluster's log density at its mean."""
        k, d = self.means.shape
        peaks = self.structure.log_det(self.factors, d) - d / 2 * math.log(math.tau)
        return peaks.repeat(k) if self.structure.shared else peaks

    @cached_property
    def normals(self) -> Correlated | Uncorrelated:
        kind = Correlated if self.structure.dense else Uncorrelated
        return kind(self.structure, self.means, self.covariances, self.factors, self.log_peaks)

    def projected_covariances(self, basis: FloatArray) -> FloatArray:
        """(k, m, m): BᵀΣⱼB for a (d, m) basis, without building the matrices of a diagonal type."""
        if self.structure.dense:
            seen = basis.T @ self.covariances @ basis
        else:
            seen = np.einsum("da,kd,db->kab", basis, self.variances, basis)
        return np.broadcast_to(seen, (len(self.means), *seen.shape[1:]))
