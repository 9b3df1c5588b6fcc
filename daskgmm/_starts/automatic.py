# mypy: disable-error-code="attr-defined"
"""`init_params="auto"`: try several partitions of a sample, then rearrange the best.

One k-means run misses clusters when they are many, unequal, tilted or on mixed scales. Many small
k-means cells rarely straddle two clusters, and merging them by likelihood follows any shape.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from daskgmm._em.collapse import CollapseCheck
from daskgmm._em.m_step import MStep
from daskgmm._em.spec import Start
from daskgmm._families.family import DegenerateError
from daskgmm._families.mixture import Mixture
from daskgmm._starts.kmeans import kmeans, one_hot
from daskgmm._starts.moves import (
    CLEAR_GAIN,
    MOST_MERGED,
    Trial,
    Trials,
    house_strays,
    rearrange,
    respawn,
)
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.sample import Sample
from daskgmm._types import FloatArray

_CLOSE = 0.03  # nats a row: the small sample's noise could make up such a gap


@dataclass
class Automatic(Start):
    k: int
    partitioner: Partitioner
    repairs = True
    _rivals: list[Mixture] = field(default_factory=list)

    def initialize(self, m_step: MStep) -> Mixture:
        pad = self.partitioner
        if self.k == 1:
            return pad.mixture(m_step, np.ones((1, len(pad.small))))
        bench = Trials(CollapseCheck(MStep(m_step.family), pad.summary), pad, pad.small)
        trials, seen = [], set()
        for resp in self._partitions(pad, m_step.family.model.dense):
            groups = frozenset(np.packbits(row > 0).tobytes() for row in resp)
            if groups not in seen:
                seen.add(groups)
                with suppress(DegenerateError):
                    trials.append(bench.run(bench.mixture(pad.values, resp), 3e-4, 9))
        trials.sort(key=lambda trial: -round(trial.merit, 7))
        others = [trial for trial in trials if trial.merit < trials[0].merit - CLEAR_GAIN]
        if not trials:
            raise DegenerateError
        self._rivals = [trial.mixture for trial in others[:1]]
        return trials[0].mixture

    def improve(self, m_step: MStep, sample: Sample, mixture: Mixture) -> Mixture:
        pad = self.partitioner
        if self.k == 1:
            return mixture
        judge = CollapseCheck(MStep(m_step.family), pad.summary)
        bench = Trials(judge, pad, pad.focus(sample, mixture.density))
        trials = [bench.run(each, 1e-5, 60) for each in [mixture, *self._rivals]]
        self._rivals = []
        finalists = [rearrange(bench, _best(trials))]
        # scikit-learn's start depends on units, so it comes last, and wins only by a clear gain.
        # With one covariance for all, the optima are as many as k-means' own, so try it more often.
        values, weights = mixture.density.impute(bench.sample.rows), bench.sample.weights
        raw = []
        for attempt in range(6 if m_step.family.model.shared else 1):
            labels = kmeans(pad.raw(values), weights, self.k, pad.rng("raw", attempt), 30)
            with suppress(DegenerateError):
                raw.append(bench.run(bench.mixture(values, one_hot(labels, self.k)), 1e-5, 45))
        trials += sorted(raw, key=lambda trial: -trial.merit)[:2]
        for trial in trials:
            new = all(abs(trial.merit - each.merit) > CLEAR_GAIN for each in finalists)
            if new and trial.merit > finalists[0].merit - _CLOSE:
                finalists.append(trial)
        if bench.sample is sample:
            return respawn(bench, _best(finalists)).mixture
        large, best = Trials(judge, pad, sample), finalists[0].mixture
        if len(finalists) > 1:  # a close race needs more rows to call
            best = _best([large.run(trial.mixture, 1e-4, 12) for trial in finalists]).mixture
        for _ in range(self.k - 1):
            housed = None
            with suppress(DegenerateError):
                housed = house_strays(bench, large, best)
            if housed is None:
                break
            before, after = large.run(best, 1e-5, 12), large.run(housed, 1e-5, 12)
            best = _best([before, after]).mixture
            if best is not after.mixture:
                break
        # A spike on a sampled row would find none of its neighbours among more rows.
        return judge.unspiked(best, sample)

    def _partitions(self, pad: Partitioner, dense: bool) -> Iterator[FloatArray]:
        """Candidates that no change of units affects."""
        attempts = 2 if len(pad.small) * pad.summary.d * self.k < 20_000 else 1
        for attempt in range(attempts):
            for view in ("scaled", "whitened")[: pad.summary.d]:
                if self.k <= MOST_MERGED:
                    merged = pad.merged_cells(view, self.k, dense, attempt)
                    yield from () if merged is None else (merged,)
            yield pad.kmeans("scaled", self.k, attempt)


def _best(trials: list[Trial]) -> Trial:
    """The first, unless a later one is clearly better."""
    best = trials[0]
    for trial in trials[1:]:
        best = trial if trial.merit > best.merit + CLEAR_GAIN else best
    return best
