"""Scores each row by the mixture of its own group."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskgmm._encoding.encoding import Encoding
from daskgmm._encoding.keys import GroupLabels
from daskgmm._groups.e_step import EStep, RowScores
from daskgmm._groups.mixtures import Mixtures
from daskgmm._groups.rows import GroupedRows
from daskgmm._types import Rows


@dataclass(frozen=True)
class GroupedDensity:
    """The methods take `KeyedRows`, and return the columns of an `Output`."""

    groups: GroupLabels
    mixtures: Mixtures  # of the G groups, and then that of all rows, for any other key
    e_step: EStep
    encoding: Encoding

    def sorted(self, rows: Any) -> GroupedRows:
        return GroupedRows.of(rows, self.groups.find(rows.keys), len(self.mixtures), self.encoding)

    def labels(self, keyed: Any) -> list[np.ndarray]:
        rows, scores = self._scored(keyed)
        return [rows.unsorted(scores.joint.argmax(axis=0))]

    def proba(self, keyed: Any) -> list[np.ndarray]:
        rows, scores = self._scored(keyed)
        return [rows.unsorted(scores.proba).T]

    def log_density(self, keyed: Any) -> list[np.ndarray]:
        rows, scores = self._scored(keyed)
        return [rows.unsorted(scores.log_density)]

    def everything(self, keyed: Any) -> list[np.ndarray]:
        rows, scores = self._scored(keyed)
        columns = scores.joint.argmax(axis=0), scores.proba, scores.log_density
        return [rows.unsorted(each).T for each in columns]

    def totals(self, keyed: Any) -> Rows:
        """Σ w log p(x) and Σ w, as one row."""
        rows, scores = self._scored(keyed)
        return Rows(np.array([[(rows.weights * scores.log_density).sum(), rows.weights.sum()]]))

    def _scored(self, keyed: Any) -> tuple[GroupedRows, RowScores]:
        rows = self.sorted(keyed)
        scores = self.e_step.scores(rows, self.mixtures)
        if self.encoding.log_scaled:
            jacobian = rows.log_jacobian(self.encoding)
            scores = replace(
                scores, joint=scores.joint + jacobian, log_density=scores.log_density + jacobian
            )
        return rows, scores
