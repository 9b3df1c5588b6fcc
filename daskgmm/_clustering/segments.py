"""Assigns rows to clusters, each of which is one component of a mixture or a set of them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from daskgmm._components.component import Posterior
from daskgmm._model.density import Density
from daskgmm._types import NOISE, PIECE_VALUES, FloatArray, IntArray, Rows


@dataclass(frozen=True)
class Segments:
    density: Density
    clusters: IntArray  # (components,): each component's cluster

    @classmethod
    def of_components(cls, density: Density) -> Segments:
        return cls(density, np.arange(len(density.offsets)))

    @property
    def k(self) -> int:
        return int(self.clusters.max()) + 1

    @property
    def membership(self) -> FloatArray:
        """(components, k): 1 where a component belongs to a cluster, and else 0."""
        return np.equal.outer(self.clusters, np.arange(self.k)).astype(float)

    @property
    def proba_names(self) -> list[Hashable]:
        names: list[Hashable] = [f"cluster_proba_{j}" for j in range(self.k)]
        return [*names, "cluster_proba_noise"] if self.density.model.background else names

    def evaluate(self, rows: Rows) -> Posterior:
        """With the probabilities and the labels of clusters, in place of those of components."""
        found = self.density.evaluate(rows, proba=True)
        if self._is_plain:
            return found
        proba = found.proba @ self.membership
        labels = proba.argmax(axis=1)
        if found.noise is not None:
            labels[found.noise > proba.max(axis=1)] = NOISE
        return replace(found, proba=proba, labels=labels)

    def labels(self, rows: Rows) -> IntArray:
        """Each row's likeliest cluster."""
        if self.k == len(self.clusters):
            return self.clusters_of(self.density.labels(rows))
        rows, step = replace(rows, weights=None), PIECE_VALUES // len(self.clusters) + 1
        starts = range(0, max(len(rows), 1), step)
        return np.concatenate([self.evaluate(rows[at : at + step]).labels for at in starts])

    def clusters_of(self, components: IntArray) -> IntArray:
        """The cluster of each of these components. Noise stays noise."""
        return components if self._is_plain else np.append(self.clusters, NOISE)[components]

    @property
    def _is_plain(self) -> bool:
        return bool((self.clusters == np.arange(len(self.clusters))).all())


def cluster_means(clusters: IntArray, weights: FloatArray, values: FloatArray) -> FloatArray:
    """Each cluster's weighted mean of its components' values, which lie along the first axis."""
    weights = weights + np.finfo(float).tiny  # An empty cluster still has a mean.
    shares = weights / np.bincount(clusters, weights)[clusters]
    means = np.zeros((clusters.max() + 1, *values.shape[1:]))
    np.add.at(means, clusters, (values.T * shares).T)
    return means


def cluster_moments(
    clusters: IntArray, weights: FloatArray, means: FloatArray, variances: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Each cluster's means and variances, from those of its components."""
    centres = cluster_means(clusters, weights, means)
    return centres, cluster_means(clusters, weights, variances + (means - centres[clusters]) ** 2)
