"""One mixture for each class, fitted by EM: their sizes, a shared covariance, held-out scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from daskgmm._classification.bayes_rule import Bayes
from daskgmm._classification.discriminants import MOST_COMPONENTS
from daskgmm._classification.folds import Folds
from daskgmm._classification.stacking import HeldOut, evidence
from daskgmm._components.statistics import DegenerateError
from daskgmm._em.e_step import EStep
from daskgmm._em.fit import fit_many
from daskgmm._em.m_step import MStep
from daskgmm._em.spec import FitResult, FitSpec
from daskgmm._em.tables import Fittable, Held
from daskgmm._model.mixture import Mixture
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary, pooled, survey
from daskgmm._types import BoolArray, FloatArray, Groups

SIZES = 1, 2, 4, 8, 16  # the numbers of components that are tried
# Those of `GaussianMixture` for a trial of a size: a cheap start, and an early stop.
TRIAL_PARAMETERS = {
    "n_components": SIZES[-1],
    "init_params": "kmeans",
    "accelerate": False,
    "tol": 0.01,
    "max_iter": 20,
}
_SPARE_ROWS = 20  # that a component needs besides one for each parameter
_LEAST_GAIN = 0.005  # in log-loss, for which the components are doubled
# With this many rows for each parameter, a mixture scores its own rows as it does new ones.
_ROWS_WITHOUT_OVERFITTING = 100


class Template(Protocol):
    """An unfitted mixture estimator, as far as this package needs to know it."""

    @property
    def most_components(self) -> int: ...

    def supported_by(self, summary: DataSummary) -> int: ...

    def limited(self, most: int) -> Self: ...

    def spec(self, summary: DataSummary, seed: int) -> FitSpec: ...

    def warn_of(self, result: FitResult) -> None: ...


def bayes_of(results: Sequence[FitResult]) -> Bayes:
    """With the classes' shares of the weight for priors."""
    weights = np.array([result.summary.weight for result in results])
    densities = {r.summary.selection.group: r.m_step.density(r.mixture) for r in results}
    return Bayes(np.log(weights / weights.sum()), densities)


def chosen_starts(
    table: Fittable, folds: Folds, trial: Template, single: FitSpec
) -> list[Mixture | None]:
    """For each class, a mixture of the size that predicts best, or None for one component.

    The components are doubled for as long as the held-out rows are classified better. A class
    follows only if its own held-out rows become likelier. `single` is a spec for one component.
    """
    n_parameters = single.candidates[0].m_step.model.n_parameters(1)
    held, n_classes = folds.folds == 0, len(folds.class_weights)
    rows = replace(folds.rows, weights=folds.weights * folds.rows_per_weight[folds.classes])
    groups: Groups = {c: rows[~held & (folds.classes == c)] for c in range(n_classes)}
    supported = [
        own.explicit_weights().sum() / (n_parameters + _SPARE_ROWS) for own in groups.values()
    ]
    starts: list[Mixture | None] = [None] * n_classes
    sizes = [k for k in SIZES if k <= min(max(supported), MOST_COMPONENTS / n_classes)]
    if len(sizes) < 2:
        return starts
    sample, (classes, weights) = Held(table, groups), folds.targets(held)
    summaries = pooled(list(survey(sample, 0).values()))
    scores, loss = np.full((n_classes, held.sum()), -np.inf), np.inf
    growing, best = list(range(n_classes)), list(starts)
    for k in sizes:
        if k > 1:
            growing = [c for c in growing if min(supported[c], len(summaries[c].drawn)) >= k]
        if not growing:
            break
        template = trial.limited(k)
        results = fit_many(sample, [template.spec(summaries[c], 0) for c in growing])
        for c, result in zip(list(growing), results, strict=True):
            found, own = result.mixture.density.log_density(rows[held]), classes == c
            if k == 1 or weights[own] @ (found[own] - scores[c, own]) > 0:
                scores[c], starts[c] = found, result.mixture if k > 1 else None
            else:
                growing.remove(c)
        alone = HeldOut.of(evidence(scores + folds.log_shares[:, None]), [], (classes, weights))
        if (reached := alone.loss(alone.fit())) < loss - _LEAST_GAIN:
            loss, best = reached, list(starts)
        elif len(growing) and k > 2 * max(each.k if each else 1 for each in best):
            break  # one doubling may gain nothing, as on a chequerboard, but two have not
        if loss < _LEAST_GAIN:
            break
    return best


@dataclass(frozen=True)
class ClassMixtures:
    """Every class's fit. With a `shared` M-step, all their components have one covariance."""

    results: Sequence[FitResult]
    shared: MStep | None = None

    def tied(self, shared: MStep) -> ClassMixtures:
        """From classes whose components are each tied among themselves."""
        together = replace(self, shared=shared)
        statistics = [
            result.statistics or _statistics(result, result.summary.sample)
            for result in self.results
        ]
        return together._updated(statistics)

    def held_out_evidence(
        self, folds: Folds, samples: Sequence[Sample], others: Sequence[Sequence[Sample]]
    ) -> FloatArray:
        """(classes, n) for the held-out rows, fold after fold.

        Each fold is taken out of the `samples` of labelled rows, and EM takes one step without it.
        That calibrates as well as new fits do. `others` are the classes' shares of unlabelled rows.
        """
        found = []
        for held in folds.held_out():
            refitted = (
                self if self._has_rows_to_spare else self._without(held, folds, samples, others)
            )
            found.append(evidence(bayes_of(refitted.results).log_joint(folds.rows[held])))
        return np.hstack(found)

    @property
    def _has_rows_to_spare(self) -> bool:
        return all(
            _effective_rows(result.summary)
            >= _ROWS_WITHOUT_OVERFITTING * result.mixture.n_parameters
            for result in self.results
        )

    def _without(
        self,
        held: BoolArray,
        folds: Folds,
        samples: Sequence[Sample],
        others: Sequence[Sequence[Sample]],
    ) -> ClassMixtures:
        rest = [
            Sample.concatenate([folds.sample_without(held, place, sample), *others[place]])
            for place, sample in enumerate(samples)
        ]
        try:
            return self._updated(list(map(_statistics, self.results, rest)))
        except DegenerateError:  # a numeric `reg_covar` may be too small for the rows that are left
            return self

    def _updated(self, statistics: Sequence[Any]) -> ClassMixtures:
        """After an M-step on each class's statistics."""
        pairs = list(zip(self.results, statistics, strict=True))
        if self.shared is None:
            mixtures = [result.m_step.update(own, result.mixture) for result, own in pairs]
        else:
            joint = self.shared.update(type(statistics[0]).concatenate(statistics))
            ends = np.cumsum([result.mixture.k for result in self.results])
            mixtures = [joint[own] for own in np.split(np.arange(joint.k), ends[:-1])]
        results = [
            replace(result, mixture=mixture, statistics=None)
            for result, mixture in zip(self.results, mixtures, strict=True)
        ]
        return replace(self, results=results)


def _statistics(result: FitResult, sample: Sample) -> Any:
    return EStep(result.m_step.density(result.mixture)).on(sample).statistics


def _effective_rows(summary: DataSummary) -> float:
    """Kish's effective number of distinct rows, in the whole class."""
    sample = summary.drawn
    unseen = max(summary.counted_rows / sample.counts.sum(), 1)
    return float(unseen * sample.weight**2 / (sample.weights @ sample.weights))
