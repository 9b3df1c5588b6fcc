"""What each cluster says of each value, given the other values that its row has."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np

from daskgmm._kernels.layout import aligned
from daskgmm._kernels.levels import as_slots
from daskgmm._types import FloatArray, IntArray


@dataclass(frozen=True)
class CodedCells:
    """The categorical columns' part in a `Conditional`. A missing value has the last slot."""

    slots: IntArray  # (c, n)
    log_proba: FloatArray  # (k, slots + 1)

    @classmethod
    def of(cls, codes: FloatArray, log_proba: FloatArray) -> CodedCells:
        padded = np.concatenate([log_proba, np.zeros((len(log_proba), 1))], axis=1)
        return cls(as_slots(codes.T, log_proba.shape[1]), padded)

    def log_prob(self, i: int) -> FloatArray:
        """(k, n): of the values in one column."""
        return self.log_proba.take(self.slots[i], axis=1)

    @property
    def log_density(self) -> FloatArray:
        return reduce(np.add, map(self.log_prob, range(len(self.slots))))


@dataclass(frozen=True)
class Conditional:
    """Rows are on the last axis. Where that has length 1, its value holds for all rows."""

    cells: FloatArray  # (d, n): the numeric values, with NaN where one is missing
    log_density: FloatArray  # (k, n): of the values that a row has
    means: FloatArray  # (k, d, n or 1)
    sds: FloatArray  # (k, d, n or 1)
    coded: CodedCells | None = None
    # The same for the background, as one cluster whose log density includes its log weight. Its
    # numeric columns are uniform, and not normal.
    noise: Conditional | None = None

    def times(self, other: Conditional) -> Conditional:
        """That of two independent blocks of columns together."""
        log_density, coded = self.log_density + other.log_density, self.coded or other.coded
        if not len(other.cells):
            return Conditional(self.cells, log_density, self.means, self.sds, coded)
        k, n = log_density.shape
        means, sds = (
            np.concatenate([np.broadcast_to(each, (k, each.shape[1], n)) for each in pair], axis=1)
            for pair in ((self.means, other.means), (self.sds, other.sds))
        )
        return Conditional(np.vstack([self.cells, other.cells]), log_density, means, sds, coded)


def by_column(values: FloatArray) -> FloatArray:
    """(n, d) values as the cells of a `Conditional`."""
    cells = aligned(values.shape[::-1])
    np.copyto(cells, values.T)
    return cells
