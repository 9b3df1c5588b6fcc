"""Factor analysers, given some values of each row."""

from __future__ import annotations

from functools import partial

import numpy as np

from daskgmm._components.conditional import Conditional, by_column
from daskgmm._components.factor.missing import Conditioned
from daskgmm._components.factor.parameters import Factors
from daskgmm._components.gaussian.conditioning import Found, assembled
from daskgmm._types import FloatArray


def condition_factors(own: Factors, values: FloatArray) -> Conditional:
    """g = (x - μ - Λz)/ψ for the expected factors z, so nothing is d × d."""
    complete, incomplete = partial(_complete_factors, own), partial(_factors_incomplete, own)
    return assembled(by_column(values), len(own.means), complete, incomplete)


def _complete_factors(own: Factors, cells: FloatArray) -> Found:
    residuals, variances = cells - own.means[:, :, None], own.conditional_variances[:, :, None]
    latent = own.probes @ residuals
    residuals -= own.loadings.mT @ latent
    gradients = residuals * (1 / own.uniquenesses[:, :, None])
    squares = np.einsum("kdn,kdn->kn", gradients, residuals) + (latent**2).sum(axis=1)
    gradients *= variances
    return own.log_peaks[:, None] - squares / 2, cells - gradients, np.sqrt(variances), 0.0


def _factors_incomplete(own: Factors, cells: FloatArray) -> Found:
    found = [_one_incomplete(own[one], cells.T) for one in np.arange(len(own.means))[:, None]]
    log_density, means, variances, entropy = map(np.array, zip(*found, strict=True))
    return log_density, means, np.sqrt(variances), entropy


def _one_incomplete(own: Factors, values: FloatArray) -> tuple[FloatArray, ...]:
    """With s = λᵀ Cov(z) λ, a missing value has the variance ψ + s, and another ψ²/(ψ - s)."""
    given = Conditioned.of(own, values)
    (loadings,), (uniquenesses,), q = own.loadings, own.uniquenesses, own.loadings.shape[1]
    from_factors = given.covariances.reshape(-1, q * q) @ (loadings[:, None] * loadings).reshape(
        q * q, -1
    )
    precisions = np.maximum((1 - from_factors / uniquenesses) / uniquenesses, 1 / own.variances)
    variances = np.where(given.missing, uniquenesses + from_factors, 1 / precisions)
    gradients = (given.centred - given.latent @ loadings) / uniquenesses
    means = own.means + given.centred - np.where(given.missing, 0.0, gradients * variances)
    return given.log_density, means.T, variances.T, given.missing_entropy
