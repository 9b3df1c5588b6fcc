"""`accelerate=True`: do EM's many slow steps on the sample, and few on all rows.

In memory, EM has momentum: from the statistics s₀ and s₁ of two E-steps, the next M-step takes

    s₁ + (s₁ - s₀)

so steps in one direction grow ever longer. A step that lowers the objective is taken back, and the
momentum starts again from zero (O'Donoghue and Candès, 2015).

Between scans, `control_variate_step` climbs with the sample as a control variate. After a scan at
θ₀ it takes

    statistics_all(θ) ≈ statistics_all(θ₀) + trust × (statistics_sample(θ) - statistics_sample(θ₀))

which is exact at θ₀, so its fixed point is the optimum for all rows. Trust 0 is a plain EM step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from daskgmm._components.statistics import DegenerateError
from daskgmm._em.e_step import EStep
from daskgmm._em.iterate import Iterate, evaluate
from daskgmm._em.m_step import MStep
from daskgmm._em.sharing import SampleFit, SharedSteps, sharing_groups
from daskgmm._model.mixture import Mixture
from daskgmm._model.values import ModelStatistics
from daskgmm._summaries.sample import Sample

# Momentum would overshoot where each step of plain EM gains less than this share of the last.
_FAST = 1 / 9


class Ascent:
    """One mixture's way up. It ends when three steps together gain less than `tol` a row."""

    def __init__(self, start: Iterate, tol: float, max_steps: int, share: float = 0.0) -> None:
        """It also ends when they gain less than this `share` of all that it has gained."""
        self.point, self.steps_left, self.converged = start, max_steps, False
        self.earlier = start.statistics  # the same as the point's, while there is no momentum
        self._tol, self._share, self._objectives = tol, share, [start.objective]
        self._plain_gain = math.inf  # of the last step, or 0 if that had momentum

    @property
    def goes_on(self) -> bool:
        return self.steps_left > 0 and not self.converged

    @property
    def has_momentum(self) -> bool:
        return self.earlier is not self.point.statistics

    def take(self, new: Iterate) -> None:
        self.steps_left -= 1
        gain = new.objective - self.point.objective
        if self.has_momentum and not gain >= 0:
            self.earlier = self.point.statistics
            return
        is_fast = not self.has_momentum and abs(gain) < _FAST * self._plain_gain
        self._plain_gain = 0.0 if self.has_momentum else abs(gain)
        # If a plain step lowers the objective, the prior is pulling it down. Momentum would lower
        # it further, and be taken back.
        self.earlier = new.statistics if is_fast or gain < 0 else self.point.statistics
        self.point = new
        self._objectives.append(new.objective)
        self.converged = self._has_converged(is_fast)

    def _has_converged(self, is_fast: bool) -> bool:
        path = self._objectives
        if (change := abs(path[-1] - path[-2])) < self._tol / 100:
            return True
        # While the changes still grow, small ones are no sign that the optimum is near.
        if len(path) < 3 or change > abs(path[-2] - path[-3]):
            return False
        # Where the gains shrink fast, the last one bounds all that is left.
        steps = 1 if is_fast else 3
        tol = max(self._tol, self._share * (path[-1] - path[0]))
        return len(path) > steps and abs(path[-1] - path[-1 - steps]) < tol

    def finish(self, m_step: MStep, e_step: Callable[[Mixture], Iterate]) -> Iterate:
        while self.goes_on:
            self.step(m_step, e_step)
        return self.point

    def step(self, m_step: MStep, e_step: Callable[[Mixture], Iterate]) -> None:
        mixture, statistics = self.point.mixture, self.point.statistics
        if self.has_momentum:
            with suppress(DegenerateError):  # momentum may leave a variance below 0
                self.take(e_step(m_step.update(statistics.extrapolated(self.earlier), mixture)))
                return
        self.earlier = statistics
        self.take(e_step(m_step.update(statistics, mixture)))


def converge(
    m_step: MStep, sample: Sample, start: Mixture, tol: float, max_steps: int, rough: bool = False
) -> Iterate:
    """EM on the sample, until three steps together gain less than `tol` a row."""
    e_step = partial(evaluate, m_step, sample, rough=rough)
    return Ascent(e_step(start), tol, max_steps).finish(m_step, e_step)


def finish_all(fits: Sequence[SampleFit], ascents: Sequence[Ascent]) -> list[Iterate | None]:
    """Where each ends, or None if its covariances became singular. Small ones share each step."""
    failed: set[int] = set()
    for places in sharing_groups(fits):
        shared = None
        while places := [at for at in places if ascents[at].goes_on and at not in failed]:
            if len(places) > 1:
                if shared is None or len(shared.fits) > len(places):
                    shared = SharedSteps([fits[at] for at in places])
                if _took_a_shared_step(shared, [ascents[at] for at in places]):
                    continue
            for at in places:
                try:
                    ascents[at].step(fits[at].m_step, fits[at].evaluate)
                except DegenerateError:
                    failed.add(at)
    return [None if at in failed else each.point for at, each in enumerate(ascents)]


def _took_a_shared_step(shared: SharedSteps, ascents: Sequence[Ascent]) -> bool:
    latest = ModelStatistics.concatenate([each.point.statistics for each in ascents])
    if any(each.has_momentum for each in ascents):
        latest = latest.extrapolated(ModelStatistics.concatenate([a.earlier for a in ascents]))
    try:
        found = shared.step(latest)
    except DegenerateError:  # steps of their own then show which of them is at fault
        return False
    for ascent, new in zip(ascents, found, strict=True):
        ascent.take(new)
    return True


def control_variate_step(
    m_step: MStep, sample: Sample, scanned: Iterate, trust: float, tol: float, max_steps: int
) -> Iterate:
    """The optimum for all rows as the sample predicts it, with its predicted objective."""
    density = m_step.density(scanned.mixture)
    first = EStep(density).on(sample)
    correction = scanned.statistics - first.statistics * trust
    at_first = trust * first.log_likelihood + density.expected_log_joint(correction)
    at_first += m_step.penalty(scanned.mixture)

    def corrected(mixture: Mixture) -> Iterate:
        density = m_step.density(mixture)
        totals = EStep(density).on(sample)
        value = trust * totals.log_likelihood + density.expected_log_joint(correction)
        gain = (value + m_step.penalty(mixture) - at_first) / sample.weight
        return Iterate(mixture, totals.statistics * trust + correction, scanned.objective + gain)

    return Ascent(scanned, tol, max_steps, share=1e-3).finish(m_step, corrected)
