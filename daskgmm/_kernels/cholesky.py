"""Precision factors for a stack of covariance matrices."""

from __future__ import annotations

import math

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from daskgmm._kernels.compiler import kernel, written
from daskgmm._types import FloatArray

_LAPACK_FROM = 30  # features from which LAPACK's blocks repay two calls a matrix


def factorize(covariances: FloatArray) -> FloatArray:
    """The upper triangular U with U Uᵀ = Σ⁻¹, for each Σ in (k, d, d). Reads upper triangles."""
    factors = np.array(covariances, float, order="C")
    if factors.ndim != 3 or factors.shape[1] != factors.shape[2]:
        raise ValueError(f"The covariances must have shape (k, d, d), not {factors.shape}.")
    invert_roots = _by_loops if factors.shape[1] < _LAPACK_FROM else _by_lapack
    done = invert_roots(factors)
    if done < len(factors):
        raise np.linalg.LinAlgError(f"Covariance matrix {done} is not positive definite.")
    return factors


@kernel(written(3))
def _by_loops(matrices: FloatArray) -> int:
    """Replace each Σ = RᵀR by R⁻¹, and count the matrices before the first that has no R."""
    d = matrices.shape[1]
    for j in range(len(matrices)):
        matrix = matrices[j]
        for p in range(d):
            if not 0 < matrix[p, p] < math.inf:
                return j
            # Row p becomes R's, but with the inverse's diagonal.
            matrix[p, p] = scale = 1 / math.sqrt(matrix[p, p])
            for b in range(p + 1, d):
                matrix[p, b] *= scale
                matrix[b, p] = 0.0
            for a in range(p + 1, d):
                for b in range(a, d):
                    matrix[a, b] -= matrix[p, a] * matrix[p, b]
        for b in range(d):
            for a in range(b):
                product = 0.0
                for i in range(a, b):
                    product += matrix[a, i] * matrix[i, b]
                matrix[a, b] = -product * matrix[b, b]
    return len(matrices)


def _by_lapack(matrices: FloatArray) -> int:
    """`_by_loops` for large matrices. A transpose is in Fortran order, so nothing is copied."""
    for j, matrix in enumerate(matrices):
        root, failed = dpotrf(matrix.T, lower=True, overwrite_a=True)
        if failed or not math.isfinite(root.trace()):
            return j
        dtrtri(root, lower=True, overwrite_c=True)
    return len(matrices)
