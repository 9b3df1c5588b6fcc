"""The steps of a classifier's fit, from the survey's summaries to the fitted models."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskgmm._classification.class_mixtures import (
    ClassMixtures,
    ClassRows,
    Template,
    chosen_starts,
    uncompiled_if_small,
)
from daskgmm._classification.ensemble import Ensemble
from daskgmm._classification.folds import N_FOLDS, Folds
from daskgmm._classification.validation import fit_ensemble
from daskgmm._em.fit import fit_many
from daskgmm._em.spec import Candidate, FitResult, FitSpec
from daskgmm._engine.warning import warn
from daskgmm._model.mixture import Mixture
from daskgmm._starts.classic import Given
from daskgmm._summaries.summary import DataSummary

MOST_PASSES = 5  # of a fit that chooses its own models
_STEPS_FROM_A_TRIAL = 2  # over all rows, for a mixture that has converged on the sample
# Fewer labels cannot show whether a discriminant beats mixtures that have seen the unlabelled rows.
_LABELS_TO_CHOOSE_BY = 200


@dataclass(frozen=True)
class Plan:
    """What the classifier's parameters ask for."""

    templates: Sequence[Template]  # one for each class
    chooses_sizes: bool
    tied: bool  # whether all classes share a covariance
    calibrate: bool
    with_discriminants: bool


def train(classes: ClassRows, plan: Plan, seed: int) -> tuple[Sequence[FitResult], Ensemble | None]:
    """Each class's mixture, and the ensemble unless plain Bayes' rule is to be used."""
    table, summaries = classes.table, classes.summaries
    specs = [each.spec(own, seed) for each, own in zip(plan.templates, summaries, strict=True)]
    shared = None
    if plan.tied and len(specs) > 1:
        shared = plan.templates[0].spec(summaries[0].whole, seed).candidates[0].m_step
    folds = _folds(classes) if plan.calibrate or plan.chooses_sizes else None
    if folds is None or not plan.chooses_sizes:
        results = fit_many(table, specs)
        for template, result in zip(plan.templates, results, strict=True):
            template.warn_of(result)
    else:
        starts: list[Mixture | None] = [None] * len(specs)
        if not classes.has_unlabelled:
            _warn_of_tiny_classes(summaries, folds)
            starts = chosen_starts(table, folds, plan.templates[0].grid[0][1], shared)
        passes = max(MOST_PASSES - table.n_passes - plan.with_discriminants, 1)
        specs = [_within(passes, *pair) for pair in zip(specs, starts, strict=True)]
        results = fit_many(table, uncompiled_if_small(specs, folds))
    mixtures = ClassMixtures.of(results, shared)
    if folds is None or not plan.calibrate:
        return mixtures.results, None
    few_labels = classes.has_unlabelled and len(folds.classes) < _LABELS_TO_CHOOSE_BY
    ensemble = fit_ensemble(
        classes.labelled_table,
        classes.labelled,
        folds,
        mixtures.held_out_evidence(folds, classes),
        plan.with_discriminants and not few_labels,
    )
    return mixtures.results, ensemble


def _folds(classes: ClassRows) -> Folds | None:
    """None if there are too few rows to hold any out."""
    folds = Folds.of(classes.labelled, [each.weight for each in classes.summaries])
    return folds if folds.can_validate else None


def _within(passes: int, single: FitSpec, start: Mixture | None) -> FitSpec:
    """A spec for one component, or for going on from a larger trial, in at most so many passes."""
    if start is None:
        return replace(single, max_iter=passes)
    candidates = [Candidate(single.candidates[0].m_step, Given(start))]
    steps = min(passes, _STEPS_FROM_A_TRIAL)
    return replace(single, candidates=candidates, max_iter=steps, accelerate=False)


def _warn_of_tiny_classes(summaries: Sequence[DataSummary], folds: Folds) -> None:
    tiny = np.flatnonzero(np.bincount(folds.classes) < N_FOLDS).tolist()
    if labels := [repr(summaries[place].selection.group) for place in tiny]:
        warn(
            f"Class {', '.join(labels[:20])}: there are fewer than {N_FOLDS} distinct rows, so the "
            "probabilities of such a class are rough. Add rows, or merge it with another class."
        )
