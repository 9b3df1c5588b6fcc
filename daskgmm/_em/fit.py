"""The one way to fit. All runs of all specs go through one loop, and share its scans."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from daskgmm._em.e_step import EStep, Totals
from daskgmm._em.preparing import fit_on_samples
from daskgmm._em.run import Run
from daskgmm._em.selection import ModelSelection, Restarts, criteria
from daskgmm._em.spec import CandidateScore, FitResult, FitSpec
from daskgmm._em.tables import Fittable
from daskgmm._summaries.queries import QueryBatch
from daskgmm._summaries.survey import SAMPLE_VALUES

Batch = dict[Restarts, list[Run]]


def fit_many(table: Fittable, specs: Sequence[FitSpec]) -> list[FitResult]:
    """Start each candidate on the sample, then scan until every run has stopped."""
    selectors = [ModelSelection(spec) if spec.criterion else Restarts(spec) for spec in specs]
    for batch in _batches(selectors):
        fit_on_samples(table, batch)
        for run in chain(*batch.values()):
            run.leave_the_sample(table.in_memory)
        while active := [run for run in chain(*batch.values()) if not run.stopped]:
            totals = table.scan(
                QueryBatch([(run.summary.selection, run.e_step()) for run in active])
            )
            for index, run in enumerate(active):
                run.record(totals[index])
            table.progress.show(_log_likelihood(batch))
            for selector, runs in batch.items():
                selector.review(runs)
            for index, run in enumerate(active):
                if not run.stopped:
                    run.advance(totals[index])
        for selector, runs in batch.items():
            selector.finish(runs)
    return [selector.result(table.n_passes) for selector in selectors]


def rescored(table: Fittable, results: Sequence[FitResult]) -> list[FitResult]:
    """Results whose mixtures were edited, with figures that are theirs. It may take a scan."""
    steps = [EStep(result.m_step.density(result.mixture)) for result in results]
    pairs = list(zip(results, steps, strict=True))
    if all(result.summary.exact for result in results):
        totals = [step.on(result.summary.sample) for result, step in pairs]
    else:
        found = table.scan(QueryBatch([(result.summary.selection, step) for result, step in pairs]))
        totals = [found[index] for index in range(len(results))]
    return [_with_figures(*pair, table.n_passes) for pair in zip(results, totals, strict=True)]


def _with_figures(result: FitResult, totals: Totals, n_passes: int) -> FitResult:
    mixture, weight, scores = result.mixture, result.summary.weight, dict(result.scores)
    if scores:
        total, entropy = (
            x / result.summary.inflation for x in (totals.log_likelihood, totals.entropy)
        )
        figures = criteria(total, entropy, mixture.n_parameters, result.summary.evidence)
        figures["log_likelihood"] = total
        note = "a larger candidate, without its components on a few far rows"
        scores[mixture.k, mixture.model.name] = CandidateScore(math.nan, figures, True, note)
    bounds = *result.lower_bounds[:-1], totals.log_likelihood / weight
    return replace(result, lower_bounds=bounds, n_passes=n_passes, scores=scores)


def _batches(selectors: Sequence[Restarts]) -> Iterator[Batch]:
    """Runs whose statistics take no more memory than a sample may. Most fits need one batch."""
    batch: Batch = {}
    size = 0
    for selector in selectors:
        for candidate in selector.spec.candidates:
            values = candidate.m_step.model.cost(candidate.start.k).n_values
            if batch and size + values > SAMPLE_VALUES:
                yield batch
                batch, size = {}, 0
            batch.setdefault(selector, []).append(Run(selector.spec, candidate))
            size += values
    yield batch


def _log_likelihood(batch: Batch) -> float:
    """For the progress bar: the mean over all rows, by the best run of each spec."""
    total = sum(
        selector.spec.summary.weight
        * max((run.scanned.objective for run in runs if run.lower_bounds), default=0.0)
        for selector, runs in batch.items()
    )
    return total / sum(selector.spec.summary.weight for selector in batch)
