"""A race between models of different sizes, judged by an information criterion."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from daskgmm._fit.accelerate import evaluate
from daskgmm._fit.loop import Race
from daskgmm._fit.run import Run
from daskgmm._fit.sketchpad import SMALL_ROWS
from daskgmm._model.covariance import Structure

CRITERIA = ("bic", "aic", "icl")
_FAR_BEHIND = 0.1  # nats a row: more than a full start gains over a sketch


def count_parameters(structure: Structure, k: int, d: int) -> int:
    return structure.n_parameters(k, d) + k * d + k - 1


def criteria(log_likelihood: float, doubt: float, n_parameters: int, n: float) -> dict[str, float]:
    """BIC, AIC and ICL from totals over n rows. Lower is better."""
    bic = -2 * log_likelihood + n_parameters * math.log(n)
    return {"bic": bic, "aic": -2 * log_likelihood + 2 * n_parameters, "icl": bic + 2 * doubt}


@dataclass(frozen=True)
class Result:
    """What is kept of a candidate."""

    cost: float
    figures: dict[str, float]  # `log_likelihood` and the criteria
    converged: bool
    note: str


@dataclass(eq=False)
class Contest(Race):
    criterion: str
    results: dict[tuple[int, Structure], Result] = field(default_factory=dict)
    _hopeless: set[Run] = field(default_factory=set)
    _final_costs: dict[Run, float] = field(default_factory=dict)

    def rehearse(self, runs: Sequence[Run]) -> None:
        """Sketch every candidate, and rehearse those that are near the lead or next to it."""
        for run in runs:
            run.sketch()
        costs = {run: self._estimate(run) for run in runs if not run.failed}
        while costs:
            leader = min(costs, key=costs.__getitem__)
            waiting = [
                run
                for run, cost in costs.items()
                if not run.rehearsed and _could_lead(run, leader, cost - costs[leader])
            ]
            if not waiting:
                break
            run = min(waiting, key=costs.__getitem__)
            run.lag = 0.0 if self._cheap else costs[run] - costs[leader]
            run.rehearse()
            costs[run] = math.inf if run.failed else self._estimate(run)
        for run in costs:
            if not run.rehearsed and (self._cheap or run.start.k == 1):
                run.rehearse(thorough=False)

    def review(self, runs: Sequence[Run]) -> None:
        if self._cheap:
            return
        costs = {run: self.cost(run) for run in self.runs if run.lower_bounds and not run.failed}
        for run, cost in costs.items():
            run.lag = cost - min(costs.values())
            clear = run.lag * self.subject.weight > 10 and run.lag > 10 * run.gain
            far = not run.rehearsed and run.lag > 0
            if not run.stopped and run.gain >= run.tol and (clear or far):
                run.settle()
                self._hopeless.add(run)

    def finish(self, runs: Sequence[Run]) -> None:
        for run in runs:
            key = run.start.k, run.rule.structure
            if run.failed or (key in self.results and self.results[key].cost <= self.cost(run)):
                continue
            ordered = run.mixture.reorder(run.mixture.ascending())
            notes = ["collapsed: " + note for note in run.judge.notes(ordered)[:1]]
            notes += ["stopped early: too far behind to win"] * (run in self._hopeless)
            figures = self._figures(run)
            self.results[key] = Result(self.cost(run), figures, run.converged, "; ".join(notes))
        super().finish(runs)
        self._hopeless, self._final_costs = set(), {}

    def cost(self, run: Run) -> float:
        if run in self._final_costs:
            return self._final_costs[run]
        cost = self._figures(run)[self.criterion] / (2 * self.subject.weight) + run.spike_gain()
        if run.stopped:
            self._final_costs[run] = cost
        return cost

    @property
    def _cheap(self) -> bool:
        """Whether the rows are so few that every candidate may as well converge."""
        return self.subject.n_rows <= SMALL_ROWS

    def _n_parameters(self, run: Run) -> int:
        return count_parameters(run.rule.structure, run.start.k, self.subject.d)

    def _figures(self, run: Run) -> dict[str, float]:
        n = self.subject.weight
        total = run.scanned.objective * n
        return {"log_likelihood": total} | criteria(
            total, run.doubt * n, self._n_parameters(run), n
        )

    def _estimate(self, run: Run) -> float:
        """The cost that all rows will give, as the small sample predicts it."""
        small, n, p = run.pad.small, self.subject.weight, self._n_parameters(run)
        merit = run.judge.merit(evaluate(run.rule, small, run.mixture), small)
        # A sketch was fitted to these very rows, which flatters it by up to a nat a parameter.
        optimism = 0.0 if run.rehearsed else p * max(1 / small.counts.sum() - 1 / n, 0)
        doubt = small.totals(run.mixture.density).doubt if self.criterion == "icl" else 0.0
        return criteria((merit - optimism) * n, doubt, p, n)[self.criterion] / (2 * n)


def _could_lead(run: Run, leader: Run, lag: float) -> bool:
    """The lead moves a step or two at a time, so much larger candidates can wait for it."""
    surplus = run.start.k - leader.start.k
    if run.rule.structure is not leader.rule.structure:
        return lag < _FAR_BEHIND
    return abs(surplus) <= 1 or (surplus <= 2 and lag < _FAR_BEHIND)
