"""Which mixtures a detector fits, and which of their components it distrusts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from daskgmm._anomaly.calibration import cut_for_new_rows
from daskgmm._anomaly.ensemble import ISOLATED_SHARE, Ensemble
from daskgmm._anomaly.fitting import Batch, Fit, Specs
from daskgmm._anomaly.groups import GroupSearch, lighter_than_the_rest
from daskgmm._anomaly.scores import Formula, lightest
from daskgmm._em.fit import fit_many, rescored
from daskgmm._em.spec import FitSpec, Start
from daskgmm._engine.scan.table import Table
from daskgmm._model.mixture import Mixture
from daskgmm._starts.automatic import Automatic
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import BoolArray


@dataclass(frozen=True)
class Scoring:
    """Fitted mixtures, and how they make a score."""

    fits: Sequence[Fit]
    formula: Formula
    # From the cut that flags exactly a share of the fitted rows, and that share, the cut to use.
    adjust_cut: Callable[[float, float], float] = lambda cut, share: cut


class Recipe(ABC):
    @abstractmethod
    def fit(self, table: Table, summary: DataSummary, seed: int) -> Scoring: ...


@dataclass(frozen=True)
class ByEnsemble(Recipe):
    """The default."""

    ensemble: Ensemble

    def fit(self, table: Table, summary: DataSummary, seed: int) -> Scoring:
        fitted = self.ensemble.fit(Batch.draw(table, summary, seed))
        # A mixture's `lower_bound_` describes all rows, and not the batch that it was fitted on.
        results = [
            replace(fit.result, summary=summary, statistics=None, lower_bounds=())
            for fit in fitted.fits
        ]
        fits = list(map(Fit, rescored(table, results), (fit.parameters for fit in fitted.fits)))
        return Scoring(fits, fitted.formula, partial(cut_for_new_rows, fitted))


@dataclass(frozen=True)
class PlainDensity(Recipe):
    """The user's mixture: without components on a few far rows, unless all rows are normal."""

    spec: Specs
    novelty: bool

    def fit(self, table: Table, summary: DataSummary, seed: int) -> Scoring:
        (result,) = fit_many(table, [self.spec(summary, seed)])
        kept = _without_tiny_components(summary, result.mixture)
        if result.m_step.may_collapse and not self.novelty and kept.k < result.mixture.k:
            (result,) = rescored(table, [result.with_mixture(kept)])
        return _marked(Fit(result, {}), np.zeros(len(result.weights), bool))


@dataclass(frozen=True)
class MarkedDensity(Recipe):
    """Scores rows by the user's mixture, with a penalty on its low-weight components."""

    spec: Specs
    group_weight: float

    def fit(self, table: Table, summary: DataSummary, seed: int) -> Scoring:
        (result,) = fit_many(table, [self.spec(summary, seed)])
        return _marked(Fit(result, {}), lightest(result.weights, self.group_weight))


@dataclass(frozen=True)
class AnomalousGroup(Recipe):
    """A mixture that starts with a component on the group, unless the user chose a start."""

    spec: Specs
    ensemble: Ensemble  # whose score suggests groups
    size_is_free: bool  # whether it may have a component for each normal cluster

    def fit(self, table: Table, summary: DataSummary, seed: int) -> Scoring:
        search = GroupSearch(Batch.draw(table, summary, seed), self.spec, self.ensemble)
        if self.size_is_free and (start := search.among_clusters()):
            parameters = {"n_components": start.k}
            spec = _started(self.spec(summary, seed, **parameters), lambda _: start)
            (result,) = fit_many(table, [spec])
            light = lighter_than_the_rest(result.weights, self.ensemble.group_weight)
            return _marked(Fit(result, parameters), light)
        (result,) = fit_many(table, [_started(self.spec(summary, seed), cache(search.start))])
        return _marked(Fit(result, {}), lightest(result.weights, self.ensemble.group_weight))


def _started(spec: FitSpec, start_with: Callable[[int], Start]) -> FitSpec:
    """The spec with another start for each number of components, where it has the default one."""
    candidates = [
        replace(each, start=start_with(each.start.k))
        if isinstance(each.start, Automatic) and each.start.k > 1
        else each
        for each in spec.candidates
    ]
    return replace(spec, candidates=candidates)


def _marked(fit: Fit, light: BoolArray) -> Scoring:
    return Scoring([fit], Formula.of([fit.density], [light], fit.result.summary.sample.rows))


def _without_tiny_components(summary: DataSummary, mixture: Mixture) -> Mixture:
    """Drop components on a few far rows, which would give those rows the highest scores."""
    rows = np.round(mixture.weights * summary.counted_rows)
    too_few = (rows < mixture.model.rows_needed) & (mixture.weights <= ISOLATED_SHARE)
    kept = np.flatnonzero(~too_few & (rows > 1))
    return mixture[kept] if len(kept) else mixture
