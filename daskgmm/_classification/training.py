"""The steps of a classifier's fit, from the survey's summaries to the fitted models."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskgmm._classification.class_mixtures import ClassMixtures, Template, chosen_starts
from daskgmm._classification.ensemble import Ensemble
from daskgmm._classification.folds import N_FOLDS, Folds
from daskgmm._classification.validation import fit_ensemble
from daskgmm._em.fit import fit_many
from daskgmm._em.spec import Candidate, FitResult, FitSpec
from daskgmm._em.tables import Fittable
from daskgmm._engine.warning import warn
from daskgmm._starts.classic import Given
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary

MOST_PASSES = 5  # of a fit that chooses its own models
_STEPS_FROM_A_TRIAL = 2  # over all rows, for a mixture that has converged on the sample


@dataclass(frozen=True)
class ClassRows:
    """The rows of each class. Only unlabelled rows make the two tables differ."""

    table: Fittable
    summaries: Sequence[DataSummary]
    labelled_table: Fittable
    labelled: Sequence[DataSummary]
    unlabelled: Sequence[Sequence[Sample]]  # each class's share of a sample of those rows


@dataclass(frozen=True)
class Plan:
    """What the classifier's parameters ask for."""

    templates: Sequence[Template]  # one for each class
    trial: Template | None  # if the sizes are to be chosen: a quick fit of up to the largest
    tied: bool  # whether all classes share a covariance
    calibrate: bool
    with_discriminants: bool


def train(classes: ClassRows, plan: Plan, seed: int) -> tuple[Sequence[FitResult], Ensemble | None]:
    """Each class's mixture, and the ensemble unless plain Bayes' rule is to be used."""
    summaries = classes.summaries
    specs = [each.spec(own, seed) for each, own in zip(plan.templates, summaries, strict=True)]
    folds = _folds(classes) if plan.calibrate or plan.trial else None
    if folds and plan.trial:
        _warn_of_tiny_classes(classes.labelled, folds)
        results = fit_many(
            classes.table, _chosen_specs(classes.table, specs, folds, plan.trial, plan)
        )
    else:
        results = fit_many(classes.table, specs)
        for template, result in zip(plan.templates, results, strict=True):
            template.warn_of(result)
    mixtures = ClassMixtures(results)
    if plan.tied and len(results) > 1:
        whole = plan.templates[0].spec(summaries[0].whole, seed)
        mixtures = mixtures.tied(whole.candidates[0].m_step)
    if not (folds and plan.calibrate):
        return mixtures.results, None
    samples = [each.drawn for each in classes.labelled]
    of_mixtures = mixtures.held_out_evidence(folds, samples, classes.unlabelled)
    ensemble = fit_ensemble(
        classes.labelled_table, classes.labelled, folds, of_mixtures, plan.with_discriminants
    )
    return mixtures.results, ensemble


def _folds(classes: ClassRows) -> Folds | None:
    """None if there are too few rows to hold any out."""
    folds = Folds.of(classes.labelled, [each.weight for each in classes.summaries])
    return folds if folds.can_validate else None


def _chosen_specs(
    table: Fittable, specs: Sequence[FitSpec], folds: Folds, trial: Template, plan: Plan
) -> list[FitSpec]:
    """From the specs for one component. They leave a pass for the discriminants."""
    passes = max(MOST_PASSES - table.n_passes - plan.with_discriminants, 1)
    chosen = []
    for spec, start in zip(specs, chosen_starts(table, folds, trial, specs[0]), strict=True):
        if start is None:
            chosen.append(replace(spec, max_iter=passes))
        else:
            candidates = [Candidate(spec.candidates[0].m_step, Given(start))]
            steps = min(passes, _STEPS_FROM_A_TRIAL)
            chosen.append(replace(spec, candidates=candidates, max_iter=steps, accelerate=False))
    return chosen


def _warn_of_tiny_classes(summaries: Sequence[DataSummary], folds: Folds) -> None:
    tiny = np.flatnonzero(np.bincount(folds.classes) < N_FOLDS).tolist()
    if labels := [repr(summaries[place].selection.group) for place in tiny]:
        warn(
            f"Class {', '.join(labels[:20])}: there are fewer than {N_FOLDS} distinct rows, so the "
            "probabilities of such a class are rough. Add rows, or merge it with another class."
        )
