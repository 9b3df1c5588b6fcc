"""Rounds of splitting and merging, which lead a mixture out of a poor local optimum.

Each round splits every cluster and merges back down, so clusters move to where they gain most. The
batches grow from round to round, so that ever finer differences show.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import cycle

import numpy as np

from daskgmm._components.statistics import DegenerateError
from daskgmm._em.effort import Effort
from daskgmm._em.iterate import plain_steps
from daskgmm._em.m_step import MStep
from daskgmm._em.merging import merge_down
from daskgmm._em.stepwise import BATCH_GROWTH
from daskgmm._em.trials import ROUND_STEPS, TRIAL_TOL, Trial, tried
from daskgmm._model.mixture import Mixture
from daskgmm._starts.cuts import Cut, across_longest_axis, across_random_axis, around_core
from daskgmm._starts.growth import grown
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.sample import Sample

_MARKUP = 1.5  # after a success a round must gain so many times more, as real data always can
_DECISIVE_ROWS = 200  # for each cluster; with fewer, a round may fail for lack of a small one's


@dataclass(frozen=True)
class Rounds:
    effort: Effort
    partitioner: Partitioner
    steps: int  # of EM, before two mixtures are compared; half as many come before the merges
    patience: int  # so many rounds may fail in a row, since the cuts and the probes are random

    def improved(self, mixture: Mixture, size: float) -> tuple[Mixture, int]:
        """The best mixture, and the size of its last batch. The first has about `size` rows."""
        effort, summary = self.effort, self.partitioner.summary
        allowance, enough = effort.allowance(summary.n_rows), _DECISIVE_ROWS * effort.k
        rng = self.partitioner.rng("rounds", effort.k, self.patience)
        previous, failures, markup = None, 0, 1.0
        # Each round uses the next cut, and every other one the most reliable. The random one may
        # miss a real split, so it is used only if the search goes on after a failed round.
        second = across_random_axis if self.patience > 1 else across_longest_axis
        cuts = cycle([across_longest_axis, second, across_longest_axis, around_core])
        while failures < self.patience:
            batch = summary.batch(int(size), rng)
            if (allowance := allowance - ROUND_STEPS * effort.step_work(len(batch))) < 0:
                break
            if batch is not previous:
                best, previous = tried(effort, batch, mixture, self.steps), batch
            new = self._rearranged(batch, best, next(cuts), rng)
            gain = new.objective - best.objective
            best = new if gain > TRIAL_TOL else best
            mixture = best.mixture
            clear = max(markup * effort.negligible(batch.weight / summary.row_weight), TRIAL_TOL)
            if gain > clear:
                size, markup, failures = size * BATCH_GROWTH, markup * _MARKUP, 0
            elif size < enough and len(batch) < len(summary.sample):
                size, markup = enough, markup * _MARKUP
            else:
                failures += 1
        return mixture, len(previous or ())

    def _rearranged(self, batch: Sample, best: Trial, cut: Cut, rng: np.random.Generator) -> Trial:
        m_step = MStep(self.effort.model)
        try:
            larger = grown(m_step, batch, best.mixture, self.partitioner, cut, rng)
            larger = plain_steps(m_step, batch, larger, (self.steps + 1) // 2)
            merged = merge_down(m_step, batch, larger, self.effort.k)
            return tried(self.effort, batch, merged, self.steps)
        except DegenerateError:
            return best
