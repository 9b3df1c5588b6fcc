"""Chooses among the runs of one spec: restarts by their objective, models by a criterion."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from daskgmm._em.e_step import EStep
from daskgmm._em.run import SINGULAR, Run
from daskgmm._em.spec import CandidateScore, FitResult, FitSpec
from daskgmm._summaries.sample import MANY_ROWS

CRITERIA = ("bic", "aic", "icl")
# A start has a quick first stage. The rest of it never gains this much log-likelihood per row.
_FAR_BEHIND = 0.1
_CONTENDERS = 3  # on a small table, so many of the best candidates get a longer search
_ALL_NOISE = " Or the noise took every row: give it a larger volume."


def criteria(
    log_likelihood: float, entropy: float, n_parameters: int, n: float
) -> dict[str, float]:
    """BIC, AIC and ICL from totals over n rows. Lower is better."""
    bic = -2 * log_likelihood + n_parameters * math.log(n)
    return {"bic": bic, "aic": -2 * log_likelihood + 2 * n_parameters, "icl": bic + 2 * entropy}


class Restarts:
    """Every run goes to its end, and the best is kept. The hooks get the runs of one batch."""

    def __init__(self, spec: FitSpec) -> None:
        self.spec = spec
        self.best: Run | None = None
        self.scores: dict[tuple[int, str], CandidateScore] = {}

    def prepare(self, runs: Sequence[Run]) -> None:
        """Before the first scan. Small runs then wait, to converge together with all others."""
        for run in runs:
            run.initialize()
            if not run.stopped:
                run.fit_on_sample(may_wait=True)

    def review(self, runs: Sequence[Run]) -> None:
        """After each scan, stop the runs that cannot win."""

    def finish(self, runs: Sequence[Run]) -> None:
        """After the last scan, let go of all but the best run so far."""
        ended = [run for run in (self.best, *runs) if run and not run.failed]
        if len(ended) > 1 and ended[0].lower_bounds:
            self.best = min(ended, key=self.cost)
        elif ended:
            self.best = ended[0]

    def cost(self, run: Run) -> float:
        """In units of log-likelihood per row. The lowest wins."""
        return -run.scanned.objective

    def result(self, n_passes: int) -> FitResult:
        run, summary = self.best, self.spec.summary
        if run is None:
            noisy = self.spec.candidates[0].m_step.model.background
            raise ValueError(summary.title + SINGULAR + (_ALL_NOISE if noisy else ""))
        mixture, statistics = run.mixture, run.scanned.statistics if run.lower_bounds else None
        if not run.start.given:
            order = run.m_step.order(mixture)
            mixture, statistics = mixture[order], statistics and statistics[order]
        bounds = tuple(run.lower_bounds)
        return FitResult(
            summary, run.m_step, mixture, statistics, bounds, run.converged, n_passes, self.scores
        )


class ModelSelection(Restarts):
    """Runs of different sizes or models. Only those near the lead get the full effort."""

    def __init__(self, spec: FitSpec) -> None:
        super().__init__(spec)
        self._cheap = spec.summary.n_rows <= MANY_ROWS  # then every candidate converges
        self._hopeless: set[Run] = set()
        self._batch = spec.summary.batch(MANY_ROWS, np.random.default_rng((spec.seed, 4)))

    def prepare(self, runs: Sequence[Run]) -> None:
        for run in runs:
            run.initialize()
        costs = {run: self._estimate(run) for run in runs if not run.failed}
        best_gain = 0.0  # of a full start over its first stage, so far
        while costs:
            leader = min(costs, key=costs.__getitem__)
            waiting = [
                run
                for run in costs
                if not run.fitted_on_sample and _could_lead(run, costs, leader, best_gain)
            ]
            if not waiting:
                break
            run = min(waiting, key=costs.__getitem__)
            run.fit_on_sample(lag=0.0 if self._cheap else costs[run] - costs[leader])
            before, costs[run] = costs[run], math.inf if run.failed else self._estimate(run)
            best_gain = max(best_gain, before - costs[run])
        for run in costs:
            if not run.fitted_on_sample and (self._cheap or run.start.k == 1):
                run.skip_the_search()
        Run.converge_together(costs)
        if self._cheap and self.spec.accelerate and self.spec.summary.n_alike == 1:
            self._persevere_near_the_lead([run for run in costs if not run.failed])

    def _persevere_near_the_lead(self, runs: Sequence[Run]) -> None:
        """Real data has many local optima, and the choice should not turn on which a seed found."""
        costs = {run: self._estimate(run) for run in runs}
        for run in sorted(costs, key=costs.__getitem__)[:_CONTENDERS]:
            if costs[run] - min(costs.values()) < _FAR_BEHIND / 2:
                run.persevere()
                costs[run] = math.inf if run.failed else self._estimate(run)

    def review(self, runs: Sequence[Run]) -> None:
        if self._cheap:
            return
        rivals = (run for run in (self.best, *runs) if run and run.lower_bounds and not run.failed)
        costs = {run: self.cost(run) for run in rivals}
        for run, cost in costs.items():
            lag = cost - min(costs.values())
            run.fall_behind(lag)
            clear = lag * self.spec.summary.evidence > 10 and lag > 10 * run.gain
            far = not run.fitted_on_sample and lag > 0
            if not (run.stopped or run.converged) and run.gain >= run.tol and (clear or far):
                run.settle()
                self._hopeless.add(run)

    def finish(self, runs: Sequence[Run]) -> None:
        for run in runs:
            known = self.scores.get(run.candidate.key)
            if run.failed or (known and known.cost <= self.cost(run)):
                continue
            defects = run.m_step.defects(run.mixture[run.mixture.ascending()], run.summary)
            notes = [f"collapsed: {defect}" for defect in defects[:1]]
            if run in self._hopeless:
                notes.append("stopped early: too far behind to win")
            figures, note = self._figures(run), "; ".join(notes)
            self.scores[run.candidate.key] = CandidateScore(
                self.cost(run), figures, run.converged, note
            )
        super().finish(runs)
        self._hopeless = set()

    def cost(self, run: Run) -> float:
        assert self.spec.criterion
        return self._figures(run)[self.spec.criterion] / (2 * run.summary.evidence)

    def _figures(self, run: Run) -> dict[str, float]:
        n = run.summary.evidence
        total = run.scanned.objective * n
        return {"log_likelihood": total} | criteria(
            total, run.scanned.entropy * n, run.mixture.n_parameters, n
        )

    def _estimate(self, run: Run) -> float:
        """The cost that all rows will give, as a batch predicts it."""
        assert self.spec.criterion
        n, p, batch = run.summary.evidence, run.mixture.n_parameters, self._batch
        totals = EStep(run.mixture.density).on(batch)
        # A first stage was fitted to few rows, so it scores about this much too low on all of them.
        handicap = (
            0.0
            if run.fitted_on_sample
            else p / 2 * max(run.summary.inflation / batch.weight - 1 / n, 0)
        )
        log_likelihood = (totals.log_likelihood / batch.weight + handicap) * n
        figures = criteria(log_likelihood, totals.entropy / batch.weight * n, p, n)
        return figures[self.spec.criterion] / (2 * n)


def _could_lead(run: Run, costs: Mapping[Run, float], leader: Run, best_gain: float) -> bool:
    """Whether the rest of a run's start could put it in the lead.

    The best size moves by one or two at a time, so much larger candidates wait until it is near.
    """
    name, lag = run.m_step.model.name, costs[run] - costs[leader]
    if name == leader.m_step.model.name:
        surplus = run.start.k - leader.start.k
        return abs(surplus) <= 1 or (surplus <= 2 and lag < _FAR_BEHIND)
    # The rest of a start makes up for its batch's sampling noise, and may find a better optimum.
    reach = run.effort.noise(run.effort.batch_rows) + best_gain
    if lag >= min(reach, _FAR_BEHIND):
        return False
    same_type = [other for other in costs if other.m_step.model.name == name]
    return run.start.k - min(same_type, key=costs.__getitem__).start.k <= 1
