"""Which mixtures a detector fits, and which of their components it distrusts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskgmm._anomaly import ensemble
from daskgmm._anomaly.group_start import GroupStart
from daskgmm._anomaly.scores import MeanScore, lightest, marked_down, measure_leads
from daskgmm._em.effort import Effort
from daskgmm._em.fit import fit_many, rescored
from daskgmm._em.m_step import MStep
from daskgmm._em.run import Run
from daskgmm._em.spec import Candidate, FitResult, FitSpec
from daskgmm._engine.table import Table
from daskgmm._families.family import Density
from daskgmm._families.gaussian import Gaussian
from daskgmm._families.mixture import Mixture
from daskgmm._starts.automatic import Automatic
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import BoolArray, FloatArray


@dataclass(frozen=True)
class Markdown:
    """What turns the densities of some mixtures into one score."""

    light: Sequence[BoolArray]  # for each mixture, the components that may be anomalous groups
    leads: Sequence[FloatArray]  # by how much their rows outscore the others'
    stray_level: float | None = None

    @classmethod
    def of(
        cls, summary: DataSummary, densities: Sequence[Density], light: Sequence[BoolArray]
    ) -> Markdown:
        pairs = zip(densities, light, strict=True)
        return cls(light, [measure_leads(*pair, summary.sample.rows) for pair in pairs])

    def score(self, densities: Sequence[Density]) -> MeanScore:
        return MeanScore(
            list(map(marked_down, densities, self.light, self.leads)), self.stray_level
        )


class Recipe(ABC):
    @abstractmethod
    def fit(
        self, table: Table, summary: DataSummary, seed: int
    ) -> tuple[list[FitResult], Markdown]:
        """The fitted mixtures, and how they make a score."""


@dataclass(frozen=True)
class Ensemble(Recipe):
    """The default: see `ensemble.py`."""

    family: Gaussian
    group_weight: float

    def fit(
        self, table: Table, summary: DataSummary, seed: int
    ) -> tuple[list[FitResult], Markdown]:
        results = fit_many(table, self._specs(summary, seed))
        mixtures, markdown = self._finish(summary, [result.mixture for result in results])
        return rescored(table, list(map(FitResult.with_mixture, results, mixtures))), markdown

    def rough_score(self, summary: DataSummary, seed: int) -> MeanScore:
        """From the sample alone."""
        runs = [Run(spec, spec.candidates[0]) for spec in self._specs(summary, seed)]
        for run in runs:
            run.initialize()
            run.fit_on_sample()
        mixtures, markdown = self._finish(summary, [run.mixture for run in runs])
        return markdown.score([mixture.density for mixture in mixtures])

    def _specs(self, summary: DataSummary, seed: int) -> list[FitSpec]:
        sizes, specs = ensemble.sizes(summary), []
        for index, k in enumerate(sizes):
            start = ensemble.Standardised(
                k, Partitioner(summary, seed + index, Effort(self.family, k, summary.d).batch_rows)
            )
            candidate = Candidate(MStep(ensemble.with_ridge(self.family, summary, k)), start)
            specs.append(FitSpec(summary, [candidate], seed + index, ensemble.TOL))
        return specs

    def _finish(self, summary: DataSummary, fits: list[Mixture]) -> tuple[list[Mixture], Markdown]:
        steadied = (ensemble.steadied(summary, ensemble.without_loners(summary, m)) for m in fits)
        mixtures = [mixture[mixture.ascending()] for mixture in steadied]
        light = [
            ensemble.light(mixture.weights, self.group_weight, fit.k)
            for mixture, fit in zip(mixtures, fits, strict=True)
        ]
        densities = [mixture.density for mixture in mixtures]
        markdown = Markdown.of(summary, densities, light)
        if fits[-1].k not in ensemble.COARSE:
            fine = markdown.score(densities).densities[-1]
            markdown = replace(markdown, stray_level=ensemble.stray_level(summary, fine))
        return mixtures, markdown


@dataclass(frozen=True)
class PlainDensity(Recipe):
    """The user's mixture, without components on a few far rows."""

    spec: Callable[[DataSummary, int], FitSpec]

    def fit(
        self, table: Table, summary: DataSummary, seed: int
    ) -> tuple[list[FitResult], Markdown]:
        (result,) = fit_many(table, [self.spec(summary, seed)])
        kept = ensemble.without_spikes(summary, result.mixture)
        if result.m_step.may_collapse and kept.k < result.mixture.k:
            (result,) = rescored(table, [result.with_mixture(kept)])
        k = result.mixture.k
        return [result], Markdown([np.zeros(k, bool)], [np.zeros(k)])


@dataclass(frozen=True)
class MarkedDensity(Recipe):
    """The user's mixture, with its light components marked down."""

    spec: Callable[[DataSummary, int], FitSpec]
    group_weight: float

    def fit(
        self, table: Table, summary: DataSummary, seed: int
    ) -> tuple[list[FitResult], Markdown]:
        (result,) = fit_many(table, [self._spec(summary, seed)])
        light = lightest(result.weights, self.group_weight)
        return [result], Markdown.of(summary, [result.m_step.density(result.mixture)], [light])

    def _spec(self, summary: DataSummary, seed: int) -> FitSpec:
        return self.spec(summary, seed)


@dataclass(frozen=True)
class AnomalousGroup(MarkedDensity):
    """The same, but one component starts from guesses at the group, unless a start was given."""

    guide: Ensemble

    def _spec(self, summary: DataSummary, seed: int) -> FitSpec:
        spec, score, candidates = self.spec(summary, seed), None, []
        for candidate in spec.candidates:
            if isinstance(start := candidate.start, Automatic) and start.k > 1:
                score = score or self.guide.rough_score(summary, seed)
                guided = GroupStart(start.k, start.partitioner, score, self.group_weight)
                candidate = replace(candidate, start=guided)
            candidates.append(candidate)
        return replace(spec, candidates=candidates)
