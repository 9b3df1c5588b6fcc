"""Online EM: one step for each batch of a stream.

A stream may bring a cluster that earlier batches lacked. Its rows then get a cluster of their own,
if merging two others costs less than they gain. Earlier rows are gone, so draws stand in for them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import chdtri

from daskgmm._components.statistics import DegenerateError
from daskgmm._em.e_step import EStep
from daskgmm._em.effort import Effort
from daskgmm._em.far_rows import move_to_far_group, reassigned
from daskgmm._em.iterate import Iterate, evaluate, plain_steps
from daskgmm._em.m_step import MStep
from daskgmm._em.run import SINGULAR
from daskgmm._em.spec import Start
from daskgmm._em.trials import tried
from daskgmm._engine.scan.table import Table
from daskgmm._model import codec
from daskgmm._model.mixture import Mixture
from daskgmm._model.model import Model
from daskgmm._model.values import ModelStatistics
from daskgmm._summaries.column_types import FINE
from daskgmm._summaries.queries import QueryBatch, Selection
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary, summarize
from daskgmm._summaries.survey import Sampled
from daskgmm._types import NO_CLASS, FloatArray

_FEWEST_ROWS = 10  # fewer unusual rows are outliers, and not a new cluster
_UNUSUAL = 0.02  # a row is unusual if at most this share of any cluster's own rows score so low
_FALLING = 0.97  # a variance bound is being let go if one batch takes it below this share of itself
_ALIKE = 0.3  # a batch looks like the stream if its means and sds are within this many sds

NewStart: TypeAlias = Callable[[DataSummary], Start]


@dataclass(frozen=True)
class Stream:
    m_step: MStep
    forgetting: float  # the share of the earlier batches' weight that each step drops
    new_start: NewStart | None  # None if clusters must not be moved to other rows

    def updated(
        self, table: Table, mixture: Mixture, seen: float, state: Any
    ) -> tuple[Iterate, DataSummary] | None:
        """The M-step on the remembered statistics and the batch's, unless that has no rows.

        `seen` is the weight of the earlier rows, and `state` what the codec has kept of them.
        """
        mixture, model = replace(mixture, model=self.m_step.model), self.m_step.model
        questions = EStep(mixture.density), Sampled(Effort(model, mixture.k).batch_rows, model.d)
        answers = table.scan(QueryBatch([(Selection(), question) for question in questions]))
        if not answers:
            return None
        totals, batch = answers[0], summarize(table, {NO_CLASS: answers[1].census})[NO_CLASS]
        # A model from scikit-learn has lost its row count, so it weighs as much as this batch.
        sizes = mixture.weights * (batch.weight if math.isnan(seen) else seen)
        memory = codec.from_state(replace(mixture, sizes=sizes), state) * (1 - self.forgetting)
        share = batch.weight / (batch.weight + memory.total)
        prior = model.prior.after(batch, mixture.means[mixture.sizes.argmax()], share)
        m_step, statistics = (
            replace(self.m_step, model=replace(model, prior=prior)),
            totals.statistics,
        )
        try:
            moved, memory = self._rearranged(m_step, batch, mixture, memory)
            if moved is not mixture:
                statistics = table.scan(QueryBatch([(Selection(), EStep(moved.density))]))[
                    0
                ].statistics
            statistics = statistics + memory
            objective = totals.log_likelihood / batch.weight
            return Iterate(m_step.update(statistics, mixture), statistics, objective), batch
        except DegenerateError:
            raise ValueError(SINGULAR) from None

    def _rearranged(
        self, m_step: MStep, batch: DataSummary, mixture: Mixture, memory: ModelStatistics
    ) -> tuple[Mixture, ModelStatistics]:
        """Makes the moves that one step of EM for each batch would never make."""
        effort = Effort(m_step.model, mixture.k)
        if self.new_start is None or mixture.k == 1 or not effort.can_merge:
            return mixture, memory
        if _has_outgrown_its_bound(mixture, m_step.model, batch):
            return _start_again(m_step, batch, mixture, memory, self.new_start)
        if _has_a_new_group(mixture, batch.drawn):
            return _make_room(effort, batch.drawn, mixture, memory)
        return mixture, memory


def _has_outgrown_its_bound(mixture: Mixture, model: Model, batch: DataSummary) -> bool:
    """Whether a variance bound that has shaped the clusters is being let go.

    The batch must also look like the stream so far, or it could not stand for the earlier rows.
    """
    before, after = mixture.model.prior.types, model.prior.types
    if before is None or after is None or after is before:
        return False
    means, weights, columns = mixture.means, mixture.weights, batch.numeric.columns
    old, new = before.resolution_at(means), after.resolution_at(means)
    if not ((new < _FALLING * old) & (old > FINE * np.sqrt(mixture.variances))).any():
        return False
    mean = weights @ means
    variance = weights @ (mixture.variances + (means - mean) ** 2)
    gaps = abs(columns.mean - mean) + abs(np.sqrt(columns.variance) - np.sqrt(variance))
    return bool((gaps <= _ALIKE * np.sqrt(variance))[~before.constant].all())


def _start_again(
    m_step: MStep, batch: DataSummary, mixture: Mixture, memory: ModelStatistics, start: NewStart
) -> tuple[Mixture, ModelStatistics]:
    """Takes the batch's own clusters if they are clearly likelier, with the old numbers."""
    effort, rows = Effort(m_step.model, mixture.k), batch.drawn
    old, new = (tried(effort, rows, each, 1) for each in (mixture, start(batch).initialize(m_step)))
    if new.objective < old.objective + 2 * effort.noise(len(rows)):
        return mixture, memory
    shared = (
        mixture.density.responsibilities(rows.rows)
        @ new.mixture.density.responsibilities(rows.rows).T
    )
    found = new.mixture[linear_sum_assignment(shared, maximize=True)[1]]
    return found, m_step.model.expected_statistics(found.parameters, found.weights * memory.total)


def _excess(mixture: Mixture, batch: Sample, share: float) -> FloatArray:
    """How far each row scores below all but this share of the faintest cluster's own rows.

    Twice a row's shortfall from its cluster's peak follows a chi-squared distribution.
    """
    density = mixture.density.foreground
    model, parameters, present = density.model, density.parameters, density.offsets > -np.inf
    one_row = model.expected_statistics(parameters, np.ones(mixture.k))
    typical = (density.offsets + model.expected_log_prob(parameters, one_row))[present].min()
    return typical - (chdtri(model.d, share) - model.d) / 2 - density.unit_free_score(batch.rows)


def _has_a_new_group(mixture: Mixture, batch: Sample) -> bool:
    """Whether several rows score so low that at most one of the batch should."""
    if len(batch) < _FEWEST_ROWS:
        return False
    return (_excess(mixture, batch, min(1 / len(batch), _UNUSUAL)) > 0).sum() >= _FEWEST_ROWS


def _make_room(
    effort: Effort, batch: Sample, mixture: Mixture, memory: ModelStatistics
) -> tuple[Mixture, ModelStatistics]:
    """Moves clusters to the batch's new groups, one by one. The others keep their numbers."""
    m_step, n_draws, rng = MStep(effort.model), effort.batch_rows, np.random.default_rng(0)
    weights = np.full(n_draws, memory.total / n_draws)
    both = Sample.concatenate(
        [Sample(mixture.draw(n_draws, rng)[0], weights, np.ones(n_draws)), batch]
    )
    for _ in range(mixture.k - 1):
        excess = np.append(np.zeros(n_draws), _excess(mixture, batch, _UNUSUAL))
        if (excess > 0).sum() < _FEWEST_ROWS:
            break
        if (move := move_to_far_group(effort, both, mixture, excess, rng)) is None:
            break
        # Each is judged after the one step that it will get. With more steps, a cluster would reach
        # the group unaided, and the move would seem to gain nothing.
        before, after = (
            evaluate(m_step, both, plain_steps(m_step, both, each, 1)).objective
            for each in (mixture, move.mixture)
        )
        if after < before + effort.noise(n_draws):
            break
        empty = (
            mixture.model.expected_statistics(move.mixture.parameters[move.freed], np.ones(1)) * 0
        )
        mixture, memory = move.mixture, reassigned(memory, move.kept, move.freed, empty)
    return mixture, memory
