"""A group that lies between normal clusters shows only once each of them has a component."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from daskgmm._anomaly.ensemble import UNEQUAL, Families
from daskgmm._anomaly.group_start import CRISP, crispness
from daskgmm._anomaly.scores import lightest
from daskgmm._components.statistics import DegenerateError
from daskgmm._em.accelerate import squarem
from daskgmm._em.m_step import MStep
from daskgmm._em.selection import criteria
from daskgmm._em.spec import Start
from daskgmm._model.mixture import Mixture
from daskgmm._starts.automatic import Automatic
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import BoolArray, FloatArray

_BATCH_ROWS = 2**14  # more would show rarer groups, and take longer
_MOST_CLUSTERS = 20
_PATIENCE = 3  # sizes beyond the best so far: one start may fail, and clusters may come in pairs
_TOL, _STEPS = 1e-4, 12  # of EM, before sizes are compared


@dataclass
class Found(Start):
    """A mixture that was fitted on the sample."""

    k: int
    mixture: Mixture

    def initialize(self, m_step: MStep) -> Mixture:
        return self.mixture


def find_group_among_clusters(
    families: Families, summary: DataSummary, seed: int, most: float
) -> Found | None:
    """The best mixture by BIC, if it has several normal clusters and a group that stands apart."""
    partitioner = Partitioner(summary, seed, _BATCH_ROWS)
    mixture, batch = _best_by_bic(families, partitioner), partitioner.batch
    if mixture is None:
        return None
    light = lighter_than_the_rest(mixture.weights, most)
    if not light.any() or (~light).sum() == 1:
        return None
    members = mixture.density.responsibilities(batch.rows)[light].sum(axis=0)
    enough = members @ batch.counts >= mixture.model.rows_needed
    return Found(mixture.k, mixture) if enough and crispness(members, batch) >= CRISP else None


def lighter_than_the_rest(weights: FloatArray, together: float) -> BoolArray:
    """The lightest components, up to the largest step in weight: a small cluster is no group."""
    ascending, n_light = np.sort(weights), lightest(weights, together).sum()
    ratios = ascending[:n_light] / ascending[1 : n_light + 1]
    if not n_light or ratios.min() > UNEQUAL:
        return np.zeros(len(weights), bool)
    return weights <= ascending[ratios.argmin()]


def _best_by_bic(families: Families, partitioner: Partitioner) -> Mixture | None:
    summary, batch = partitioner.summary, partitioner.batch
    n_rows, best, best_k, lowest = batch.counts.sum(), None, 1, math.inf
    for k in range(1, summary.count_distinct(_MOST_CLUSTERS) + 1):
        if k > best_k + _PATIENCE:
            break
        m_step, start = MStep(families(summary, n_components=k)), Automatic(k, partitioner)
        with suppress(DegenerateError):
            point = squarem(m_step, batch, start.initialize(m_step), _TOL, _STEPS)
            bic = criteria(point.objective * n_rows, 0.0, point.mixture.n_parameters, n_rows)["bic"]
            if bic < lowest:
                best, best_k, lowest = point.mixture, k, bic
    return best
