"""A partition by a small mixture with one covariance, on the batch's principal axes.

k-means cuts across clusters that are all stretched alike, as correlated columns make them. Such a
mixture does not, and on a few axes it needs few rows, however many the columns.
"""

from __future__ import annotations

import numpy as np
from sklearn.utils.extmath import randomized_svd

from daskgmm._em.accelerate import plain_steps
from daskgmm._em.m_step import MStep
from daskgmm._em.merging import merge_down
from daskgmm._families.covariance import TIED
from daskgmm._families.floor import Ridge
from daskgmm._families.gaussian import Gaussian
from daskgmm._starts.kmeans import CELL_STEPS, kmeans, one_hot
from daskgmm._summaries.modes import mode_shares
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.scales import SCALE_ROWS
from daskgmm._types import FloatArray, IntArray

MOST_AXES = 24  # in more, cells would see little but noise
_POWER_STEPS = 2
_CLEAR_OF_NOISE = 1.2  # an axis' sd, in the noise's, beyond what few rows give it by chance
_LEAST_VARIANCE = 1e-6  # of a squared local scale: thinner directions are not stretched further
_SPARE_CELLS, _ROWS_A_CELL = 16, 4
_RIDGE = 1e-3


class PrincipalAxes:
    """Rows on the axes that stand out from the noise, each in the width of its modes."""

    def __init__(self, rows: Sample, steps: FloatArray) -> None:
        """The rows, and the steps between their columns' levels, are in local scales."""
        (n, d), shares = rows.values.shape, rows.weights / rows.weight
        centred = rows.values - shares @ rows.values
        weighted, n_iter = centred * np.sqrt(shares)[:, None], _POWER_STEPS * (d > MOST_AXES)
        _, sds, axes = randomized_svd(weighted, min(d, MOST_AXES), n_iter=n_iter, random_state=0)
        if d > MOST_AXES:
            noise = (np.vdot(weighted, weighted) - sds @ sds) / (d - len(sds))
            kept = max((sds**2 > noise * (_CLEAR_OF_NOISE + np.sqrt(d / n)) ** 2).sum(), 1)
            sds, axes = sds[:kept], axes[:kept]
        scores = centred @ axes.T
        # Like the floor, this resolves neither a flag nor a direction without variance.
        least = axes**2 @ steps**2 + _LEAST_VARIANCE
        variances = (sds * mode_shares(scores[:: n // SCALE_ROWS + 1])) ** 2 + least
        self.rows = Sample(scores / np.sqrt(variances), rows.weights, rows.counts)
        self.m_step = MStep(Gaussian(TIED, Ridge(_RIDGE + least / 4 / variances)))

    def partition(self, k: int, rng: np.random.Generator) -> IntArray:
        """Each row's component."""
        rows, m_step = self.rows, self.m_step
        n_cells = max(min(k + _SPARE_CELLS, len(rows) // _ROWS_A_CELL), k)
        labels = kmeans(rows.values, rows.weights, n_cells, rng, CELL_STEPS)
        cells = m_step.update_from(rows.values, one_hot(labels, n_cells, rows.weights))
        merged = merge_down(m_step, rows, cells, k, np.ones(rows.values.shape[1]))
        return plain_steps(m_step, rows, merged, 1).density.labels(rows.rows)
