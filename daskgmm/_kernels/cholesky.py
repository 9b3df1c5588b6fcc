"""Factors and inverses of many positive definite matrices at once."""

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
    if _are_many(k, d):
        factors = _cell_by_cell(factors.transpose(1, 2, 0)).transpose(2, 0, 1).copy()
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


def invert(matrices: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The inverses of (d, d, ...) matrices, and the matrices' log determinants."""
    stack = matrices.reshape(len(matrices), len(matrices), -1)
    if _are_many(stack.shape[2], len(stack)):
        factors = _cell_by_cell(stack)
        inverses, pivots = np.einsum("abk,cbk->ack", factors, factors), factors.diagonal()
        if not pivots.min() > 0:
            raise np.linalg.LinAlgError("A matrix is not positive definite.")
    else:
        factors = factorize(stack.transpose(2, 0, 1))
        inverses, pivots = (factors @ factors.mT).transpose(1, 2, 0), factors.diagonal(0, 1, 2)
    log_dets = -2 * np.log(pivots).sum(axis=1)
    return inverses.reshape(matrices.shape), log_dets.reshape(matrices.shape[2:])


def _are_many(k: int, d: int) -> bool:
    return d <= _MOST_FEATURES_BY_CELL and k >= _LEAST_MATRICES_A_FEATURE * d


def _cell_by_cell(covariances: FloatArray) -> FloatArray:
    """Σ = RᵀR, and then U = R⁻¹, for (d, d, k). If Σ is not positive definite, U has NaN."""
    cells = covariances.copy()
    d, inverse = len(cells), np.zeros(cells.shape)
    with np.errstate(all="ignore"):
        for p in range(d):
            cells[p, p:] -= np.einsum("ak,abk->bk", cells[:p, p], cells[:p, p:])
            root = np.sqrt(cells[p, p])
            cells[p, p:] /= root
            inverse[p, p] = root / (root * root)
            inverse[:p, p] = np.einsum("abk,bk->ak", inverse[:p, :p], cells[:p, p]) / -root
    return inverse
