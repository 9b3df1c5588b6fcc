"""The decimal grid that each column's values lie on, such as whole thousands or cents.

A table of grids is (3, d): a column's values are (origin + n · step) / scale for whole n. All three
are whole numbers, so that a point is the float that its decimals name. A step of 0 is no grid.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from daskgmm._types import FloatArray

_ROWS = 2048  # that are looked at: more would find rarer values off the grid, and slow small fits
_FEW = 8  # rows that rule most continuous columns out
_MOST_DECIMALS = 6
_EXACT = 2.0**53


def find_grids(samples: Sequence[FloatArray], dtypes: Sequence[Any]) -> FloatArray:
    """From samples of the rows. A float32 column needs to be no more exact than that."""
    stride = sum(map(len, samples)) // _ROWS + 1
    values = np.concatenate([sample[::stride] for sample in samples], dtype=float)
    first = values[np.isnan(values).argmin(axis=0), np.arange(values.shape[1])]
    values = np.where(np.isnan(values), first, values)
    singles = np.array([dtype.kind == "f" and dtype.itemsize == 4 for dtype in dtypes])
    grids = np.zeros((3, values.shape[1]))
    scales = 10.0 ** np.arange(_MOST_DECIMALS + 1)
    left = np.flatnonzero(_are_whole(values[:_FEW, None], scales[:, None], singles).any(axis=0))
    for scale in scales:
        if not len(left):
            break
        whole = _are_whole(values[:, left], scale, singles[left])
        found, left = left[whole], left[~whole]
        numbers = np.rint(values[:, found] * scale).astype(np.int64)
        steps = np.gcd.reduce(numbers - numbers[0], axis=0).clip(min=1)
        grids[0, found], grids[1, found], grids[2, found] = scale, numbers[0] % steps, steps
    return grids


def _are_whole(values: FloatArray, scale: float | np.ndarray, single: np.ndarray) -> np.ndarray:
    numbers = np.rint(values * scale).clip(-_EXACT, _EXACT)
    nearest = numbers / scale
    return (np.where(single, nearest.astype(np.float32), nearest) == values).all(axis=0)


def on_grid(values: FloatArray, grid: FloatArray) -> FloatArray:
    """One column's values, each moved to the nearest point."""
    scale, origin, step = grid
    if not step:
        return values
    return (origin + np.rint((values * scale - origin) / step) * step) / scale
