"""What all families of normal components share: a mean, and a floor under their variances."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import chdtri

from daskgmm._families.covariance import CovarianceModel
from daskgmm._families.family import Density, Family, Parameters
from daskgmm._families.floor import Floor, Ridge
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import BoolArray, FloatArray, Rows


@dataclass(frozen=True)
class Normal(Family):
    """A fit needs a floor; a fitted model scores without.

    The parameters are a dataclass with `means`, `variances` and `log_peaks`.
    """

    model: CovarianceModel  # of what the floor holds up
    floor: Ridge | None = None

    def means(self, parameters: Parameters) -> FloatArray:
        return parameters.means

    def variances(self, parameters: Parameters) -> FloatArray:
        return parameters.variances

    def moved_to(self, parameters: Parameters, means: FloatArray) -> Parameters:
        return replace(parameters, means=means)

    def regularized(self, summary: DataSummary, k: int, reg_covar: float | str) -> Self:
        if isinstance(reg_covar, str):
            return replace(self, floor=Floor.of(self.model, summary, k))
        return self.resumed(None, reg_covar, summary.d)

    def blurred(self, summary: DataSummary, share: float) -> Self:
        assert self.floor is not None
        added = self.floor.added + share * summary.scales.bulk_variance(summary.columns)
        if not self.model.isotropic:
            added[added == 0] = 1.0  # a constant column without a floor, which has no unit
        return replace(self, floor=replace(self.floor, added=added))

    def observing(self, weights: FloatArray) -> Self:
        """For an M-step in which amounts are above 0 in rows of this (k, d) weight."""
        if not isinstance(self.floor, Floor):
            return self
        return replace(self, floor=replace(self.floor, observed=weights))

    def floor_fields(self) -> dict[str, Any] | None:
        return self.floor.to_fields() if isinstance(self.floor, Floor) else None

    def resumed(self, fields: Mapping[str, Any] | None, reg_covar: float | str, d: int) -> Self:
        if not isinstance(reg_covar, str):
            return replace(self, floor=Ridge(np.full(d, float(reg_covar))))
        floor = Ridge(np.zeros(d)) if fields is None else Floor.from_fields(fields, d)
        return replace(self, floor=floor)

    def lowest_ordinary_score(self, density: Density, share: float) -> float:
        peaks = (density.offsets + density.parameters.log_peaks)[density.offsets > -np.inf]
        d = density.parameters.means.shape[1]
        return float(peaks.min() - (chdtri(d, share) / 2 if d else 0))

    def _collapses(
        self, parameters: Parameters, flat: BoolArray, rows: FloatArray, summary: DataSummary
    ) -> list[str]:
        """`defects`, given the (k, d) columns that have no variance of their own."""
        assert self.floor is not None
        limits = np.broadcast_to(self.floor.collapsed(parameters.variances), parameters.means.shape)
        flat = np.broadcast_to(flat, limits.shape) & ~summary.columns.constant
        needed, notes = self.rows_needed(int((~summary.columns.constant).sum())), []
        for j in np.flatnonzero(flat.any(axis=1) | (rows < needed - 0.5)):
            if rows[j] < needed - 0.5:
                notes.append(
                    f"component {j} holds only {rows[j]:.0f} row(s), too few for a "
                    f"{self.name} covariance of {summary.d} column(s)"
                )
                continue
            i = int(flat[j].argmax())
            level = parameters.variances[j, i] <= 2 * limits[j, i]
            column = summary.drawn.values[:, i]
            nearest = column[
                np.nan_to_num(abs(column - parameters.means[j, i]), nan=np.inf).argmin()
            ]
            nearest = np.exp(nearest) if i in summary.logged else nearest
            value = f"= {nearest:.10g}" if level else "follows from other columns"
            notes.append(
                f"component {j} is a point mass of {rows[j]:,.0f} rows, in which column "
                f"{summary.names[i]!r} {value}"
            )
        return notes


def log_prob_one_by_one(family: Family, parameters: Parameters, rows: Rows) -> FloatArray:
    """`Family.log_prob`, for a family whose density needs none."""
    k = len(family.means(parameters))
    density = family.density(np.zeros(k), parameters)
    return np.column_stack([density.only(one).log_density(rows) for one in np.arange(k)[:, None]])
