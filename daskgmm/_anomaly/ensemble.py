"""The detector's default: a blend of many small mixtures, which are fitted on the driver's sample.

It has two views of the rows. *Shapes* follow correlations, and see a row that breaks one.
*Distances* ignore them, overfit little, and see a row that is extreme in many columns at once.

Where the fitted rows may hold anomalies, a mixture gives those a component of their own, and then
finds them normal. So the mixtures are coarse, and their light components are marked down. Alone,
that would rank small ordinary clusters below stray rows, so one fine mixture takes more from the
few rows that are far from everything. For novelties none of this applies, and all are fine.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from daskgmm._anomaly.scores import Formula, MeanScore, Score, lightest, quantile
from daskgmm._em.accelerate import evaluate, squarem
from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._em.spec import FitResult
from daskgmm._model.density import Density
from daskgmm._model.mixture import Mixture
from daskgmm._model.model import Model
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import BoolArray

MOST_COMPONENTS = 32  # of a mixture that has the user's `covariance_type`
UNEQUAL = 0.75  # among k equal clusters none is anomalous, so a light one has less of 1/k than this

_KMEANS_STEPS = 10
_TOL = 1e-3  # nats a row: ranks settle long before the likelihood does
_FEWEST_STEPS, _MOST_STEPS = 3, 12  # of EM; between them, as many as are cheap

_STRAY_SHARE = 0.03  # of the rows, at most, that the fine mixture takes from
_STRAY_COMPONENT = 0.1  # of 1/k: a lighter component of the fine mixture is made of strays
_STRAY_ROWS = 5  # for each component of the fine mixture and each column
# New rows score p/n nats below the fitted ones on average, and this many times that in the tail.
_TAIL_OPTIMISM = 10


class Families(Protocol):
    def __call__(self, summary: DataSummary, **parameters: Any) -> Model:
        """The family that a `GaussianMixture` with these parameters fits to these rows."""


@dataclass(frozen=True)
class Fit:
    """A fitted mixture, and the parameters in which its estimator differs from the template."""

    result: FitResult
    parameters: Mapping[str, Any]

    @property
    def density(self) -> Density:
        return self.result.m_step.density(self.result.mixture).foreground


@dataclass(frozen=True)
class _View:
    parameters: Mapping[str, Any]
    blur: float  # the share of each column's variance that every component gets on top
    sizes: Sequence[int]
    rows_a_component: int  # at least, on average
    batch_rows: int  # more would show rarer groups, and take longer

    def sizes_for(self, summary: DataSummary, n_rows: float) -> list[int]:
        return [_limited(summary, k, n_rows / self.rows_a_component) for k in self.sizes]


# With no floor but the blur, distances are those between standardised rows: a rare flag counts.
_DISTANCES = {"covariance_type": "diag", "reg_covar": 0.0}
_DISTANCE_BLUR = 0.2  # less would accept a long, thin tail, and more would drown a small cluster
_SHAPE_BLUR = 1e-3  # keeps a thin direction from outvoting the others

_COARSE_SIZES = 1, 2, 2, 4, 4, 8, 8  # each from a start of its own, to even out their luck
_COARSE_SHAPES = _View({}, _SHAPE_BLUR, _COARSE_SIZES, rows_a_component=2, batch_rows=2**13)
_FOR_OUTLIERS = replace(_COARSE_SHAPES, parameters=_DISTANCES, blur=_DISTANCE_BLUR), _COARSE_SHAPES
# None is coarse: it would have no component for a small group, and condemn it alone.
_FOR_NOVELTIES = (
    _View(_DISTANCES, _DISTANCE_BLUR, (64, 256), rows_a_component=5, batch_rows=2**14),
    _View({}, _SHAPE_BLUR, (16, MOST_COMPONENTS), rows_a_component=30, batch_rows=2**14),
)


@dataclass(frozen=True)
class Ensemble:
    families: Families
    group_weight: float
    novelty: bool

    def fit(self, summary: DataSummary, seed: int, n_rows: float) -> tuple[list[Fit], Formula]:
        """The mixtures, which no scan has scored yet, and how they make a score.

        They get the sizes that suit `n_rows`, so that a fold's model overfits no less.
        """
        batch = Partitioner(summary, seed, _COARSE_SHAPES.batch_rows).batch
        views = [
            [
                self._fit_one(summary, view, k, seed + index)
                for index, k in enumerate(view.sizes_for(summary, n_rows))
            ]
            for view in (_FOR_NOVELTIES if self.novelty else _FOR_OUTLIERS)
        ]
        fits = [fit for view in views for fit in view]
        light = [self._light(fit, UNEQUAL) for fit in fits]
        formula = Formula.of([fit.density for fit in fits], light, batch.rows)
        marked, measured = formula.marked([fit.density for fit in fits]), []
        for length in map(len, views):
            measured.append((length, *MeanScore(marked[:length]).median_and_spread(batch.rows)))
            marked = marked[length:]
        formula = replace(formula, views=measured)
        k = _limited(summary, MOST_COMPONENTS, n_rows / (_STRAY_ROWS * (summary.d + 1)))
        if self.novelty or k <= max(_COARSE_SIZES):
            return fits, formula
        fine = self._fit_one(summary, _COARSE_SHAPES, k, seed)
        return [*fits, fine], self._with_strays(formula, fine, batch)

    def score(self, summary: DataSummary, seed: int, n_rows: float) -> Score:
        fits, formula = self.fit(summary, seed, n_rows)
        return formula.score([fit.density for fit in fits])

    def _fit_one(self, summary: DataSummary, view: _View, k: int, seed: int) -> Fit:
        """From k-means on standardised columns, which sets far groups apart."""
        parameters = {**view.parameters, "n_components": k, "tol": _TOL}
        model = self.families(summary, **parameters)
        m_step = MStep(replace(model, prior=model.prior.blurred(summary, view.blur)))
        partitioner = Partitioner(summary, seed, view.batch_rows)
        batch = partitioner.batch
        start = partitioner.mixture(m_step, partitioner.kmeans("standard", k, _KMEANS_STEPS), k)
        cheap = Effort(m_step.model, k).cheap_steps(len(batch))
        steps = min(max(cheap, _FEWEST_STEPS), _MOST_STEPS)
        point = squarem(m_step, batch, start, _TOL, steps)
        last = evaluate(m_step, batch, m_step.update(point.statistics, point.mixture))
        converged = last.objective - point.objective < _TOL
        result = FitResult(summary, m_step, last.mixture, None, (), converged, n_passes=0)
        return Fit(result.with_mixture(_without_loners(summary, last.mixture)), parameters)

    def _light(self, fit: Fit, below: float) -> BoolArray:
        """The lightest components, as far as they hold less than `below` times an equal share."""
        weights = fit.result.weights
        if self.novelty:
            return np.zeros(len(weights), bool)
        equal = 1 / fit.parameters["n_components"]
        return lightest(weights, self.group_weight) & (weights < below * equal)

    def _with_strays(self, formula: Formula, fine: Fit, batch: Sample) -> Formula:
        own = Formula.of([fine.density], [self._light(fine, _STRAY_COMPONENT)], batch.rows)
        level = quantile(own.score([fine.density])(batch.rows), batch.rows, _STRAY_SHARE)
        level -= (
            _TAIL_OPTIMISM * fine.result.mixture.n_parameters / fine.result.summary.counted_rows
        )
        light, leads = [*formula.light, *own.light], [*formula.leads, *own.leads]
        return Formula(light, leads, formula.views, level)


def _limited(summary: DataSummary, k: int, most: float) -> int:
    """Up to k components, and no more than there are distinct rows."""
    return summary.count_distinct(max(min(k, int(round(most, 6))), 1))


def _without_loners(summary: DataSummary, mixture: Mixture) -> Mixture:
    """A component on one row would call that row normal, and keep a copy of it in the model."""
    rows = mixture.sizes / summary.row_weight
    return mixture[np.flatnonzero(rows >= min(1.5, rows.max()))]
