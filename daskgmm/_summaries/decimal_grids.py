"""The decimal grid that each column's values lie on, such as whole thousands or cents.

A table of grids is (3, d): a column's values are (origin + n · step) / scale for whole n. All three
are whole numbers, so that a point is the float that its decimals name. A step of 0 is no grid.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from daskgmm._encoding.encoding import Encoding
from daskgmm._summaries.columns import Columns
from daskgmm._summaries.sample import FEWEST_ROWS, SOME_ROWS
from daskgmm._types import LAST_DIGITS, FloatArray

_FLAG_VARIANCE = 0.55  # in squared steps: the most that a flag has, plus the prior's bound
_MOST_DECIMALS = 6


def find_grids(
    samples: Sequence[FloatArray], dtypes: Sequence[Any], encoding: Encoding
) -> FloatArray:
    """By feature, from samples of a model's rows. A float32 column need be no more exact."""
    stride = sum(map(len, samples)) // SOME_ROWS + 1
    values = encoding.decode(np.concatenate([own[::stride] for own in samples], dtype=float))
    first = values[np.isnan(values).argmin(axis=0), np.arange(values.shape[1])]
    values = np.where(np.isnan(values), first, values)
    singles = np.array([dtype.kind == "f" and dtype.itemsize == 4 for dtype in dtypes])
    grids = np.zeros((3, values.shape[1]))
    scales = 10.0 ** np.arange(_MOST_DECIMALS + 1)
    few = values[:FEWEST_ROWS, None]  # which already rule out most continuous columns
    left = np.flatnonzero(_are_whole(few, scales[:, None], singles).any(axis=0))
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
    largest = 2 / np.finfo(float).eps  # floats hold every whole number up to here
    numbers = np.rint(values * scale).clip(-largest, largest)
    nearest = numbers / scale
    gaps = np.where(single, nearest.astype(np.float32), nearest) - values
    return (abs(gaps) <= LAST_DIGITS * abs(values)).all(axis=0)


def find_flags(
    samples: Sequence[FloatArray], columns: Columns, grids: FloatArray, encoding: Encoding
) -> FloatArray:
    """(3, numeric features): the low, high and step of each flag, and zeros for other columns.

    A flag has two values, or is a count that varies no more than a flag can.
    """
    own, (scales, _, steps) = columns[: encoding.n_numeric], grids[:, encoding.numeric]
    low, high = (np.where(own.constant, 0.0, ends) for ends in (own.low, own.high))
    some = np.concatenate([each[:: len(each) // SOME_ROWS + 1, : len(low)] for each in samples])
    two_values = own.variance > (1 - 1e-9) * (own.mean - low) * (high - own.mean)
    two_values &= ~((low < some) & (some < high)).any(axis=0)
    steps = np.where(two_values, high - low, steps / scales.clip(min=1))
    is_flag = ~own.constant & (own.variance <= 1.001 * steps**2 / 4)
    is_flag[[encoding.number_column[feature] for feature in encoding.log_scaled]] = False
    return np.where(is_flag, [low, high, steps], 0.0)


def flags_that_hold(flags: FloatArray, mean: FloatArray, variance: FloatArray) -> FloatArray:
    """The columns that are still flags after a stream's later rows, by its mixture's moments."""
    low, high, step = flags
    within = abs(mean - (low + high) / 2) <= 1.001 * (high - low) / 2
    return np.where(within & (variance < _FLAG_VARIANCE * step**2), flags, 0.0)


def on_grid(values: FloatArray, grid: FloatArray) -> FloatArray:
    """One column's values, each moved to the nearest point."""
    scale, origin, step = grid
    if not step:
        return values
    return (origin + np.rint((values * scale - origin) / step) * step) / scale


def on_grid_above_zero(values: FloatArray, grid: FloatArray) -> FloatArray:
    """The same for a column in which 0 stays 0, and no other value becomes it."""
    scale, origin, step = grid
    return np.where(
        values > 0, np.maximum(on_grid(values, grid), (origin or step) / (scale or 1)), 0
    )
