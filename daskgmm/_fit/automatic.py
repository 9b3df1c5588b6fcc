"""`init_params="auto"`: try several partitions of a sample, then split and merge the best.

One k-means run misses clusters when they are many, unequal, tilted or on mixed scales. Many small
k-means cells rarely straddle two clusters, and merging them by likelihood follows any shape.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from daskgmm._fit.accelerate import Point, climb
from daskgmm._fit.collapse import Judge
from daskgmm._fit.kmeans import kmeans, one_hot
from daskgmm._fit.merging import apply_merges
from daskgmm._fit.rules import Rule
from daskgmm._fit.sketchpad import Sketchpad
from daskgmm._fit.start import Start
from daskgmm._model.covariance import DegenerateError
from daskgmm._model.density import Mixture
from daskgmm._model.moments import Moments
from daskgmm._model.sample import Sample
from daskgmm._types import FloatArray

MOST_MERGED = 200  # components; merging is quadratic in them, so more start from k-means alone
_CLEAR_GAIN = 5e-5  # nats a row; less may be the same optimum, reached another way


@dataclass(frozen=True)
class _Trial:
    mixture: Mixture
    merit: float


@dataclass(frozen=True)
class _Bench:
    """Runs and judges trials by maximum likelihood, whatever rule the fit follows later."""

    judge: Judge
    sample: Sample

    def run(self, start: Mixture, tol: float, max_steps: int) -> _Trial:
        try:
            point = climb(self.judge.rule, self.sample, start, tol, max_steps)
            return _Trial(point.mixture, self.judge.merit(point, self.sample))
        except DegenerateError:
            return _Trial(start, -np.inf)

    def mixture(self, values: FloatArray, resp: FloatArray) -> Mixture:
        rule = self.judge.rule
        return rule.update(Moments.of(rule.structure, values, resp * self.sample.weights))


@dataclass
class Automatic(Start):
    k: int
    repairs = True
    _rivals: list[Mixture] = field(default_factory=list)

    def sketch(self, rule: Rule, pad: Sketchpad) -> Mixture:
        plain = Rule(rule.structure, rule.floor)
        if self.k == 1:
            return pad.mixture(rule, np.ones((1, len(pad.small))))
        bench, trials, seen = _Bench(Judge(plain, pad.subject), pad.small), [], set()
        for resp in self._partitions(pad, rule.structure.dense):
            groups = frozenset(np.packbits(row > 0).tobytes() for row in resp)
            with suppress(DegenerateError):
                start = None if groups in seen else pad.mixture(plain, resp)
                trials.append(start and bench.run(start, 3e-4, 9))
            seen.add(groups)
        *unit_free, raw = trials or [None]
        ranked = sorted(filter(None, unit_free), key=lambda trial: -round(trial.merit, 7))
        if not ranked and not raw:
            raise DegenerateError
        distinct = ranked[:1] + [t for t in ranked if t.merit < ranked[0].merit - _CLEAR_GAIN]
        # scikit-learn's own start always stays in the running, so we are never behind it.
        best, *self._rivals = (t.mixture for t in filter(None, [*distinct[:2], raw]))
        return best

    def improve(self, rule: Rule, pad: Sketchpad, sample: Sample, mixture: Mixture) -> Mixture:
        if self.k == 1:
            return mixture
        judge = Judge(Rule(rule.structure, rule.floor), pad.subject)
        small = _Bench(judge, pad.focus(sample, mixture.density))
        best = self._split_and_merge(small, pad, small.run(mixture, 1e-5, 60))
        rivals = [small.run(rival, 1e-5, 60) for rival in self._rivals]
        self._rivals = []
        if small.sample is not sample:  # a close race needs more rows to call
            others = [t for t in rivals if abs(t.merit - best.merit) > _CLEAR_GAIN]
            close = [t for t in others if t.merit > best.merit - 0.03]
            if close:
                large = _Bench(judge, sample)
                best, *rivals = (large.run(t.mixture, 1e-4, 12) for t in [best, *close])
        for rival in rivals:
            if rival.merit > best.merit + _CLEAR_GAIN:
                best = rival
        # A spike on sampled rows would find none of their neighbours in a scan.
        return best.mixture if pad.subject.complete else judge.unspiked(best.mixture, sample)[0]

    def _partitions(self, pad: Sketchpad, dense: bool) -> Iterator[FloatArray]:
        """Candidates that no change of units affects, then k-means on the raw values."""
        attempts = 2 if len(pad.small) * pad.subject.d * self.k < 20_000 else 1
        for attempt in range(attempts):
            for view in ("scaled", "whitened")[: pad.subject.d]:
                if self.k <= MOST_MERGED:
                    merged = pad.merged_cells(view, self.k, dense, attempt)
                    yield from () if merged is None else (merged,)
            yield pad.kmeans("scaled", self.k, attempt)
        yield pad.kmeans("raw", self.k)

    def _split_and_merge(self, bench: _Bench, pad: Sketchpad, best: _Trial) -> _Trial:
        """Grow to 2k components and a few more, merge back down to k, and keep what gains."""
        if self.k > MOST_MERGED:
            return best
        sample, failures = bench.sample, 0
        for attempt in range(8):
            with suppress(DegenerateError):
                density = best.mixture.density
                values = density.impute(sample.rows)
                rng = pad.rng("grow", attempt)
                grown = _grow(sample, pad.scaled(values), best.mixture, attempt, rng)
                point = _settle(bench, values, grown)
                resp = sample.responsibilities(point.mixture.density)
                resp[resp < 1e-4] = 0.0
                dense = best.mixture.structure.dense
                resp = apply_merges(resp, pad.merges(sample, values, resp, dense, self.k))
                tried = bench.run(bench.mixture(values, resp), 1e-4, 12)
                if tried.merit > best.merit - 3e-3 and abs(tried.merit - best.merit) > _CLEAR_GAIN:
                    tried = bench.run(tried.mixture, 1e-5, 45)
                if tried.merit > best.merit + _CLEAR_GAIN:
                    best, failures = tried, -1
            if (failures := failures + 1) == 2:
                break
        return best


def _settle(bench: _Bench, values: FloatArray, resp: FloatArray) -> Point:
    return climb(bench.judge.rule, bench.sample, bench.mixture(values, resp), 1e-3, 6)


def _grow(
    sample: Sample, points: FloatArray, mixture: Mixture, attempt: int, rng: np.random.Generator
) -> FloatArray:
    """Responsibilities with each component halved, and new ones for the worst-scored rows."""
    resp = sample.responsibilities(mixture.density)
    resp[resp < 1e-4] = 0.0
    scores = mixture.density.unit_free_score(sample.rows)
    halves = []
    for shares in resp:
        rows = np.flatnonzero(shares)
        weights, side = shares[rows] * sample.weights[rows], np.zeros(len(sample), bool)
        if len(rows):
            side[rows] = _halve(points[rows], weights, attempt, rng)
        halves += [shares * side, shares * ~side]
    grown = np.array(halves)
    worst = np.argsort(scores, kind="stable")[: max(len(sample) // 50, 1)]
    n_new = min(4, len(worst))
    new = np.zeros((n_new, len(sample)))
    new[:, worst] = one_hot(kmeans(points[worst], sample.weights[worst], n_new, rng, 5), n_new)
    grown[:, worst] = 0.0
    grown = np.concatenate([grown, new])
    kept = grown.any(axis=1)
    kept[np.flatnonzero(~kept)[: max(len(resp) - kept.sum(), 0)]] = True
    return grown[kept]


def _halve(
    points: FloatArray, weights: FloatArray, attempt: int, rng: np.random.Generator
) -> np.ndarray:
    """Cut rows across their longest axis, or on odd attempts into a core and its tails."""
    centred = points - weights @ points / weights.sum()
    if attempt % 2:
        variances = weights @ centred**2 / weights.sum() + 1e-12
        return (centred**2) @ (1 / variances) > points.shape[1]
    axis = rng.standard_normal(points.shape[1])
    for _ in range(8 if attempt == 0 else 2):
        axis = (centred @ axis * weights) @ centred
        axis /= np.linalg.norm(axis) + 1e-300
    return centred @ axis > 0
