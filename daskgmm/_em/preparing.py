"""Fits the runs to the sample before EM's first scan, on the driver or on Dask workers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from daskgmm._em.effort import AMPLE_WORK
from daskgmm._em.run import Run
from daskgmm._em.selection import Restarts
from daskgmm._em.tables import Fittable
from daskgmm._em.trials import ROUND_STEPS

Job = tuple[Restarts, Sequence[Run]]


def fit_on_samples(table: Fittable, batch: Mapping[Restarts, Sequence[Run]]) -> None:
    """The runs end up the same wherever this is done."""
    jobs: list[Job] = []
    for selector, runs in batch.items():
        if selector.spec.criterion:  # a search's candidates wait for and start from each other
            jobs.append((selector, runs))
        else:
            jobs += [(selector, [run]) for run in runs]
    every = [run for _, runs in jobs for run in runs]
    # A search that runs in several batches stays here, since each uses the results of the last.
    whole = all(len(runs) == len(each.spec.candidates) for each, runs in batch.items())
    changes = None
    if whole and sum(map(_work, every)) > AMPLE_WORK:  # less would not repay the sending
        own_threads = max(run.effort.slices(len(run.sample)) for run in every)
        changes = table.elsewhere(_prepared, jobs, own_threads)
    if changes is None:
        for selector, own in jobs:
            selector.prepare(own)
    else:
        for run, change in zip(every, (one for job in changes for one in job), strict=True):
            vars(run).update(change)
    Run.converge_together(every)


def _work(run: Run) -> float:
    if run.start.given or run.start.k == 1:
        return 0.0
    return ROUND_STEPS * run.effort.step_work(len(run.sample))


def _prepared(job: Job) -> list[dict[str, Any]]:
    """The attributes that preparing sets on each run. The sample need not travel back."""
    selector, runs = job
    before = [dict(vars(run)) for run in runs]
    selector.prepare(runs)
    return [
        {name: new for name, new in vars(run).items() if name not in old or new is not old[name]}
        for run, old in zip(runs, before, strict=True)
    ]
