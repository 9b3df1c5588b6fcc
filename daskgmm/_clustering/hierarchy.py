"""A tree over a mixture's components, in which the weakest cluster always joins a neighbour first.

A cluster's strength grows with the depth of the valley that parts it from its neighbours, and with
its number of rows:

    strength = mean over its rows of log(1 + peak - saddle), times rows^0.45

The peak is that of each row's component, and the saddle is the highest that leads out of the
cluster. Were the power ½, this would be like a z-score of the valley. Beyond a limit that grows
with the depth, further rows add no strength.
"""

from __future__ import annotations

import numpy as np

from daskgmm._clustering.valleys import Valleys
from daskgmm._types import FloatArray, IntArray

# A power slightly below ½ favours a deep valley over a shallow one between more rows.
SIZE_POWER = 0.45
# Rows add little strength beyond this many times the square of the valley's logarithmic depth. So
# no number of rows lets a shallow dip in one large group outrank the gap around a small one.
_AMPLE_ROWS = 1000.0
# A deeper valley counts as this deep, since an empty gap is no emptier for being wider.
_DEEPEST = 19.0
# Each unit of depth adds this much besides, which orders clusters that would otherwise tie.
_TIE_BREAK = 1e-6
# The heights in a linkage rise by at least this much, so that every cut has a height of its own.
_LEAST_RISE = 1e-9


def link(valleys: Valleys, n_rows: float, min_rows: float) -> FloatArray:
    """The (k - 1, 4) linkage matrix in SciPy's form, whose heights are strengths.

    A cluster with fewer than `min_rows` of the `n_rows` has no strength.
    """
    k, rows = len(valleys.sizes), np.maximum(valleys.sizes * n_rows, np.finfo(float).tiny)
    saddles = valleys.saddles.copy()
    np.fill_diagonal(saddles, -np.inf)
    # Each cluster goes by one of its components, and its node in the tree is kept there.
    clusters, nodes, linkage = np.arange(k), np.arange(k), np.empty((k - 1, 4))
    for step in range(k - 1):
        depths = valleys.peaks - saddles.max(axis=1)[clusters]
        standing = np.log1p(depths.clip(0, _DEEPEST)) + _TIE_BREAK * depths.clip(
            0, 1 / _TIE_BREAK**0.5
        )
        (alive,) = np.nonzero(clusters == np.arange(k))
        sizes, totals = (np.bincount(clusters, each, k)[alive] for each in (rows, rows * standing))
        means = totals / sizes
        ample = _AMPLE_ROWS * means**2
        counted = sizes * (ample + 1) / (ample + 1 + sizes)
        strengths = np.where(sizes < min_rows, 0.0, means * counted**SIZE_POWER)
        weakest = np.lexsort([sizes, strengths])[0]
        i = alive[weakest]
        j = saddles[i].argmax()
        clusters[clusters == j] = i
        linkage[step] = *sorted(nodes[[i, j]]), strengths[weakest], (clusters == i).sum()
        nodes[i] = k + step
        saddles[i] = saddles[:, i] = np.maximum(saddles[i], saddles[j])
        saddles[j] = saddles[:, j] = saddles[i, i] = -np.inf
    # A split is no stronger than those above it.
    linkage[:, 2] = np.minimum.accumulate(linkage[::-1, 2])[::-1] + _LEAST_RISE * np.arange(k - 1)
    return linkage


def top_strength(linkage: FloatArray) -> float:
    return float(linkage[:, 2].max(initial=0))


def cut(linkage: FloatArray, n_clusters: int, sizes: FloatArray) -> IntArray:
    """Each component's cluster. They are numbered from the largest to the smallest."""
    k = len(linkage) + 1
    nodes = np.arange(k)
    for step, children in enumerate(linkage[: k - n_clusters, :2]):
        nodes[(nodes == children[0]) | (nodes == children[1])] = k + step
    clusters = np.unique(nodes, return_inverse=True)[1]
    return np.argsort(-np.bincount(clusters, sizes), kind="stable").argsort()[clusters]


def lifetimes(linkage: FloatArray, floor: float, most: int) -> FloatArray:
    """For 0 to `most` clusters, the log of the ratio of the heights between which the cut has them.

    Heights below `floor` count as that, since they are chance. One cluster gets no lifetime.
    """
    logs = np.log(np.maximum(np.append(linkage[::-1, 2], floor), floor))
    found = np.zeros(most + 1)
    found[2 : len(logs) + 1] = -np.diff(logs)[: most - 1]
    return found
