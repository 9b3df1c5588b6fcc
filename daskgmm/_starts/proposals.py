"""The first mixtures that the automatic start tries. Each comes from a partition of a batch.

One k-means run misses clusters when they are many, unequal, tilted or on mixed scales. Many small
k-means cells rarely straddle two clusters, and merging them by likelihood follows any shape. The
other partitions each cover a case in which even those cells fail.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._em.merging import merge_down
from daskgmm._em.trials import ROUND_STEPS, Proposal
from daskgmm._model.mixture import Mixture
from daskgmm._model.registry import shares_one_unit
from daskgmm._starts.kmeans import SPARE_CELLS
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.level_axes import MOST_AXES
from daskgmm._types import IntArray

_FEW_CLUSTERS = 12  # plain k-means seldom finds all of more clusters than these
_UNEQUAL = 2.0  # another view is tried if it changes some column's unit by this factor
_RANDOM_STARTS = 6  # more starts would find the best latent classes only a little more often
_ROWS_A_SEED = 5  # one row alone gives a class such sharp levels that it seldom moves

PRINCIPAL = "principal"  # the view that is partitioned by a small mixture, and not by k-means


@dataclass(frozen=True)
class Partition:
    """A proposal: k-means in one view of the batch, with its cells merged down to k clusters."""

    effort: Effort
    partitioner: Partitioner
    view: str
    n_cells: int
    spread: bool = True  # whether seeds lie far apart, or follow the density of the rows
    relocated: bool = False  # whether centres are then moved to clusters that k-means missed

    def __call__(self) -> Mixture:
        partitioner, k, m_step = self.partitioner, self.effort.k, MStep(self.effort.model)
        if self.view == PRINCIPAL:
            labels = partitioner.on_principal_axes(k, m_step.model.small)
            return partitioner.mixture(m_step, labels, k)
        labels = partitioner.kmeans(self.view, self.n_cells, spread=self.spread)
        if self.relocated:
            labels = partitioner.relocated(self.view, labels, self.n_cells)
        return merged_cells(self.effort, partitioner, labels, self.n_cells)


def merged_cells(
    effort: Effort, partitioner: Partitioner, labels: IntArray, n_cells: int
) -> Mixture:
    """A cluster for each cell of the batch, merged down to k."""
    m_step = MStep(effort.model)
    cells = partitioner.mixture(m_step, labels, n_cells)
    return merge_down(m_step, partitioner.batch, cells, effort.k)


def plain_partition(effort: Effort, partitioner: Partitioner) -> Partition | None:
    """k-means with k cells, unless it is both costly and unlikely to find every cluster."""
    cheap = effort.cheap_steps(len(partitioner.batch)) >= ROUND_STEPS
    return _plain(effort, partitioner) if cheap or effort.k <= _FEW_CLUSTERS else None


def _plain(effort: Effort, partitioner: Partitioner) -> Partition:
    return Partition(
        effort, partitioner, "raw" if shares_one_unit(effort.model) else "scaled", effort.k
    )


def partitions(effort: Effort, partitioner: Partitioner) -> list[Partition]:
    """One of each affordable kind, besides `plain_partition`."""
    k, d, whole = effort.k, effort.model.n_numeric, partitioner.summary.whole
    scales = whole.types.scale
    plain = _plain(effort, partitioner)
    if affords_a_round(effort, partitioner):
        n_cells = _count_cells(effort, partitioner)
        cells = replace(plain, n_cells=n_cells) if n_cells > k else plain
        chosen = [] if cells == plain_partition(effort, partitioner) else [cells]
    else:
        # No round will move clusters to where the rows are dense, so seeds are tried there too.
        chosen = [replace(plain, spread=spread) for spread in (True, False)]
        cells = chosen[0]
    # A column that holds many clusters has a large scale, which would hide them among the others.
    if d > 1 and np.ptp(np.log(scales / whole.mode_scales)) > np.log(_UNEQUAL):
        chosen.append(replace(cells, view="modes"))
    # Among many columns that share a unit, scaling drowns the few that hold the clusters.
    unequal = d > MOST_AXES and scales.max() > _UNEQUAL * np.median(scales)
    if unequal and plain.view != "raw":
        chosen.append(replace(plain, view="raw"))
    # More clusters than principal axes would not all show on them.
    if d > 1 and k <= MOST_AXES and not effort.frugal:
        chosen.append(replace(plain, view=PRINCIPAL))
    if d < effort.model.d:  # numbers may drown the clusters among the levels, and the reverse
        chosen.append(replace(plain, view="levels"))
        chosen += [replace(cells, view="numbers")] if d else []
    return chosen


def random_starts(effort: Effort, partitioner: Partitioner) -> list[Proposal]:
    """Each gives every cluster a few random rows."""
    batch, k, rng = partitioner.batch, effort.k, partitioner.rng("random", effort.k)
    resp = np.eye(k).repeat(_ROWS_A_SEED, axis=1) * (batch.weight / (k * _ROWS_A_SEED))
    drawn = rng.choice(len(batch), (_RANDOM_STARTS, resp.shape[1]), p=batch.weights / batch.weight)
    return [partial(MStep(effort.model).update_from, batch.values[rows], resp) for rows in drawn]


def affords_a_round(effort: Effort, partitioner: Partitioner) -> bool:
    work = ROUND_STEPS * effort.step_work(len(partitioner.batch))
    return effort.can_merge and work <= effort.allowance(partitioner.summary.n_rows)


def _count_cells(effort: Effort, partitioner: Partitioner) -> int:
    k, batch = effort.k, partitioner.batch
    wanted = min(max(3 * k, k + SPARE_CELLS), k + 5 * SPARE_CELLS)
    wanted -= wanted % 8  # so that a search's candidates share their cells
    supported = batch.counts.sum() // max(2 * effort.model.rows_needed, effort.judging_rows // 2)
    return int(min(wanted, supported, len(batch) // 2))
