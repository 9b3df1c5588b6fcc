"""EM for the groups of one batch. Each group stops when it has converged."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from daskgmm._em.selection import criteria
from daskgmm._groups.e_step import EStep
from daskgmm._groups.m_step import GroupMStep
from daskgmm._groups.mixtures import ByGroup, GroupStatistics, Mixtures, Room
from daskgmm._groups.prior import GroupPrior
from daskgmm._groups.rows import GroupedRows
from daskgmm._groups.starts import matching_order, own_starts
from daskgmm._types import BoolArray, FloatArray, IntArray

# p parameters overfit n rows by p/2n in the mean log-likelihood. EM stops at a gain of this share
# of that, so that large groups are fitted more closely.
_SHARE_OF_OVERFIT = 0.05
# The largest gain in the mean log-likelihood at which EM stops, which is scikit-learn's default.
_LARGEST_TOL = 1e-3
# A group needs this many rows for each parameter, to be started from its own rows too.
_ROWS_A_PARAMETER = 2


class Outcome(IntEnum):
    """How a group's fit ended. Saved models hold these numbers. From `NO_ROWS` on, it failed."""

    CONVERGED = 0
    NOT_CONVERGED = 1
    NO_ROWS = 2
    FEW_ROWS = 3
    EMPTY_COLUMN = 4
    SINGULAR = 5


@dataclass(frozen=True)
class GroupFits(ByGroup):
    mixtures: Mixtures
    candidates: IntArray  # (G,): the size and covariance type of each, as a position in a list
    outcomes: IntArray  # (G,)
    n_iter: IntArray  # (G,)
    log_likelihood: FloatArray  # (G,), at the last E-step
    entropy: FloatArray  # (G,)

    @classmethod
    def unfitted(cls, mixtures: Mixtures, outcome: Outcome) -> GroupFits:
        n = len(mixtures)
        counts = np.zeros(n, np.int64), np.full(n, int(outcome)), np.zeros(n, np.int64)
        return cls(mixtures, *counts, np.full(n, -np.inf), np.zeros(n))

    @property
    def failed(self) -> BoolArray:
        return self.outcomes >= Outcome.NO_ROWS


@dataclass(frozen=True)
class Fitter(ABC):
    """How each group gets its mixture."""

    whole: Mixtures  # the model of all rows, as one group
    m_steps: Sequence[GroupMStep]  # one for each candidate; the first is that of `whole`
    tol: float | None
    max_iter: int
    e_step: EStep

    @abstractmethod
    def fit(self, rows: GroupedRows) -> GroupFits:
        """A group that cannot be fitted gets the model of all rows."""

    @abstractmethod
    def step(self, fits: GroupFits, statistics: GroupStatistics) -> Mixtures:
        """One more M-step for fitted groups."""

    def blank(self, n_groups: int) -> GroupFits:
        """The model of all rows for each group, with room for any candidate."""
        room = Room.for_all(m_step.room for m_step in self.m_steps)
        return GroupFits.unfitted(self.whole.padded(room).repeated(n_groups), Outcome.NO_ROWS)

    def _converge(
        self, rows: GroupedRows, m_step: GroupMStep, start: Mixtures, prior: GroupPrior | None
    ) -> GroupFits:
        """EM from a start, which it overwrites."""
        fits, sizes = GroupFits.unfitted(start, Outcome.NOT_CONVERGED), rows.sizes
        tols = np.minimum(_LARGEST_TOL * sizes, _SHARE_OF_OVERFIT * m_step.n_parameters / 2)
        tols = tols if self.tol is None else self.tol * sizes
        active, mixtures = np.arange(len(start)), start
        for iteration in range(1, self.max_iter + 1):
            statistics = self.e_step.statistics(rows, mixtures, active)
            mixtures, singular = m_step.update(statistics, mixtures, prior)
            gains = statistics.log_likelihood - fits.log_likelihood[active]
            converged = abs(gains) <= tols[active]
            fits.log_likelihood[active], fits.entropy[active] = (
                statistics.log_likelihood,
                statistics.entropy,
            )
            fits.outcomes[active[converged]] = Outcome.CONVERGED
            fits.outcomes[active[singular]] = Outcome.SINGULAR
            done = converged | singular | (iteration == self.max_iter)
            if done.any():
                fits.mixtures[active[done]], fits.n_iter[active[done]] = mixtures[done], iteration
                active, mixtures = active[~done], mixtures[~done]
            if not len(active):
                break
        return fits

    def _best_start(
        self,
        rows: GroupedRows,
        m_step: GroupMStep,
        partitions: Sequence[tuple[GroupStatistics, Mixtures]],
    ) -> Mixtures:
        """For each group, the partition that gives the likeliest mixture, after a step of EM."""
        best, score = None, np.full(rows.n_groups, -np.inf)
        for statistics, spare in partitions:
            mixtures, _ = m_step.update(statistics, spare)
            statistics = self.e_step.statistics(rows, mixtures)
            if best is None:
                best = statistics
            else:
                better = statistics.log_likelihood > score
                best[better] = statistics[better]
            score = best.log_likelihood
        assert best is not None
        return m_step.update(best, partitions[0][1])[0]


@dataclass(frozen=True)
class Alone(Fitter):
    """Each group is fitted to its own rows, and chooses among the candidates by a criterion."""

    tried: Sequence[int]  # positions in `m_steps`
    criterion: str = "bic"
    keeps_start: bool = False  # whether the user gave a start, so that all groups begin at `whole`

    def fit(self, rows: GroupedRows) -> GroupFits:
        fits, costs = self.blank(rows.n_groups), np.full(rows.n_groups, np.inf)
        room = fits.mixtures.room
        complete = (rows.columns.weights > 0).all(axis=1)
        fits.outcomes[rows.sizes > 0] = Outcome.EMPTY_COLUMN
        fits.outcomes[(rows.sizes > 0) & complete] = Outcome.FEW_ROWS
        distinct, sizes = (
            rows.count_distinct(max(room.k, 2)),
            {self.m_steps[i].k for i in self.tried},
        )
        starts = {} if self.keeps_start else own_starts(rows, self.e_step, sizes, room.dense)
        for index in self.tried:
            m_step = self.m_steps[index]
            enough = rows.sizes >= m_step.k * m_step.model.rows_needed - 1e-6
            able = complete & enough & (distinct >= max(m_step.k, 2))
            if not able.any():
                continue
            own, groups = self._fit_one(rows, able, m_step, starts), np.flatnonzero(able)
            own.candidates[:] = index
            cost = self._costs(own, m_step, rows.sizes[able])
            better = ~own.failed & (cost < costs[groups])
            fits.outcomes[groups[own.failed & (costs[groups] == np.inf)]] = Outcome.SINGULAR
            costs[groups[better]] = cost[better]
            fits[groups[better]] = replace(own, mixtures=own.mixtures.padded(room))[better]
        return fits if self.keeps_start else replace(fits, mixtures=fits.mixtures.ascending())

    def step(self, fits: GroupFits, statistics: GroupStatistics) -> Mixtures:
        mixtures = fits.mixtures
        for index in np.unique(fits.candidates):
            m_step, own = self.m_steps[index], fits.candidates == index
            room = m_step.room
            updated, _ = m_step.update(statistics[own].cut(room), mixtures[own].cut(room))
            mixtures[own] = updated.padded(mixtures.room)
        return mixtures

    def _costs(self, fits: GroupFits, m_step: GroupMStep, sizes: FloatArray) -> FloatArray:
        """The criterion of each group. A single candidate needs none."""
        if len(self.tried) == 1:
            return np.zeros(len(sizes))
        totals = zip(
            fits.log_likelihood.tolist(), fits.entropy.tolist(), sizes.tolist(), strict=True
        )
        p = m_step.n_parameters
        return np.array([criteria(own, doubt, p, n)[self.criterion] for own, doubt, n in totals])

    def _fit_one(
        self,
        rows: GroupedRows,
        able: BoolArray,
        m_step: GroupMStep,
        starts: dict[int, list[tuple[GroupStatistics, Mixtures]]],
    ) -> GroupFits:
        rows, room = rows.of_groups(able), m_step.room
        if self.keeps_start:
            return self._converge(rows, m_step, self.whole.repeated(rows.n_groups), None)
        chosen = slice(None) if able.all() else able
        partitions = [(a[chosen].cut(room), b[chosen].cut(room)) for a, b in starts[m_step.k]]
        return self._converge(rows, m_step, self._best_start(rows, m_step, partitions), None)


@dataclass(frozen=True)
class Pooled(Fitter):
    """Each group starts from the prior's template, and is drawn towards it."""

    prior: GroupPrior
    tries_own_starts: bool = False  # for groups whose clusters are not those of the others

    def fit(self, rows: GroupedRows) -> GroupFits:
        fits = self._converge(rows, self.m_steps[0], self.prior.start(rows), self.prior)
        large = self.has_rows_for_a_start(rows)
        if self.tries_own_starts and large.any():
            fits[large] = self._with_own_starts(rows.of_groups(large), fits[large])
        singular = fits.outcomes == Outcome.SINGULAR
        fits.mixtures[singular] = self.whole
        fits.outcomes[rows.sizes == 0] = Outcome.NO_ROWS
        return fits

    def step(self, fits: GroupFits, statistics: GroupStatistics) -> Mixtures:
        return self.m_steps[0].update(statistics, fits.mixtures, self.prior)[0]

    def has_rows_for_a_start(self, rows: GroupedRows) -> BoolArray:
        return rows.sizes >= _ROWS_A_PARAMETER * self.m_steps[0].n_parameters

    def alone(self) -> Alone:
        """The same fit without a prior."""
        return Alone(self.whole, self.m_steps, self.tol, self.max_iter, self.e_step, [0])

    def _with_own_starts(self, rows: GroupedRows, fits: GroupFits) -> GroupFits:
        """A start from the group's own rows wins if it gains more than chance would give it."""
        m_step = self.m_steps[0]
        partitions = own_starts(rows, self.e_step, [m_step.k], m_step.structure.dense)[m_step.k]
        start = self._best_start(rows, m_step, partitions)
        start = start.renumbered(matching_order(start.means, fits.mixtures))
        own = self._converge(rows, m_step, start, self.prior)
        margin = m_step.n_parameters / m_step.k / 2
        better = ~own.failed & (own.log_likelihood > fits.log_likelihood + margin)
        fits[better] = own[better]
        return fits
