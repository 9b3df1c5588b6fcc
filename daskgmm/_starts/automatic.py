"""`init_params="auto"`: the likeliest of a few proposals, improved by splitting and merging.

The proposals are partitions of a batch, or the clusters of a model that is easier to start. Then
each round splits every cluster and merges back down, which moves clusters to where they gain most.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskgmm._components.prior import rows_for_a_shape
from daskgmm._components.statistics import DegenerateError
from daskgmm._em.accelerate import plain_steps
from daskgmm._em.e_step import SparseResponsibilities
from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._em.merging import Merges, merge_down
from daskgmm._em.spec import Start
from daskgmm._em.trials import SAME_OPTIMUM, TRIAL_TOL, Proposal, likeliest, tried
from daskgmm._model.mixture import Mixture
from daskgmm._model.model import Model
from daskgmm._model.registry import easier_relatives, with_covariance_type
from daskgmm._starts.adequacy import unseen_gain
from daskgmm._starts.growth import grown
from daskgmm._starts.partitioner import Partitioner
from daskgmm._starts.principal import MOST_AXES
from daskgmm._starts.proposals import (
    PRINCIPAL,
    ROUND_STEPS,
    Partition,
    affords_a_round,
    partitions,
    plain_partition,
)
from daskgmm._summaries.sample import Sample

_TRIAL_STEPS = 3  # of EM, before two proposals are compared
_LONG_TRIAL_STEPS = 9  # where steps are cheap, or proposals must adapt to the model first
_NOISE_SHARES = 0.0, 0.05, 0.25, 0.65, 0.9  # of the rows that proposals leave to a background
_LEAST_NOISE = 0.01  # the share that a background begins with, at least
_FEW_COLUMNS = 8  # in fewer, chance gains a full covariance too little to mislead a start
_HUB_COLUMNS = 256  # among more columns, k-means misses so many clusters that mending it pays
_MOST_ROUNDS = 10
_MOST_FURTHER_ROUNDS = 40  # for the best candidates of a search
_PATIENCE = 10  # so many of those may fail in a row
_CONVERGING_STEPS = 30  # of EM, for a challenger in those that comes near the best
_CHANCES = 2  # where rounds are cheap, so many may fail without ending the search
_BATCH_GROWTH = 1.15  # in each round, so that finer differences show
_DECISIVE_ROWS = (
    200  # for each cluster; with fewer, a round may fail for lack of a small one's rows
)
_CLEAR_GAIN = 0.03  # a round succeeds if it gains this share of the batch's sampling noise
_ROUND_MARKUP = 1.5  # each further round must gain so many times more, since real data always can


@dataclass
class Automatic(Start):
    k: int
    partitioner: Partitioner
    frugal: bool = False  # whether to leave out what is done merely because it is cheap
    seeks_far_rows = True
    _unseen_gain = math.inf

    def initialize(self, m_step: MStep) -> Mixture:
        effort, batch = self._effort(m_step.model), self.partitioner.batch
        if proposals := self._from_other_models(effort):
            if len(proposals) == 1:
                return proposals[0]()
            steps = _LONG_TRIAL_STEPS if effort.model.background else _TRIAL_STEPS
            return likeliest(
                effort, batch, proposals, 0 if self._is_thin(effort) else steps
            ).mixture
        return self._from_partitions(effort.model)

    def improve(self, m_step: MStep, mixture: Mixture) -> Mixture:
        effort, batch = self._effort(m_step.model), self.partitioner.batch
        if self.k == 1 or not effort.can_merge or self._is_thin(effort):
            return mixture
        # Even an adequate mixture may have a cluster to spare for what its test cannot see.
        if self.adequate and (
            not self._unseen_gain
            or Merges.of(MStep(effort.model), batch, mixture).losses[0]
            > self._unseen_gain * self.partitioner.summary.row_weight
        ):
            return mixture
        relatives = easier_relatives(effort.model)
        if relatives and effort.cheap_steps(len(batch)) and not effort.model.background:
            # A constraint can favour other clusters, so where it is cheap it gets its own start.
            proposals = [lambda: mixture, *self._from_other_models(effort)]
            proposals.append(partial(self._from_partitions, effort.model))
            mixture = likeliest(effort, batch, proposals, 2 * _LONG_TRIAL_STEPS).mixture
        return self._after_rounds(effort, mixture)

    def persevere(self, m_step: MStep, mixture: Mixture) -> Mixture:
        """Further rounds on the whole sample, in which each challenger may converge."""
        effort, summary = self._effort(m_step.model), self.partitioner.summary
        if self.k == 1 or self.adequate or self._is_thin(effort) or not effort.can_merge:
            return mixture
        batch = summary.batch(len(summary.sample), self.partitioner.rng("all"))
        best, failures = tried(effort, batch, mixture, 0), 0
        n_rounds = int(
            effort.allowance(summary.n_rows) / effort.step_work(len(batch)) / ROUND_STEPS
        )
        for attempt in range(min(n_rounds, _MOST_FURTHER_ROUNDS)):
            rng, gain = self.partitioner.rng("persevere", self.k, attempt), -math.inf
            with suppress(DegenerateError):
                larger = grown(m_step, batch, best.mixture, self.partitioner, rng)
                larger = plain_steps(m_step, batch, larger, _TRIAL_STEPS)
                new = tried(
                    effort, batch, merge_down(m_step, batch, larger, self.k), _LONG_TRIAL_STEPS
                )
                if new.objective > best.objective - effort.noise(len(batch)):
                    new = tried(effort, batch, new.mixture, _CONVERGING_STEPS)
                if (gain := new.objective - best.objective) > 0:
                    best = new
            # A return to the same optimum is better evidence that it is the best than a worse one.
            failures = 0 if gain > SAME_OPTIMUM else failures + 1 + (gain > -SAME_OPTIMUM)
            if failures >= _PATIENCE:
                break
        return best.mixture

    def release(self) -> None:
        self.partitioner.release()

    def _from_other_models(self, effort: Effort) -> list[Proposal]:
        """Proposals for a model that partitions would mislead. Other models have none."""
        model = effort.model
        if model.background:
            n_rows = len(self.partitioner.batch)
            shares = [share for share in _NOISE_SHARES if (1 - share) * n_rows >= 2 * self.k]
            return [partial(self._without_noise, model, share) for share in shares or [0.0]]
        if self._is_thin(effort):
            principal = [Partition(effort, self.partitioner, PRINCIPAL, self.k)]
            return [partial(self._from_diagonal, model), *principal * (self.k <= MOST_AXES)]
        relatives = easier_relatives(model) if self.k > 1 else []
        return [partial(self._from_relative, model, relative) for relative in relatives]

    def _without_noise(self, model: Model, share: float) -> Mixture:
        """From the densest rows. A start on all rows would spend clusters on the noise."""
        start = Automatic(self.k, self.partitioner.without_sparsest(share), self.frugal)
        clusters = start.initialize(MStep(replace(model, background=None)))
        return clusters.with_noise(model, max(share, _LEAST_NOISE))

    def _from_diagonal(self, model: Model) -> Mixture:
        # Only the clusters carry over, so the best of several near-equal optima is no better.
        m_step, start = MStep(with_covariance_type(model, "diag")), replace(self, frugal=True)
        return self._converted(model, start.improve(m_step, start.initialize(m_step)))

    def _from_relative(self, model: Model, relative: Model) -> Mixture:
        return self._converted(model, self._from_partitions(relative))

    def _converted(self, model: Model, other: Mixture) -> Mixture:
        """The model's M-step on the responsibilities of another model's mixture."""
        batch, density = self.partitioner.batch, other.density
        resp = SparseResponsibilities.of(density, batch).matrix(self.k)
        return MStep(model).update_from(batch.values, resp, density.impute(batch.rows))

    def _from_partitions(self, model: Model) -> Mixture:
        """A search's candidates share the result, if it is small enough to keep."""
        effort, known, key = self._effort(model), self.partitioner.starts, (self.k, model.name)
        if key in known:
            return known[key]
        start = self._best_partition(effort)
        if effort.cheap_steps(len(self.partitioner.batch)):
            known[key] = start
        return start

    def _best_partition(self, effort: Effort) -> Mixture:
        partitioner, batch = self.partitioner, self.partitioner.batch
        if self.k == 1:
            return partitioner.mixture(MStep(effort.model), np.zeros(len(batch), np.int64), 1)
        if affords_a_round(effort, partitioner):
            best = None
            with suppress(DegenerateError):
                if first := plain_partition(effort, partitioner):
                    # It is the cheapest proposal, and on simple data it is enough.
                    if self._is_adequate(mixture := first(), overlapping=False):
                        return mixture
                    best = tried(effort, batch, mixture, _TRIAL_STEPS)
                    if self._is_adequate(best.mixture):
                        return best.mixture
            proposals, spares = partitions(effort, partitioner)
            found = likeliest(effort, batch, proposals, _TRIAL_STEPS, spares, best)
            if found is not best:
                self._is_adequate(found.mixture)
            return found.mixture
        proposals, _ = partitions(effort, partitioner)
        best = likeliest(effort, batch, proposals, 0)
        winner = proposals[best.place]
        # If seeds that lie far apart won, the clusters do too, and k-means will have missed some.
        if winner.view == PRINCIPAL or not (winner.spread or effort.model.d > _HUB_COLUMNS):
            return best.mixture
        mended = replace(winner, relocated=True)
        return likeliest(effort, batch, [lambda: best.mixture, mended], 0).mixture

    def _after_rounds(self, effort: Effort, mixture: Mixture) -> Mixture:
        """Splits and merges on growing batches, for as long as that clearly gains."""
        summary, size = self.partitioner.summary, float(effort.batch_rows)
        allowance, enough = effort.allowance(summary.n_rows), _DECISIVE_ROWS * self.k
        cheap_rounds = effort.cheap_steps(min(int(size), len(summary.sample))) // ROUND_STEPS
        chances = min(cheap_rounds, _CHANCES)
        # In one column the merged cells are nearly the best, so many columns share their rounds.
        for attempt in range(math.ceil(_MOST_ROUNDS * (effort.share if summary.d == 1 else 1))):
            rng = self.partitioner.rng("round", self.k, attempt)
            batch = summary.batch(int(size), rng)
            if (allowance := allowance - ROUND_STEPS * effort.step_work(len(batch))) < 0:
                break
            mixture, gain = self._round(effort, batch, mixture, rng)
            noise = effort.noise(batch.weight / summary.row_weight)
            if gain > max(_CLEAR_GAIN * _ROUND_MARKUP**attempt * noise, TRIAL_TOL):
                size *= _BATCH_GROWTH
            elif size < enough and len(batch) < len(summary.sample):
                size = enough
            # The cuts and the probes are random, and may have missed.
            elif chances and not self._is_adequate(mixture):
                chances -= 1
            else:
                break
        return mixture

    def _round(
        self, effort: Effort, batch: Sample, mixture: Mixture, rng: np.random.Generator
    ) -> tuple[Mixture, float]:
        """The better of the mixture and its rearrangement, and what the latter gains per row."""
        is_long = effort.is_tiny(len(batch)) and not self.adequate
        steps = _LONG_TRIAL_STEPS if is_long else _TRIAL_STEPS
        m_step, before = MStep(effort.model), tried(effort, batch, mixture, steps)
        try:
            larger = grown(m_step, batch, before.mixture, self.partitioner, rng)
            after = tried(effort, batch, merge_down(m_step, batch, larger, self.k), steps)
        except DegenerateError:
            return before.mixture, 0.0
        gain = after.objective - before.objective
        return (after if gain > TRIAL_TOL else before).mixture, gain

    def _is_adequate(self, mixture: Mixture, overlapping: bool = True) -> bool:
        self._unseen_gain = unseen_gain(mixture, self.partitioner.batch, overlapping)
        self.adequate = self._unseen_gain < math.inf
        return self.adequate

    def _is_thin(self, effort: Effort) -> bool:
        """Whether covariances would fit any rows so well that partitions cannot be compared."""
        needed, batch = effort.model.rows_needed, self.partitioner.batch
        if self.k == 1 or needed <= _FEW_COLUMNS:
            return False
        too_few = self.partitioner.summary.counted_rows < self.k * rows_for_a_shape(needed - 1)
        return too_few or batch.counts.sum() < self.k * effort.judging_rows

    def _effort(self, model: Model) -> Effort:
        return replace(Effort.of(model, self.k, self.partitioner.summary), frugal=self.frugal)
