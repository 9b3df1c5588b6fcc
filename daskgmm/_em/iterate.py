"""One step of EM on a sample, for one mixture or for several that share each NumPy call.

A step on a small table costs little more than Python's overhead. So the clusters of several
mixtures are laid end to end along one batch axis. Each component already treats all of its clusters
at once, and only the softmax is taken for each mixture apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from daskgmm._em.e_step import EStep
from daskgmm._em.m_step import MStep, sizes_of
from daskgmm._kernels.softmax import softmax
from daskgmm._model.density import Density
from daskgmm._model.mixture import Mixture, log
from daskgmm._model.model import Model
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


def can_share_steps(m_step: MStep, sample: Sample) -> bool:
    """Whether the work is small, and the M-step treats each cluster by itself."""
    model, rows = m_step.model, sample.rows
    plain = not (model.background or model.rare or rows.has_missing) and rows.offsets is None
    separable = m_step.is_separable and all(each.is_separable for each in model.components)
    return bool(model.small) and plain and separable


def step_together(
    model: Model, sample: Sample, statistics: ModelStatistics, ks: Sequence[int]
) -> list[Iterate]:
    """The M-step and the next E-step of mixtures of these sizes, from their joined statistics."""
    members = [slice(*ends) for ends in pairwise(accumulate(ks, initial=0))]
    sizes, parameters = sizes_of(statistics), model.maximize(statistics, None, members)
    density, rows = Density(model, log(sizes / sample.weight), parameters), sample.rows
    resp, weights = density.log_joint(rows), sample.weights
    scored = [softmax(resp[own], weights)[:2] for own in members]
    totals = np.array(scored) @ weights + [weights @ density.log_jacobian(rows), 0]
    statistics = density.statistics_given(rows, resp)
    return [
        Iterate(Mixture(model, sizes[own], parameters[own]), statistics[own], *per_row)
        for own, per_row in zip(members, (totals / sample.weight).tolist(), strict=True)
    ]
