"""One mixture for each class, fitted by EM: their sizes, a shared covariance, held-out scores."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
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
from daskgmm._em.sharing import SampleFit, statistics_of_folds
from daskgmm._em.spec import Candidate, FitResult, FitSpec
from daskgmm._em.tables import Fittable, Held
from daskgmm._model.mixture import Mixture
from daskgmm._model.registry import ModelType
from daskgmm._starts.classic import Given
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.evidence import weight_of_a_row
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary, Pool, pooled, survey
from daskgmm._types import FloatArray

SIZES = 1, 2, 4, 8, 16  # the numbers of components that are tried
# A trial of a size starts from k-means on a batch, and its EM stops early.
_TRIAL_BATCH = 2**12
_TRIAL_TOL = 0.01
_TRIAL_STEPS = 20
_SPARE_ROWS = 20  # that a component needs besides one for each parameter
_SMALL_TABLE = 2**17  # values
_LEAST_GAIN = 0.005  # in log-loss, for which the components are doubled
# With this many rows for each parameter, a mixture scores its own rows as it does new ones.
_ROWS_WITHOUT_OVERFITTING = 100
# With fewer, a held-out row would be recognised by its part in the classes' pooled covariance.
_REFIT_POOLED_BELOW_ROWS_A_COLUMN = 20


class Template(Protocol):
    """An unfitted mixture estimator, as far as this package needs to know it."""

    @property
    def most_components(self) -> int: ...

    @property
    def grid(self) -> list[tuple[int, ModelType]]: ...

    def supported_by(self, summary: DataSummary) -> int: ...

    def limited(self, most: int) -> Self: ...

    def spec(self, summary: DataSummary, seed: int) -> FitSpec: ...

    def warn_of(self, result: FitResult) -> None: ...


@dataclass(frozen=True)
class ClassRows:
    """The rows of each class: all that it is fitted to, and those that came with its label."""

    table: Fittable
    summaries: Sequence[DataSummary]
    labelled_table: Fittable
    labelled: Sequence[DataSummary]
    unlabelled: Sequence[Sequence[Sample]]  # each class's share, if any, of a sample of the others

    @classmethod
    def of(cls, table: Fittable, summaries: Sequence[DataSummary]) -> ClassRows:
        """Where every row has a label."""
        return cls(table, summaries, table, summaries, [[] for _ in summaries])

    @property
    def has_unlabelled(self) -> bool:
        return self.table is not self.labelled_table


def bayes_of(results: Sequence[FitResult]) -> Bayes:
    """With the classes' shares of the weight for priors."""
    weights = np.array([result.summary.weight for result in results])
    densities = {r.summary.selection.group: r.m_step.density(r.mixture) for r in results}
    return Bayes(np.log(weights / weights.sum()), densities)


def uncompiled_if_small(specs: Sequence[FitSpec], folds: Folds) -> Sequence[FitSpec]:
    """For a small table, a few steps of EM in NumPy take less time than compiling them does."""
    if folds.values.size > _SMALL_TABLE or not all(spec.summary.complete for spec in specs):
        return specs

    def uncompiled(each: Candidate) -> Candidate:
        return replace(each, m_step=MStep(replace(each.m_step.model, small=True)))

    return [replace(spec, candidates=list(map(uncompiled, spec.candidates))) for spec in specs]


def chosen_starts(
    table: Fittable, folds: Folds, kind: ModelType, shared: MStep | None
) -> list[Mixture | None]:
    """For each class, a mixture of the size that predicts best, or None for one component.

    The components are doubled for as long as the first fold is classified better. A class follows
    only if it has the rows, and its own rows in that fold become likelier.
    """
    held, n_classes = folds.folds == 0, len(folds.class_weights)
    rows = replace(folds.rows, weights=folds.weights * folds.rows_per_weight[folds.classes])
    needed = kind.for_columns(table.encoding).n_parameters(1) + _SPARE_ROWS
    supported = np.bincount(folds.classes, rows.explicit_weights() * ~held) / needed
    sizes = [k for k in SIZES if k <= min(supported.max(), MOST_COMPONENTS / n_classes)]
    best: list[Mixture | None] = [None] * n_classes
    if len(sizes) < 2:
        return best
    sample = Held(table, {c: rows[~held & (folds.classes == c)] for c in range(n_classes)})
    summaries = pooled(list(survey(sample, 0).values()))
    partitioners = [Partitioner(summary, 0, _TRIAL_BATCH) for summary in summaries]
    fits: dict[int, tuple[float, FitResult]] = {}  # by class, with the held-out log-likelihood
    growing, least_loss, best_size = list(range(n_classes)), np.inf, 1
    for k in sizes:
        growing = [c for c in growing if k == 1 or min(supported[c], len(summaries[c].drawn)) >= k]
        # One doubling may gain nothing, as on a chequerboard, so the search stops after two.
        if not growing or k > 4 * best_size or least_loss < _LEAST_GAIN:
            break
        specs = [_trial(partitioners[c], kind, k) for c in growing]
        results = fit_many(sample, uncompiled_if_small(specs, folds))
        for c, result in zip(list(growing), results, strict=True):
            own = rows[held & (folds.classes == c)]
            likelihood = result.mixture.density.evaluate(own).log_likelihood
            if k == 1 or likelihood > fits[c][0]:
                fits[c] = likelihood, result
            else:
                growing.remove(c)
        results = [result for _, result in fits.values()]
        bayes = bayes_of(ClassMixtures.of(results, shared).results)
        scores = replace(bayes, log_priors=folds.log_shares).log_joint(rows[held])
        held_out = HeldOut.of(evidence(scores), [], folds.targets(held))
        if (loss := held_out.loss(held_out.fit())) < least_loss - _LEAST_GAIN:
            least_loss, best_size = loss, k
            best = [result.mixture if result.mixture.k > 1 else None for result in results]
    return best


def _trial(partitioner: Partitioner, kind: ModelType, k: int) -> FitSpec:
    m_step = MStep(kind.for_rows(partitioner.summary, k))
    start = partitioner.mixture(m_step, partitioner.kmeans("standard", k), k)
    candidates = [Candidate(m_step, Given(start))]
    return FitSpec(partitioner.summary, candidates, 0, _TRIAL_TOL, _TRIAL_STEPS, accelerate=False)


@dataclass(frozen=True)
class ClassMixtures:
    """Every class's fit. With a `shared` M-step, all their components have one covariance."""

    results: Sequence[FitResult]
    shared: MStep | None

    @classmethod
    def of(cls, results: Sequence[FitResult], shared: MStep | None) -> ClassMixtures:
        """A `shared` M-step pools the covariances of fits that are each tied within their class."""
        if shared is None:
            return cls(results, None)
        statistics = [each.statistics or _statistics(each, each.summary.sample) for each in results]
        return cls(results, shared)._updated(statistics)

    def held_out_evidence(self, folds: Folds, classes: ClassRows) -> FloatArray:
        """(classes, n) for the held-out rows, fold after fold.

        Each fold is scored after one EM step without it, which calibrates as well as new fits do.
        """
        refitted = repeat(self) if self._has_rows_to_spare else self._by_fold(folds, classes)
        pairs = zip(folds.held_out(), refitted, strict=False)
        joints = (bayes_of(own.results).log_joint(folds.rows[held]) for held, own in pairs)
        return np.hstack(list(map(evidence, joints)))

    @cached_property
    def _has_rows_to_spare(self) -> bool:
        return all(
            _effective_rows(result.summary)
            >= _ROWS_WITHOUT_OVERFITTING * result.mixture.n_parameters
            for result in self.results
        )

    def _by_fold(self, folds: Folds, classes: ClassRows) -> Iterator[ClassMixtures]:
        """For each fold, the mixtures after one step of EM without its rows."""
        samples = [
            Sample.concatenate([own.drawn, *others])
            for own, others in zip(classes.labelled, classes.unlabelled, strict=True)
        ]
        kept = [folds.kept_shares(place, len(sample)) for place, sample in enumerate(samples)]
        by_class = [
            statistics_of_folds(
                SampleFit(each.m_step, sample, each.mixture.k), each.mixture, shares
            )
            for each, sample, shares in zip(self.results, samples, kept, strict=True)
        ]
        for fold, statistics in enumerate(zip(*by_class, strict=True)):
            results = self.results
            if len(folds.classes) < _REFIT_POOLED_BELOW_ROWS_A_COLUMN * folds.values.shape[1]:
                rest = (s.with_shares(own[fold]) for s, own in zip(samples, kept, strict=True))
                results = _pooled_again(results, classes.table, rest)
            try:
                yield replace(self, results=results)._updated(statistics)
            except DegenerateError:  # a numeric `reg_covar` may be too small for the rows left
                yield self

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


def _pooled_again(
    results: Sequence[FitResult], table: Fittable, samples: Iterable[Sample]
) -> Sequence[FitResult]:
    """Classes that lean on the pooled covariance now take it from these samples alone."""
    if all(result.m_step.model.prior.pooled is None for result in results):
        return results
    held = Held(table, dict(enumerate(sample.rows for sample in samples)))
    pool, found = Pool([each.numeric for each in survey(held, 0).values()]), []
    for result in results:
        model = result.m_step.model
        if (before := model.prior.pooled) is not None:
            now = pool.covariance if before.ndim == 2 else pool.variances
            model = replace(model, prior=replace(model.prior, pooled=now))
        found.append(replace(result, m_step=replace(result.m_step, model=model)))
    return found


def _statistics(result: FitResult, sample: Sample) -> Any:
    return EStep(result.m_step.density(result.mixture)).on(sample).statistics


def _effective_rows(summary: DataSummary) -> float:
    """A fit to categories alone counts weights as rows, which does not stop it overfitting."""
    return summary.counted_rows / weight_of_a_row(summary.drawn)
