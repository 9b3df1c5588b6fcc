"""What components say of each cell, given the other cells that its row has."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskgmm._families.box import Box
from daskgmm._kernels.layout import aligned
from daskgmm._types import FloatArray


@dataclass(frozen=True)
class Uniform:
    """A background's part in a `Conditional`."""

    box: Box
    log_joint: FloatArray  # (n,): with its weight, as it has no offset


@dataclass(frozen=True)
class Conditional:
    """Rows come last. A last axis of length 1 holds for all rows."""

    cells: FloatArray  # (d, n), with NaN for a hole
    log_density: FloatArray  # (k, n): of the cells that a row has
    means: FloatArray  # (k, d, n or 1)
    sds: FloatArray  # (k, d, n or 1)
    noise: Uniform | None = None


def by_column(values: FloatArray) -> FloatArray:
    """(n, d) values as the cells of a `Conditional`."""
    cells = aligned(values.shape[::-1])
    np.copyto(cells, values.T)
    return cells
