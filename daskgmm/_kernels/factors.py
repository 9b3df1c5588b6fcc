"""Factor analysers on chosen pairs of a row and a component, at O(d·q) a pair.

Component j has the rows `members[starts[j] : starts[j + 1]]`. With u = x - μ, a row's expected
factors are z = Bu, for the component's (q, d) probes B.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from daskgmm._kernels.layout import aligned
from daskgmm._kernels.loader import compiled
from daskgmm._kernels.vectors import LANES, WIDTH
from daskgmm._types import FloatArray, IntArray

_DEPTH = WIDTH // LANES


def pair_distances(
    values: FloatArray,
    starts: IntArray,
    members: IntArray,
    means: FloatArray,
    probes: FloatArray,
    loadings: FloatArray,
    precisions: FloatArray,
) -> FloatArray:
    """Squared Mahalanobis distances, as ‖u - Λz‖²/ψ + ‖z‖², in which nothing cancels."""
    d, q = means.shape[1], probes.shape[1]
    out = np.empty(len(members))
    pairs = _checked_pairs(values, starts, members, means)
    components = map(_in_registers, (means, probes, loadings, precisions))
    compiled().factor_distances(*pairs, *components, *_buffers(d, q), out)
    return out


def probed_moments(
    values: FloatArray, resp: csr_array, centres: FloatArray, probes: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Σ r u and Σ r u², (k, d), and Σ r z uᵀ, (k, q, d), for (k, n) responsibilities."""
    k, q, d = probes.shape
    pairs = _checked_pairs(values, resp.indptr, resp.indices, centres)
    first, second, cross = (_zeros(rows, d) for rows in (k, k, k * q))
    components = map(_in_registers, (centres, probes))
    shares = np.ascontiguousarray(resp.data, float)
    compiled().add_factor_moments(
        *pairs, shares, *components, *_buffers(d, q), first, second, cross
    )
    return first[:, :d], second[:, :d], cross.reshape(k, q, -1)[:, :, :d]


def _checked_pairs(
    values: FloatArray, starts: IntArray, members: IntArray, means: FloatArray
) -> tuple[FloatArray, IntArray, IntArray]:
    k, d = means.shape
    if values.shape[1:] != (d,) or len(starts) != k + 1 or members.max(initial=-1) >= len(values):
        raise ValueError(f"Rows of shape {values.shape} do not fit means of shape {means.shape}.")
    starts, members = (np.ascontiguousarray(each, np.int64) for each in (starts, members))
    return np.ascontiguousarray(values, float), starts, members


def _zeros(n_rows: int, d: int) -> FloatArray:
    zeros = aligned((n_rows, d + -d % LANES))
    zeros.fill(0.0)
    return zeros


def _in_registers(array: FloatArray) -> FloatArray:
    """As a matrix whose rows are padded with zeros to whole registers."""
    d = array.shape[-1]
    if d % LANES == 0:
        return np.ascontiguousarray(array, float).reshape(-1, d)
    padded = _zeros(array.size // d, d)
    padded[:, :d] = array.reshape(-1, d)
    return padded


def _buffers(d: int, q: int) -> tuple[FloatArray, FloatArray]:
    """For _DEPTH rows: their u, and their z with one more number each."""
    return _zeros(_DEPTH, d), np.zeros((q + 1, _DEPTH))
