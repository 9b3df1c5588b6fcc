"""Runs the E-step on the driver's sample, or on every block in a scan."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar

import numpy as np
from scipy.sparse import csr_array

from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._model.density import Density
from daskgmm._model.mixture import Mixture
from daskgmm._model.values import ModelStatistics
from daskgmm._summaries.sample import Sample
from daskgmm._types import PIECE_VALUES, FloatArray, IntArray, Rows

Result = TypeVar("Result")

_MINOR = 0.02  # a cluster's smaller share of a row decides no split or merge, and is dropped


@dataclass(frozen=True)
class WorstRows:
    """At most `limit` rows, those with the lowest scores."""

    limit: int
    scores: FloatArray
    values: FloatArray
    weights: FloatArray

    def cut(self) -> WorstRows:
        if len(self.scores) <= self.limit:
            return self
        kept = np.argsort(self.scores, kind="stable")[: self.limit]
        return WorstRows(self.limit, self.scores[kept], self.values[kept], self.weights[kept])

    def __add__(self, other: WorstRows) -> WorstRows:
        parts = [(each.scores, each.values, each.weights) for each in (self, other)]
        return WorstRows(self.limit, *map(np.concatenate, zip(*parts, strict=True))).cut()


@dataclass(frozen=True)
class Totals:
    """What an E-step adds up over rows."""

    statistics: ModelStatistics
    log_likelihood: float  # Σ w log p(x)
    entropy: float  # -Σ w log max r
    worst: WorstRows | None = None

    def __add__(self, other: Totals) -> Totals:
        return Totals(
            self.statistics + other.statistics,
            self.log_likelihood + other.log_likelihood,
            self.entropy + other.entropy,
            self.worst + other.worst if self.worst and other.worst else None,
        )


@dataclass(frozen=True)
class EStep:
    """One E-step, which also collects up to `n_worst` of the rows that score below `cutoff`."""

    density: Density
    n_worst: int = 0
    cutoff: float = -np.inf
    rough: bool = False  # whether errors of 0.01 in a row's log density will do

    @property
    def size(self) -> int:
        model = self.density.model
        return model.cost(len(self.density.offsets)).n_values + self.n_worst * model.d

    def __call__(self, rows: Rows) -> Totals:
        found, worst = (
            self.density.evaluate(rows, statistics=True, scores=self.n_worst > 0, rough=self.rough),
            None,
        )
        if self.n_worst:
            low = np.flatnonzero((scores := found.unit_free_score) < self.cutoff)
            weights = rows[low].explicit_weights()
            worst = WorstRows(
                self.n_worst, scores[low], rows.values[low].astype(float), weights
            ).cut()
        return Totals(found.statistics, found.log_likelihood, found.entropy, worst)

    def on(self, sample: Sample) -> Totals:
        return reduce(operator.add, _in_slices(self, self.density, sample))

    def scores(self, sample: Sample) -> FloatArray:
        """Each row's unit-free score."""

        def score(rows: Rows) -> FloatArray:
            return self.density.evaluate(rows, scores=True, rough=self.rough).unit_free_score

        return np.concatenate(list(_in_slices(score, self.density, sample)))


@dataclass(frozen=True)
class SparseResponsibilities:
    """A rough E-step that keeps the responsibilities that matter, sorted by row and cluster."""

    statistics: ModelStatistics
    scores: FloatArray  # (n,): unit-free
    rows: IntArray
    clusters: IntArray
    weights: FloatArray  # the cluster's share of the row, times the row's weight

    @classmethod
    def of(cls, density: Density, batch: Sample) -> SparseResponsibilities:
        k = len(density.offsets)

        def evaluate(rows: Rows) -> tuple[Any, ...]:
            found = density.evaluate(rows, statistics=True, proba=True, rough=True)
            kept = np.flatnonzero(found.proba > _MINOR * rows.explicit_weights()[:, None])
            return found.statistics, found.unit_free_score, kept, found.proba.ravel()[kept]

        parts = list(_in_slices(evaluate, density, batch, most_rows=PIECE_VALUES // k))
        statistics, scores, places, weights = zip(*parts, strict=True)
        offsets = np.cumsum([0, *map(len, scores)]) * k
        rows, clusters = np.divmod(np.concatenate(list(map(np.add, places, offsets))), k)
        weighted = np.concatenate(weights)
        total = reduce(operator.add, statistics)
        return cls(total, np.concatenate(scores), rows, clusters, weighted)

    def matrix(self, k: int) -> csr_array:
        return responsibility_matrix(self.clusters, self.rows, self.weights, (k, len(self.scores)))


def converted(m_step: MStep, batch: Sample, other: Mixture) -> Mixture:
    """The M-step on the responsibilities of another model's mixture."""
    density = other.density
    resp = SparseResponsibilities.of(density, batch).matrix(other.k)
    return m_step.update_from(batch.values, resp, density.impute(batch.rows))


def responsibility_matrix(
    clusters: IntArray, rows: IntArray, weights: FloatArray, shape: tuple[int, int]
) -> csr_array:
    """(k, n), from its entries."""
    order = np.argsort(clusters.astype(np.min_scalar_type(shape[0])), kind="stable")
    starts = np.append(0, np.cumsum(np.bincount(clusters, minlength=shape[0])))
    return csr_array((weights[order], rows[order], starts), shape=shape)


def _in_slices(
    function: Callable[[Rows], Result], density: Density, sample: Sample, most_rows: int = 2**31
) -> Iterable[Result]:
    """The slices do not depend on the number of threads, so nor do the results."""
    if density.model.small:
        return [function(sample.rows)]
    effort = Effort(density.model, len(density.offsets))
    n_slices = max(effort.slices(len(sample)), -(-len(sample) // most_rows))
    if n_slices == 1:
        return [function(sample.rows)]
    size = -(-len(sample) // n_slices)
    return sample.mapper(
        function, [sample.rows[at : at + size] for at in range(0, len(sample), size)]
    )
