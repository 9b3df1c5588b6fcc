"""Precision factors for a stack of covariance matrices."""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from daskgmm._types import FloatArray

# NumPy inverts a whole stack in one call, but does not know that the matrices are triangular.
# That is faster than two LAPACK calls for each matrix only if they are small and there are several.
_MOST_STACKED_FEATURES = 10
_LEAST_STACKED_MATRICES = 8


def factorize(covariances: FloatArray) -> FloatArray:
    """The upper triangular U with U Uᵀ = Σ⁻¹, for each Σ in (k, d, d). Reads upper triangles."""
    factors = np.array(covariances, float, order="C")
    if factors.ndim != 3 or factors.shape[1] != factors.shape[2]:
        raise ValueError(f"The covariances must have shape (k, d, d), not {factors.shape}.")
    k, d, _ = factors.shape
    if not d:
        return factors
    if d <= _MOST_STACKED_FEATURES and k >= _LEAST_STACKED_MATRICES:
        with suppress(np.linalg.LinAlgError):  # the loop below finds the matrix that is at fault
            roots = np.linalg.cholesky(factors, upper=True)
            if np.isfinite(roots).all():
                return np.linalg.inv(roots)
    for j, matrix in enumerate(factors.mT):  # LAPACK overwrites a transpose without copying it
        root, failed = dpotrf(matrix, lower=True, overwrite_a=True)
        if failed or not math.isfinite(sum(root.diagonal().tolist())):
            raise np.linalg.LinAlgError(f"Covariance matrix {j} is not positive definite.")
        dtrtri(root, lower=True, overwrite_c=True)
    return factors
