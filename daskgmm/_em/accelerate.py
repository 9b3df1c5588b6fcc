"""`accelerate=True`: do EM's many slow steps on the sample, and few on all rows.

In memory, `squarem` extrapolates along EM's path (SQUAREM). Between scans,
`control_variate_step` climbs with the sample as a control variate. After a scan at θ₀ it takes

    statistics_all(θ) ≈ statistics_all(θ₀) + trust × (statistics_sample(θ) - statistics_sample(θ₀))

which is exact at θ₀, so its fixed point is the optimum for all rows. Trust 0 is a plain EM step.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from daskgmm._components.statistics import DegenerateError
from daskgmm._em.e_step import EStep
from daskgmm._em.m_step import MStep
from daskgmm._model.mixture import Mixture
from daskgmm._model.values import ModelStatistics
from daskgmm._summaries.sample import Sample


@dataclass(frozen=True)
class Iterate:
    """A mixture after its E-step."""

    mixture: Mixture
    statistics: ModelStatistics
    objective: float  # per row


def evaluate(m_step: MStep, sample: Sample, mixture: Mixture, rough: bool = False) -> Iterate:
    totals = EStep(m_step.density(mixture), rough=rough).on(sample)
    objective = (totals.log_likelihood + m_step.penalty(mixture)) / sample.weight
    return Iterate(mixture, totals.statistics, objective)


def squarem(
    m_step: MStep, sample: Sample, start: Mixture, tol: float, max_steps: int, rough: bool = False
) -> Iterate:
    """EM on the sample, until three steps together gain less than `tol` a row."""
    first = evaluate(m_step, sample, start, rough)
    return _extrapolate(
        m_step, lambda mixture: evaluate(m_step, sample, mixture, rough), first, tol, max_steps
    )


def plain_steps(m_step: MStep, batch: Sample, mixture: Mixture, n_steps: int) -> Mixture:
    """A few steps of EM in low precision, which let a new mixture adapt to the batch."""
    for _ in range(n_steps):
        mixture = m_step.update(evaluate(m_step, batch, mixture, rough=True).statistics, mixture)
    return mixture


def control_variate_step(
    m_step: MStep, sample: Sample, scanned: Iterate, trust: float, tol: float, max_steps: int
) -> Iterate:
    """The optimum for all rows as the sample predicts it, with its predicted objective."""
    correction = (
        scanned.statistics - EStep(m_step.density(scanned.mixture)).on(sample).statistics * trust
    )

    def surrogate(mixture: Mixture) -> tuple[ModelStatistics, float]:
        density = m_step.density(mixture)
        totals = EStep(density).on(sample)
        value = trust * totals.log_likelihood + density.expected_log_joint(correction)
        return totals.statistics * trust + correction, (
            value + m_step.penalty(mixture)
        ) / sample.weight

    offset = scanned.objective - surrogate(scanned.mixture)[1]

    def corrected(mixture: Mixture) -> Iterate:
        statistics, value = surrogate(mixture)
        return Iterate(mixture, statistics, value + offset)

    return _extrapolate(m_step, corrected, scanned, tol, max_steps, relative_tol=1e-3)


def _extrapolate(
    m_step: MStep,
    e_step: Callable[[Mixture], Iterate],
    point: Iterate,
    tol: float,
    max_steps: int,
    relative_tol: float = 0.0,
) -> Iterate:
    """From the statistics m₀, m₁, m₂ of two EM steps, try m₀ + 2a r + a² v, and keep a gain.

    Here r = m₁ - m₀, v = m₂ - 2m₁ + m₀ and a = ‖r‖/‖v‖ (Varadhan and Roland, 2008).
    """
    initial, longest = point.objective, 4.0
    for _ in range(0, max_steps, 3):
        second = e_step(m_step.update(point.statistics, point.mixture))
        if abs(second.objective - point.objective) < tol / 100:
            return second
        best = third = e_step(m_step.update(second.statistics, second.mixture))
        if abs(third.objective - second.objective) < tol / 100:
            return third
        m0, m1 = point.statistics, second.statistics
        r, v = m1 - m0, third.statistics + m0 - m1 * 2
        length = min(_norm(r, third.mixture) / max(_norm(v, third.mixture), 1e-300), longest)
        while length > 1:
            try:
                tried = e_step(m_step.update(m0 + r * (2 * length) + v * length**2, third.mixture))
                if not tried.objective >= third.objective:  # one more step may undo an overshoot
                    tried = e_step(m_step.update(tried.statistics, tried.mixture))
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


def _norm(change: ModelStatistics, mixture: Mixture) -> float:
    """The size of a change in statistics, in each component's own units."""
    squares = change.squared_size(mixture.parameters)
    return float(np.sqrt((squares / (mixture.sizes + 1e-6 * mixture.sizes.sum())).sum()))
