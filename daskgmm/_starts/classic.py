"""Starts at given parameters, or as one of scikit-learn's `init_params` says."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from daskgmm._em.m_step import MStep
from daskgmm._em.spec import Start
from daskgmm._families.mixture import Mixture
from daskgmm._starts.kmeans import nearest, one_hot, seed_rows
from daskgmm._starts.partitioner import Partitioner
from daskgmm._types import FloatArray

_KMEANS_STEPS = 300  # as in scikit-learn


@dataclass
class Given(Start):
    mixture: Mixture
    given = True

    def __post_init__(self) -> None:
        self.k = self.mixture.k

    def initialize(self, m_step: MStep) -> Mixture:
        return replace(self.mixture, family=m_step.family)


@dataclass
class Classic(Start):
    """One of scikit-learn's four, on a batch."""

    k: int
    partitioner: Partitioner
    method: str

    def initialize(self, m_step: MStep) -> Mixture:
        k, partitioner = self.k, self.partitioner
        batch, rng = partitioner.batch, partitioner.rng(self.method)
        if self.method == "kmeans":
            return partitioner.mixture(m_step, partitioner.kmeans("raw", k, _KMEANS_STEPS), k)
        if self.method == "random":
            resp = rng.random((k, len(batch)))
            return m_step.update_from(partitioner.values, resp / resp.sum(axis=0) * batch.weights)
        points = partitioner.view("raw")
        if self.method == "k-means++":
            rows = seed_rows(points, batch.weights, k, rng)
        else:
            rows = rng.choice(len(batch), k, replace=len(batch) < k, p=batch.weights / batch.weight)
        # A component of one row would be a spike, so each takes the rows nearest to its own.
        start = partitioner.mixture(m_step, nearest(points, points[rows]), k)
        means = partitioner.values[rows, : partitioner.summary.encoding.n_numeric]
        moved = start.family.moved_to(start.parameters, means)
        return replace(start, parameters=moved)


@dataclass
class Partial(Start):
    """Some of the `*_init`. The rest comes from the rows nearest each mean, or from `base`."""

    base: Start
    partitioner: Partitioner
    weights: FloatArray | None
    means: FloatArray | None
    covariances: FloatArray | None
    given = True

    def __post_init__(self) -> None:
        self.k = self.base.k

    def initialize(self, m_step: MStep) -> Mixture:
        start = self.base.initialize(m_step) if self.means is None else self._around_means(m_step)
        family, means = start.family, start.means if self.means is None else self.means
        if self.covariances is None:
            parameters = family.moved_to(start.parameters, means)
        else:
            parameters = family.assembled(means, self.covariances)
        return Mixture(family, start.sizes if self.weights is None else self.weights, parameters)

    def _around_means(self, m_step: MStep) -> Mixture:
        assert self.means is not None
        partitioner, family = self.partitioner, m_step.family
        batch, units = partitioner.batch, partitioner.units(family)
        points, centres = (partitioner.points(x, units) for x in (partitioner.values, self.means))
        labels = nearest(points, centres)
        own = family.statistics(partitioner.values, one_hot(labels, self.k, batch.weights))
        # A mean that is nearest to too few rows starts as wide as all of them.
        lonely = np.bincount(labels, batch.counts, self.k) < family.rows_needed(len(units))
        if not lonely.any():
            return m_step.update(own)
        everyone = one_hot(np.zeros_like(labels), 1, batch.weights / len(batch))
        both = type(own).concatenate([own, family.statistics(partitioner.values, everyone)])
        return m_step.update(both[np.where(lonely, self.k, np.arange(self.k))])
