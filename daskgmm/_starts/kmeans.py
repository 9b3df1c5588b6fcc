"""Weighted k-means for starts, on exact differences: the expanded square cancels."""

from __future__ import annotations

import numpy as np
from scipy.spatial.distance import cdist

from daskgmm._families.covariance import SPHERICAL
from daskgmm._kernels.launch import Kernel
from daskgmm._types import FloatArray, IntArray, Rows


def seed_rows(
    points: FloatArray, weights: FloatArray, k: int, rng: np.random.Generator
) -> IntArray:
    """Greedy k-means++: of a few rows drawn by squared distance, keep the one that helps most."""
    chosen: list[int] = []
    nearest, odds = np.full(len(points), np.inf), weights
    for _ in range(k):
        cumulative = np.cumsum(odds if odds.any() else weights)
        draws = rng.random(2 + int(np.log(k)) if chosen else 1) * cumulative[-1]
        trials = np.searchsorted(cumulative, draws, "right").clip(max=len(points) - 1)
        squares = np.minimum(cdist(points[trials], points, "sqeuclidean"), nearest)
        costs = squares @ weights
        best = np.argmax(costs <= costs.min() * (1 + 1e-9))  # rounding must not break ties
        chosen.append(trials[best])
        nearest = squares[best]
        odds = nearest * weights
    return np.array(chosen)


def nearest(points: FloatArray, centres: FloatArray) -> IntArray:
    kernel = Kernel(SPHERICAL.form, np.zeros(len(centres)), centres, np.ones((len(centres), 1)))
    return kernel(Rows(points), scores=True).labels


def kmeans(
    points: FloatArray, weights: FloatArray, k: int, rng: np.random.Generator, max_steps: int
) -> IntArray:
    """Each row's cell."""
    centres = points[seed_rows(points, weights, k, rng)]
    labels, weighted = nearest(points, centres), points.T * weights
    for _ in range(max_steps):
        sizes = np.bincount(labels, weights, k)[:, None]
        sums = np.array([np.bincount(labels, column, k) for column in weighted]).T
        centres = np.divide(sums, sizes, out=centres, where=sizes > 0)
        previous, labels = labels, nearest(points, centres)
        if (labels != previous).mean() < 1e-3:
            break
    return labels


def one_hot(labels: IntArray, k: int) -> FloatArray:
    """Labels as (k, n) responsibilities."""
    return (labels == np.arange(k)[:, None]).astype(float)
