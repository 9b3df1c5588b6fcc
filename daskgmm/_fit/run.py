"""One EM run: a mixture on its way from a start to an optimum, one scan at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import numpy as np

from daskgmm._fit.accelerate import Point, climb, evaluate, leap
from daskgmm._fit.collapse import STRAY, Judge
from daskgmm._fit.rules import Rule
from daskgmm._fit.sketchpad import Sketchpad
from daskgmm._fit.start import Start
from daskgmm._model.covariance import DegenerateError
from daskgmm._model.density import Mixture
from daskgmm._model.queries import EStep, Findings, Worst
from daskgmm._model.sample import Sample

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
    rule: Rule
    start: Start
    pad: Sketchpad
    tol: float
    max_iter: int
    accelerate: bool
    previous_objective: float = -math.inf  # of the fit that a warm start continues

    mixture: Mixture = field(init=False)  # what the next scan scores, and in the end the result
    scanned: Point = field(init=False)  # the best that all rows have scored
    doubt: float = 0.0  # of `scanned`, per row
    gain: float = math.inf  # per row, that the last iteration made or the next one promises
    lag: float = 0.0  # per row, behind the best rival: a run far behind needs less precision
    lower_bounds: list[float] = field(default_factory=list)
    rehearsed: bool = False
    converged: bool = False
    stopped: bool = False
    failed: bool = False
    _failed_leaps: int = 0
    _leapt: bool = False  # whether `mixture` is a guess, and not a plain EM step
    _overshot: bool = False  # whether the last scan scored worse than the one before
    _repaired_sample: Sample | None = None

    @property
    def sample(self) -> Sample:
        return self._repaired_sample or self.pad.subject.sample

    @property
    def judge(self) -> Judge:
        return Judge(self.rule, self.pad.subject)

    @_may_fail
    def sketch(self) -> None:
        self.mixture = self.start.sketch(self.rule, self.pad)
        self.stopped = self.max_iter == 0

    @_may_fail
    def rehearse(self, thorough: bool = True) -> None:
        """Get as near the optimum as the sample allows: the best one, if `thorough`."""
        self.rehearsed = True
        if not self.start.given:
            self.mixture = self._rehearsed(self.mixture, thorough)

    def question(self) -> EStep:
        density = self.rule.density(self.mixture)
        looking = self.start.repairs and self.rehearsed and self.accelerate
        if self.lower_bounds or not looking or self.pad.subject.complete or len(density.means) == 1:
            return EStep(density)
        # The sample may have missed a rare group, whose rows score worse than most of its own.
        scores = density.unit_free_score(self.sample.rows)
        return EStep(density, len(scores) // 64 + 1, float(np.quantile(scores, 0.001)))

    @_may_fail
    def record(self, found: Findings) -> None:
        """Take in a scan."""
        totals, weight = found.totals, self.pad.subject.weight
        objective = (totals.log_likelihood + self.rule.penalty(self.mixture)) / weight
        previous = self.scanned.objective if self.lower_bounds else self.previous_objective
        if self._leapt and not objective > previous - 1e-12 * abs(previous):
            self._failed_leaps += 1
            self._overshot = True
            self.lower_bounds.append(self.lower_bounds[-1])
            return
        if not math.isfinite(objective):
            raise DegenerateError
        self._overshot = False
        self.scanned = Point(self.mixture, totals.moments, objective)
        self.doubt, self.gain = totals.doubt / weight, abs(objective - previous)
        self.lower_bounds.append(self.rule.lower_bound(objective, self.mixture, totals.moments))

    @_may_fail
    def advance(self, found: Findings) -> None:
        """Choose what the next scan scores, or stop."""
        plain, self._leapt = self.rule.update(self.scanned.moments), False
        self.mixture = plain
        last = len(self.lower_bounds) >= self.max_iter
        self.converged = self.gain < self.tol and not self._overshot
        if self.accelerate and not self.converged and not self._overshot:
            proposal = self._repair(found.worst) if found.worst and not last else None
            proposal = proposal or self._leap()
            if proposal and not last:
                self.mixture, self._leapt = proposal, True
            self.converged = self.gain < self.tol and len(self.lower_bounds) > 1
        self.stopped = last or self.converged
        if self.converged and self.accelerate:
            self.settle()

    def settle(self) -> None:
        """Stop at the mixture that was last scored, so that its figures are exact."""
        self.mixture, self.stopped = self.scanned.mixture, True

    def spike_gain(self) -> float:
        """How much of the objective is owed to collapsed components, per row."""
        if not self.rule.may_collapse or not self.judge.spikes(self.mixture, self.sample).any():
            return 0.0
        point = evaluate(self.rule, self.sample, self.mixture)
        return point.objective - self.judge.merit(point, self.sample)

    def _rehearsed(self, mixture: Mixture, thorough: bool = True) -> Mixture:
        rule, sample, subject = self.rule, self.sample, self.pad.subject
        if thorough:
            mixture = self.start.improve(rule, self.pad, sample, mixture)
        if self.start.repairs and not rule.may_collapse:  # the start is by maximum likelihood
            mixture = rule.update(sample.totals(mixture.density).moments)
        if not self.accelerate:
            return mixture
        mixture = rule.simplify(mixture, sample, self.pad)
        if subject.complete:
            mixture = climb(rule, sample, mixture, self._inner_tol, 300).mixture
            # Where steps are cheap, more settle the last digits, on which border rows' labels turn.
            steps = min(20_000_000 // (len(sample) * mixture.means.size), 450) * (not self.lag)
            return climb(rule, sample, mixture, self.tol / 1e7, steps).mixture if steps else mixture
        # Beyond the sample's own noise, more steps would bring us no nearer to all rows' optimum.
        noise = rule.structure.n_values(*mixture.means.shape) / len(sample)
        mixture = climb(rule, sample, mixture, max(self._inner_tol, noise / 1000), 150).mixture
        return self.judge.unspiked(mixture, sample) if rule.may_collapse else mixture

    @property
    def _inner_tol(self) -> float:
        return max(self.tol / 100, self.lag / 100, 1e-14)

    def _leap(self) -> Mixture | None:
        while trust := _TRUST[min(self._failed_leaps, len(_TRUST) - 1)]:
            try:
                target = leap(self.rule, self.sample, self.scanned, trust, self._inner_tol, 90)
            except DegenerateError:
                self._failed_leaps += 1
                continue
            self.gain = abs(target.objective - self.scanned.objective)
            return target.mixture
        return None

    def _repair(self, worst: Worst) -> Mixture | None:
        """If the scan found rows that no component explains, add them and rehearse again."""
        if not len(worst.scores):
            return None
        cutoff, subject = worst.scores.max(), self.pad.subject
        scores = self.rule.density(self.scanned.mixture).unit_free_score(self.sample.rows)
        if worst.scores.min() > np.quantile(scores, 0.001) - STRAY:
            return None
        tail = Sample(worst.values, worst.weights, worst.weights / subject.row_weight)
        rest = self.sample[scores > cutoff]
        if not len(rest) or tail.weight >= subject.weight:
            return None
        self._repaired_sample = rest.weighing(subject.weight - tail.weight) + tail
        repaired = self._rehearsed(self.scanned.mixture)
        before, after = (
            evaluate(self.rule, self.sample, each) for each in (self.scanned.mixture, repaired)
        )
        return repaired if after.objective > before.objective + 1e-4 else None
