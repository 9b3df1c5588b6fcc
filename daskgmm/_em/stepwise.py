"""Stepwise EM on fresh batches, which grow to half of the sample.

Far from the optimum, a small batch shows the way as well as all rows do.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from daskgmm._em.e_step import EStep
from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._model.density import Density
from daskgmm._model.mixture import Mixture
from daskgmm._summaries.summary import DataSummary

BATCH_GROWTH = 1.1  # in each step; slower growth takes more steps, and ends slightly likelier


def stepwise(
    effort: Effort, summary: DataSummary, mixture: Mixture, n_rows: float, seed: int
) -> Mixture:
    """From a mixture that was fitted to `n_rows`. A smaller batch would undo what it has learnt.

    It works by maximum likelihood, whichever M-step the run follows later.
    """
    size = n_rows * BATCH_GROWTH
    m_step, rng = MStep(effort.model), np.random.default_rng((seed, 1))
    while size < len(summary.sample) / 2:  # larger batches overlap too much to be fresh
        batch = summary.batch(int(size), rng)
        new = EStep(_with_fair_weights(mixture, n_rows), rough=True).on(batch).statistics
        mixture = m_step.update(new, mixture)
        n_rows, size = size, size * BATCH_GROWTH
    return mixture


def _with_fair_weights(mixture: Mixture, n_rows: float) -> Density:
    """A cluster that was estimated from few rows scores new ones too low. This makes up for it.

    Otherwise a small cluster would lose rows in each step, be estimated worse still, and die.
    """
    density, model = mixture.density, mixture.model
    rows = np.maximum(mixture.weights * n_rows, model.rows_needed)
    handicaps = np.minimum(mixture.n_parameters / mixture.k / rows, model.d + 1)
    return replace(density, offsets=density.offsets + handicaps)
