"""Weighted k-means for starts. No step holds a matrix of all rows by all centres."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from daskgmm._components.component import Responsibilities
from daskgmm._em.e_step import responsibility_matrix
from daskgmm._kernels.launch import Kernel
from daskgmm._kernels.sweep import ISOTROPIC
from daskgmm._model.density import SMALL_WORK
from daskgmm._types import FloatArray, IntArray, Rows

CELL_STEPS = 3  # of k-means, for small cells that will be merged and need not settle
CLUSTER_STEPS = 10  # for cells that become clusters as they are
_ONE_BY_ONE = 32  # seeds are drawn singly up to here, then in pairs, then in threes, and so on
_DISTANCES = 2**21  # the most that are held at once
_FEW_DISTANCES = 2**18  # so few are not worth compiling a kernel for
_SETTLED = 1e-3  # k-means stops when less than this share of the rows changes cells


def seed_rows(
    points: FloatArray, weights: FloatArray, k: int, rng: np.random.Generator
) -> IntArray:
    """Greedy k-means++: of a few rows drawn by squared distance, keep the one that helps most.

    The points must be centred, since distances come from the expanded square.
    """
    chosen: list[int] = []
    norms = np.einsum("nd,nd->n", points, points)
    nearest, odds = np.full(len(points), np.inf), weights
    while len(chosen) < k:
        at_once = min(
            1 + len(chosen) // _ONE_BY_ONE, k - len(chosen), _DISTANCES // len(points) + 1
        )
        n_trials = max((2 + int(np.log(k))) // at_once, 1) if chosen else 1
        cumulative = np.cumsum(odds if odds.any() else weights)
        draws = rng.random(at_once * n_trials) * cumulative[-1]
        trials = np.searchsorted(cumulative, draws, "right").clip(max=len(points) - 1)
        squares = -2 * points[trials] @ points.T
        squares += norms
        squares += norms[trials, None]
        np.minimum(squares, nearest, out=squares)
        costs = (squares @ weights).reshape(at_once, n_trials)
        lowest = costs.min(axis=1, keepdims=True)
        best = np.argmax(
            costs <= lowest + 1e-9 * abs(lowest), axis=1
        )  # rounding must not break a tie
        best += np.arange(at_once) * n_trials
        chosen += trials[best].tolist()
        nearest = squares[best].min(axis=0).clip(min=0)
        nearest[trials[best]] = 0.0
        odds = nearest * weights
    return np.array(chosen)


def nearest(points: FloatArray, centres: FloatArray) -> IntArray:
    """Each point's nearest centre."""
    if len(points) * len(centres) <= _FEW_DISTANCES:
        return cdist(points, centres, "sqeuclidean").argmin(axis=1)
    kernel = Kernel(ISOTROPIC, np.zeros(len(centres)), centres, np.ones((len(centres), 1)))
    return kernel.labels(Rows(points))


def kmeans(
    points: FloatArray,
    weights: FloatArray,
    k: int,
    rng: np.random.Generator,
    max_steps: int,
    spread: bool = True,
) -> IntArray:
    """Each row's cell. Seeds are `spread` out to reach every cluster, or else follow the rows."""
    if spread:
        centres = points[seed_rows(points, weights, k, rng)]
    else:
        centres = points[np.argsort(rng.random(len(points)) / weights)[:k]]
    labels = nearest(points, centres)
    for _ in range(max_steps):
        sizes = np.bincount(labels, weights, k)[:, None]
        np.divide(
            membership(labels, k, weights, points.shape[1]) @ points,
            sizes,
            out=centres,
            where=sizes > 0,
        )
        previous, labels = labels, nearest(points, centres)
        if (labels != previous).mean() < _SETTLED:
            break
    return labels


def membership(labels: IntArray, k: int, weights: FloatArray, d: int) -> Responsibilities:
    """As `one_hot`, but dense for a few rows of d columns, where that is quicker to build."""
    if len(labels) * k * d > SMALL_WORK:
        return one_hot(labels, k, weights)
    return (labels == np.arange(k)[:, None]) * weights


def one_hot(labels: IntArray, k: int, weights: FloatArray) -> csr_array:
    """Labels as (k, n) weighted responsibilities."""
    return responsibility_matrix(labels, np.arange(len(labels)), weights, (k, len(labels)))
