"""One EM run: a mixture on its way from a start to an optimum, one scan at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import numpy as np

from daskgmm._em.accelerate import Iterate, control_variate_step, evaluate, squarem
from daskgmm._em.collapse import STRAY, CollapseCheck
from daskgmm._em.e_step import EStep, Totals, WorstRows
from daskgmm._em.m_step import MStep
from daskgmm._em.spec import Candidate, FitSpec, Start
from daskgmm._families.family import DegenerateError
from daskgmm._families.mixture import Mixture
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary

SINGULAR = (
    'A component\'s covariance became singular. Use reg_covar="auto" or a larger one, or fewer '
    "components."
)
_TRUST = (1.0, 0.9, 0.5, 0.0)  # in the sample; each leap that fails moves one further


def _may_fail(method: Callable[..., None]) -> Callable[..., None]:
    """A singular covariance ends this run, and no other."""

    @wraps(method)
    def guarded(run: Run, *arguments: Any, **options: Any) -> None:
        try:
            method(run, *arguments, **options)
        except DegenerateError:
            run.failed = run.stopped = True

    return guarded


@dataclass(eq=False)
class Run:
    spec: FitSpec
    candidate: Candidate

    mixture: Mixture = field(init=False)  # what the next scan scores, and in the end the result
    scanned: Iterate = field(init=False)  # the best that all rows have scored
    entropy: float = 0.0  # of `scanned`, per row
    gain: float = math.inf  # per row, that the last iteration made or the next one promises
    lag: float = 0.0  # per row, behind the best rival: a run far behind needs less precision
    lower_bounds: list[float] = field(default_factory=list)
    fitted_on_sample: bool = False
    converged: bool = False
    stopped: bool = False
    failed: bool = False
    _failed_leaps: int = 0
    _leapt: bool = False  # whether `mixture` is a guess, and not a plain EM step
    _overshot: bool = False  # whether the last scan scored worse than the one before
    _repaired_sample: Sample | None = None

    @property
    def summary(self) -> DataSummary:
        return self.spec.summary

    @property
    def m_step(self) -> MStep:
        return self.candidate.m_step

    @property
    def start(self) -> Start:
        return self.candidate.start

    @property
    def sample(self) -> Sample:
        return self._repaired_sample or self.summary.sample

    @property
    def collapse_check(self) -> CollapseCheck:
        return CollapseCheck(self.m_step, self.summary)

    @_may_fail
    def initialize(self) -> None:
        self.mixture = self.start.initialize(self.m_step)
        self.stopped = self.spec.max_iter == 0

    @_may_fail
    def fit_on_sample(self, thorough: bool = True, lag: float = 0.0) -> None:
        """Get as near the optimum as the sample allows: the best one, if `thorough`."""
        self.fitted_on_sample, self.lag = True, lag
        if not self.start.given:
            self.mixture = self._converged_on_sample(self.mixture, thorough)

    def e_step(self) -> EStep:
        density = self.m_step.density(self.mixture)
        looking = self.start.repairs and self.fitted_on_sample and self.spec.accelerate
        if self.lower_bounds or not looking or self.summary.complete or self.mixture.k == 1:
            return EStep(density)
        # The sample may have missed a rare group, whose rows score worse than most of its own.
        scores = density.unit_free_score(self.sample.rows)
        return EStep(density, len(scores) // 64 + 1, float(np.quantile(scores, 0.001)))

    @_may_fail
    def record(self, totals: Totals) -> None:
        """Take in a scan."""
        weight = self.summary.weight
        objective = (totals.log_likelihood + self.m_step.penalty(self.mixture)) / weight
        previous = self.scanned.objective if self.lower_bounds else self.spec.previous_objective
        if self._leapt and not objective > previous - 1e-12 * abs(previous):
            self._failed_leaps += 1
            self._overshot = True
            self.lower_bounds.append(self.lower_bounds[-1])
            return
        if not math.isfinite(objective):
            raise DegenerateError
        self._overshot = False
        self.scanned = Iterate(self.mixture, totals.statistics, objective)
        self.entropy, self.gain = totals.entropy / weight, abs(objective - previous)
        self.lower_bounds.append(
            self.m_step.lower_bound(objective, self.mixture, totals.statistics)
        )

    @_may_fail
    def advance(self, totals: Totals) -> None:
        """Choose what the next scan scores, or stop."""
        plain, self._leapt = (
            self.m_step.update(self.scanned.statistics, self.scanned.mixture),
            False,
        )
        self.mixture = plain
        last = len(self.lower_bounds) >= self.spec.max_iter
        self.converged = self.gain < self.spec.tol and not self._overshot
        if self.spec.accelerate and not self.converged and not self._overshot:
            proposal = self._repair(totals.worst) if totals.worst and not last else None
            proposal = proposal or self._leap()
            if proposal and not last:
                self.mixture, self._leapt = proposal, True
            self.converged = self.gain < self.spec.tol and len(self.lower_bounds) > 1
        self.stopped = last or self.converged
        if self.converged and self.spec.accelerate:
            self.settle()

    def fall_behind(self, lag: float) -> None:
        self.lag = lag

    def settle(self) -> None:
        """Stop at the mixture that was last scored, so that its figures are exact."""
        self.mixture, self.stopped = self.scanned.mixture, True

    def spike_gain(self) -> float:
        """How much of the objective is owed to collapsed components, per row."""
        if (
            not self.m_step.may_collapse
            or not self.collapse_check.spikes(self.mixture, self.sample).any()
        ):
            return 0.0
        point = evaluate(self.m_step, self.sample, self.mixture)
        return point.objective - self.collapse_check.merit(point, self.sample)

    def _converged_on_sample(self, mixture: Mixture, thorough: bool = True) -> Mixture:
        m_step, sample, summary = self.m_step, self.sample, self.summary
        if thorough:
            mixture = self.start.improve(m_step, sample, mixture)
        if self.start.repairs and not m_step.may_collapse:  # the start is by maximum likelihood
            mixture = m_step.update(EStep(mixture.density).on(sample).statistics)
        if not self.spec.accelerate:
            return mixture
        mixture = m_step.simplify(mixture, sample, self.start.partitioner)
        if summary.complete:
            mixture = squarem(m_step, sample, mixture, self._inner_tol, 300).mixture
            # Where steps are cheap, more settle the last digits, on which border rows' labels turn.
            steps = min(20_000_000 // (len(sample) * mixture.means.size), 450) * (not self.lag)
            return (
                squarem(m_step, sample, mixture, self.spec.tol / 1e7, steps).mixture
                if steps
                else mixture
            )
        # Beyond the sample's own noise, more steps would bring us no nearer to all rows' optimum.
        noise = m_step.family.n_values(*mixture.means.shape) / len(sample)
        mixture = squarem(m_step, sample, mixture, max(self._inner_tol, noise / 1000), 150).mixture
        return self.collapse_check.unspiked(mixture, sample) if m_step.may_collapse else mixture

    @property
    def _inner_tol(self) -> float:
        return max(self.spec.tol / 100, self.lag / 100, 1e-14)

    def _leap(self) -> Mixture | None:
        while trust := _TRUST[min(self._failed_leaps, len(_TRUST) - 1)]:
            try:
                target = control_variate_step(
                    self.m_step, self.sample, self.scanned, trust, self._inner_tol, 90
                )
            except DegenerateError:
                self._failed_leaps += 1
                continue
            self.gain = abs(target.objective - self.scanned.objective)
            return target.mixture
        return None

    def _repair(self, worst: WorstRows) -> Mixture | None:
        """If the scan found rows that no component explains, add them and rehearse again."""
        if not len(worst.scores):
            return None
        cutoff, summary = worst.scores.max(), self.summary
        scores = self.m_step.density(self.scanned.mixture).unit_free_score(self.sample.rows)
        if worst.scores.min() > np.quantile(scores, 0.001) - STRAY:
            return None
        tail = Sample(worst.values, worst.weights, worst.weights / summary.row_weight)
        rest = self.sample[scores > cutoff]
        if not len(rest) or tail.weight >= summary.weight:
            return None
        self._repaired_sample = rest.weighing(summary.weight - tail.weight) + tail
        repaired = self._converged_on_sample(self.scanned.mixture)
        before, after = (
            evaluate(self.m_step, self.sample, each) for each in (self.scanned.mixture, repaired)
        )
        return repaired if after.objective > before.objective + 1e-4 else None
