"""`accelerate=True`: do EM's many slow steps on the sample, and few on all rows.

In memory, `climb` extrapolates along EM's path (SQUAREM). Between scans, `leap` climbs with the
sample as a control variate. After a scan at θ₀ it takes

    moments_all(θ) ≈ moments_all(θ₀) + trust × (moments_sample(θ) - moments_sample(θ₀))

which is exact at θ₀, so its fixed point is the optimum for all rows. Trust 0 is a plain EM step.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from daskgmm._fit.rules import Rule
from daskgmm._model.covariance import DegenerateError
from daskgmm._model.density import Mixture
from daskgmm._model.moments import Moments
from daskgmm._model.sample import Sample


@dataclass(frozen=True)
class Point:
    """A mixture after its E-step."""

    mixture: Mixture
    moments: Moments
    objective: float  # per row


def evaluate(rule: Rule, sample: Sample, mixture: Mixture) -> Point:
    totals = sample.totals(rule.density(mixture))
    objective = (totals.log_likelihood + rule.penalty(mixture)) / sample.weight
    return Point(mixture, totals.moments, objective)


def climb(rule: Rule, sample: Sample, start: Mixture, tol: float, max_steps: int) -> Point:
    """EM on the sample, until three steps together gain less than `tol` a row."""
    first = evaluate(rule, sample, start)
    return _squarem(rule, lambda mixture: evaluate(rule, sample, mixture), first, tol, max_steps)


def leap(
    rule: Rule, sample: Sample, scanned: Point, trust: float, tol: float, max_steps: int
) -> Point:
    """The optimum for all rows as the sample predicts it, with its predicted objective."""
    correction = scanned.moments - sample.totals(rule.density(scanned.mixture)).moments * trust

    def surrogate(mixture: Mixture) -> tuple[Moments, float]:
        density = rule.density(mixture)
        totals = sample.totals(density)
        value = trust * totals.log_likelihood + density.expected_log_joint(correction)
        return totals.moments * trust + correction, (value + rule.penalty(mixture)) / sample.weight

    offset = scanned.objective - surrogate(scanned.mixture)[1]

    def corrected(mixture: Mixture) -> Point:
        moments, value = surrogate(mixture)
        return Point(mixture, moments, value + offset)

    return _squarem(rule, corrected, scanned, tol, max_steps, relative_tol=1e-3)


def _squarem(
    rule: Rule,
    e_step: Callable[[Mixture], Point],
    point: Point,
    tol: float,
    max_steps: int,
    relative_tol: float = 0.0,
) -> Point:
    """From moments m₀, m₁, m₂ of two EM steps, try m₀ + 2a r + a² v, and keep it if it is better.

    Here r = m₁ - m₀, v = m₂ - 2m₁ + m₀ and a = ‖r‖/‖v‖ (Varadhan and Roland, 2008).
    """
    initial, longest = point.objective, 4.0
    for _ in range(0, max_steps, 3):
        second = e_step(rule.update(point.moments))
        if abs(second.objective - point.objective) < tol / 100:
            return second
        best = third = e_step(rule.update(second.moments))
        m0, m1 = (each.moments.about(third.moments.centre) for each in (point, second))
        r, v = m1 - m0, third.moments + m0 - m1 * 2
        length = min(_norm(r, third.mixture) / max(_norm(v, third.mixture), 1e-300), longest)
        while length > 1:
            try:
                tried = e_step(rule.update(m0 + r * (2 * length) + v * length**2))
                if not tried.objective >= third.objective:  # a step may mend what it overshot
                    tried = e_step(rule.update(tried.moments))
            except DegenerateError:
                length /= 2
                continue
            if tried.objective >= third.objective:
                best, longest = tried, max(longest, 4 * length)
            else:
                longest = max(length / 4, 2.0)
            break
        gain, point = best.objective - point.objective, best
        if abs(gain) < max(tol, relative_tol * (point.objective - initial)):
            break
    return point


def _norm(change: Moments, mixture: Mixture) -> float:
    """The size of a change in moments, in each component's own units."""
    variances = mixture.variances
    squares = change.weight**2 + (change.first**2 / variances).sum(axis=1)
    if not change.structure.shared:
        squares += ((change.structure.diagonal(change.second) / variances) ** 2).sum(axis=1) / 2
    return float(np.sqrt((squares / (mixture.sizes + 1e-6 * mixture.sizes.sum())).sum()))
