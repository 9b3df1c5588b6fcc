"""Which mixtures a detector fits, and which of their components it distrusts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from daskgmm._anomaly import folds
from daskgmm._anomaly.clusters import Found, find_group_among_clusters, lighter_than_the_rest
from daskgmm._anomaly.ensemble import Ensemble, Fit
from daskgmm._anomaly.group_start import GroupStart
from daskgmm._anomaly.scores import Formula, Score, lightest
from daskgmm._em.fit import fit_many, rescored
from daskgmm._em.spec import FitSpec
from daskgmm._engine.scan.table import Table
from daskgmm._model.mixture import Mixture
from daskgmm._starts.automatic import Automatic
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import BoolArray

_SPIKE_SHARE = 0.01  # of the rows; a heavier component is a cluster, however few rows it has


class Specs(Protocol):
    def __call__(self, summary: DataSummary, seed: int, **parameters: Any) -> FitSpec:
        """What the user's template asks for, with some other parameters."""


class Recipe(ABC):
    @abstractmethod
    def fit(self, table: Table, summary: DataSummary, seed: int) -> tuple[list[Fit], Formula]:
        """The fitted mixtures, and how they make a score."""

    def cut_for_new_rows(
        self, summary: DataSummary, seed: int, score: Score, cut: float, share: float
    ) -> float:
        """Given the cut that flags exactly this share of the fitted rows, the one to use."""
        return cut


@dataclass(frozen=True)
class ByEnsemble(Recipe):
    """The default."""

    ensemble: Ensemble

    def fit(self, table: Table, summary: DataSummary, seed: int) -> tuple[list[Fit], Formula]:
        fits, formula = self.ensemble.fit(summary, seed, summary.counted_rows)
        results = rescored(table, [fit.result for fit in fits])
        return list(map(Fit, results, (fit.parameters for fit in fits))), formula

    def cut_for_new_rows(
        self, summary: DataSummary, seed: int, score: Score, cut: float, share: float
    ) -> float:
        fit = partial(self.ensemble.score, seed=seed, n_rows=summary.counted_rows)
        return folds.cut_for_new_rows(fit, summary, score, cut, share)


@dataclass(frozen=True)
class PlainDensity(Recipe):
    """The user's mixture: without components on a few far rows, unless all rows are normal."""

    spec: Specs
    novelty: bool

    def fit(self, table: Table, summary: DataSummary, seed: int) -> tuple[list[Fit], Formula]:
        (result,) = fit_many(table, [self.spec(summary, seed)])
        kept = _without_spikes(summary, result.mixture)
        if result.m_step.may_collapse and not self.novelty and kept.k < result.mixture.k:
            (result,) = rescored(table, [result.with_mixture(kept)])
        return _marked(Fit(result, {}), np.zeros(len(result.weights), bool))


@dataclass(frozen=True)
class MarkedDensity(Recipe):
    """The user's mixture, with its light components marked down."""

    spec: Specs
    group_weight: float

    def fit(self, table: Table, summary: DataSummary, seed: int) -> tuple[list[Fit], Formula]:
        (result,) = fit_many(table, [self.spec(summary, seed)])
        return _marked(Fit(result, {}), lightest(result.weights, self.group_weight))


@dataclass(frozen=True)
class AnomalousGroup(Recipe):
    """A mixture that starts with a component on the group, unless the user chose a start."""

    spec: Specs
    group_weight: float
    guide: Ensemble
    size_is_free: bool  # whether it may have a component for each normal cluster

    def fit(self, table: Table, summary: DataSummary, seed: int) -> tuple[list[Fit], Formula]:
        if self.size_is_free and (
            start := find_group_among_clusters(
                self.guide.families, summary, seed, self.group_weight
            )
        ):
            return self._from_clusters(table, summary, seed, start)
        (result,) = fit_many(table, [self._guided(summary, seed)])
        return _marked(Fit(result, {}), lightest(result.weights, self.group_weight))

    def _from_clusters(
        self, table: Table, summary: DataSummary, seed: int, start: Found
    ) -> tuple[list[Fit], Formula]:
        parameters = {"n_components": start.k}
        spec = self.spec(summary, seed, **parameters)
        candidates = [replace(spec.candidates[0], start=start)]
        (result,) = fit_many(table, [replace(spec, candidates=candidates)])
        light = lighter_than_the_rest(result.weights, self.group_weight)
        return _marked(Fit(result, parameters), light)

    def _guided(self, summary: DataSummary, seed: int) -> FitSpec:
        spec, score, candidates = self.spec(summary, seed), None, []
        for candidate in spec.candidates:
            if isinstance(start := candidate.start, Automatic) and start.k > 1:
                score = score or self.guide.score(summary, seed, summary.counted_rows)
                tied = self.guide.families(summary, n_components=start.k, covariance_type="tied")
                guided = GroupStart(start.k, start.partitioner, score, tied, self.group_weight)
                candidate = replace(candidate, start=guided)
            candidates.append(candidate)
        return replace(spec, candidates=candidates)


def _marked(fit: Fit, light: BoolArray) -> tuple[list[Fit], Formula]:
    return [fit], Formula.of([fit.density], [light], fit.result.summary.sample.rows)


def _without_spikes(summary: DataSummary, mixture: Mixture) -> Mixture:
    """Drop components on a few far rows, which would score those as the most normal of all."""
    rows = np.round(mixture.weights * summary.counted_rows)
    starved = (rows < mixture.model.rows_needed) & (mixture.weights <= _SPIKE_SHARE)
    kept = np.flatnonzero(~starved & (rows > 1))
    return mixture[kept] if len(kept) else mixture
