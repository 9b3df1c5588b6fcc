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
# With far more matrices, a few NumPy calls for each cell of them all are faster still.
_LEAST_MATRICES_A_FEATURE = 50


def factorize(covariances: FloatArray) -> FloatArray:
    """The upper triangular U with U Uᵀ = Σ⁻¹, for each Σ in (k, d, d). Reads upper triangles."""
    factors = np.array(covariances, float, order="C")
    if factors.ndim != 3 or factors.shape[1] != factors.shape[2]:
        raise ValueError(f"The covariances must have shape (k, d, d), not {factors.shape}.")
    k, d, _ = factors.shape
    if not d:
        return factors
    if d <= _MOST_STACKED_FEATURES and k >= _LEAST_MATRICES_A_FEATURE * d:
        by_cell = _cell_by_cell(factors)
        if np.isfinite(by_cell).all():
            return by_cell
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


def _cell_by_cell(covariances: FloatArray) -> FloatArray:
    """Σ = RᵀR, and then U = R⁻¹. A matrix that is not positive definite gets NaN or infinity."""
    cells = covariances.transpose(1, 2, 0).copy()
    d, inverse = len(cells), np.zeros(cells.shape)
    with np.errstate(all="ignore"):
        for p in range(d):
            cells[p, p:] -= np.einsum("ak,abk->bk", cells[:p, p], cells[:p, p:])
            root = np.sqrt(cells[p, p])
            cells[p, p:] /= root
            inverse[p, p] = root / (root * root)
            inverse[:p, p] = np.einsum("abk,bk->ak", inverse[:p, :p], cells[:p, p]) / -root
    return inverse.transpose(2, 0, 1).copy()
