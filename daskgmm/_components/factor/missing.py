"""Factor analysers on rows with missing values: Woodbury's identity on the columns they have."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from daskgmm._components.factor.moments import FactorMoments
from daskgmm._components.factor.parameters import Factors
from daskgmm._types import FloatArray


@dataclass(frozen=True)
class Conditioned:
    """One component, given the values that each of n rows has."""

    own: Factors  # of one component
    missing: FloatArray  # (n, d): 1 where a value is missing, and else 0
    centred: FloatArray  # (n, d): E[x - μ]
    latent: FloatArray  # (n, q): E[z]
    covariances: FloatArray  # (n, q, q): of z
    log_dets: FloatArray  # (n,): of those
    log_density: FloatArray  # (n,): of the values that the row has

    @classmethod
    def of(cls, own: Factors, values: FloatArray) -> Conditioned:
        (loadings,), (uniquenesses,) = own.loadings, own.uniquenesses
        q, missing = len(loadings), np.isnan(values)
        present, weighted = 1.0 - missing, loadings / uniquenesses
        centred = np.where(missing, 0.0, values - own.means)
        by_column = (weighted[:, None] * loadings).reshape(q * q, -1)
        precisions = (present @ by_column.T).reshape(-1, q, q) + np.eye(q)
        covariances, log_dets = np.linalg.inv(precisions), -np.linalg.slogdet(precisions)[1]
        latent = np.einsum("nab,nb->na", covariances, centred @ weighted.T)
        fitted = latent @ loadings
        centred = np.where(missing, fitted, centred)
        squares = (centred - fitted) ** 2 @ (1 / uniquenesses) + (latent**2).sum(axis=1)
        log_density = (log_dets - present @ np.log(math.tau * uniquenesses) - squares) / 2
        return cls(own, 1 - present, centred, latent, covariances, log_dets, log_density)

    @property
    def missing_entropy(self) -> FloatArray:
        """(n,): minus the expected log density of the missing values, given the others."""
        unique = self.missing @ (1 + np.log(math.tau * self.own.uniquenesses[0]))
        return (unique + self.log_dets - self.own.latent_log_dets) / 2

    def moments(self, resp: FloatArray) -> FactorMoments:
        """A missing value is λᵀz + ε, so the variances of z and ε add to the sums of its mean."""
        (loadings,), (uniquenesses,) = self.own.loadings, self.own.uniquenesses
        q, d = loadings.shape
        covariances = self.covariances.reshape(-1, q * q) * resp[:, None]
        in_missing = np.einsum(
            "abd,bd->ad", (covariances.T @ self.missing).reshape(q, q, d), loadings
        )
        second = resp @ self.centred**2 + (in_missing * loadings).sum(axis=0)
        weighted = self.latent.T * resp
        return FactorMoments(
            weight=resp.sum(keepdims=True),
            first=resp[None] @ self.centred,
            second=second + resp[None] @ self.missing * uniquenesses,
            latent=resp[None] @ self.latent,
            latent_second=weighted @ self.latent + covariances.sum(axis=0).reshape(1, q, q),
            cross=(weighted @ self.centred + in_missing)[None],
            log_det=resp[None] @ self.log_dets,
            frame=self.own,
        )
