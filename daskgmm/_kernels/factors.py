"""The E-step and moments of factor analysers.

With u = x - μ, a row's expected factors are z = Bu, for the component's (q, d) probes B.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from daskgmm._kernels.launch import BaseKernel, centred_members
from daskgmm._kernels.loader import compiled
from daskgmm._types import FloatArray


class FactorKernel(BaseKernel):
    """Its `second` moments are (k, q + 1, d): Σ r z uᵀ, and then a row of Σ r u²."""

    def __init__(
        self,
        constants: FloatArray,
        means: FloatArray,
        loadings: FloatArray,
        uniquenesses: FloatArray,
        probes: FloatArray,
        explained: FloatArray,
        latent_log_dets: FloatArray,
    ):
        """`constants` are the log joint densities at the means, and `explained` is V.

        With it, Σ⁻¹ = Ψ⁻¹ - VᵀV. `latent_log_dets` are log|Cov(z | x)| for a complete row.
        """
        self.k, _, self.d = loadings.shape
        shapes = constants.shape, means.shape, uniquenesses.shape, probes.shape, explained.shape
        if shapes != ((self.k,), *[(self.k, self.d)] * 2, *[loadings.shape] * 2):
            raise ValueError(f"Loadings of shape {loadings.shape} do not fit the shapes {shapes}.")
        self._sweeper = compiled().FactorSweeper(
            constants, means, loadings, uniquenesses, probes, explained, latent_log_dets
        )


def probed_moments(
    values: FloatArray, resp: csr_array, centres: FloatArray, probes: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Σ r u and Σ r u², (k, d), and Σ r z uᵀ, (k, q, d), for (k, n) responsibilities."""
    (first, second), cross = np.zeros((2, *centres.shape)), np.zeros(probes.shape)
    for j, shares, centred in centred_members(values, resp, centres):
        first[j] += shares @ centred
        cross[j] += (probes[j] @ centred.T * shares) @ centred
        second[j] += shares @ np.square(centred, out=centred)
    return first, second, cross
