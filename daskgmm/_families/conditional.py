"""What components say of each cell, given the other cells that its row has."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np

from daskgmm._families.box import Box
from daskgmm._kernels.layout import aligned
from daskgmm._kernels.levels import as_slots
from daskgmm._types import FloatArray, IntArray


@dataclass(frozen=True)
class Uniform:
    """A background's part in a `Conditional`."""

    box: Box
    log_joint: FloatArray  # (n,): with its weight, as it has no offset


@dataclass(frozen=True)
class CodedCells:
    """The categorical columns' part in a `Conditional`. A hole has the last slot."""

    slots: IntArray  # (c, n)
    log_proba: FloatArray  # (k, slots + 1)
    lifts: FloatArray  # (slots + 1,): see `Categorical.lifts`

    @classmethod
    def of(cls, codes: FloatArray, log_proba: FloatArray, lifts: FloatArray) -> CodedCells:
        slots = as_slots(codes.T, hole=log_proba.shape[1])
        return cls(slots, np.pad(log_proba, ((0, 0), (0, 1))), lifts)

    def log_prob(self, i: int) -> FloatArray:
        """(k, n): of one column's cells."""
        return self.log_proba[:, self.slots[i]]

    @property
    def log_density(self) -> FloatArray:
        return reduce(np.add, map(self.log_prob, range(len(self.slots))))


@dataclass(frozen=True)
class Conditional:
    """Rows come last. A last axis of length 1 holds for all rows."""

    cells: FloatArray  # (d, n): the numeric ones, with NaN for a hole
    log_density: FloatArray  # (k, n): of the cells that a row has
    means: FloatArray  # (k, d, n or 1)
    sds: FloatArray  # (k, d, n or 1)
    noise: Uniform | None = None
    coded: CodedCells | None = None


def by_column(values: FloatArray) -> FloatArray:
    """(n, d) values as the cells of a `Conditional`."""
    cells = aligned(values.shape[::-1])
    np.copyto(cells, values.T)
    return cells
