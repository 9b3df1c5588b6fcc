"""Merges groups of rows, the pair that loses the least likelihood first."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from daskgmm._families.covariance import DIAGONAL, FULL
from daskgmm._families.floor import OWN_SHARE, SCALE_SHARE
from daskgmm._families.gaussian import Gaussian
from daskgmm._types import FloatArray

_PRIOR_ROWS = 3.0  # of the typical covariance, which keep small groups from looking sharp


def merge_pairs(
    points: FloatArray, resp: FloatArray, dense: bool, shared: bool, least: FloatArray
) -> Iterator[tuple[int, int]]:
    """Yield (a, b) for each merge of group b into group a, until one group is left.

    `points` are in units of the local scale, `resp` is (m, n) and counts rows, and `least` is the
    variance that a grid adds to each column. A merge loses, of EM's bound on the log-likelihood,

        ½(n log|Σ| - nₐ log|Σₐ| - n_b log|Σ_b|) - H(nₐ, n_b) + Σ_rows H(rₐ, r_b)

    where H(p, q) = (p + q) log(p + q) - p log p - q log q. If all groups have one `shared`
    covariance Σ, the first term is ½ tr(Σ⁻¹ (S - Sₐ - S_b)) for the scatters S.
    """
    structure = FULL if dense else DIAGONAL
    resp = resp.copy()
    soft = bool((np.count_nonzero(resp, axis=0) > 1).any())
    moments = Gaussian(structure).statistics(points, csr_array(resp)).centred()
    sizes, means, scatters = moments.weight.copy(), moments.centre, moments.second
    spreads = structure.diagonal(scatters).sum(axis=1) / sizes
    usual = spreads <= 10 * np.quantile(spreads, 0.5, weights=sizes, method="inverted_cdf")
    prior = _PRIOR_ROWS * scatters[usual].sum(axis=0) / sizes[usual].sum()

    typical = structure.widen(prior[None] / _PRIOR_ROWS, OWN_SHARE, least + SCALE_SHARE)
    precision = structure.square(structure.factorize(typical)).ravel() if shared else None

    def cost(size: FloatArray, scatter: FloatArray) -> FloatArray:
        if precision is not None:
            return scatter.reshape(len(size), -1) @ precision / 2 - size * np.log(size)
        covariances = (scatter + prior) / structure.expand(size + _PRIOR_ROWS)
        covariances = structure.widen(covariances, OWN_SHARE, least + SCALE_SHARE)
        log_det = np.linalg.slogdet(covariances)[1] if dense else np.log(covariances).sum(axis=1)
        return size * (log_det / 2 - np.log(size))

    def pooled(a: int, others: np.ndarray) -> tuple[FloatArray, FloatArray]:
        size, gap = sizes[a] + sizes[others], means[others] - means[a]
        between = structure.outer(gap * (sizes[a] * sizes[others] / size)[:, None], gap)
        return size, scatters[a] + scatters[others] + between

    def price(a: int, others: np.ndarray) -> None:
        loss = cost(*pooled(a, others)) - costs[a] - costs[others]
        if soft:
            rows = np.flatnonzero(resp[a] > 1e-3)
            loss += _shared_entropy(resp[a, rows], resp[others][:, rows])
        losses[np.minimum(a, others), np.maximum(a, others)] = loss

    costs, alive = cost(sizes, scatters), np.ones(len(sizes), bool)
    losses = np.full((len(sizes), len(sizes)), np.inf)
    for a in range(len(sizes) - 1):
        price(a, np.arange(a + 1, len(sizes)))
    for _ in range(len(sizes) - 1):
        a, b = divmod(int(losses.argmin()), len(sizes))
        yield a, b
        size, scatter = pooled(a, np.array([b]))
        means[a] += (means[b] - means[a]) * (sizes[b] / size[0])
        sizes[a], scatters[a], costs[a] = size[0], scatter[0], cost(size, scatter)[0]
        resp[a] += resp[b]
        alive[b], losses[b], losses[:, b] = False, np.inf, np.inf
        if len(others := np.flatnonzero(alive & (np.arange(len(sizes)) != a))):
            price(a, others)


def apply_merges(resp: FloatArray, pairs: list[tuple[int, int]]) -> FloatArray:
    merged = resp.copy()
    for a, b in pairs:
        merged[a] += merged[b]
    return np.delete(merged, [b for _, b in pairs], axis=0)


def _shared_entropy(own: FloatArray, others: FloatArray) -> np.ndarray:
    group, row = np.nonzero(others > 1e-3)
    p, q = own[row], others[group, row]
    return np.bincount(group, p * np.log1p(q / p) + q * np.log1p(p / q), len(others))
