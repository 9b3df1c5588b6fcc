"""Distances from cells that have far fewer rows than coordinates.

Where the shared covariance is the identity, a cell's is (1 - s)(I + A Aᵀ), and A has fewer columns
than the cell has rows. By Woodbury's identity its inverse is (I - BᵀB) / (1 - s), with B = R⁻¹Aᵀ
and R Rᵀ = I + AᵀA. So all cells share the one product that takes d² steps.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dpstrf
from scipy.sparse import csr_array

from daskgmm._types import FloatArray, IntArray

# A smaller variance is rounding error, and far below any ridge.
_NO_VARIANCE = 1e-11


@dataclass(frozen=True)
class LowRankCells:
    """The coefficients are those of (z, 1, ‖z‖²), for a point z that has been whitened."""

    spherical: FloatArray  # (k, d + 2): they give ‖z - μ‖² / (1 - s)
    corrections: FloatArray  # (ranks, d + 2): they give the entries of each B (z - μ) / √(1 - s)
    bounds: IntArray  # (k + 1,): each cell's first correction, and then their number

    @classmethod
    def of(
        cls,
        whitening: FloatArray,
        means: FloatArray,
        covariances: Iterable[FloatArray],
        shares: FloatArray,
    ) -> tuple[LowRankCells, FloatArray]:
        """The cells, and the log determinant of each one's precision factor.

        `shares` are those of the cells' own covariances, s.
        """
        centres, d = means @ whitening.T, len(whitening)
        log_dets, corrections = np.log(whitening.diagonal()).sum() - d / 2 * np.log1p(-shares), []
        for j, (own, share) in enumerate(zip(covariances, shares, strict=True)):
            root, order, rank, _ = dpstrf(own, _NO_VARIANCE)
            axes = np.triu(root[:rank]) @ whitening.T[order - 1] * np.sqrt(share / (1 - share))
            inner = np.linalg.cholesky(np.eye(rank) + axes @ axes.T)
            slopes = np.linalg.solve(inner, axes) / np.sqrt(1 - share)
            corrections.append(np.column_stack([slopes, -slopes @ centres[j], np.zeros(rank)]))
            log_dets[j] -= np.log(inner.diagonal()).sum()
        spherical = np.column_stack([-2 * centres, (centres**2).sum(axis=1), np.ones(len(means))])
        bounds = np.cumsum([0, *map(len, corrections)])
        return cls(spherical / (1 - shares[:, None]), np.vstack(corrections), bounds), log_dets

    def squared_distances(self, white: FloatArray) -> FloatArray:
        """(k, n) for (d, n) whitened points."""
        terms = np.vstack([white, np.ones(white.shape[1]), np.einsum("dn,dn->n", white, white)])
        along, n = self.corrections @ terms, len(self.corrections)
        owners = csr_array((np.ones(n), np.arange(n), self.bounds), (len(self.spherical), n))
        return self.spherical @ terms - owners @ np.square(along, out=along)
