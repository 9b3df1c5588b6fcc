"""Plain steps of EM on a sample."""

from __future__ import annotations

from typing import NamedTuple

from daskgmm._em.e_step import EStep
from daskgmm._em.m_step import MStep
from daskgmm._model.mixture import Mixture
from daskgmm._model.values import ModelStatistics
from daskgmm._summaries.sample import Sample


class Iterate(NamedTuple):
    """A mixture after its E-step."""

    mixture: Mixture
    statistics: ModelStatistics
    objective: float  # per row
    entropy: float = 0.0  # per row: -log of its highest probability, which ICL adds to BIC


def evaluate(m_step: MStep, sample: Sample, mixture: Mixture, rough: bool = False) -> Iterate:
    totals = EStep(m_step.density(mixture), rough=rough).on(sample)
    objective = (totals.log_likelihood + m_step.penalty(mixture)) / sample.weight
    return Iterate(mixture, totals.statistics, objective, totals.entropy / sample.weight)


def plain_steps(m_step: MStep, batch: Sample, mixture: Mixture, n_steps: int) -> Mixture:
    """A few steps of EM in low precision, which let a mixture adapt to the batch."""
    for _ in range(n_steps):
        mixture = m_step.update(evaluate(m_step, batch, mixture, rough=True).statistics, mixture)
    return mixture
