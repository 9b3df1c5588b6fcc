"""The linear algebra of factor analysers, for the conditioning in `normal/conditioning.py`."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from daskgmm._components.factor.moments import FactorMoments
from daskgmm._components.factor.parameters import Factors
from daskgmm._components.normal.conditioning import Completion, Links, Normals
from daskgmm._components.normal.patterns import Batch
from daskgmm._kernels.factors import FactorKernel
from daskgmm._kernels.sweep import FactorDensity
from daskgmm._types import FloatArray


class LowRank(Normals):
    """The hidden variables are the factors z, so nothing is d × d."""

    def __init__(self, own: Factors) -> None:
        self.own, self.means, self.log_peaks = own, own.means, own.log_peaks
        self.n_factors = own.loadings.shape[1]

    @cached_property
    def links(self) -> Links:
        loadings, noise = self.own.loadings, self.own.uniquenesses
        log_dets = -self.own.latent_log_dets
        return Links(loadings / noise[:, None], loadings, 1 / noise, noise, log_dets)

    @property
    def variances(self) -> tuple[FloatArray, FloatArray]:
        return self.own.variances, self.own.conditional_variances

    def hidden_precisions(self, batch: Batch) -> FloatArray:
        (k, q, d), (slopes, loadings, *_) = self.own.loadings.shape, self.links
        observed = slopes[:, None] * ~batch.missing.T[:, None]
        sums = observed.reshape(k, -1, d) @ loadings.mT
        return (sums.reshape(k, -1, q, q) + np.eye(q)).transpose(2, 3, 0, 1)

    def distances(self, centred: FloatArray) -> tuple[FloatArray, FloatArray]:
        """‖x - μ - Λz‖²/ψ + ‖z‖² for the expected factors z. Nothing cancels in this sum."""
        latent = self.own.probes @ centred
        residuals = self.own.loadings.mT @ latent
        np.subtract(centred, residuals, out=residuals)
        residuals *= self._inverse_sds
        squares = np.einsum("kdn,kdn->kn", residuals, residuals)
        return squares + np.einsum("kqn,kqn->kn", latent, latent), residuals

    def gradients(self, residuals: FloatArray) -> FloatArray:
        return residuals * self._inverse_sds

    def scatter(self, given: Completion, resp: FloatArray, weighted: FloatArray) -> FloatArray:
        """(k, q + 1, d): Σ r E[z uᵀ], and then Σ r E[u²]."""
        loadings = self.own.loadings
        k, q, d = loadings.shape
        with_factors = np.zeros(loadings.shape)  # Σ r Cov(z, u), which only missing values have
        for batch, sums in given.hidden_scatters(resp):
            by_column = sums.reshape(q * q * k, -1) @ batch.missing.T.astype(float)
            with_factors += np.einsum("abkd,kbd->kad", by_column.reshape(q, q, k, d), loadings)
        cross = self.own.probes @ given.centred @ weighted.mT + with_factors
        squares = np.einsum("kdn,kdn->kd", weighted, given.centred) + given.noise_scatter(resp)
        squares += np.einsum("kqd,kqd->kd", with_factors, loadings)
        return np.concatenate([cross, squares[:, None]], axis=1)

    def statistics(
        self, weight: FloatArray, first: FloatArray, scatter: FloatArray
    ) -> FactorMoments:
        return FactorMoments.of_sums(self.own, weight, first, scatter[:, -1], scatter[:, :-1])

    def kernel(self, constants: FloatArray) -> FactorKernel:
        own = self.own
        arrays = own.means, own.loadings, own.uniquenesses, own.probes, own.woodbury_factor
        return FactorKernel(FactorDensity(constants, *arrays, own.latent_log_dets))

    @property
    def _inverse_sds(self) -> FloatArray:
        return self.own.uniquenesses[:, :, None] ** -0.5
