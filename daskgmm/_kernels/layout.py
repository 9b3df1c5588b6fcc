"""How arrays are laid out in memory for the compiled kernels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from daskgmm._types import FloatArray, IntArray

PANEL = 4  # columns of a matrix whose products with a row are summed together, in registers
_PANEL_ROW = np.dtype((np.void, 8 * PANEL))
_CACHE_LINE = 64  # bytes


def aligned(shape: tuple[int, ...], dtype: Any = np.float64) -> Any:
    """An unset array that starts on a cache line."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)


def rows_at(values: FloatArray, rows: IntArray) -> FloatArray:
    """`values[rows]`. `take` is faster in C order, but in any other it first copies all rows."""
    return values.take(rows, 0) if values.flags.c_contiguous else values[rows]


def width_of(d: int) -> int:
    """d, rounded up to whole panels."""
    return d + -d % PANEL


def in_panels(matrices: FloatArray) -> FloatArray:
    """(k, d, d) matrices as (k, panels, d, PANEL), with zeros after the last column."""
    k, d, _ = matrices.shape
    panels = np.zeros((k, width_of(d) // PANEL, d, PANEL))
    whole, rest = divmod(d, PANEL)
    if whole:  # as one item, a panel's row is copied several times faster
        given, shape = np.ascontiguousarray(matrices, float), (k, whole, d)
        rows = np.ndarray(shape, _PANEL_ROW, given, 0, (8 * d * d, 8 * PANEL, 8 * d))
        np.ndarray(shape, _PANEL_ROW, panels, 0, panels.strides[:3])[:] = rows
    if rest:
        panels[:, whole, :, :rest] = matrices[:, :, d - rest :]
    return panels
