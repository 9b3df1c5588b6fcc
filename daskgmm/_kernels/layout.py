"""How arrays are laid out in memory for the compiled kernels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from daskgmm._types import FloatArray

PANEL = 4  # columns of a matrix whose products with a row are summed together, in registers
_PANEL_ROW = np.dtype((np.void, 8 * PANEL))
_CACHE_LINE = 64  # bytes


def aligned(shape: tuple[int, ...], dtype: Any = np.float64) -> Any:
    """An unset array that starts on a cache line."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)


def width_of(d: int) -> int:
    """d, rounded up to whole panels."""
    return d + -d % PANEL


def in_panels(matrices: FloatArray) -> FloatArray:
    """(k, d, d) matrices as (k, panels, d, PANEL), with zeros after the last column."""
    k, d, _ = matrices.shape
    panels = np.zeros((k, width_of(d) // PANEL, d, PANEL))
    whole, rest = divmod(d, PANEL)
    by_row = panels.transpose(0, 2, 1, 3)
    if whole:  # as one item, a panel's row is copied several times faster
        given = np.ascontiguousarray(matrices, float)[:, :, : d - rest]
        by_row[:, :, :whole].view(_PANEL_ROW)[..., 0] = given.view(_PANEL_ROW)
    if rest:
        by_row[:, :, whole, :rest] = matrices[:, :, d - rest :]
    return panels
