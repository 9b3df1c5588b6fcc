"""Online EM: one step for each batch of a stream.

A stream may bring a cluster that earlier batches lacked. Its rows then get a component, if merging
two others costs less than they gain. Earlier rows are gone, so draws from the mixture stand in.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from daskgmm._em.accelerate import Iterate, evaluate, plain_steps
from daskgmm._em.e_step import EStep, Totals
from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._em.merging import Merges, merged
from daskgmm._em.run import SINGULAR
from daskgmm._em.strays import Group
from daskgmm._engine.scan.table import Table
from daskgmm._families.family import DegenerateError
from daskgmm._families.mixture import Mixture
from daskgmm._families.statistics import Statistics
from daskgmm._summaries.queries import QueryBatch, Selection
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import survey
from daskgmm._types import IntArray

_FEWEST_ROWS = 10  # fewer are outliers, and no new cluster
_UNUSUAL = 0.02  # the share of a component's own rows that score as low as a new cluster's may


def online_update(
    table: Table, mixture: Mixture, seen: float, kept: Any, forgetting: float
) -> Iterate | None:
    """The M-step on (1 - forgetting) × all earlier statistics + the batch's, if it has rows.

    `kept` is the family's `memory` of the earlier ones.
    """
    family, effort = mixture.family, Effort(mixture.family, *mixture.means.shape)
    cutoff = family.lowest_ordinary_score(mixture.density, _UNUSUAL)
    totals = _scan(table, EStep(mixture.density, _FEWEST_ROWS, cutoff))
    if totals is None:
        return None
    weight = totals.statistics.total
    # A model from scikit-learn has lost its row count, so it weighs as much as this batch.
    sizes = mixture.weights * (weight if math.isnan(seen) else seen)
    memory = family.remembered(mixture.parameters, sizes, kept) * (1 - forgetting)
    objective = totals.log_likelihood / weight
    try:
        m_step = MStep(family.after(totals.statistics))
        if mixture.k > 1 and effort.can_merge and _has_strays(mixture, totals):
            batch = survey(table, 0)[None].sample
            moved, memory = _make_room(m_step, effort, batch, mixture, memory)
            if moved is not mixture:
                totals = _scan(table, EStep(moved.density)) or totals
        statistics = totals.statistics + memory
        return Iterate(m_step.update(statistics, mixture), statistics, objective)
    except DegenerateError:
        raise ValueError(SINGULAR) from None


def _scan(table: Table, e_step: EStep) -> Totals | None:
    return table.scan(QueryBatch([(Selection(), e_step)])).get(0)


def _has_strays(mixture: Mixture, totals: Totals) -> bool:
    """Whether several rows score so low that at most one of the batch should."""
    worst = totals.worst
    if worst is None or len(worst.scores) < _FEWEST_ROWS:
        return False
    share = min(worst.weights.mean() / totals.statistics.total, _UNUSUAL)
    return bool(worst.scores.max() < mixture.family.lowest_ordinary_score(mixture.density, share))


def _make_room(
    m_step: MStep, effort: Effort, batch: Sample, mixture: Mixture, memory: Statistics
) -> tuple[Mixture, Any]:
    """Move components to the batch's new groups, one by one. The others keep their numbers."""
    family, rng = m_step.family, np.random.default_rng(0)
    n_draws, units = effort.batch_rows, family.units(np.sqrt(mixture.weights @ mixture.variances))
    batch = batch.thin(n_draws, rng)
    draws = Sample(
        mixture.draw(n_draws, rng)[0],
        np.full(n_draws, memory.total / n_draws),
        np.ones(n_draws),
    )
    both = Sample.concatenate([draws, batch])
    for _ in range(mixture.k - 1):
        scores = mixture.density.unit_free_score(batch.rows)
        excess = family.lowest_ordinary_score(mixture.density, _UNUSUAL) - scores
        if (stray := excess > 0).sum() < _FEWEST_ROWS:
            break
        group = Group.among(m_step, mixture, batch[stray], excess[stray], units)
        merges = Merges.of(m_step, Sample.concatenate([draws, batch[~stray]]), mixture, units)
        a, b = merges.first[:1], merges.second[:1]
        if memory.weight[a] < memory.weight[b]:
            a, b = b, a
        moved = m_step.update(_reassigned(merges.statistics, a, b, group.statistics))
        # Each is judged after the one step that it will get. With more, a component would reach
        # the group unaided, and the move would seem to gain nothing.
        before, after = (
            evaluate(m_step, both, plain_steps(m_step, both, each, 1)) for each in (mixture, moved)
        )
        if after.objective < before.objective + effort.noise(n_draws):
            break
        mixture, memory = moved, _reassigned(memory, a, b, group.statistics * 0)
    return mixture, memory


def _reassigned(statistics: Statistics, a: IntArray, b: IntArray, new: Statistics) -> Statistics:
    """With a and b merged under a's number, and `new` under b's."""
    k = len(statistics.weight)
    others = np.setdiff1d(np.arange(k), [a, b])
    parts = type(new).concatenate([merged(statistics, a, b), new])
    return parts[np.argsort(np.r_[others, a, b])]
