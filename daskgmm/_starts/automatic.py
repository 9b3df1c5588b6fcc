"""`init_params="auto"`: the likeliest of a few proposals, improved by splitting and merging.

The proposals are partitions of a batch, or the clusters of a model that is easier to start. Then
each round splits every cluster and merges back down, which moves clusters to where they gain most.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskgmm._components.prior import rows_for_a_shape
from daskgmm._components.statistics import DegenerateError
from daskgmm._em.e_step import converted
from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._em.spec import Start
from daskgmm._em.trials import (
    LONG_TRIAL_STEPS,
    PATIENCE,
    ROUND_STEPS,
    TRIAL_STEPS,
    Proposal,
    likeliest,
    tried,
)
from daskgmm._model.mixture import Mixture
from daskgmm._model.model import Model
from daskgmm._model.registry import easier_relatives, with_covariance_type
from daskgmm._starts.adequacy import Verdict, judged
from daskgmm._starts.partitioner import Partitioner
from daskgmm._starts.proposals import (
    PRINCIPAL,
    Partition,
    affords_a_round,
    merged_cells,
    partitions,
    plain_partition,
    random_starts,
)
from daskgmm._starts.rounds import Rounds
from daskgmm._summaries.level_axes import MOST_AXES

_NOISE_SHARES = 0.01, 0.05, 0.25, 0.65, 0.9  # of the rows that proposals leave to a background
_FEW_COLUMNS = 8  # in fewer, chance gains a full covariance too little to mislead a start
_RIVAL_STEPS = 2 * ROUND_STEPS  # a fresh start needs so many to catch up with an improved one
_LONG_PATIENCE = 7  # so many rounds may fail in a row in a thorough search


@dataclass
class Automatic(Start):
    k: int
    partitioner: Partitioner
    frugal: bool = False  # whether to leave out what is done merely because it is cheap
    seeks_far_rows = True

    def initialize(self, m_step: MStep) -> Mixture:
        effort, batch = self._effort(m_step.model), self.partitioner.batch
        if proposals := self._from_other_models(effort):
            if len(proposals) == 1:
                return proposals[0]()
            steps = LONG_TRIAL_STEPS if effort.model.background else TRIAL_STEPS
            return likeliest(
                effort, batch, proposals, 0 if self._is_thin(effort) else steps
            ).mixture
        return self._from_partitions(effort.model)

    def improve(self, m_step: MStep, mixture: Mixture) -> Mixture:
        effort, batch = self._effort(m_step.model), self.partitioner.batch
        if self.k == 1 or self.adequate or not effort.can_merge or self._is_thin(effort):
            return mixture
        if rivals := self._rivals(effort):
            mixture = likeliest(effort, batch, [lambda: mixture, *rivals], _RIVAL_STEPS).mixture
        is_cheap = effort.cheap_steps(len(batch)) >= ROUND_STEPS
        # New clusters have had a step for each set of merges. One more will do on a fresh batch.
        steps = LONG_TRIAL_STEPS if self._is_small(effort) else 1
        rounds = Rounds(effort, self.partitioner, steps, PATIENCE if is_cheap else 1)
        mixture, self.n_rows = rounds.improved(mixture, effort.batch_rows)
        return mixture

    def persevere(self, m_step: MStep, mixture: Mixture) -> Mixture:
        """Further rounds on the whole sample, in which each challenger may converge."""
        effort = self._effort(m_step.model)
        if self.k == 1 or self.adequate or self._is_thin(effort) or not effort.can_merge:
            return mixture
        rounds = Rounds(effort, self.partitioner, ROUND_STEPS, _LONG_PATIENCE)
        return rounds.improved(mixture, len(self.partitioner.summary.sample))[0]

    def release(self) -> None:
        self.partitioner.release()

    def _rivals(self, effort: Effort) -> list[Proposal]:
        """Fresh starts, where they are cheap and lead to optima that rounds would miss."""
        model = effort.model
        if model.background or not effort.cheap_steps(len(self.partitioner.batch)):
            return []
        # A constrained covariance may favour other clusters than the easier model it started from.
        if easier_relatives(model):
            return [*self._from_other_models(effort), partial(self._from_partitions, model)]
        if self._is_small(effort) and not model.n_numeric:  # latent classes have many close optima
            return random_starts(effort, self.partitioner)
        return []

    def _from_other_models(self, effort: Effort) -> list[Proposal]:
        """Proposals for a model that partitions would mislead. Other models have none."""
        model = effort.model
        if model.background:
            n_rows = len(self.partitioner.batch)
            shares = [share for share in _NOISE_SHARES if (1 - share) * n_rows >= 2 * self.k]
            return [
                partial(self._without_noise, model, share) for share in shares or _NOISE_SHARES[:1]
            ]
        if self._is_thin(effort):
            principal = [Partition(effort, self.partitioner, PRINCIPAL, self.k)]
            return [partial(self._from_diagonal, model), *principal * (self.k <= MOST_AXES)]
        relatives = easier_relatives(model) if self.k > 1 else []
        return [partial(self._from_relative, model, relative) for relative in relatives]

    def _without_noise(self, model: Model, share: float) -> Mixture:
        """From the densest rows. A start on all rows would spend clusters on the noise."""
        start = Automatic(self.k, self.partitioner.without_sparsest(share))
        clusters = start.initialize(MStep(replace(model, background=None)))
        return clusters.with_noise(model, share)

    def _from_diagonal(self, model: Model) -> Mixture:
        # Only the clusters carry over, so the best of several near-equal optima is no better.
        m_step, start = MStep(with_covariance_type(model, "diag")), replace(self, frugal=True)
        diagonal = start.improve(m_step, start.initialize(m_step))
        return converted(MStep(model), self.partitioner.batch, diagonal)

    def _from_relative(self, model: Model, relative: Model) -> Mixture:
        return converted(MStep(model), self.partitioner.batch, self._from_partitions(relative))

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
        if not affords_a_round(effort, partitioner):
            return self._best_without_merging(effort)
        proposals: list[Proposal] = []
        with suppress(DegenerateError):
            if first := plain_partition(effort, partitioner):
                # It is the cheapest proposal, and on simple data it is enough.
                if self._judged(mixture := first(), overlapping=False).adequate:
                    return mixture
                mixture = tried(effort, batch, mixture, TRIAL_STEPS).mixture
                if (verdict := self._judged(mixture)).adequate:
                    return mixture
                proposals.append(lambda: mixture)
                if verdict.with_clump is not None:
                    labels = verdict.with_clump
                    proposals.append(partial(merged_cells, effort, partitioner, labels, self.k + 1))
        proposals += partitions(effort, partitioner)
        steps = LONG_TRIAL_STEPS if self._is_small(effort) else TRIAL_STEPS
        best = likeliest(effort, batch, proposals, steps).mixture
        self._judged(best)
        return best

    def _best_without_merging(self, effort: Effort) -> Mixture:
        proposals, batch = partitions(effort, self.partitioner), self.partitioner.batch
        best = likeliest(effort, batch, proposals, 0)
        winner = proposals[best.place]
        # If seeds that lie far apart won, the clusters do too, and k-means will have missed some.
        if winner.view == PRINCIPAL or not winner.spread:
            return best.mixture
        mended = replace(winner, relocated=True)
        return likeliest(effort, batch, [lambda: best.mixture, mended], 0).mixture

    def _judged(self, mixture: Mixture, overlapping: bool = True) -> Verdict:
        verdict = judged(mixture, self.partitioner.batch, overlapping)
        self.adequate = verdict.adequate
        return verdict

    def _is_small(self, effort: Effort) -> bool:
        """Whether the batch has every row and is cheap, so that the best optimum is in reach."""
        n_rows = len(self.partitioner.summary.sample)
        return len(self.partitioner.batch) == n_rows and effort.cheap_steps(n_rows) >= ROUND_STEPS

    def _is_thin(self, effort: Effort) -> bool:
        """Whether covariances would fit any rows so well that partitions cannot be compared."""
        needed, batch = effort.model.rows_needed, self.partitioner.batch
        if self.k == 1 or needed <= _FEW_COLUMNS:
            return False
        too_few = self.partitioner.summary.counted_rows < self.k * rows_for_a_shape(needed - 1)
        return too_few or batch.counts.sum() < self.k * effort.judging_rows

    def _effort(self, model: Model) -> Effort:
        return replace(Effort.of(model, self.k, self.partitioner.summary), frugal=self.frugal)
