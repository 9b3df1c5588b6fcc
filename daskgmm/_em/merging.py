"""Merges clusters, those that lose the least likelihood first.

Merging a and b loses, of EM's bound on the log-likelihood,

    (what the model loses) - H(nₐ, n_b) + Σ_rows H(rₐ, r_b)

where H(p, q) = (p + q) log(p + q) - p log p - q log q.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskgmm._em.e_step import SparseResponsibilities
from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._kernels.merging import add_overlaps
from daskgmm._model.mixture import Mixture
from daskgmm._model.values import ModelStatistics
from daskgmm._summaries.sample import Sample
from daskgmm._types import FloatArray, IntArray

_PARTNERS = 3  # each cluster is tried with so many nearest ones, and so many that overlap it most


@dataclass(frozen=True)
class Merges:
    """Pairs of clusters that might be merged, cheapest first."""

    statistics: ModelStatistics  # of all clusters
    first: IntArray
    second: IntArray
    losses: FloatArray  # in log-likelihood

    @classmethod
    def of(cls, m_step: MStep, batch: Sample, mixture: Mixture) -> Merges:
        """It takes one E-step on the batch."""
        resp = SparseResponsibilities.of(m_step.density(mixture), batch)
        overlaps = np.zeros((mixture.k, mixture.k))
        add_overlaps(resp.rows, resp.clusters, resp.weights, overlaps)
        a, b = _candidates(mixture, overlaps)
        statistics = resp.statistics
        sizes = statistics.nonzero_weight
        both = sizes[a] + sizes[b]
        labelling = sizes[a] * np.log(both / sizes[a]) + sizes[b] * np.log(both / sizes[b])
        # The terms nearly cancel, so all must come from the same responsibilities.
        refitted = mixture.model.maximize(statistics, mixture.parameters)
        losses = mixture.model.merge_loss(statistics, refitted, a, b)
        losses += overlaps[a, b] - labelling
        row_weight = batch.weight / batch.counts.sum()
        chance = Effort(mixture.model, mixture.k).overfit(np.append(sizes, both) / row_weight)
        losses -= row_weight * (chance[a] + chance[b] - chance[mixture.k :])
        order = np.argsort(losses, kind="stable")
        return cls(statistics, a[order], b[order], losses[order])

    def cheapest(self, most: int) -> tuple[IntArray, IntArray]:
        """Of the `most` cheapest pairs, those that share no cluster with a cheaper one."""
        taken: set[int] = set()
        chosen = []
        pairs = zip(self.first[:most].tolist(), self.second[:most].tolist(), strict=True)
        for index, pair in enumerate(pairs):
            if taken.isdisjoint(pair):
                taken.update(pair)
                chosen.append(index)
        return self.first[chosen], self.second[chosen]

    def applied(self, most: int) -> ModelStatistics:
        return merged(self.statistics, *self.cheapest(most))


def merged(statistics: ModelStatistics, a: IntArray, b: IntArray) -> ModelStatistics:
    """The statistics with each a and b as one cluster. The others come first, in their order."""
    untouched = np.ones(len(statistics.weight), bool)
    untouched[a] = untouched[b] = False
    parts = [statistics[np.flatnonzero(untouched)], statistics[a].merged_with(statistics[b])]
    return type(statistics).concatenate(parts)


def merge_down(m_step: MStep, batch: Sample, mixture: Mixture, k: int) -> Mixture:
    """Merge until k clusters are left, with a step of EM after each set of merges."""
    while mixture.k > k:
        mixture = m_step.update(Merges.of(m_step, batch, mixture).applied(mixture.k - k))
    return mixture


def _candidates(mixture: Mixture, overlaps: FloatArray) -> tuple[IntArray, IntArray]:
    """Pairs a < b that lie near each other or share many rows."""
    k = mixture.k
    own = np.arange(k)[:, None]
    if k - 1 <= 2 * _PARTNERS:
        a, b = np.nonzero(own < own.T)
        return a, b
    means, variances, _ = mixture.model.moments(mixture.parameters)
    centre, typical = (np.partition(each, k // 2, axis=0)[k // 2] for each in (means, variances))
    points = (means - centre) / np.sqrt(typical + np.finfo(float).tiny)
    distances = np.einsum("kd,kd->k", points, points) - 2 * points @ points.T  # less each row's own
    wanted, shared = np.zeros((k, k), bool), overlaps + overlaps.T
    wanted[own, distances.argpartition(_PARTNERS, axis=1)[:, : 1 + _PARTNERS]] = True
    closest = (-shared).argpartition(_PARTNERS, axis=1)[:, :_PARTNERS]
    wanted[own, closest] |= shared[own, closest] > 0
    a, b = np.nonzero((wanted | wanted.T) & (own < own.T))
    return a, b
