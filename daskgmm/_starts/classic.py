"""Starts at given parameters, or as one of scikit-learn's `init_params` says."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from daskgmm._em.m_step import MStep
from daskgmm._em.spec import Start
from daskgmm._model.codec import with_numeric
from daskgmm._model.mixture import Mixture
from daskgmm._model.registry import shares_one_unit
from daskgmm._model.values import ModelStatistics
from daskgmm._starts.kmeans import nearest, one_hot, seed_rows
from daskgmm._starts.partitioner import Partitioner
from daskgmm._types import FloatArray


def first_noise(k: int) -> float:
    """The share of the rows that a background begins with: that of one more cluster."""
    return 1 / (k + 1)


@dataclass
class Given(Start):
    mixture: Mixture
    given = True

    def __post_init__(self) -> None:
        self.k = self.mixture.k

    def initialize(self, m_step: MStep) -> Mixture:
        return replace(self.mixture, model=m_step.model)


@dataclass
class Classic(Start):
    """One of scikit-learn's four, on a batch."""

    k: int
    partitioner: Partitioner
    method: str

    def initialize(self, m_step: MStep) -> Mixture:
        return self._clusters(m_step).with_noise(m_step.model, first_noise(self.k))

    def _clusters(self, m_step: MStep) -> Mixture:
        k, partitioner = self.k, self.partitioner
        batch, rng = partitioner.batch, partitioner.rng(self.method)
        if self.method == "kmeans":
            labels = partitioner.kmeans("raw", k, max_steps=len(batch))  # until no row moves
            return partitioner.mixture(m_step, labels, k)
        if self.method == "random":
            resp = rng.random((k, len(batch)))
            return m_step.update_from(
                batch.values, csr_array(resp / resp.sum(axis=0) * batch.weights)
            )
        points = partitioner.view("raw")
        if self.method == "k-means++":
            rows = seed_rows(points, batch.weights, k, rng)
        else:
            rows = rng.choice(len(batch), k, replace=len(batch) < k, p=batch.weights / batch.weight)
        # A cluster of one row would be a spike, so each takes the rows that are nearest to its own.
        start = partitioner.mixture(m_step, nearest(points, points[rows]), k)
        means = batch.values[rows, : m_step.model.n_numeric]
        return _moved(start, np.where(np.isnan(means), start.means, means))


@dataclass
class Partial(Start):
    """Some of the `*_init`. The rest comes from the rows nearest each mean, or from `base`."""

    base: Start
    partitioner: Partitioner
    weights: FloatArray | None
    means: FloatArray | None
    precisions: Any
    given = True

    def __post_init__(self) -> None:
        self.k = self.base.k

    def initialize(self, m_step: MStep) -> Mixture:
        model = m_step.model
        if self.means is None:
            start = self.base.initialize(m_step)
            if self.weights is not None:  # the heaviest cluster takes the largest weight, and so on
                start = start[np.argsort(start.sizes)[np.argsort(np.argsort(self.weights))]]
        else:
            start = _moved(self._around_means(m_step), self.means).with_noise(
                model, first_noise(self.k)
            )
        sizes = start.sizes if self.weights is None else self.weights
        if self.precisions is None:
            return replace(start, sizes=sizes)
        first = model.components[0]
        numeric = first.codec.from_precisions(first, start.means, self.precisions)
        return with_numeric(model, sizes, numeric, first_noise(self.k))

    def _around_means(self, m_step: MStep) -> Mixture:
        assert self.means is not None
        partitioner, model = self.partitioner, m_step.model
        batch, units = partitioner.batch, partitioner.summary.whole.types.scale
        units = np.full_like(units, units.mean()) if shares_one_unit(model) else units
        points, centres = (partitioner.points(x, units) for x in (batch.values, self.means))
        labels = nearest(points, centres)
        own = model.statistics(batch.values, one_hot(labels, self.k, batch.weights))
        # A mean that is nearest to too few rows starts as wide as all of them.
        lonely = np.bincount(labels, batch.counts, self.k) < model.rows_needed
        if not lonely.any():
            return m_step.update(own)
        everyone = one_hot(np.zeros_like(labels), 1, batch.weights / len(batch))
        both = ModelStatistics.concatenate([own, model.statistics(batch.values, everyone)])
        return m_step.update(both[np.where(lonely, self.k, np.arange(self.k))])


def _moved(mixture: Mixture, means: FloatArray) -> Mixture:
    """The same clusters with other means in the numeric columns."""
    first, *others = mixture.parameters.blocks
    parameters = replace(mixture.parameters, blocks=(replace(first, means=means), *others))
    return replace(mixture, parameters=parameters)
