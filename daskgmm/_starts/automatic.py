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
from daskgmm._summaries.summary import DataSummary

_SPARE_CELLS = 20  # beyond k; more would resolve smaller clusters, at a cost in merging
_CELL_STEPS, _KMEANS_STEPS = 3, 10  # of k-means: cells need not settle, and clusters hardly
_WHITENED_COLUMNS = 256  # at most, since whitening is cubic in them
_TRIAL_STEPS = 6  # of EM, before two mixtures are compared
_TRIAL_TOL = 1e-4  # nats a row
_STEPS_A_ROUND = 30  # what a round or a partition costs, in steps of EM
_MOST_ROUNDS = 10
_BATCH_GROWTH = 1.3  # each round, so that finer differences show
# A round succeeds if it gains this share of the batch's sampling noise. Less is chance.
_CLEAR_GAIN = 0.02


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
        for labels, n_cells in self._partitions(self._effort(m_step)):
            with suppress(DegenerateError):
                cells = partitioner.mixture(plain, labels, n_cells)
                trials.append(_trial(plain, batch, merge_down(plain, batch, cells, self.k, units)))
        if not trials:
            raise DegenerateError
        return max(trials, key=lambda trial: round(trial.objective, 7)).mixture

    def improve(self, m_step: MStep, mixture: Mixture) -> Mixture:
        """Rounds of splitting and merging on growing batches, for as long as they gain."""
        summary, effort = self.partitioner.summary, self._effort(m_step)
        if self.k == 1 or not effort.can_merge:
            return mixture
        plain, size, failures = MStep(m_step.family), float(effort.batch_rows), 0
        units = self.partitioner.units(m_step.family)
        for attempt in range(_MOST_ROUNDS):
            rng = self.partitioner.rng("round", self.k, attempt)
            batch = summary.batch(int(size), rng)
            best = _trial(plain, batch, mixture)
            mixture, failures = best.mixture, failures + 1
            with suppress(DegenerateError):
                larger = grown(plain, batch, mixture, units, attempt, rng)
                tried = _trial(plain, batch, merge_down(plain, batch, larger, self.k, units))
                gain = tried.objective - best.objective
                if gain > _TRIAL_TOL:
                    mixture = tried.mixture
                if gain > max(_CLEAR_GAIN * effort.noise(_rows(summary, batch)), _TRIAL_TOL):
                    failures = 0
            if failures >= _tries(effort, batch, most=3):
                break
            size *= _BATCH_GROWTH
        return mixture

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
            whitened = [("whitened", n_cells, _CELL_STEPS)] if 1 < d <= _WHITENED_COLUMNS else []
            plans = [(view, n_cells, _CELL_STEPS), *whitened, *plans]
        for index in range(tries):
            attempt, plan = divmod(index, len(plans))
            yield partitioner.kmeans(*plans[plan], attempt), plans[plan][1]

    def _effort(self, m_step: MStep) -> Effort:
        return Effort(m_step.family, self.k, self.partitioner.summary.d)


def _trial(m_step: MStep, batch: Sample, start: Mixture) -> Iterate:
    return squarem(m_step, batch, start, _TRIAL_TOL, _TRIAL_STEPS, rough=True)


def _tries(effort: Effort, batch: Sample, most: int) -> int:
    """How often to try what rarely gains: once, and more where that is cheap."""
    return min(1 + effort.cheap_steps(len(batch)) // _STEPS_A_ROUND, most)


def _rows(summary: DataSummary, batch: Sample) -> float:
    return batch.weight / summary.row_weight
