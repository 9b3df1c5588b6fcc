"""The one loop. Every estimator's runs go through it together, and share its scans."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from daskgmm._engine.table import Table
from daskgmm._fit.run import Run
from daskgmm._fit.subject import Subject
from daskgmm._model.queries import Questions

BATCH_VALUES = 2**24  # floats that the moments of the runs under way may take


@dataclass(eq=False)
class Race:
    """Runs on one subject, of which the best will be kept. The hooks get those of one batch."""

    subject: Subject
    runs: list[Run]

    def rehearse(self, runs: Sequence[Run]) -> None:
        """Before the first scan."""
        for run in runs:
            run.sketch()
            if not run.failed:
                run.rehearse()

    def review(self, runs: Sequence[Run]) -> None:
        """After each scan, stop the runs that cannot win. Restarts all go to the end."""

    def finish(self, runs: Sequence[Run]) -> None:
        """After the last scan, let go of all but the best run so far."""
        ended = [run for run in self.runs if run.stopped and not run.failed]
        if len(ended) > 1 and ended[0].lower_bounds:
            ended = [min(ended, key=self.cost)]
        self.runs = ended[:1] + [run for run in self.runs if not run.stopped]

    def cost(self, run: Run) -> float:
        """In nats a row, without what spikes gain. The lowest wins."""
        return run.spike_gain() - run.scanned.objective

    @property
    def winner(self) -> Run | None:
        """None if every run failed."""
        return self.runs[0] if self.runs else None


def run_races(table: Table, races: Sequence[Race]) -> None:
    for batch in _batches(races):
        for race, runs in batch.items():
            race.rehearse(runs)
        while active := [run for runs in batch.values() for run in runs if not run.stopped]:
            found = table.scan(Questions([(r.pad.subject.selection, r.question()) for r in active]))
            for index, run in enumerate(active):
                run.record(found[index])
            table.progress.show(_log_likelihood(batch))
            for race, runs in batch.items():
                race.review(runs)
            for index, run in enumerate(active):
                if not run.stopped:
                    run.advance(found[index])
        for race, runs in batch.items():
            race.finish(runs)


def _batches(races: Sequence[Race]) -> Iterator[dict[Race, list[Run]]]:
    """As many runs as fit in memory together: all of them, but for very large models."""
    batch: dict[Race, list[Run]] = {}
    size = 0
    for race in races:
        waiting = race.runs[::-1]
        while waiting:
            values = waiting[-1].rule.structure.n_values(waiting[-1].start.k, race.subject.d)
            if batch and size + values > BATCH_VALUES:
                yield batch
                batch, size = {}, 0
            batch.setdefault(race, []).append(waiting.pop())
            size += values
    yield batch


def _log_likelihood(batch: dict[Race, list[Run]]) -> float:
    """Per row, of each race's leader."""
    total = sum(
        race.subject.weight
        * max((run.scanned.objective for run in runs if run.lower_bounds), default=0.0)
        for race, runs in batch.items()
    )
    return total / sum(race.subject.weight for race in batch)
