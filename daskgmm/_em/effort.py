"""What a step of EM costs, and what it can still gain. Effort follows the ratio of the two.

Work is counted, never timed, so that a fit is the same on any machine. Its unit is about one
multiplication in the kernel.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskgmm._families.family import Family
from daskgmm._families.mixture import count_parameters
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FloatArray

_CALL_WORK = 3e6  # what Python adds to each step
_SOFTMAX_WORK = 16  # for each row and component
_CHEAP_WORK = 5e8  # a few hundredths of a second: too little for anyone to want it saved
_TINY_STEPS = 120  # that are cheap on a tiny table
_MOST_SLICES = 8
_LARGE_MODEL, _MOST_PAIRS = 2**19, 2**23  # floats
_AMPLE_WORK = 3e10  # about a second: a stage that costs more must be worth a few passes
_STAGE_PASSES = 3
_SLIGHT_NOISE = 8.0  # nats: charging a small cluster for less would lose real ones
_CHEAP_FITS = 4  # classes or columns that may each have all that is cheap
_ROWS_A_PARAMETER = 4  # of one column: only a covariance that all components share needs more
_BATCH_ROWS = 4096  # that even the smallest model needs no more of


@dataclass(frozen=True)
class Effort:
    family: Family
    k: int
    d: int
    share: float = 1.0  # of what is cheap, where many fits are made at once
    frugal: bool = False  # whether nothing is done merely because it is cheap

    @classmethod
    def of(cls, family: Family, k: int, summary: DataSummary) -> Effort:
        return cls(family, k, summary.d, min(_CHEAP_FITS / summary.n_alike, 1.0))

    @property
    def row_work(self) -> int:
        return self.family.row_work(self.k, self.d) + _SOFTMAX_WORK * self.k

    def step_work(self, n_rows: int) -> float:
        """Of an E-step over this many rows, and an M-step, which costs as some rows more do."""
        return _CALL_WORK + self.row_work * (n_rows + 8 * self.family.rows_needed(self.d))

    def cheap_steps(self, n_rows: int) -> int:
        return 0 if self.frugal else int(self.share * _CHEAP_WORK / self.step_work(n_rows))

    def is_tiny(self, n_rows: int) -> bool:
        """Whether a step costs little more than its call, so that the best optimum is in reach."""
        return self.cheap_steps(n_rows) >= _TINY_STEPS

    def allowance(self, n_rows: int) -> float:
        """The most work that any one stage on the driver may take, in a fit of this many rows."""
        return max(_AMPLE_WORK * self.share, _STAGE_PASSES * self.step_work(n_rows))

    def steps_worth(self, n_passes: float, n_rows: int, sample_rows: int) -> int:
        """How many steps on a sample cost as much as some passes over all rows, or are cheap."""
        work = min(n_passes * self.share**0.5 * self.step_work(n_rows), self.allowance(n_rows))
        return max(int(work / self.step_work(sample_rows)), self.cheap_steps(sample_rows), 1)

    @property
    def judging_rows(self) -> int:
        """With fewer, a wide component errs by more on a new row than clusters may differ.

        For a full covariance it is a row for every two parameters.
        """
        return self.family.rows_needed(self.d) ** 2 // 4

    @property
    def batch_rows(self) -> int:
        """Enough rows to place every component, and to be worth a call."""
        needed = self.k * max(30 + 3 * self.family.rows_needed(self.d), self.judging_rows)
        shared = _ROWS_A_PARAMETER * self.family.n_parameters(self.k, self.d) // max(self.d, 1)
        return max(needed, shared, min(int(_CALL_WORK / self.row_work), _BATCH_ROWS))

    def slices(self, n_rows: int) -> int:
        """Into how many parts an E-step on the driver is worth cutting, for threads to share."""
        worth = self.row_work * n_rows / (2 * _CALL_WORK)
        return 1 if worth < 2 else 2 if worth < 32 or self.large else _MOST_SLICES

    @property
    def large(self) -> bool:
        """Whether memory forbids the copies of the statistics that extrapolation takes."""
        return self.family.n_values(self.k, self.d) > _LARGE_MODEL

    @property
    def can_merge(self) -> bool:
        """Whether memory allows a table of the overlaps of twice as many components."""
        return (2 * self.k) ** 2 <= _MOST_PAIRS and not self.large

    def noise(self, n_rows: float) -> float:
        """The nats a row that a fit of this many rows gains by chance, and loses on new ones."""
        return count_parameters(self.family, self.k, self.d) / (2 * n_rows)

    def excess_noise(self, rows: FloatArray) -> FloatArray:
        """The nats that components with these few rows gain by chance, beyond what any one does.

        That follows the mean log determinant of a sample covariance. It peaks where a component
        has somewhat fewer rows than it needs.
        """
        x = rows / self.family.rows_needed(self.d)
        singular = 2 * x * (1 - x) * (1 + np.log1p(rows / 2)) + 2 * x**2 - 1
        excess = np.where(x < 1, singular, 1 / (3 * np.maximum(x, 1) - 2))
        return np.maximum(excess * self.noise(1) / self.k - _SLIGHT_NOISE, 0)
