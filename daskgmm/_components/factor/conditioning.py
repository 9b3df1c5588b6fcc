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
    complete, with_holes = partial(_complete_factors, own), partial(_factors_with_holes, own)
    return assembled(by_column(values), len(own.means), complete, with_holes)


def _complete_factors(own: Factors, cells: FloatArray) -> Found:
    residuals, variances = cells - own.means[:, :, None], own.conditional_variances[:, :, None]
    latent = own.probes @ residuals
    residuals -= own.loadings.mT @ latent
    pulls = residuals * (1 / own.uniquenesses[:, :, None])
    squares = np.einsum("kdn,kdn->kn", pulls, residuals) + (latent**2).sum(axis=1)
    pulls *= variances
    return own.log_peaks[:, None] - squares / 2, cells - pulls, np.sqrt(variances)


def _factors_with_holes(own: Factors, cells: FloatArray) -> Found:
    found = [_one_with_holes(own[one], cells.T) for one in np.arange(len(own.means))[:, None]]
    log_density, means, variances = map(np.array, zip(*found, strict=True))
    return log_density, means, np.sqrt(variances)


def _one_with_holes(own: Factors, values: FloatArray) -> tuple[FloatArray, ...]:
    """With s = λᵀ Cov(z) λ, a hole has the variance ψ + s, and another cell ψ²/(ψ - s)."""
    given = Conditioned.of(own, values)
    (loadings,), (uniquenesses,), q = own.loadings, own.uniquenesses, own.loadings.shape[1]
    doubts = given.covariances.reshape(-1, q * q) @ (loadings[:, None] * loadings).reshape(
        q * q, -1
    )
    precisions = np.maximum((1 - doubts / uniquenesses) / uniquenesses, 1 / own.variances)
    variances = np.where(given.holes, uniquenesses + doubts, 1 / precisions)
    pulls = (given.centred - given.latent @ loadings) / uniquenesses
    means = own.means + given.centred - np.where(given.holes, 0.0, pulls * variances)
    return given.log_density, means.T, variances.T
