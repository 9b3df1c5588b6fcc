"""Why a row is odd: what its own group expects of each value, given the row's other values.

With P the precision of the columns that a row has and g = P(x - μ), a value that is present has the
variance 1/Pᵢᵢ and the mean xᵢ - gᵢ/Pᵢᵢ given the others, and a missing one has the mean (μ + Σg)ᵢ.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from daskgmm._groups.mixtures import as_matrices, diagonals
from daskgmm._groups.model import GroupModels
from daskgmm._groups.rows import stable_order
from daskgmm._kernels.conditionals import surprises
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
        k, d = self.models.mixtures.k, self.models.mixtures.d
        table = np.empty((d, 2, len(rows)))
        for some in chunks(len(rows), k, d * d):
            table[:, :, some] = self._of_numbers(rows[some])
        huge = (table[:, SURPRISE] > _HUGE_SURPRISE).any(axis=0)
        table[:, :, huge] = self._group_by_group(rows[huge])
        return table

    def _of_numbers(self, keyed: Any) -> FloatArray:
        density = self.models.density
        rows, mixtures = density.sorted(keyed), density.mixtures
        cells = rows.numbers if rows.absent is None else np.where(rows.absent, np.nan, rows.numbers)
        means, sds = np.empty((2, mixtures.k, mixtures.d, len(rows)))
        for runs, _, own in density.e_step.runs(rows, mixtures):
            at, lengths = slice(runs.starts[0], runs.stops[-1]), runs.stops - runs.starts
            values = rows.numbers[:, at].T[:, None]
            centred = values - own.means.repeat(lengths, axis=0)
            pulls = np.einsum("nkab,nkb->nka", own.precisions.repeat(lengths, axis=0), centred)
            absent = False if own.absent is None else own.absent[:, None]
            # A missing value's variance is not needed.
            variances = 1 / np.where(absent, 1.0, diagonals(own.precisions)).repeat(lengths, axis=0)
            expected = values - pulls * variances
            if own.absent is not None:
                whole = own.whole
                matrices = whole.covariances if whole.dense else as_matrices(whole.covariances)
                filled = np.einsum("nkab,nkb->nka", matrices.repeat(lengths, axis=0), pulls)
                filled += whole.means.repeat(lengths, axis=0)
                expected = np.where(np.isnan(cells[:, at]).T[:, None], filled, expected)
            means[:, :, at] = expected.transpose(1, 2, 0)
            sds[:, :, at] = np.sqrt(variances).transpose(1, 2, 0)
        table = np.empty((mixtures.d, 2, len(rows)))
        surprises(cells, density.e_step.scores(rows, mixtures).joint, means, sds, table)
        return rows.unsorted(table)

    def _group_by_group(self, rows: Any) -> FloatArray:
        groups = self.models.groups.find(rows.keys)
        table, order = np.empty((len(self.encoding.names), 2, len(rows))), stable_order(groups)
        for first, stop in pairwise(np.flatnonzero(np.diff(groups[order], prepend=-1, append=-1))):
            own = order[first:stop]
            density = self.models.mixture(groups[own[0]]).density
            table[:, :, own] = Explainer(self.encoding, [density], self.light).table(rows[own])
        return table
