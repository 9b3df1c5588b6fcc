"""`reg_covar="auto"`: a variance floor that follows each column's unit and resolution.

    Σ ← Σ + 1e-9 diag(Σ) + 1e-12 diag(s²),   then clamped to Σ ⪰ diag(step²/4)

The first term keeps collinear columns invertible. The second keeps a component of equal rows
finite; s is a local scale, which far clusters and sentinel values do not inflate. The clamp keeps
components off the single levels of columns on a grid, such as counts, flags and ratings.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from daskgmm._families.covariance import DIAGONAL, FULL, CovarianceModel
from daskgmm._families.moments import Moments
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.scales import Scales
from daskgmm._summaries.summary import DataSummary
from daskgmm._summaries.survey import Columns
from daskgmm._types import BoolArray, FloatArray

OWN_SHARE = 1e-9
SCALE_SHARE = 1e-12
CONSTANT_VARIANCE = 1e-6  # of a constant column, in every component


@dataclass(frozen=True)
class Floor:
    """What keeps covariances of one type from collapsing."""

    share: float  # of a variance, added to itself
    added: FloatArray  # (d,)
    least: FloatArray | None  # one covariance, which none may be narrower than
    collapsed: FloatArray  # (d,): a variance this small is the floor's doing, not the data's
    constant: BoolArray  # (d,)

    @classmethod
    def of(
        cls, model: CovarianceModel, summary: DataSummary, k: int, reg_covar: float | str
    ) -> Floor:
        """The variance floor for k components of these rows."""
        if not isinstance(reg_covar, str):
            return Floor.fixed(reg_covar, summary.columns.constant)
        floor = Floor.automatic(model, k, summary.sample, summary.columns, summary.scales)
        added, least = floor.added + summary.added_variance, summary.least_variance
        if least is None:
            return replace(floor, added=added)
        # A lent variance is in the column's unit, which a constant column's fixed one is not.
        added = np.where(floor.constant & (least > 0), OWN_SHARE * least, added)
        lent = model.restrict(least) + (0 if floor.least is None else floor.least)
        collapsed = np.minimum(floor.collapsed, 2 * added)
        return replace(floor, added=added, least=lent, collapsed=collapsed)

    @classmethod
    def fixed(cls, reg_covar: float, constant: BoolArray) -> Floor:
        """scikit-learn's."""
        added = np.full(len(constant), float(reg_covar))
        return cls(0.0, added, None, 2 * added, constant)

    @classmethod
    def automatic(
        cls, model: CovarianceModel, k: int, sample: Sample, columns: Columns, scales: Scales
    ) -> Floor:
        added = np.where(columns.constant, CONSTANT_VARIANCE, SCALE_SHARE * scales.local**2)
        if model.restrict(added).size < len(added):  # one variance serves all columns
            added = np.where(columns.constant & ~columns.constant.all(), 0.0, added)
        # With no more rows than columns most directions are empty, and rounding would fill them.
        share = 100 * OWN_SHARE if model.dense and len(sample) <= len(added) else OWN_SHARE
        floor = cls(share, added, None, 2 * added, columns.constant)
        grid = np.minimum(scales.step**2 / 4, columns.variance)
        # One component cannot pick a level, and k distinct rows are point masses indeed.
        if k == 1 or len(sample) <= k or not grid.any():
            return floor
        least = _within_covariance(grid, sample, columns) if model.dense else grid
        fine = scales.step < scales.local / 20  # to sit on one level of many is a collapse
        collapsed = floor.collapsed + 1.001 * grid * fine
        return replace(floor, least=model.restrict(least), collapsed=collapsed)

    def widen(self, model: CovarianceModel, covariances: FloatArray) -> FloatArray:
        return model.widen(covariances, self.share, self.added)

    def clamp(self, model: CovarianceModel, covariances: FloatArray) -> FloatArray:
        return covariances if self.least is None else model.clamp(covariances, self.least)

    def thawed(self, moments: Moments) -> Floor:
        """For a stream: give a column that was constant until now a floor in its own unit."""
        spread = (FULL if moments.model.dense else DIAGONAL).diagonal(moments.second)
        variance = spread.sum(axis=0) / moments.weight.sum()
        moved = self.constant & (variance > 0)
        added = np.where(moved, SCALE_SHARE * variance, self.added)
        return replace(self, added=added, constant=self.constant & ~moved)


def _within_covariance(grid: FloatArray, sample: Sample, columns: Columns) -> FloatArray:
    """diag(grid), cut back in directions where all rows together vary less, as a total does."""
    on = np.flatnonzero(grid)
    unit = np.sqrt(grid[on])
    centred = np.nan_to_num(sample.values[:, on] - columns.mean[on]) / unit
    centred = centred.clip(-1e4, 1e4) if abs(centred).max() > 1e7 else centred  # sentinels
    scatter = centred.T @ (centred * sample.weights[:, None]) / sample.weight
    seen = np.sqrt(np.maximum(columns.weight[on] / columns.weight.max(), 1e-12))
    spreads, axes = np.linalg.eigh(scatter / np.outer(seen, seen))
    least = np.zeros((len(grid), len(grid)))
    least[np.ix_(on, on)] = (axes * spreads.clip(0, 1)) @ axes.T * np.outer(unit, unit)
    return least
