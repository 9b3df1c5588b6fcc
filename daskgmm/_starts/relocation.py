"""Mends k-means among very many clusters or columns, where some clusters get no seed.

Each round adds centres for the rows that lie farthest from theirs, and merges back down by Ward's
criterion. A single row is too noisy to attract the rest of its cluster, so a new centre begins
halfway between the row and its old centre.
"""

from __future__ import annotations

from itertools import count

import numpy as np

from daskgmm._starts.kmeans import nearest, one_hot
from daskgmm._types import PIECE_VALUES, FloatArray, IntArray, Mapper

_LEAST_GAIN = 1e-3  # another round follows if one removes this share of the scatter


def relocated(
    points: FloatArray,
    weights: FloatArray,
    labels: IntArray,
    k: int,
    rng: np.random.Generator,
    mapper: Mapper = map,
) -> IntArray:
    """Each row's cell, of at most k, with no more scatter than `labels` leave."""
    norms = np.einsum("nd,nd->n", points, points)
    best, least = labels, np.inf
    for part in count(2):
        labels, _, centres = _cells(points, weights, labels)
        squares = norms + np.einsum("kd,kd->k", centres, centres)[labels]
        squares -= 2 * np.einsum("nd,nd->n", points, centres[labels])
        if (scatter := weights @ squares) > (1 - _LEAST_GAIN) * least:
            break
        best, least = labels, scatter
        # A cluster that was missed holds about 1/k of the rows, so late rounds look at fewer.
        n_far = len(points) // min(part**2, k) + 1
        far = rng.permutation(np.argsort(-squares, kind="stable")[:n_far])[: k // 2 + 1]
        new = (points[far] + centres[labels[far]]) / 2
        labels = nearest(points, np.vstack([centres, new]), mapper)
        labels = nearest(points, _cells(points, weights, labels)[2], mapper)
        labels = nearest(points, _merged(*_cells(points, weights, labels)[1:], k), mapper)
    return best


def _cells(
    points: FloatArray, weights: FloatArray, labels: IntArray
) -> tuple[IntArray, FloatArray, FloatArray]:
    """Labels, sizes and centres, without the empty cells."""
    labels = np.unique(labels, return_inverse=True)[1]
    sizes = np.bincount(labels, weights).astype(float)
    return labels, sizes, one_hot(labels, len(sizes), weights) @ points / sizes[:, None]


def _merged(sizes: FloatArray, centres: FloatArray, k: int) -> FloatArray:
    """At most k centres. Each pass merges the cheapest pairs that are each other's choice."""
    while (surplus := len(sizes) - k) > 0:
        partners, costs = _cheapest_partners(sizes, centres)
        cheapest = np.argsort(costs, kind="stable")[: surplus + 1]
        a = cheapest[(partners[partners[cheapest]] == cheapest) & (cheapest < partners[cheapest])]
        a = a if len(a) else cheapest[:1]  # rounding may leave no choice mutual
        a, b = a[:surplus], partners[a[:surplus]]
        sizes[a] += sizes[b]
        centres[a] += (centres[b] - centres[a]) * (sizes[b] / sizes[a])[:, None]
        sizes, centres = np.delete(sizes, b), np.delete(centres, b, axis=0)
    return centres


def _cheapest_partners(sizes: FloatArray, centres: FloatArray) -> tuple[IntArray, FloatArray]:
    """For each centre, the other that adds the least scatter when merged with it, and how much."""
    norms, k = np.einsum("kd,kd->k", centres, centres), len(sizes)
    partners, least = np.empty(k, np.int64), np.empty(k)
    for own in np.array_split(np.arange(k), k * k // PIECE_VALUES + 1):
        costs = np.add.outer(norms[own], norms) - 2 * centres[own] @ centres.T
        costs /= np.add.outer(1 / sizes[own], 1 / sizes)
        costs[np.arange(len(own)), own] = np.inf
        partners[own], least[own] = costs.argmin(axis=1), costs.min(axis=1)
    return partners, least
