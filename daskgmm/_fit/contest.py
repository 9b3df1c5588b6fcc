"""A race between models of different sizes, judged by an information criterion."""

from __future__ import annotations

import math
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


@dataclass
class Contest(Race):
    criterion: str
    hopeless: set[Run] = field(default_factory=set)
    _spike_gains: dict[Run, float] = field(default_factory=dict)

    def n_parameters(self, run: Run) -> int:
        return count_parameters(run.rule.structure, *run.mixture.means.shape)

    def criteria(self, run: Run) -> dict[str, float]:
        n = self.subject.weight
        return criteria(run.scanned.objective * n, run.doubt * n, self.n_parameters(run), n)

    def rehearse(self) -> None:
        """Sketch every candidate, and rehearse those that are near the lead or next to it."""
        for run in self.runs:
            run.sketch()
        costs = {run: self._estimate(run) for run in self.runs if not run.failed}
        while costs:
            leader = min(costs, key=costs.__getitem__)
            waiting = [
                run
                for run, cost in costs.items()
                if not run.rehearsed
                and (cost < costs[leader] + _FAR_BEHIND or _beside(run, leader))
            ]
            if not waiting:
                break
            run = min(waiting, key=costs.__getitem__)
            run.lag = 0.0 if self._cheap else costs[run] - costs[leader]
            run.rehearse()
            costs[run] = math.inf if run.failed else self._estimate(run)
        for run in costs:
            if not run.rehearsed and (self._cheap or len(run.mixture.sizes) == 1):
                run.rehearse(thorough=False)

    @property
    def _cheap(self) -> bool:
        """Whether the rows are so few that every candidate may as well converge."""
        return self.subject.n_rows <= SMALL_ROWS

    def review(self) -> None:
        if self._cheap:
            return
        self._spike_gains = {run: gain for run, gain in self._spike_gains.items() if run.stopped}
        costs = {run: self._cost(run) for run in self.runs if not run.failed}
        for run, cost in costs.items():
            run.lag = cost - min(costs.values())
            clear = run.lag * self.subject.weight > 10 and run.lag > 10 * run.gain
            far = not run.rehearsed and run.lag > 0
            if not run.stopped and run.gain >= run.tol and (clear or far):
                run.settle()
                self.hopeless.add(run)

    def winner(self, k: int | None = None, structure: Structure | None = None) -> Run | None:
        """The best run of all, or of one candidate's restarts."""
        runs = [run for run in self.runs if not run.failed]
        if k is not None:
            runs = [r for r in runs if (len(r.mixture.sizes), r.rule.structure) == (k, structure)]
        return min(runs, key=self._cost, default=None)

    def _cost(self, run: Run) -> float:
        """The criterion in nats a row, without what spikes gain."""
        if run not in self._spike_gains:
            self._spike_gains[run] = run.spike_gain()
        return self.criteria(run)[self.criterion] / 2 / self.subject.weight + self._spike_gains[run]

    def _estimate(self, run: Run) -> float:
        """The cost that all rows will give, as the small sample predicts it."""
        small, n, p = run.pad.small, self.subject.weight, self.n_parameters(run)
        merit = run.judge.merit(evaluate(run.rule, small, run.mixture), small)
        optimism = p / 2 * max(1 / small.counts.sum() - 1 / n, 0)
        doubt = small.totals(run.mixture.density).doubt if self.criterion == "icl" else 0.0
        return criteria((merit - optimism) * n, doubt, p, n)[self.criterion] / (2 * n)


def _beside(run: Run, leader: Run) -> bool:
    gap = len(run.mixture.sizes) - len(leader.mixture.sizes)
    return run.rule.structure is leader.rule.structure and abs(gap) <= 1
