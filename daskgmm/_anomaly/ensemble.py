# mypy: disable-error-code="attr-defined"
"""The detector's default: mixtures of several sizes, whose light components are marked down.

One mixture's density gives anomalies a component of their own, and then finds them normal. The
coarse mixtures' mean score finds such groups. Alone, it would rank small ordinary clusters below
stray rows, so a fine mixture takes more from the few rows that are far from everything.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from daskgmm._anomaly.scores import lightest
from daskgmm._em.m_step import MStep
from daskgmm._em.spec import Start
from daskgmm._families.family import Density
from daskgmm._families.floor import Floor
from daskgmm._families.gaussian import Gaussian, Gaussians
from daskgmm._families.mixture import Mixture, count_parameters
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import BoolArray, FloatArray

COARSE, FINE = (1, 2, 4, 8), 32  # components
TOL = 1e-3  # ranks settle long before the likelihood does
_RIDGE = 1e-3  # of each column's variance: a thin direction should not outvote the others
_STRAY_SHARE = 0.03
# New rows score p/n nats below the fitted ones on average, and this many times that in the tail.
_TAIL_OPTIMISM = 10


def sizes(summary: DataSummary) -> list[int]:
    """The numbers of components that the rows allow."""
    rows = int(summary.weight / summary.row_weight)
    # Few rows leave more to the luck of the start, and make more starts cheap.
    coarse = [k for k in COARSE if summary.count_distinct(k) == k] * (4 if rows < 5000 else 1)
    fine = summary.count_distinct(min(FINE, rows // (5 * summary.d + 5)) or 1)
    return [*coarse, fine] if fine > COARSE[-1] else coarse


def with_ridge(family: Gaussian, summary: DataSummary, k: int) -> Gaussian:
    floor = Floor.of(family.model, summary, k)
    added = floor.added + _RIDGE * summary.scales.bulk_variance(summary.columns)
    return replace(family, floor=replace(floor, added=added))


def without_spikes(summary: DataSummary, mixture: Mixture) -> Mixture:
    """Drop components on a few far rows, which would score those as the most normal of all."""
    rows = mixture.weights * summary.weight / summary.row_weight
    starved = (rows < mixture.family.rows_needed(summary.d) - 0.5) & (mixture.weights <= 0.01)
    kept = np.flatnonzero(~starved & (rows >= 1.5))
    return mixture[kept] if len(kept) else mixture


def without_loners(summary: DataSummary, mixture: Mixture) -> Mixture:
    """A component on one row would call that row normal, and keep a copy of it in the model."""
    rows = mixture.sizes / summary.row_weight
    return mixture[np.flatnonzero(rows >= min(1.5, rows.max()))]


def steadied(summary: DataSummary, mixture: Mixture) -> Mixture:
    """Pull each covariance to the shape P that all share: Σ ← (nΣ + p·sP) / (n + p).

    With n rows for its p parameters, a component would else fit its own rows far better than new
    ones, and too many of those would be flagged. It keeps its size s = tr(P⁻¹Σ) / d.
    """
    structure, covariances = mixture.family.model, mixture.parameters.covariances
    if structure.shared:
        return mixture
    expand, p = structure.expand, count_parameters(mixture.family, 1, summary.d)
    rows = expand(mixture.sizes / summary.row_weight)
    breadth = expand((mixture.parameters.variances / summary.scales.local**2).mean(axis=1))
    shape = (rows * covariances / breadth).sum(axis=0, keepdims=True)
    precision = structure.square(structure.factorize(shape))
    traces = (precision * covariances).reshape(len(covariances), -1).sum(axis=1)
    target = expand(traces / (precision * shape).sum()) * shape
    steadier = Gaussians.of(
        structure, mixture.means, (rows * covariances + p * target) / (rows + p)
    )
    return replace(mixture, parameters=steadier)


def light(weights: FloatArray, together: float, k: int) -> BoolArray:
    """Among k equal clusters, the lightest are no more anomalous than the rest."""
    return lightest(weights, together) & (weights < (0.75 if k in COARSE else 0.1) / k)


def stray_level(summary: DataSummary, fine: Density) -> float:
    """The fine mixture's score below which a row is a stray."""
    scores, weights = fine.unit_free_score(summary.sample.rows), summary.sample.weights
    level = np.quantile(scores, _STRAY_SHARE, weights=weights, method="inverted_cdf")
    n_parameters = count_parameters(fine.family, len(fine.offsets), summary.d)
    return float(level - _TAIL_OPTIMISM * n_parameters * summary.row_weight / summary.weight)


@dataclass
class Standardised(Start):
    """k-means on standardised columns. It sets far groups apart, where likelier starts do not."""

    k: int
    partitioner: Partitioner

    def initialize(self, m_step: MStep) -> Mixture:
        pad = self.partitioner
        return pad.mixture(m_step, pad.kmeans("standard", self.k, 30), self.k)
