"""Ways to cut each cluster in two. A cut gives each row a place, whose sign is the row's side."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from daskgmm._em.e_step import SparseResponsibilities
from daskgmm._starts.kmeans import one_hot
from daskgmm._summaries.level_axes import POWER_STEPS
from daskgmm._types import ROUNDING, FloatArray

_TINY = np.finfo(float).tiny
# A cluster has heavy tails if its log densities have this many times a normal's variance.
_HEAVY_TAILS = 1.4


class ClusterRows:
    """The rows, once for each cluster that has a share of them, and centred on its mean."""

    def __init__(self, points: FloatArray, resp: SparseResponsibilities, k: int) -> None:
        self.axes_shape, self.clusters = (k, points.shape[1]), resp.clusters
        self.scores = resp.scores[resp.rows]
        sizes = np.bincount(resp.clusters, resp.weights, k)
        self._shares = resp.weights / (sizes + _TINY)[resp.clusters]
        self._by_cluster = one_hot(resp.clusters, k, self._shares)
        self.centred = points.take(resp.rows, axis=0)
        self.centred -= self.means(self.centred).take(resp.clusters, axis=0)

    def means(self, values: FloatArray, factors: FloatArray | float = 1.0) -> FloatArray:
        """Each cluster's mean of its rows' values, times a factor for each row."""
        self._by_cluster.data = (self._shares * factors)[self._by_cluster.indices]
        return self._by_cluster @ values

    def along(self, axes: FloatArray) -> FloatArray:
        """Each row's place on its own cluster's axis."""
        return np.einsum("nd,nd->n", self.centred, axes.take(self.clusters, axis=0))


Cut: TypeAlias = Callable[[ClusterRows, np.random.Generator], FloatArray]


def across_longest_axis(rows: ClusterRows, rng: np.random.Generator) -> FloatArray:
    """It parts two groups that share a cluster. A few power iterations come near that axis."""
    places = rows.along(rng.standard_normal(rows.axes_shape))
    for _ in range(POWER_STEPS):
        axes = rows.means(rows.centred, places)
        places = rows.along(axes / (abs(axes).max(axis=1, keepdims=True) + _TINY))
    return places


def across_random_axis(rows: ClusterRows, rng: np.random.Generator) -> FloatArray:
    """Real clusters are also skewed or heaped along short axes, so all columns count alike here."""
    sds = np.sqrt(rows.means(rows.centred**2))
    # The points are in their columns' scales, so a smaller sd is only a constant's rounding error.
    return rows.along(rng.standard_normal(rows.axes_shape) / np.where(sds > ROUNDING, sds, np.inf))


def around_core(rows: ClusterRows, rng: np.random.Generator) -> FloatArray:
    """A cluster with heavy tails is cut into its core and its halo, and any other as usual.

    The log densities of a normal's rows have a variance of d/2.
    """
    places = rows.scores - rows.means(rows.scores)[rows.clusters]
    heavy = rows.means(places**2) > _HEAVY_TAILS * rows.axes_shape[1] / 2
    return np.where(heavy[rows.clusters], places, across_longest_axis(rows, rng))
