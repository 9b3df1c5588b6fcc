# mypy: disable-error-code="attr-defined"
"""Moves that take a mixture out of a local optimum, on a small sample."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from daskgmm._em.accelerate import squarem
from daskgmm._em.collapse import STRAY, CollapseCheck
from daskgmm._families.family import DegenerateError
from daskgmm._families.mixture import Mixture
from daskgmm._starts.kmeans import kmeans, one_hot
from daskgmm._starts.merging import apply_merges
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.sample import Sample
from daskgmm._types import BoolArray, FloatArray

MOST_MERGED = 200  # components; merging is quadratic in them, so more start from k-means alone
CLEAR_GAIN = 5e-5  # nats a row; less may be the same optimum, reached another way


@dataclass(frozen=True)
class Trial:
    mixture: Mixture
    merit: float


@dataclass(frozen=True)
class Trials:
    """Runs and judges trials by maximum likelihood, whatever m_step the fit follows later."""

    judge: CollapseCheck
    pad: Partitioner
    sample: Sample

    def run(self, start: Mixture, tol: float, max_steps: int) -> Trial:
        try:
            point = squarem(self.judge.m_step, self.sample, start, tol, max_steps)
            return Trial(point.mixture, self.judge.merit(point, self.sample))
        except DegenerateError:
            return Trial(start, -np.inf)

    def mixture(self, values: FloatArray, resp: FloatArray) -> Mixture:
        return self.judge.m_step.update_from(values, resp * self.sample.weights)

    def responsibilities(self, mixture: Mixture) -> FloatArray:
        resp = mixture.density.responsibilities(self.sample.rows)
        return resp * (resp >= 1e-4)  # zeros spare work


def rearrange(bench: Trials, best: Trial) -> Trial:
    """Grow to 2k components and a few more, merge back down to k, and keep what gains."""
    sample, pad, failures = bench.sample, bench.pad, 0
    k, structure = len(best.mixture.sizes), best.mixture.family.model
    for attempt in range(8 if k <= MOST_MERGED else 0):
        failures += 1
        with suppress(DegenerateError):
            values = best.mixture.density.impute(sample.rows)
            grown = _grow(bench, pad.scaled(values), best.mixture, attempt)
            settled = squarem(bench.judge.m_step, sample, bench.mixture(values, grown), 1e-3, 6)
            resp = bench.responsibilities(settled.mixture)
            pairs = pad.merges(sample, values, resp, structure.dense, k, structure.shared)
            tried = bench.run(bench.mixture(values, apply_merges(resp, pairs)), 1e-4, 12)
            if tried.merit > best.merit - 3e-3 and abs(tried.merit - best.merit) > CLEAR_GAIN:
                tried = bench.run(tried.mixture, 1e-5, 45)
            if tried.merit > best.merit + CLEAR_GAIN:
                best, failures = tried, 0
        if failures == 2 + structure.shared:
            break
    return best


def house_strays(small: Trials, large: Trials, mixture: Mixture) -> Mixture | None:
    """Merge the closest two components, and give the freed one to the rows that none explains.

    A rare group gains less than the small sample's noise, so only the large one can judge this.
    """
    density, sample, pad = mixture.density, large.sample, small.pad
    scores = density.unit_free_score(sample.rows)
    excess = np.quantile(scores, 0.001, weights=sample.weights, method="inverted_cdf") - scores
    if excess.max() < STRAY or len(mixture.sizes) > MOST_MERGED:
        return None
    strays, excess = sample[excess > STRAY], excess[excess > STRAY]
    stray_values = density.impute(strays.rows)
    points = pad.scaled(stray_values)
    # Of several groups, take the rows near the one that loses most.
    heart = points[(excess * strays.weights).argmax()]
    near = ((points - heart) ** 2).mean(axis=1) <= 9
    values, resp = density.impute(small.sample.rows), small.responsibilities(mixture)
    pairs = pad.merges(small.sample, values, resp, mixture.family.model.dense, len(resp) - 1)
    kept = density.unit_free_score(small.sample.rows) > scores.min() + excess.max() - STRAY
    old = apply_merges(resp, pairs) * small.sample.weights * kept
    resp = block_diag(old, strays.weights * near)
    housed = small.judge.m_step.update_from(np.r_[values, stray_values], resp)
    return small.judge.unspiked(housed, sample)


def respawn(bench: Trials, start: Trial) -> Trial:
    """Converge. If a component collapses on the way, try it as half of another instead."""
    best = bench.run(start.mixture, 1e-8, 300)
    spikes = bench.judge.spikes(best.mixture, bench.sample)
    if not spikes.any() or spikes.all():
        return best
    values = best.mixture.density.impute(bench.sample.rows)
    kept = best.mixture.density.only(~spikes).responsibilities(bench.sample.rows)
    points = bench.pad.scaled(values)
    for attempt in range(6):
        resp, rng = list(kept), bench.pad.rng("respawn", attempt)
        for _ in range(spikes.sum()):
            sizes = np.array(resp) @ bench.sample.weights
            whole = resp.pop(rng.choice(len(resp), p=sizes / sizes.sum()))
            side = _halve(points, whole * bench.sample.weights, attempt, rng)
            share = side if attempt < 5 else 0.5  # equal twins cannot collapse
            resp += [whole * share, whole * (1 - share)]
        with suppress(DegenerateError):
            tried = bench.run(bench.mixture(values, np.array(resp)), 1e-8, 300)
            if tried.merit > best.merit:
                best = tried
            if not bench.judge.spikes(best.mixture, bench.sample).any():
                break
    return best


def _grow(bench: Trials, points: FloatArray, mixture: Mixture, attempt: int) -> FloatArray:
    """Responsibilities with each component halved, and new ones for the worst-scored rows."""
    sample, rng, halves = bench.sample, bench.pad.rng("grow", attempt), []
    for shares in bench.responsibilities(mixture):
        rows, side = np.flatnonzero(shares), np.zeros(len(sample), bool)
        if len(rows):
            side[rows] = _halve(points[rows], shares[rows] * sample.weights[rows], attempt, rng)
        halves += [shares * side, shares * ~side]
    scores = mixture.density.unit_free_score(sample.rows)
    worst = np.argsort(scores, kind="stable")[: max(len(sample) // 50, 1)]
    n_new = min(4, len(worst))
    grown = np.concatenate([halves, np.zeros((n_new, len(sample)))])
    grown[:, worst] = 0.0
    cells = kmeans(points[worst], sample.weights[worst], n_new, rng, 5)
    grown[-n_new:, worst] = one_hot(cells, n_new)
    if (filled := grown.any(axis=1)).sum() < len(mixture.sizes):
        raise DegenerateError
    return grown[filled]


def _halve(
    points: FloatArray, weights: FloatArray, attempt: int, rng: np.random.Generator
) -> BoolArray:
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
