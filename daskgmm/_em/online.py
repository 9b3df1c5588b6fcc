"""Online EM: one step for each batch of a stream."""

from __future__ import annotations

import math
from dataclasses import replace

from daskgmm._em.accelerate import Iterate
from daskgmm._em.e_step import EStep
from daskgmm._em.m_step import MStep
from daskgmm._em.run import SINGULAR
from daskgmm._engine.table import Table
from daskgmm._families.family import DegenerateError
from daskgmm._families.gaussian import Gaussian
from daskgmm._families.mixture import Mixture
from daskgmm._summaries.queries import Questions, Selection
from daskgmm._types import FloatArray


def online_update(
    table: Table, mixture: Mixture, seen: float, scatter: FloatArray | None, forgetting: float
) -> Iterate | None:
    """The M-step on (1 - forgetting) × all earlier statistics + the batch's, if it has rows."""
    answers = table.scan(Questions([(Selection(), EStep(mixture.density))]))
    if not answers:
        return None
    family, batch = mixture.family, answers[0].statistics
    assert isinstance(family, Gaussian) and family.floor is not None
    weight = batch.weight.sum()
    # A model from scikit-learn has lost its row count, so it weighs as much as this batch.
    sizes = mixture.weights * (weight if math.isnan(seen) else seen)
    memory = family.remembered(mixture.parameters, sizes, scatter)
    m_step = MStep(replace(family, floor=family.floor.thawed(batch)))
    try:
        memory = (batch + memory * (1 - forgetting)).centred()
        return Iterate(m_step.update(memory), memory, answers[0].log_likelihood / weight)
    except DegenerateError:
        raise ValueError(SINGULAR) from None
