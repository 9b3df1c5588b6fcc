"""`init_params="auto"`: begin with too many components, and merge them down by likelihood.

One k-means run misses clusters when they are many, unequal, tilted or on mixed scales. Many small
k-means cells rarely straddle two clusters, and merging them follows any shape. Then each round
splits every component and merges back down, which moves components to where they gain most.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from daskgmm._em.accelerate import Iterate, squarem
from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._em.merging import merge_down
from daskgmm._em.spec import Start
from daskgmm._families.family import DegenerateError
from daskgmm._families.mixture import Mixture
from daskgmm._starts.growth import grown
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.sample import Sample

_SPARE_CELLS = 20  # beyond k; more would resolve smaller clusters, at a cost in merging
_CELL_STEPS, _KMEANS_STEPS = 3, 10  # of k-means: cells need not settle, and clusters hardly
_WHITENED_COLUMNS = 256  # at most, since whitening is cubic in them
_TRIAL_STEPS = 3, 9  # of EM, before two mixtures are compared: at least, and where they are cheap
_TRIAL_TOL = 1e-4  # nats a row
_STEPS_A_ROUND = 30  # what a round or a partition costs, in steps of EM
_MOST_ROUNDS = 10
_BATCH_GROWTH = 1.15  # each round, so that finer differences show
_DECISIVE_ROWS = (
    200  # for each component: a round may fail on fewer for lack of a small cluster's rows
)
# A round succeeds if it gains this share of the batch's sampling noise, since less is chance. Each
# further one must gain this many times as much, since real data always has a little more to give.
_CLEAR_GAIN, _ROUND_MARKUP = 0.03, 1.5


@dataclass
class Automatic(Start):
    k: int
    partitioner: Partitioner
    houses_strays = True

    def initialize(self, m_step: MStep) -> Mixture:
        """The best of a few partitions of the batch."""
        partitioner, plain = self.partitioner, MStep(m_step.family)
        batch, units = partitioner.batch, partitioner.units(m_step.family)
        if self.k == 1:
            return partitioner.mixture(plain, np.zeros(len(batch), np.int64), 1)
        trials = []
        for labels, n_cells in self._partitions(effort := self._effort(m_step)):
            with suppress(DegenerateError):
                cells = partitioner.mixture(plain, labels, n_cells)
                trials.append(_trial(effort, batch, merge_down(plain, batch, cells, self.k, units)))
        if not trials:
            raise DegenerateError
        return max(trials, key=lambda trial: round(trial.objective, 7)).mixture

    def improve(self, m_step: MStep, mixture: Mixture) -> Mixture:
        """Rounds of splitting and merging on growing batches, for as long as they gain."""
        summary, effort = self.partitioner.summary, self._effort(m_step)
        if self.k == 1 or not effort.can_merge:
            return mixture
        size, enough = float(effort.batch_rows), _DECISIVE_ROWS * self.k
        failures, radial = 0, False
        for attempt in range(_MOST_ROUNDS):
            batch = summary.batch(int(size), self.partitioner.rng("round", self.k, attempt))
            mixture, gain = self._round(effort, batch, mixture, radial, attempt)
            radial = not radial
            noise = effort.noise(batch.weight / summary.row_weight)
            if gain > max(_CLEAR_GAIN * _ROUND_MARKUP**attempt * noise, _TRIAL_TOL):
                failures = 0
            elif size >= enough or len(batch) == len(summary.sample):
                failures += 1
            else:
                size, radial = enough / _BATCH_GROWTH + 1, False
            if failures >= _tries(effort, batch, most=3):
                break
            size *= _BATCH_GROWTH
        return mixture

    def _round(
        self, effort: Effort, batch: Sample, mixture: Mixture, radial: bool, attempt: int
    ) -> tuple[Mixture, float]:
        """The better of the mixture and its rearrangement, and what the latter gains a row."""
        plain, units = MStep(effort.family), self.partitioner.units(effort.family)
        before, rng = _trial(effort, batch, mixture), self.partitioner.rng("cuts", self.k, attempt)
        try:
            larger = grown(plain, batch, before.mixture, units, radial, rng)
            after = _trial(effort, batch, merge_down(plain, batch, larger, self.k, units))
        except DegenerateError:
            return before.mixture, 0.0
        gain = after.objective - before.objective
        return (after if gain > _TRIAL_TOL else before).mixture, gain

    def _partitions(self, effort: Effort) -> Iterator[tuple[np.ndarray, int]]:
        """Labels and their number: the likeliest to serve first, and more where they are cheap."""
        partitioner, family, k, d = self.partitioner, effort.family, self.k, effort.d
        batch, tries = partitioner.batch, _tries(effort, partitioner.batch, most=6)
        view = "scaled" if np.ptp(partitioner.units(family)) else "raw"
        supported = min(batch.counts.sum() // (2 * family.rows_needed(d)), len(batch) // 2)
        n_cells = int(min(max(3 * k, k + _SPARE_CELLS), k + 5 * _SPARE_CELLS, supported))
        n_cells -= (
            n_cells % 8 if n_cells > k + 16 else 0
        )  # so that a search's candidates share them
        plans = [(view, k, _KMEANS_STEPS)]
        if n_cells > k and effort.can_merge:
            whitens = family.affords_matrices and 1 < d <= _WHITENED_COLUMNS
            whitened = [("whitened", n_cells, _CELL_STEPS)] if whitens else []
            plans = [(view, n_cells, _CELL_STEPS), *whitened, *plans]
        for index in range(tries):
            attempt, plan = divmod(index, len(plans))
            yield partitioner.kmeans(*plans[plan], attempt), plans[plan][1]

    def _effort(self, m_step: MStep) -> Effort:
        return Effort(m_step.family, self.k, self.partitioner.summary.d)


def _trial(effort: Effort, batch: Sample, start: Mixture) -> Iterate:
    steps = int(np.clip(effort.cheap_steps(len(batch)) // 10, *_TRIAL_STEPS))
    return squarem(MStep(effort.family), batch, start, _TRIAL_TOL, steps, rough=True)


def _tries(effort: Effort, batch: Sample, most: int) -> int:
    """How often to try what rarely gains: once, and more where that is cheap."""
    return min(1 + effort.cheap_steps(len(batch)) // _STEPS_A_ROUND, most)
