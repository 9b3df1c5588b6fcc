"""`init_params="auto"`: begin with too many components, and merge them down by likelihood.

One k-means run misses clusters when they are many, unequal, tilted or on mixed scales. Many small
k-means cells rarely straddle two clusters, and merging them follows any shape. Then each round
splits every component and merges back down, which moves components to where they gain most.
"""

from __future__ import annotations

import math
from bisect import insort
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from daskgmm._em.accelerate import Iterate, squarem
from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._em.merging import merge_down
from daskgmm._em.spec import Start
from daskgmm._families.family import DegenerateError
from daskgmm._families.mixture import Mixture
from daskgmm._starts.growth import grown
from daskgmm._starts.kmeans import CELL_STEPS, CLUSTER_STEPS
from daskgmm._starts.partitioner import Partitioner
from daskgmm._starts.principal import MOST_AXES
from daskgmm._summaries.sample import Sample

_SPARE_CELLS = 20  # beyond k; more would resolve smaller clusters, at a cost in merging
_HUB_COLUMNS = 256  # beyond which k-means misses so many clusters that mending it pays
_TRIAL_STEPS, _TINY_TRIAL_STEPS = 3, 9  # of EM, before two mixtures are compared
_TRIAL_TOL = 1e-4  # nats a row
_SAME = 5e-4  # nats a row: trials that end so near each other have found one optimum
_TIE = 1e-7  # nats a row: rounding must not choose between two starts
_STEPS_A_ROUND = 20  # what a round or a partition costs, in steps of EM
_MOST_PARTITIONS, _MOST_ROUNDS, _MOST_FAILURES = 6, 10, 3
_MANY_COLUMNS, _UNEQUAL_UNITS = 20, 1.5  # from which scikit-learn's start is tried too
_MANY_MODES = 2.5  # times those of another column
_BATCH_GROWTH = 1.15  # each round, so that finer differences show
_DECISIVE_ROWS = 200  # a component; with fewer, a round may fail for lack of a small cluster's rows
# A round succeeds if it gains this share of the batch's sampling noise, since less is chance. Each
# further one must gain this many times as much, since real data always has a little more to give.
_CLEAR_GAIN, _ROUND_MARKUP = 0.03, 1.5

_PRINCIPAL = "principal"  # the view that is parted by a mixture, and not by k-means


class _Partition(NamedTuple):
    """The arguments of `Partitioner.kmeans`, and whether to mend its result."""

    view: str
    n_cells: int
    max_steps: int
    attempt: int = 0
    spread: bool = True
    relocated: bool = False


class _Trials:
    """Keeps only the best mixture, since a large one's rivals would fill the memory."""

    def __init__(self) -> None:
        self.best: tuple[_Partition, Mixture] | None = None
        self._objectives: list[float] = []  # ascending

    def add(self, partition: _Partition, trial: Iterate) -> None:
        if self.best is None or trial.objective > self._objectives[-1] + _TIE:
            self.best = partition, trial.mixture
        insort(self._objectives, trial.objective)

    @property
    def agree(self) -> bool:
        """Whether the best optimum has been found twice."""
        return len(self._objectives) > 1 and self._objectives[-1] - self._objectives[-2] < _SAME


@dataclass
class Automatic(Start):
    k: int
    partitioner: Partitioner
    frugal: bool = False
    houses_strays = True

    def initialize(self, m_step: MStep) -> Mixture:
        """The best of a few partitions of the batch. Two that agree on it make more needless."""
        partitioner, plain = self.partitioner, MStep(m_step.family)
        if self.k == 1:
            return partitioner.mixture(plain, np.zeros(len(partitioner.batch), np.int64), 1)
        effort, batch = self._effort(m_step), partitioner.batch
        (needed, spare), in_rounds = self._partitions(effort), self._affords_a_round(effort)
        if len(needed) == 1 and not spare:
            return self._start_from(effort, needed[0])
        trials, steps = _Trials(), _trial_steps(effort, batch) if in_rounds else 0

        def attempt(partition: _Partition) -> None:
            with suppress(DegenerateError):
                trials.add(
                    partition, judged(effort, batch, self._start_from(effort, partition), steps)
                )

        for partition in [*needed, *spare]:
            if partition in needed or not trials.agree:
                attempt(partition)
        if trials.best is None:
            raise DegenerateError
        # Where spread seeds win, clusters lie apart. Then k-means has missed some, as it has among
        # very many columns, and no round will mend that.
        best = trials.best[0]
        if not in_rounds and best.view != _PRINCIPAL and (best.spread or effort.d > _HUB_COLUMNS):
            attempt(best._replace(relocated=True))
        return trials.best[1]

    def improve(self, m_step: MStep, mixture: Mixture) -> Mixture:
        """Rounds of splitting and merging on growing batches, for as long as they gain."""
        summary, effort = self.partitioner.summary, self._effort(m_step)
        if self.k == 1 or not effort.can_merge:
            return mixture
        size, enough = float(effort.batch_rows), _DECISIVE_ROWS * self.k
        failures, returns, radial, allowance = 0, 0, False, self._allowance(effort)
        # On a line the merged cells are nearly the best, so many columns share their rounds.
        for attempt in range(math.ceil(_MOST_ROUNDS * (effort.share if effort.d == 1 else 1))):
            batch = summary.batch(int(size), self.partitioner.rng("round", self.k, attempt))
            if (allowance := allowance - _STEPS_A_ROUND * effort.step_work(len(batch))) < 0:
                break
            mixture, gain = self._round(effort, batch, mixture, radial, attempt)
            noise = effort.noise(batch.weight / summary.row_weight)
            if gain > max(_CLEAR_GAIN * _ROUND_MARKUP**attempt * noise, _TRIAL_TOL):
                failures = 0
            elif size >= enough or len(batch) == len(summary.sample):
                failures += 0 if radial else 1  # radial cuts often fail while others still gain
            else:
                size, radial = enough / _BATCH_GROWTH + 1, True
            # Both kinds of cut have led back to the same optimum, with no more rows to come.
            returns = returns + 1 if abs(gain) < _SAME and len(batch) == len(summary.sample) else 0
            if returns == 2 or failures >= _tries(effort, batch, most=_MOST_FAILURES):
                break
            size, radial = size * _BATCH_GROWTH, not radial
        return mixture

    def release(self) -> None:
        self.partitioner.release()

    def _start_from(self, effort: Effort, partition: _Partition) -> Mixture:
        partitioner, plain = self.partitioner, MStep(effort.family)
        if partition.view == _PRINCIPAL:
            labels = partitioner.on_principal_axes(self.k, partition.attempt)
            return partitioner.mixture(plain, labels, self.k)
        labels = partitioner.kmeans(*partition[:-1])
        if partition.relocated:
            labels = partitioner.relocated(partition.view, labels, partition.n_cells)
        cells = partitioner.mixture(plain, labels, partition.n_cells)
        units = effort.family.units(partitioner.summary.whole.mode_scales)
        return merge_down(plain, partitioner.batch, cells, self.k, units)

    def _round(
        self, effort: Effort, batch: Sample, mixture: Mixture, radial: bool, attempt: int
    ) -> tuple[Mixture, float]:
        """The better of the mixture and its rearrangement, and what the latter gains a row."""
        plain, units = MStep(effort.family), self.partitioner.units(effort.family)
        rng, steps = self.partitioner.rng("cuts", self.k, attempt), _trial_steps(effort, batch)
        before = judged(effort, batch, mixture, steps)
        try:
            larger = grown(plain, batch, before.mixture, units, radial, rng)
            after = judged(effort, batch, merge_down(plain, batch, larger, self.k, units), steps)
        except DegenerateError:
            return before.mixture, 0.0
        gain = after.objective - before.objective
        return (after if gain > _TRIAL_TOL else before).mixture, gain

    def _partitions(self, effort: Effort) -> tuple[list[_Partition], list[_Partition]]:
        """One of each kind that is affordable, the likeliest to serve first. And second tries."""
        partitioner, family, k = self.partitioner, effort.family, self.k
        batch, d = partitioner.batch, partitioner.summary.encoding.n_numeric
        units, whole = partitioner.units(family)[:d], partitioner.summary.whole
        view, principal = "scaled" if d and np.ptp(units) else "raw", _Partition(_PRINCIPAL, k, 0)
        if not self._affords_a_round(effort):
            # No round will move components to where the rows are dense, so try seeding them there.
            chosen = [_Partition(view, k, CELL_STEPS, 0, spread) for spread in (True, False)]
            spare = []
        else:
            plans = [principal, _Partition(view, k, CLUSTER_STEPS)]
            if (n_cells := self._count_cells(effort)) > k:
                plans = [_Partition(view, n_cells, CELL_STEPS), *plans]
            else:
                plans.reverse()
            if d < 2:
                plans.remove(principal)
            most = _MOST_PARTITIONS if effort.is_tiny(len(batch)) else len(plans)
            tries = range(_tries(effort, batch, most))
            every = [plans[n % len(plans)]._replace(attempt=n // len(plans)) for n in tries]
            chosen, spare = every[: len(plans)], every[len(plans) :]
        # A column that holds many clusters has a large scale, which would hide them among others.
        if d > 1 and np.ptp(np.log(whole.scales.local / whole.mode_scales)) > np.log(_MANY_MODES):
            chosen.append(chosen[0]._replace(view="modes"))
        # Among many columns that share a unit, scaling drowns the few that hold the clusters.
        wide = family.trusts_units and d >= _MANY_COLUMNS
        if wide and units.max() > _UNEQUAL_UNITS * np.median(units):
            chosen.append(_Partition("raw", k, CLUSTER_STEPS))
        if d >= _MANY_COLUMNS and k <= MOST_AXES and not (self.frugal or principal in chosen):
            chosen.append(principal)
        if 0 < d < effort.d:  # numbers may drown what the levels hold, and levels the numbers'
            chosen += [chosen[0]._replace(view="numbers"), _Partition("levels", k, CLUSTER_STEPS)]
        return chosen, spare

    def _count_cells(self, effort: Effort) -> int:
        k, batch = self.k, self.partitioner.batch
        wanted = min(max(3 * k, k + _SPARE_CELLS), k + 5 * _SPARE_CELLS)
        wanted -= wanted % 8  # so that a search's candidates share them
        rows_a_cell = max(2 * effort.family.rows_needed(effort.d), effort.judging_rows // 2)
        supported = batch.counts.sum() // rows_a_cell
        return int(min(wanted, supported, len(batch) // 2))

    def _effort(self, m_step: MStep) -> Effort:
        return replace(
            Effort.of(m_step.family, self.k, self.partitioner.summary), frugal=self.frugal
        )

    def _affords_a_round(self, effort: Effort) -> bool:
        work = _STEPS_A_ROUND * effort.step_work(len(self.partitioner.batch))
        return effort.can_merge and work <= self._allowance(effort)

    def _allowance(self, effort: Effort) -> float:
        return effort.allowance(self.partitioner.summary.n_rows)


def judged(effort: Effort, batch: Sample, start: Mixture, steps: int) -> Iterate:
    """After a few steps, and without the likelihood that thin components owe to chance."""
    found = squarem(MStep(effort.family), batch, start, _TRIAL_TOL, steps, rough=True)
    n_rows = batch.counts.sum()
    chance = effort.excess_noise(found.mixture.weights * n_rows).sum() / n_rows
    return replace(found, objective=found.objective - chance)


def _trial_steps(effort: Effort, batch: Sample) -> int:
    return _TINY_TRIAL_STEPS if effort.is_tiny(len(batch)) else _TRIAL_STEPS


def _tries(effort: Effort, batch: Sample, most: int) -> int:
    """How often to try what rarely gains: once, and more where that is cheap."""
    return min(1 + effort.cheap_steps(len(batch)) // _STEPS_A_ROUND, most)
