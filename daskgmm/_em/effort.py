"""What a step of EM costs, and what it can still gain. Effort follows the ratio of the two.

Work is counted, never timed, so that a fit is the same on any machine. Its unit is about one
multiplication in the kernel.
"""

from __future__ import annotations

from dataclasses import dataclass

from daskgmm._families.family import Family
from daskgmm._families.mixture import count_parameters

_CALL_WORK = 3e6  # what Python adds to each step
_SOFTMAX_WORK = 16  # for each row and component
_CHEAP_WORK = 5e8  # a few hundredths of a second: too little for anyone to want it saved
_MOST_SLICES = 8
_LARGE_MODEL, _MOST_PAIRS = 2**21, 2**23  # floats
_BATCH_ROWS = 4096  # that even the smallest model needs no more of


@dataclass(frozen=True)
class Effort:
    family: Family
    k: int
    d: int

    @property
    def row_work(self) -> int:
        return self.family.n_values(self.k, self.d) + _SOFTMAX_WORK * self.k

    def step_work(self, n_rows: int) -> float:
        """Of an E-step over this many rows, and an M-step, which costs as some rows more do."""
        return _CALL_WORK + self.row_work * (n_rows + 8 * self.family.rows_needed(self.d))

    def cheap_steps(self, n_rows: int) -> int:
        return int(_CHEAP_WORK / self.step_work(n_rows))

    def steps_worth(self, n_passes: float, n_rows: int, sample_rows: int) -> int:
        """How many steps on a sample cost as much as some passes over all rows, or are cheap."""
        steps = int(n_passes * self.step_work(n_rows) / self.step_work(sample_rows))
        return max(steps, self.cheap_steps(sample_rows))

    @property
    def batch_rows(self) -> int:
        """Enough rows to place every component, and to be worth a call."""
        needed = self.k * (30 + 3 * self.family.rows_needed(self.d))
        return max(needed, min(int(_CALL_WORK / self.row_work), _BATCH_ROWS))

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
