"""Factor analysers for groups. Their covariances are held in full, beside their loadings."""

from __future__ import annotations

import numpy as np

from daskgmm._components.factor.moments import FactorMoments
from daskgmm._components.factor.parameters import Factors, column_squares, positive
from daskgmm._groups.mixtures import Mixtures, as_matrices, diagonals, flat
from daskgmm._types import FloatArray

# Steps of EM towards the likeliest factors. The next M-step goes on from where they end.
_STEPS = 4
# A column keeps this share of its variance to itself, since EM is slow to leave a smaller one.
_LEAST_UNIQUE = 1e-3
# The first loadings explain this share of the variance along the longest axes.
_FIRST_SHARE = 0.5


def nearest_factors(
    covariances: FloatArray, previous: Mixtures, q: int
) -> tuple[FloatArray, FloatArray]:
    """The (G, k, q, d) loadings Λᵀ under which these covariances are likely, and ΛΛᵀ + Ψ."""
    matrices, variances = flat(covariances), flat(diagonals(covariances))
    loadings = flat(previous.loadings)
    if not loadings.size:
        scales = np.sqrt(positive(variances))[:, None]
        lengths, axes = np.linalg.eigh(matrices / scales / scales.mT)
        lengths = np.sqrt(_FIRST_SHARE * lengths[:, -q:, None].clip(min=_LEAST_UNIQUE))
        loadings, uniquenesses = lengths * axes.mT[:, -q:] * scales, (1 - _FIRST_SHARE) * variances
    else:
        uniquenesses = flat(previous.variances) - column_squares(loadings)
    origin, ones = np.zeros(variances.shape), np.ones(len(variances))
    for _ in range(_STEPS):
        least = _LEAST_UNIQUE * positive(variances)
        frame = Factors(origin, loadings, np.maximum(uniquenesses, least))
        own = FactorMoments.of_sums(frame, ones, origin, variances, frame.probes @ matrices)
        estimate = own.estimate()
        loadings, uniquenesses = estimate.loadings, estimate.uniquenesses
    whole = loadings.mT @ loadings + as_matrices(
        np.maximum(uniquenesses, _LEAST_UNIQUE * variances)
    )
    return loadings.reshape(*covariances.shape[:2], q, -1), whole.reshape(covariances.shape)
