"""The forms in which a sweep takes its components. Each has its own loops."""

from __future__ import annotations

from typing import NamedTuple

from daskgmm._types import FloatArray

# Of a precision factor U, where U Uᵀ = Σ⁻¹.
TRIANGULAR = 0  # (k, d, d): an upper triangular matrix for each component
SHARED = 1  # (1, d, d): one upper triangular matrix for all components
DIAGONAL = 2  # (k, d)
ISOTROPIC = 3  # (k, 1)


class FactorDensity(NamedTuple):
    constants: FloatArray  # (k,): the log joint densities at the means
    means: FloatArray  # (k, d)
    loadings: FloatArray  # (k, q, d)
    uniquenesses: FloatArray  # (k, d)
    probes: FloatArray  # (k, q, d)
    explained: FloatArray  # (k, q, d): V, with Σ⁻¹ = Ψ⁻¹ - VᵀV
    latent_log_dets: FloatArray  # (k,): log|Cov(z | x)| for a complete row
