"""From a start to near the optimum, on the driver's sample, so that few scans are left to do."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from daskgmm._em.accelerate import squarem
from daskgmm._em.e_step import EStep
from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._em.merging import Merges
from daskgmm._em.strays import STRAY, Group, low_score
from daskgmm._families.family import DegenerateError, Density
from daskgmm._families.mixture import Mixture
from daskgmm._families.statistics import Statistics
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary

_BATCH_GROWTH = 1.08  # each step; slower growth takes more steps, which end likelier
_LARGEST_BATCH = 0.6  # of the sample; larger ones overlap too much to be fresh
_STEP_SIZE = 0.8  # the share of the statistics that the newest batch gives
_HOUSING_STEPS = 6


@dataclass(frozen=True)
class Approach:
    """It works by maximum likelihood, whatever M-step the run follows later."""

    summary: DataSummary
    effort: Effort
    seed: int

    def stepwise(self, mixture: Mixture) -> Mixture:
        """Stepwise EM on fresh batches that grow to the sample's size.

        Far from the optimum, a small batch shows the way as well as all rows do.
        """
        rng, size = np.random.default_rng((self.seed, 1)), float(self.effort.batch_rows)
        m_step, statistics, n_rows = MStep(self.effort.family), None, size
        while size < _LARGEST_BATCH * len(self.summary.sample):
            e_step = EStep(self._levelled(mixture, n_rows), rough=True)
            statistics = _stepped(
                statistics, e_step.on(self.summary.batch(int(size), rng)).statistics
            )
            del e_step  # it holds the last mixture, which may be large
            mixture = m_step.update(statistics, mixture)
            n_rows, size = size, size * _BATCH_GROWTH
        return mixture

    def house_strays(self, sample: Sample, mixture: Mixture) -> Mixture:
        """Give components to the groups of the sample's rows that none explains."""
        affordable = self.effort.steps_worth(math.inf, self.summary.n_rows, len(sample))
        for _ in range(min(mixture.k - 1, affordable // (2 * _HOUSING_STEPS))):
            housed = None
            with suppress(DegenerateError):
                housed = self._house_one_group(sample, mixture)
            if housed is None:
                break
            mixture = housed
        return mixture

    def _levelled(self, mixture: Mixture, n_rows: float) -> Density:
        """The density, with what each component loses on new rows for want of old ones given back.

        Or a small one would lose rows, be estimated worse still, and die.
        """
        effort = self.effort
        rows = np.maximum(mixture.weights * n_rows, effort.family.rows_needed(effort.d))
        handicaps = np.minimum(mixture.n_parameters / mixture.k / rows, effort.d + 1)
        return effort.family.density(mixture.density.offsets + handicaps, mixture.parameters)

    def _house_one_group(self, sample: Sample, mixture: Mixture) -> Mixture | None:
        m_step = MStep(self.effort.family)
        units = m_step.family.units(self.summary.whole.scales.local)
        scores = EStep(mixture.density, rough=True).scores(sample)
        excess = low_score(scores, sample.weights) - scores
        if not (stray := excess > STRAY).any() or not self.effort.can_merge:
            return None
        group = Group.among(m_step, mixture, sample[stray], excess[stray], units)
        rng = np.random.default_rng((self.seed, 2))
        batch = sample[~stray].draw(self.effort.batch_rows, self.summary.row_weight, rng)
        merges = Merges.of(m_step, batch, mixture, units)
        # A component's parameters fit the batch's noise too, which merging seems to lose.
        loss = merges.losses[0] / batch.weight - self.effort.noise(len(batch)) * 3 / mixture.k
        if group.gain / sample.weight < max(loss / 2, self.effort.noise(len(sample)) / mixture.k):
            return None
        rest = merges.applied(1) * (sample.weight / batch.weight)
        housed = m_step.update(type(rest).concatenate([rest, group.statistics]))
        before, after = (
            squarem(m_step, sample, m, 1e-5, _HOUSING_STEPS) for m in (mixture, housed)
        )
        return after.mixture if after.objective > before.objective else None


def _stepped(earlier: Statistics | None, batch: Statistics) -> Statistics:
    """A blend that weighs as the batch does."""
    if earlier is None:
        return batch
    return batch * _STEP_SIZE + earlier * ((1 - _STEP_SIZE) * batch.total / earlier.total)
