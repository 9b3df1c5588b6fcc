"""One EM run: a mixture on its way from a start to an optimum, one scan at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any

from daskgmm._components.statistics import DegenerateError
from daskgmm._em.accelerate import Ascent, control_variate_step, finish_all
from daskgmm._em.e_step import EStep, Totals, WorstRows
from daskgmm._em.effort import STAGE_PASSES, Effort
from daskgmm._em.far_rows import far_level, with_far_groups
from daskgmm._em.iterate import Iterate, evaluate, plain_steps
from daskgmm._em.m_step import MStep
from daskgmm._em.sharing import SampleFit
from daskgmm._em.spec import Candidate, FitSpec
from daskgmm._em.stepwise import stepwise
from daskgmm._em.trials import FINE_TOL, ROUND_STEPS, TRIAL_STEPS, TRIAL_TOL
from daskgmm._model.mixture import Mixture
from daskgmm._summaries.sample import SOME_ROWS, Sample
from daskgmm._types import LAST_DIGITS, PIECE_VALUES, SUM_ERROR

SINGULAR = (
    'A component\'s covariance became singular. Use reg_covar="auto" or a larger one, or fewer '
    "components. If a column has a huge fill value, such as 1e20, make that NaN."
)

# Each further scan must promise this many times as much, since EM never quite stops on real data.
_PASS_MARKUP = 4.0
# A step that the sample predicted removes nearly all of the gap to the optimum. So if it gained
# less than this many times the tolerance, the gap that is left is below the tolerance.
_PREDICTED_STEP_TOLS = 30.0

# The weight of the sample as a control variate. Each prediction that fails moves on to the next.
_TRUST = (1.0, 0.9, 0.5, 0.0)
_MOST_STEPS = 300  # of EM on the sample, before or between scans
# With `tol="auto"`, the steps before the first scan may cost as much as this many passes.
_FIRST_PASSES = 10


def _may_fail(method: Callable[..., None]) -> Callable[..., None]:
    """A singular covariance ends this run, and leaves the others to go on."""

    @wraps(method)
    def guarded(run: Run, *arguments: Any, **options: Any) -> None:
        try:
            method(run, *arguments, **options)
        except DegenerateError:
            run.failed = run.stopped = True

    return guarded


class Run:
    """It is initialized and fitted on the sample. Each scan calls `e_step`, `record`, `advance`."""

    mixture: Mixture  # what the next scan scores, and in the end the result
    scanned: Iterate  # the best that all rows have scored

    def __init__(self, spec: FitSpec, candidate: Candidate) -> None:
        self.spec, self.summary, self.candidate = spec, spec.summary, candidate
        self.m_step, self.start = candidate.m_step, candidate.start
        self.effort = Effort.of(self.m_step.model, self.start.k, self.summary)
        self.gain = math.inf  # per row: what the last iteration gained, or the next one promises
        self.lower_bounds: list[float] = []
        self.fitted_on_sample = self.converged = self.stopped = self.failed = False
        self.waits = False  # for `converge_together`
        self._lag = 0.0  # per row, behind the best rival; a run far behind needs less precision
        self._adequate = False  # the start's verdict, kept here since a worker's start stays there
        self._failed_predictions = 0
        self._predicted = False  # whether `mixture` is a prediction, and not a plain step of EM
        self._optimum: Iterate | None = None  # of the sample, if EM has converged there
        self._overshot = False  # whether the last scan scored worse than the one before
        self._with_far_rows: Sample | None = None

    @property
    def sample(self) -> Sample:
        return self._with_far_rows or self.summary.sample

    @property
    def tol(self) -> float:
        if self.spec.tol is not None:
            return self.spec.tol
        if not self.spec.accelerate:
            return FINE_TOL  # without momentum, a small gain may be far from the optimum
        negligible = self.effort.negligible(self.summary.counted_rows)
        return negligible * _PASS_MARKUP ** max(len(self.lower_bounds) - 2, 0)

    @_may_fail
    def initialize(self) -> None:
        self.mixture = self.start.initialize(self.m_step)
        if self.spec.max_iter == 0:
            self.stopped = True
            if not self.start.given:
                self.mixture = self.m_step.adopt(self.mixture, self.sample)

    @_may_fail
    def fit_on_sample(self, lag: float = 0.0, may_wait: bool = False) -> None:
        """Looks for a better local optimum, and converges on the sample.

        If it `may_wait` and can share steps with other runs, it leaves that to `converge_together`.
        """
        self.fitted_on_sample, self._lag = True, lag
        if self.start.given:
            return
        self.mixture = self.start.improve(self.m_step, self.mixture)
        self._adequate = self.start.adequate
        if self.spec.accelerate and self.mixture.k > 1 and not self._adequate:
            n_rows = max(self.start.n_rows, self.effort.batch_rows)
            self.mixture = stepwise(self.effort, self.summary, self.mixture, n_rows, self.spec.seed)
        if self.start.seeks_far_rows:
            self.mixture = self._with_far_groups(self._seen, self.mixture)
        self.waits = may_wait and self._ascends and self._sample_fit.can_share
        if not self.waits:
            self.mixture = self._converged_on(self._seen, self.mixture)

    def skip_the_search(self) -> None:
        """For a run that is unlikely to win. It only waits for `converge_together`."""
        self.fitted_on_sample, self._lag = True, self.tol
        self.waits = self._ascends

    @staticmethod
    def converge_together(runs: Iterable[Run]) -> None:
        """Those that wait converge on their samples. Small ones share each step of EM."""
        runs = [run for run in runs if run.waits]
        fits = [run._sample_fit for run in runs]
        ascents = [run._ascent(run._seen, run.mixture) for run in runs]
        ends = finish_all(fits, ascents)
        for run, ascent, end in zip(runs, ascents, ends, strict=True):
            run.mixture, run._optimum = ascent.point.mixture, end if ascent.converged else None
            run.failed = run.stopped = end is None
            run.waits = False

    @_may_fail
    def persevere(self) -> None:
        """Looks longer for a better optimum on a sample that is the whole table."""
        if (better := self.start.persevere(self.m_step, self.mixture)) is not self.mixture:
            self._lag = 0.0
            self.mixture = self._converged_on(self.sample, better)

    def leave_the_sample(self, in_memory: bool) -> None:
        """If it is the whole table and EM has converged there, no scan could add anything.

        A Dask table is scanned once all the same, which shows whether its rows change when reread.
        """
        self.start.release()
        optimum, self._optimum = self._optimum, None
        # As in scikit-learn, one iteration is too few to be reported as converged.
        if not optimum or self.failed or self.spec.max_iter < 2 or not self._settled_on_all_rows:
            return
        self.converged = True
        if in_memory:
            if self._rough or self._seen is not self.sample:
                optimum = evaluate(self.m_step, self.sample, self.mixture)
            self.scanned, self.gain = optimum, 0.0
            self.lower_bounds.append(optimum.objective)
            self.settle()

    def fall_behind(self, lag: float) -> None:
        self._lag = lag

    def e_step(self) -> EStep:
        density = self.m_step.density(self.mixture)
        looking = self.start.seeks_far_rows and self.fitted_on_sample and self.spec.accelerate
        looking &= self.effort.can_merge  # otherwise no cluster could be freed for far rows
        if self.lower_bounds or not looking or self.summary.complete or self.mixture.k == 1:
            return EStep(density)
        # The sample may have missed a rare group, whose rows score worse than most of its own.
        cutoff = far_level(EStep(density, rough=True).scores(self.sample), self.sample.weights)
        return EStep(density, min(PIECE_VALUES // self.summary.d + 1, SOME_ROWS), cutoff)

    @_may_fail
    def record(self, totals: Totals) -> None:
        """Takes in the result of a scan."""
        m_step, weight = self.m_step, self.summary.weight
        objective = (totals.log_likelihood + m_step.penalty(self.mixture)) / weight
        previous = self.scanned.objective if self.lower_bounds else -math.inf
        self._overshot = self._predicted and not objective > previous - SUM_ERROR * abs(previous)
        if self._overshot:
            self._failed_predictions += 1
            self.gain = previous - objective
            self.lower_bounds.append(self.lower_bounds[-1])
            return
        if not math.isfinite(objective):
            raise DegenerateError
        bound = m_step.lower_bound(objective, self.mixture, totals.statistics)
        self.gain = abs(objective - previous)
        if not self.lower_bounds:
            self.gain = abs(bound - self.spec.previous_bound) / m_step.bound_scale(weight)
            if self.spec.accelerate:  # a warm start on other rows may have that bound by chance
                own = m_step.own_bound(objective, self.mixture, weight)
                self.gain = max(self.gain, abs(bound - own) / m_step.bound_scale(weight))
        self.scanned = Iterate(self.mixture, totals.statistics, objective, totals.entropy / weight)
        self.lower_bounds.append(bound)

    @_may_fail
    def advance(self, totals: Totals) -> None:
        """Chooses what the next scan scores, or stops."""
        last, target = len(self.lower_bounds) >= self.spec.max_iter, None
        if self.converged:  # on a sample that is the whole table
            self.gain = 0.0
        if self.spec.tol is None and (self._predicted or self._settled_on_all_rows):
            self.converged = self.gain < _PREDICTED_STEP_TOLS * self.tol
        else:
            self.converged = self.gain < self.tol and not self._overshot
        predicting = self.spec.accelerate and not self._settled_on_all_rows
        if predicting and not self.converged and not self._overshot:
            target = self._after_far_rows(totals.worst) if totals.worst and not last else None
            target = target or self._predicted_optimum()
            self.converged = self.gain < self.tol and len(self.lower_bounds) > 1
        self.stopped, self._predicted = last or self.converged, target is not None and not last
        if self.converged and self.spec.accelerate:
            self.settle()
        elif target is not None and not last:
            self.mixture = target
        else:
            self.mixture = self.m_step.update(self.scanned.statistics, self.scanned.mixture)
            # A plain step is never taken back, so a large model's statistics can be freed now.
            if self.effort.large and not self.stopped:
                self.scanned = self.scanned._replace(mixture=self.mixture, statistics=None)  # type: ignore[arg-type]

    def settle(self) -> None:
        """Stops at the mixture that was last scored, so that its figures are exact."""
        self.mixture, self.stopped = self.scanned.mixture, True
        objective, weight = self.scanned.objective, self.summary.weight
        self.lower_bounds[-1] = self.m_step.own_bound(objective, self.mixture, weight)

    def _converged_on(self, seen: Sample, mixture: Mixture) -> Mixture:
        m_step, effort = self.m_step, self.effort
        if not self.spec.accelerate:
            return m_step.adopt(mixture, self.sample)
        if effort.large:
            steps = min(self._steps(STAGE_PASSES), TRIAL_STEPS) if mixture.k > 1 else 0
            return m_step.adopt(plain_steps(MStep(m_step.model), seen, mixture, steps), self.sample)
        mixture = m_step.simplify(mixture, self.summary, self.spec.seed)
        ascent = self._ascent(seen, mixture)
        end = ascent.finish(m_step, partial(evaluate, m_step, seen, rough=self._rough))
        self._optimum = end if ascent.converged else None
        return end.mixture if seen is self.sample else m_step.adopt(end.mixture, self.sample)

    def _ascent(self, seen: Sample, mixture: Mixture) -> Ascent:
        tol = self._inner_tol
        if not self.summary.complete:
            # Beyond its own sampling noise, the sample shows nothing about the optimum.
            tol = max(tol, self.effort.negligible(len(seen)) / 10)
        start = evaluate(self.m_step, seen, mixture, self._rough)
        return Ascent(start, tol, self._steps(_FIRST_PASSES))

    @property
    def _ascends(self) -> bool:
        """Whether it converges on the sample with momentum."""
        return self.spec.accelerate and not self.effort.large

    @property
    def _sample_fit(self) -> SampleFit:
        return SampleFit(self.m_step, self._seen, self.mixture.k, self._rough)

    @property
    def _seen(self) -> Sample:
        return self.sample.as_seen(self.summary.row_weight)

    @property
    def _rough(self) -> bool:
        """Whether steps on the sample may have low precision. Small work gains nothing by it."""
        return self.spec.tol is None and not self.m_step.model.small

    @property
    def _settled_on_all_rows(self) -> bool:
        """Whether the sample is the whole table, and has had every step that "auto" affords."""
        ours = self.spec.tol is None and self.spec.accelerate and not self.start.given
        return ours and self.fitted_on_sample and self.summary.exact

    @property
    def _inner_tol(self) -> float:
        """What three steps on the sample must gain."""
        tol = self.tol if self.spec.tol is None else self.tol / 100
        if not self._lag and self.effort.cheap_steps(len(self.sample)) >= ROUND_STEPS:
            # If the clusters passed the adequacy test, EM's last small gains would only fit noise.
            fine = TRIAL_TOL if self._adequate else TRIAL_STEPS * FINE_TOL
            # One cluster has a closed form, or nearly so, which users expect to the last digit.
            tol = min(tol, fine) if self.start.k > 1 else 0.0
        return max(tol, self._lag / 100, LAST_DIGITS)

    def _steps(self, passes: int) -> int:
        """How many steps on the sample the run affords, for the price of some passes."""
        if self.spec.tol is not None or self.start.given:
            return _MOST_STEPS
        worth = self.effort.steps_worth(passes, self.summary.n_rows, len(self.sample))
        return min(worth, _MOST_STEPS)

    def _predicted_optimum(self) -> Mixture | None:
        """The optimum for all rows, as the sample predicts it. It also sets the promised `gain`."""
        if self.effort.large:
            return None
        tol, steps = self._inner_tol, self._steps(STAGE_PASSES)
        while trust := _TRUST[min(self._failed_predictions, len(_TRUST) - 1)]:
            try:
                target = control_variate_step(
                    self.m_step, self.sample, self.scanned, trust, tol, steps
                )
            except DegenerateError:
                self._failed_predictions += 1
                continue
            self.gain = abs(target.objective - self.scanned.objective)
            return target.mixture
        return None

    def _after_far_rows(self, worst: WorstRows) -> Mixture | None:
        """Adds the far rows that the scan found to the sample, and tries to give them clusters."""
        summary, mixture = self.summary, self.scanned.mixture
        if not len(worst.scores) or worst.weights.sum() >= summary.weight:
            return None
        scores = EStep(self.m_step.density(mixture), rough=True).scores(self.sample)
        rest = self.sample[scores > worst.scores.max() + 0.1]
        far = Sample(worst.values, worst.weights, worst.weights / summary.row_weight)
        self._with_far_rows = Sample.concatenate([rest.weighing(summary.weight - far.weight), far])
        if (moved := self._with_far_groups(self.sample, mixture)) is mixture:
            return None
        return self._converged_on(self.sample, moved)

    def _with_far_groups(self, sample: Sample, mixture: Mixture) -> Mixture:
        return with_far_groups(self.effort, sample, mixture, self.summary.n_rows, self.spec.seed)
