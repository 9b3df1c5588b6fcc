"""The E-step: over the driver's sample, and as a scan's question to each block."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from daskgmm._families.family import Density, Statistics
from daskgmm._summaries.sample import Sample
from daskgmm._types import FloatArray, Rows

_SLICE_WORK = 2**20  # rows × components × features that are worth a thread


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

    statistics: Statistics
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

    @property
    def size(self) -> int:
        family = self.density.family
        k, d = family.means(self.density.parameters).shape
        return family.n_values(k, d) + self.n_worst * d

    def __call__(self, rows: Rows) -> Totals:
        found, worst = self.density.evaluate(rows, statistics=True, scores=self.n_worst > 0), None
        if self.n_worst:
            low = np.flatnonzero((scores := found.unit_free_score) < self.cutoff)
            weights = rows[low].explicit_weights()
            worst = WorstRows(self.n_worst, scores[low], rows.values[low], weights).cut()
        return Totals(found.statistics, found.log_likelihood, found.entropy, worst)

    def on(self, sample: Sample) -> Totals:
        """The slices do not depend on the number of threads, so nor does the result."""
        k, d = len(self.density.offsets), sample.values.shape[1]
        n_slices = min(len(sample) * k * d // _SLICE_WORK, 4)
        if n_slices < 2:
            return self(sample.rows)
        size = -(-len(sample) // (n_slices & ~1))
        slices = [sample.rows[start : start + size] for start in range(0, len(sample), size)]
        return reduce(operator.add, sample.mapper(self, slices))
