"""Weighted k-means for starts. No step holds a matrix of all rows by all centres."""

from __future__ import annotations

import math

import numpy as np
from scipy.sparse import csr_array

from daskgmm._components.component import Responsibilities
from daskgmm._em.e_step import responsibility_matrix
from daskgmm._kernels.launch import Kernel
from daskgmm._kernels.sweep import ISOTROPIC
from daskgmm._model.density import SMALL_WORK
from daskgmm._summaries.sample import SOME_ROWS
from daskgmm._types import PIECE_VALUES, ROUNDING, FloatArray, IntArray, Mapper, Rows

KMEANS_STEPS = 5  # EM goes on from the cells, so they need not settle
SPARE_CELLS = 20  # beyond k; more would resolve smaller clusters, but take longer to merge
_ONE_BY_ONE = 32  # seeds are drawn singly up to here, then in pairs, then in threes, and so on


def seed_rows(
    points: FloatArray, weights: FloatArray, k: int, rng: np.random.Generator
) -> IntArray:
    """Greedy k-means++: of a few rows drawn by squared distance, keep the one that helps most.

    The points must be centred, since distances come from the expanded square.
    """
    n, norms = len(points), np.einsum("nd,nd->n", points, points)
    # One product of these two gives |p|² - 2 p·q + |q|².
    left, right = np.empty((n, points.shape[1] + 2)), np.empty((points.shape[1] + 2, n))
    left[:, :-2], left[:, -2], left[:, -1] = points, norms, 1.0
    right[:-2], right[-2], right[-1] = -2 * points.T, 1.0, norms
    chosen: list[int] = []
    nearest, odds = np.full(n, np.inf), weights
    while len(chosen) < k:
        at_once = min(1 + len(chosen) // _ONE_BY_ONE, k - len(chosen), PIECE_VALUES // n + 1)
        n_trials = max((2 + int(math.log(k))) // at_once, 1) if chosen else 1
        if not (cumulative := odds.cumsum())[-1]:
            cumulative = weights.cumsum()
        draws = rng.random(at_once * n_trials) * cumulative[-1]
        trials = cumulative[:-1].searchsorted(draws, "right")
        squares = np.minimum(left[trials] @ right, nearest)
        costs = (squares @ weights).reshape(at_once, n_trials).tolist()
        best = [turn * n_trials + _first_lowest(own) for turn, own in enumerate(costs)]
        nearest = np.maximum(squares[best[0]] if at_once == 1 else squares[best].min(axis=0), 0)
        nearest[seeds := trials[best]] = 0.0
        chosen += seeds.tolist()
        odds = nearest * weights
    return np.array(chosen)


def _first_lowest(costs: list[float]) -> int:
    """Rounding must not break a tie, or a change of units could change the seeds."""
    limit = min(costs) + ROUNDING * abs(min(costs))
    return next(place for place, cost in enumerate(costs) if cost <= limit)


def nearest(points: FloatArray, centres: FloatArray, mapper: Mapper = map) -> IntArray:
    """Each point's nearest centre. As for seeds, the points must be centred."""
    if len(points) * len(centres) <= PIECE_VALUES:  # not worth compiling a kernel for
        closeness = points @ centres.T
        closeness -= np.einsum("kd,kd->k", centres, centres) / 2
        return closeness.argmax(axis=1)
    kernel = Kernel(ISOTROPIC, np.zeros(len(centres)), centres, np.ones((len(centres), 1)))
    slices = [Rows(points[at : at + SOME_ROWS]) for at in range(0, len(points), SOME_ROWS)]
    return np.concatenate(list(mapper(kernel.labels, slices)))


def kmeans(
    points: FloatArray,
    weights: FloatArray,
    k: int,
    rng: np.random.Generator,
    max_steps: int = KMEANS_STEPS,
    spread: bool = True,
    mapper: Mapper = map,
) -> IntArray:
    """Each row's cell. Seeds are `spread` out to reach every cluster, or else follow the rows."""
    if spread:
        centres = points[seed_rows(points, weights, k, rng)]
    else:
        centres = points[np.argsort(rng.random(len(points)) / weights)[:k]]
    labels = nearest(points, centres, mapper)
    for _ in range(max_steps):
        sizes = np.bincount(labels, weights, k)[:, None]
        totals = membership(labels, k, weights, points.shape[1]) @ points
        np.divide(totals, sizes, out=centres, where=sizes > 0)
        previous, labels = labels, nearest(points, centres, mapper)
        if (labels == previous).all():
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
