"""The one loop. Every estimator's runs go through it together, and share its scans."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from daskgmm._engine.table import Table
from daskgmm._fit.run import Run
from daskgmm._fit.subject import Subject
from daskgmm._model.queries import EStep, Questions

SCAN_VALUES = 2**24  # floats that one scan's results may take; more runs go in batches


@dataclass
class Race:
    """Runs on one subject, of which the best will be kept."""

    subject: Subject
    runs: list[Run]

    def rehearse(self) -> None:
        for run in self.runs:
            run.sketch()
            if not run.failed:
                run.rehearse()

    def review(self) -> None:
        """After each scan, stop the runs that cannot win. Restarts all go to the end."""

    def winner(self) -> Run | None:
        runs = [run for run in self.runs if not run.failed]
        if len(runs) > 1 and runs[0].lower_bounds:
            return max(runs, key=lambda run: run.scanned.objective - run.spike_gain())
        return runs[0] if runs else None


def run_races(table: Table, races: Sequence[Race]) -> None:
    for race in races:
        race.rehearse()
    while active := [run for race in races for run in race.runs if not run.stopped]:
        findings = {}
        for batch in _batches(active):
            asked = [(run.pad.subject.selection, question) for run, question in batch]
            answers = table.scan(Questions(asked))
            for index, (run, _) in enumerate(batch):
                findings[run] = answers[index]
                run.record(answers[index])
        table.progress.show(_log_likelihood(races))
        for race in races:
            race.review()
        for run in active:
            if not run.stopped:
                run.advance(findings[run])


def _batches(runs: list[Run]) -> Iterator[list[tuple[Run, EStep]]]:
    batch: list[tuple[Run, EStep]] = []
    size = 0
    for run in runs:
        question = run.question()
        if batch and size + question.size > SCAN_VALUES:
            yield batch
            batch, size = [], 0
        batch.append((run, question))
        size += question.size
    yield batch


def _log_likelihood(races: Sequence[Race]) -> float:
    """Per row, of each race's leader."""
    total = sum(
        race.subject.weight
        * max((run.scanned.objective for run in race.runs if run.lower_bounds), default=0.0)
        for race in races
    )
    return total / sum(race.subject.weight for race in races)
