"""Precision factors for a stack of covariance matrices."""

from __future__ import annotations

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from daskgmm._types import FloatArray

# For very many small matrices, a few NumPy calls for each cell of them all are faster than two
# LAPACK calls for each matrix.
_MOST_FEATURES_BY_CELL = 10
_LEAST_MATRICES_A_FEATURE = 20


def factorize(covariances: FloatArray) -> FloatArray:
    """The upper triangular U with U Uᵀ = Σ⁻¹, for each Σ in (k, d, d). Reads upper triangles."""
    factors = np.array(covariances, float, order="C")
    if factors.ndim != 3 or factors.shape[1] != factors.shape[2]:
        raise ValueError(f"The covariances must have shape (k, d, d), not {factors.shape}.")
    k, d, _ = factors.shape
    if not d:
        return factors
    if d <= _MOST_FEATURES_BY_CELL and k >= _LEAST_MATRICES_A_FEATURE * d:
        factors = _cell_by_cell(factors)
    else:
        # LAPACK overwrites a transpose without copying it. Keywords would double a call's time.
        lower, clean, unit_diagonal, overwrite = True, True, False, True
        for matrix in factors.mT:
            _, failed = dpotrf(matrix, lower, clean, overwrite)
            dtrtri(matrix, lower, unit_diagonal, overwrite)
            if failed:
                matrix.fill(np.nan)
    positive = factors.diagonal(0, 1, 2) > 0
    if np.count_nonzero(positive) < k * d:
        j = positive.all(axis=1).argmin()
        raise np.linalg.LinAlgError(f"Covariance matrix {j} is not positive definite.")
    return factors


def _cell_by_cell(covariances: FloatArray) -> FloatArray:
    """Σ = RᵀR, and then U = R⁻¹. A matrix that is not positive definite gets a NaN pivot."""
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
