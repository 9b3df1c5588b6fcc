"""The E-step and moments of factor analysers.

With u = x - μ, a row's expected factors are z = Bu, for the component's (q, d) probes B.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from daskgmm._kernels.launch import BaseKernel, centred_members
from daskgmm._kernels.loader import compiled
from daskgmm._kernels.sweep import FactorDensity
from daskgmm._types import FloatArray


class FactorKernel(BaseKernel):
    """Its `second` moments are (k, q + 1, d): Σ r z uᵀ, and then a row of Σ r u²."""

    def __init__(self, density: FactorDensity):
        k, q, d = density.loadings.shape
        shapes = [array.shape for array in density]
        if shapes != [(k,), (k, d), (k, q, d), (k, d), (k, q, d), (k, q, d), (k,)]:
            raise ValueError(f"Loadings of shape {(k, q, d)} do not fit the shapes {shapes}.")
        self.k, self.d, self._sweeper = k, d, compiled().FactorSweeper(density)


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
