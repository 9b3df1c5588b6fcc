"""What a step of EM costs, and what it can still gain. A fit's effort follows their ratio.

Work is counted and never timed, so that a fit is the same on any machine. Its unit is about one
multiplication in the compiled kernel.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskgmm._components.component import Cost
from daskgmm._model.model import Model
from daskgmm._summaries.sample import SOME_ROWS
from daskgmm._summaries.summary import DataSummary
from daskgmm._summaries.survey import SAMPLE_VALUES
from daskgmm._types import PIECE_VALUES, FloatArray

_CALL_WORK = 3e6  # what Python's overhead adds to each step
_SOFTMAX_WORK = 16  # for each row and cluster
_CHEAP_WORK = 5e8  # a few hundredths of a second, which a fit may spend on what rarely gains
AMPLE_WORK = 3e10  # about a second, which any stage on the driver may take
STAGE_PASSES = 3  # and on a large table, a stage may cost as much as this many passes
# A gain below this share of a fit's own sampling noise is negligible, since it helps no new row.
_NOISE_SHARE = 0.03
_MOST_SLICES = 8  # that an E-step on the driver is cut into, for threads to share


@dataclass(frozen=True)
class Effort:
    model: Model
    k: int
    share: float = 1.0  # of the cheap work, where many fits are made at once
    frugal: bool = False  # whether nothing is done merely because it is cheap

    @classmethod
    def of(cls, model: Model, k: int, summary: DataSummary) -> Effort:
        return cls(model, k, 1 / summary.n_alike)

    @cached_property
    def _cost(self) -> Cost:
        return self.model.cost(self.k)

    @property
    def row_work(self) -> int:
        return self._cost.row_work + _SOFTMAX_WORK * self.k

    def step_work(self, n_rows: int) -> float:
        """Of an E-step over this many rows, and an M-step, which costs as much as some rows do."""
        return _CALL_WORK + self.row_work * (n_rows + 8 * self._cost.rows_needed)

    def cheap_steps(self, n_rows: int) -> int:
        return 0 if self.frugal else int(self.share * _CHEAP_WORK / self.step_work(n_rows))

    def allowance(self, n_rows: int) -> float:
        """The most work that any one stage on the driver may take, in a fit of this many rows."""
        return max(AMPLE_WORK * self.share, STAGE_PASSES * self.step_work(n_rows))

    def steps_worth(self, n_passes: float, n_rows: int, sample_rows: int) -> int:
        """How many steps on a sample cost as much as some passes over all rows, or are cheap."""
        work = min(n_passes * self.share**0.5 * self.step_work(n_rows), self.allowance(n_rows))
        return max(int(work / self.step_work(sample_rows)), self.cheap_steps(sample_rows), 1)

    @property
    def judging_rows(self) -> int:
        """A cluster with fewer rows fits any of them so well that partitions cannot be compared.

        For a full covariance it is one row for every two parameters.
        """
        return self._cost.rows_needed**2 // 4

    @cached_property
    def batch_rows(self) -> int:
        """Enough rows to place every cluster, to relate many columns, and to repay a call."""
        needed = self.k * max(30 + 3 * self._cost.rows_needed, self.judging_rows)
        by_column = 4 * self.model.n_parameters(self.k) // self.model.d
        cheap = min(int(_CALL_WORK / self.row_work), SOME_ROWS)  # rows that cost less than the call
        return max(needed, by_column, 2 * len(self.model.encoding.coded), cheap)

    def slices(self, n_rows: int) -> int:
        """Into how many parts an E-step on the driver is worth cutting, for threads to share."""
        worth = self.row_work * n_rows / (2 * _CALL_WORK)
        return 1 if worth < 2 else 2 if worth < 4 * _MOST_SLICES or self.large else _MOST_SLICES

    @property
    def large(self) -> bool:
        """Whether memory forbids the copies of the statistics that extrapolation takes."""
        return self._cost.n_values > PIECE_VALUES

    @property
    def can_merge(self) -> bool:
        """Whether memory allows a table of the overlaps of twice as many clusters."""
        return (2 * self.k) ** 2 <= SAMPLE_VALUES and not self.large

    def noise(self, n_rows: float) -> float:
        """The log-likelihood per row that a fit of so many rows gains by chance: p / 2n."""
        return self._n_parameters / (2 * n_rows)

    def negligible(self, n_rows: float) -> float:
        """A gain in log-likelihood per row that is not worth more steps on so many rows."""
        return _NOISE_SHARE * self.noise(n_rows)

    def overfit(self, rows: FloatArray) -> FloatArray:
        """The log-likelihood that clusters of so few rows gain by chance, beyond `noise`.

        The curve follows the mean log determinant of a sample covariance. It peaks where a cluster
        has somewhat fewer rows than it needs.
        """
        x = rows / self._cost.rows_needed
        singular = 2 * x * (1 - x) * (1 + np.log1p(rows / 2)) + 2 * x**2 - 1
        excess = np.where(x < 1, singular, 1 / (3 * np.maximum(x, 1) - 2))
        return np.maximum(excess, 0) * self.noise(1) / self.k

    @cached_property
    def _n_parameters(self) -> int:
        return self.model.n_parameters(self.k)
