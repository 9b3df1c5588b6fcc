"""A partition by a small mixture with one covariance, on the batch's principal axes.

k-means cuts across clusters that are all stretched alike, as correlated columns make them. Such a
mixture does not, and on a few axes it needs few rows, however many the columns.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from daskgmm._components.prior import CONSTANT_VARIANCE, Prior
from daskgmm._em.iterate import plain_steps
from daskgmm._em.m_step import MStep
from daskgmm._em.merging import merge_down
from daskgmm._model.model import Model
from daskgmm._model.registry import ModelType
from daskgmm._starts.kmeans import SPARE_CELLS, kmeans, membership
from daskgmm._summaries.level_axes import MOST_AXES, POWER_STEPS
from daskgmm._summaries.modes import mode_shares
from daskgmm._summaries.sample import SOME_ROWS, Sample
from daskgmm._types import PIECE_VALUES, FloatArray, IntArray


class PrincipalAxes:
    """The rows on the axes that stand out from noise, each scaled to the width of its modes."""

    def __init__(self, rows: Sample, steps: FloatArray) -> None:
        """The rows are in their columns' scales, as are the `steps` between their levels."""
        n = len(rows)
        scores, sds, axes = _clear_axes(rows.values, rows.weights / rows.weight)
        # As in the prior, neither a flag nor a direction without variance may look like clusters.
        least = axes**2 @ steps**2 + CONSTANT_VARIANCE
        variances = (sds * mode_shares(scores[:: n // SOME_ROWS + 1])) ** 2 + least
        self.rows = Sample(scores / np.sqrt(variances), rows.weights, rows.counts)
        tied, prior = ModelType("tied").component(len(sds)), Prior(least / 4 / variances)
        self.model = Model((tied,), prior=prior)

    def partition(self, k: int, small: bool | None, rng: np.random.Generator) -> IntArray:
        """Each row's component."""
        rows, m_step = self.rows, MStep(replace(self.model, small=small))
        n_cells = max(min(k + SPARE_CELLS, len(rows) // (2 * m_step.model.rows_needed)), k)
        labels = kmeans(rows.values, rows.weights, n_cells, rng)
        cells = m_step.update_from(
            rows.values, membership(labels, n_cells, rows.weights, rows.values.shape[1])
        )
        merged = merge_down(m_step, rows, cells, k)
        return plain_steps(m_step, rows, merged, 1).density.labels(rows.rows)


def _clear_axes(
    values: FloatArray, shares: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The rows' (n, m) scores, their sds, and the (m, d) axes. It makes no copy of all values."""
    (n, d), mean = values.shape, shares @ values

    def parts() -> Iterator[tuple[FloatArray, FloatArray]]:
        for first in range(0, n, size := PIECE_VALUES // d + 1):
            at = slice(first, first + size)
            yield values[at] - mean, shares[at, None]

    if d <= MOST_AXES:
        basis = np.eye(d)
    else:
        basis = np.random.default_rng(0).standard_normal((d, MOST_AXES))
        for _ in range(POWER_STEPS):
            basis = np.linalg.qr(sum(x.T @ (x @ basis * w) for x, w in parts()))[0]
    scores = np.vstack([x @ basis for x, _ in parts()])
    _, sds, turn = np.linalg.svd(np.linalg.qr(scores * np.sqrt(shares)[:, None], "r"), False)
    kept = len(sds)
    if d > MOST_AXES:
        noise = (sum(np.vdot(x * w, x) for x, w in parts()) - sds @ sds) / (d - kept)
        # Noise alone gives no axis more than this (Marchenko and Pastur, 1967).
        kept = max((sds**2 > noise * (1 + np.sqrt(d / n)) ** 2).sum(), 1)
    return scores @ turn[:kept].T, sds[:kept], turn[:kept] @ basis.T
