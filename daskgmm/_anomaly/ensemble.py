"""The detector's default score: a blend of small mixtures, fitted on a batch of the sample.

The mixtures give two views of the rows. *Shapes* follow correlations, and notice a row that breaks
one. *Distances* ignore them, overfit little, and notice a row that is extreme in many columns.

If the fitted rows hold anomalies, a mixture gives them a component of their own and then finds
them normal. So the mixtures are coarse, and their light components are marked down. That alone
would rank small ordinary clusters below isolated rows, so one fine mixture lowers the scores of
the rows that are far from everything. With `novelty=True` none of this applies, and all are fine.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskgmm._anomaly.fitting import Batch, Fit
from daskgmm._anomaly.scores import UNEQUAL, Formula, MeanScore, Score, lightest, quantile
from daskgmm._em.m_step import MStep
from daskgmm._em.sharing import refitted
from daskgmm._em.spec import Candidate, FitResult, Start
from daskgmm._em.trials import LONG_TRIAL_STEPS, TRIAL_STEPS
from daskgmm._model.mixture import Mixture
from daskgmm._model.registry import ModelType
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import BoolArray, IntArray, Rows

# The components of each view's coarse mixtures. Those of one size have different starts.
_COARSE_SIZES = 1, 2, 2, 4, 4, 8
# The components of a fine mixture of shapes, which has the user's `covariance_type`.
MOST_COMPONENTS = 32
# The components of the fine mixtures of distances. The larger alone would accept a sparse tail.
_FINE_DISTANCE_SIZES = 128, 256
# A mixture gets fewer components unless each has this many rows for each one that it needs.
ROWS_A_COMPONENT = 5

# The share of each column's variance that is added to every component's, for distances. Less would
# accept a long, thin tail, and more would hide a small cluster.
_DISTANCE_BLUR = 0.2

# At most this share of the rows are isolated, or lie in components of a few far rows.
ISOLATED_SHARE = 0.03
# With p parameters fitted to n rows, a new row's log density is lower than a fitted one's by p/n
# on average, and by this many times as much in the tail.
_TAIL_OPTIMISM = 10


@dataclass(frozen=True)
class _View:
    """Mixtures of one kind, whose log densities are averaged."""

    covariance_type: str
    reg_covar: float | str
    blur: float
    sizes: Sequence[int]
    steps: int


@dataclass
class _KMeansStart(Start):
    """k-means on standardised columns, which gives far groups components of their own."""

    k: int
    partitioner: Partitioner
    attempt: int

    def initialize(self, m_step: MStep) -> Mixture:
        labels = self.partitioner.kmeans("standard", self.k, self.attempt)
        return self.partitioner.mixture(m_step, labels, self.k)


@dataclass(frozen=True)
class FittedEnsemble:
    batch: Batch
    results: Sequence[FitResult]  # with all of their components
    fits: Sequence[Fit]  # without their components of one row
    formula: Formula

    @property
    def score(self) -> Score:
        return self.formula.score([fit.density for fit in self.fits])

    def score_without(self, left_out: BoolArray) -> Score:
        """The score once the mixtures have been refitted without some rows of the batch."""
        mixtures = refitted(self.results, self.batch[~left_out].summary.sample, TRIAL_STEPS)
        pairs = zip(mixtures, map(_with_several_rows, self.results), strict=True)
        return self.formula.score([mixture[kept].density for mixture, kept in pairs])


@dataclass(frozen=True)
class Ensemble:
    covariance_type: str  # of the shapes
    group_weight: float
    novelty: bool

    def fit(self, batch: Batch) -> FittedEnsemble:
        whole, partitioner = batch.whole, Partitioner(batch.summary, batch.seed, len(batch))
        blended, fine = self._views(whole)
        specs, parameters = [], []
        for view in [*blended, *fine]:
            model = ModelType(view.covariance_type).for_rows(whole, max(view.sizes), view.reg_covar)
            m_step = MStep(replace(model, prior=model.prior.blurred(whole, view.blur)))
            for attempt, k in enumerate(view.sizes):
                run = Candidate(m_step, _KMeansStart(k, partitioner, attempt))
                specs.append(batch.spec(run, view.steps))
                parameters.append(
                    {
                        "n_components": k,
                        "covariance_type": view.covariance_type,
                        "reg_covar": view.reg_covar,
                    }
                )
        results = batch.fit(specs)
        fits = [
            Fit(replace(each, mixture=each.mixture[_with_several_rows(each)]), own)
            for each, own in zip(results, parameters, strict=True)
        ]
        return FittedEnsemble(batch, results, fits, self._formula(fits, blended, batch.rows))

    def _views(self, summary: DataSummary) -> tuple[list[_View], list[_View]]:
        """The views to blend, and the one that finds isolated rows, if there is one."""

        def limited(k: int, rows_needed: int = 1) -> int:
            supported = round(summary.counted_rows) // (ROWS_A_COMPONENT * rows_needed)
            return summary.count_distinct(min(k, max(supported, 1)))

        # With no bound on variances but the blur, distances are those between standardised rows.
        distances = partial(_View, "diag", 0.0, _DISTANCE_BLUR)
        shapes = partial(_View, self.covariance_type, "auto", 0.0)
        fine = shapes([limited(MOST_COMPONENTS, summary.d + 1)], TRIAL_STEPS)
        if self.novelty:
            sizes = list(map(limited, _FINE_DISTANCE_SIZES))
            return [distances(sizes, TRIAL_STEPS), fine], []
        sizes = list(map(limited, _COARSE_SIZES))
        # A coarse mixture needs more steps, to give a group of anomalies a component.
        coarse = [distances(sizes, LONG_TRIAL_STEPS), shapes(sizes, LONG_TRIAL_STEPS)]
        return coarse, [fine] if max(fine.sizes) > max(sizes) else []

    def _formula(self, fits: Sequence[Fit], blended: Sequence[_View], rows: Rows) -> Formula:
        lengths = [len(view.sizes) for view in blended]
        light = [
            self._light(fit) & (index < sum(lengths) and not self.novelty)
            for index, fit in enumerate(fits)
        ]
        densities = [fit.density for fit in fits]
        formula = Formula.of(densities, light, rows)
        remaining, views = formula.marked(densities), []
        for length in lengths:
            views.append((length, *MeanScore(remaining[:length]).median_and_spread(rows)))
            remaining = remaining[length:]
        level = _isolated_level(fits[-1], rows) if remaining else None
        return replace(formula, views=views, isolated_level=level)

    def _light(self, fit: Fit) -> BoolArray:
        """Among equal clusters none is anomalous, so a light one has clearly less than 1/k."""
        weights, k = fit.result.weights, fit.parameters["n_components"]
        return lightest(weights, self.group_weight) & (weights < UNEQUAL / k)


def _isolated_level(fine: Fit, rows: Rows) -> float:
    """The log density below which a row is isolated, and not just new to the fine mixture."""
    optimism = fine.result.mixture.n_parameters / fine.result.summary.counted_rows
    level = quantile(fine.density.unit_free_score(rows), rows, ISOLATED_SHARE)
    return level - _TAIL_OPTIMISM * optimism


def _with_several_rows(result: FitResult) -> IntArray:
    """A component on one row would call that row normal, and keep a copy of it in the model."""
    rows = result.mixture.sizes / result.summary.row_weight
    return np.flatnonzero((rows.round() > 1) | (rows == rows.max()))
