"""Why a row is odd: what its own group expects of each value, given the row's other values.

With P the precision of the columns that a row has and g = P(x - μ), a value that is present has the
variance 1/Pᵢᵢ and the mean xᵢ - gᵢ/Pᵢᵢ given the others, and a missing one has the mean (μ + Σg)ᵢ.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from daskgmm._groups.e_step import Marginals
from daskgmm._groups.mixtures import diagonals
from daskgmm._groups.model import GroupModels
from daskgmm._groups.rows import GroupedRows, stable_order
from daskgmm._kernels.conditionals import surprises
from daskgmm._kernels.grouped import regress_runs
from daskgmm._kernels.vectors import WIDTH
from daskgmm._questions.chunks import chunks
from daskgmm._questions.explaining import SURPRISE, Explainer
from daskgmm._types import FloatArray

# A surprise above this may have rounded away what the row's other values say.
_HUGE_SURPRISE = 1e5


@dataclass(frozen=True, kw_only=True)
class GroupedExplainer(Explainer):
    """For `KeyedRows`. What is not plain is left to the ordinary explainer of each group."""

    models: GroupModels

    def table(self, rows: Any) -> FloatArray:
        if not self.encoding.is_plain or np.any(self.light):
            return self._group_by_group(rows)
        density, k, d = self.models.density, self.models.mixtures.k, self.models.mixtures.d
        ordered, table = density.sorted(rows), np.empty((d, 2, len(rows)))
        joint = density.e_step.scores(ordered, density.mixtures).joint
        for some in chunks(len(rows), k, d):
            self._fill(ordered[some], joint[:, some], table[:, :, some])
        table = ordered.unsorted(table)
        if (huge := (table[:, SURPRISE] > _HUGE_SURPRISE).any(axis=0)).any():
            table[:, :, huge] = self._group_by_group(rows[huge])
        return table

    def _fill(self, rows: GroupedRows, joint: FloatArray, table: FloatArray) -> None:
        density, n = self.models.density, len(rows)
        padded = np.hstack([rows.numbers, np.zeros((len(rows.numbers), WIDTH))])
        means, sds = np.empty((len(joint), *padded.shape)), []
        for runs, _, own in density.e_step.runs(rows, density.mixtures):
            slopes, variances = _regressions(own)
            regress_runs(runs._replace(numbers=padded), own.means, slopes, own.whole.means, means)
            sds.append(np.sqrt(variances).transpose(1, 2, 0).repeat(runs.stops - runs.starts, 2))
        cells = rows.numbers if rows.absent is None else np.where(rows.absent, np.nan, rows.numbers)
        surprises(cells, joint, means[:, :, :n], np.concatenate(sds, axis=2), table)

    def _group_by_group(self, rows: Any) -> FloatArray:
        groups = self.models.groups.find(rows.keys)
        table, order = np.empty((len(self.encoding.names), 2, len(rows))), stable_order(groups)
        for first, stop in pairwise(np.flatnonzero(np.diff(groups[order], prepend=-1, append=-1))):
            own = order[first:stop]
            density = self.models.mixture(groups[own[0]]).density
            table[:, :, own] = Explainer(self.encoding, [density], self.light).table(rows[own])
        return table


def _regressions(own: Marginals) -> tuple[FloatArray, FloatArray]:
    """Each column's (R, k, d, d) slopes on the others, and its variance, or 1 if it is missing."""
    absent = np.zeros((1, 1, 1), bool) if own.absent is None else own.absent[:, None]
    variances = 1 / np.where(absent, 1.0, diagonals(own.precisions))
    slopes = own.precisions * (np.eye(own.whole.d) - 1) * variances[..., None]
    if own.absent is not None:
        slopes = np.where(absent[..., None], own.regression()[0], slopes)
    return slopes, variances
