"""Merges components, those that lose the least likelihood first.

Merging a and b loses, of EM's bound on the log-likelihood,

    (what the family loses) - H(nₐ, n_b) + Σ_rows H(rₐ, r_b)

where H(p, q) = (p + q) log(p + q) - p log p - q log q.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from daskgmm._em.e_step import Responsibilities
from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._families.mixture import Mixture
from daskgmm._families.statistics import Statistics
from daskgmm._kernels.merging import add_overlaps
from daskgmm._summaries.sample import Sample
from daskgmm._types import FloatArray, IntArray

_PARTNERS = 3  # that are priced for each component: as many by distance, and by overlap
_ALL_PAIRS = 12  # components, up to which pricing every pair costs less than choosing


@dataclass(frozen=True)
class Merges:
    """Pairs of components that might be merged, cheapest first."""

    statistics: Statistics  # of all components
    first: IntArray
    second: IntArray
    losses: FloatArray  # in nats

    @classmethod
    def of(cls, m_step: MStep, batch: Sample, mixture: Mixture, units: FloatArray) -> Merges:
        """Takes an E-step on the batch. `units` are the family's, for distances."""
        resp = Responsibilities.of(m_step.density(mixture), batch)
        overlaps = np.zeros((mixture.k, mixture.k))
        add_overlaps(resp.rows, resp.components, resp.weights, overlaps)
        a, b = _candidates(mixture.centres / units, overlaps)
        statistics = resp.statistics
        sizes = statistics.weight + 1e-12 * batch.weight
        both = sizes[a] + sizes[b]
        labelling = sizes[a] * np.log(both / sizes[a]) + sizes[b] * np.log(both / sizes[b])
        losses = mixture.family.merge_loss(statistics, mixture.parameters, a, b)
        losses += overlaps[a, b] - labelling
        row_weight = batch.weight / batch.counts.sum()
        chance = Effort(mixture.family, mixture.k, len(units)).excess_noise
        own = chance(sizes / row_weight)
        losses -= row_weight * (own[a] + own[b] - chance(both / row_weight))
        order = np.argsort(losses, kind="stable")
        return cls(statistics, a[order], b[order], losses[order])

    def cheapest(self, most: int) -> tuple[IntArray, IntArray]:
        """Of the `most` cheapest pairs, those that share no component with a cheaper one."""
        taken: set[int] = set()
        chosen = []
        pairs = zip(self.first[:most].tolist(), self.second[:most].tolist(), strict=True)
        for index, pair in enumerate(pairs):
            if taken.isdisjoint(pair):
                taken.update(pair)
                chosen.append(index)
        return self.first[chosen], self.second[chosen]

    def applied(self, most: int) -> Statistics:
        return merged(self.statistics, *self.cheapest(most))


def merged(statistics: Statistics, a: IntArray, b: IntArray) -> Statistics:
    """The statistics with each a and b as one component. The others come first, in their order."""
    untouched = np.ones(len(statistics.weight), bool)
    untouched[a] = untouched[b] = False
    parts = [statistics[np.flatnonzero(untouched)], statistics[a].merged_with(statistics[b])]
    return type(statistics).concatenate(parts)


def merge_down(
    m_step: MStep, batch: Sample, mixture: Mixture, k: int, units: FloatArray
) -> Mixture:
    """Merge until k components are left, with a step of EM after each set of merges."""
    while mixture.k > k:
        mixture = m_step.update(Merges.of(m_step, batch, mixture, units).applied(mixture.k - k))
    return mixture


def _candidates(means: FloatArray, overlaps: FloatArray) -> tuple[IntArray, IntArray]:
    """Pairs a < b."""
    k = len(means)
    wanted = np.full((k, k), k <= _ALL_PAIRS)
    if k > _ALL_PAIRS:
        distances = cdist(means, means, "sqeuclidean")
        np.fill_diagonal(distances, np.inf)
        nearest = np.argpartition(distances, _PARTNERS, axis=1)[:, :_PARTNERS]
        np.put_along_axis(wanted, nearest, True, axis=1)
        shared = overlaps + overlaps.T
        closest = np.argpartition(-shared, _PARTNERS, axis=1)[:, :_PARTNERS]
        own = np.arange(k)[:, None]
        wanted[own, closest] |= shared[own, closest] > 0
    a, b = np.nonzero(np.triu(wanted | wanted.T, 1))
    return a, b
