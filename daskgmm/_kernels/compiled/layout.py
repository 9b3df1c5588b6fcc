"""The kernels' arguments, in groups, and the memory behind them.

`width` is d, rounded up to whole panels, and `pitch` is d, rounded up to whole registers.
An output without rows is not wanted.
"""

from __future__ import annotations

import math
import threading
from typing import Annotated, NamedTuple, TypeAlias

import numpy as np
from numba import types
from numpy.typing import NDArray

from daskgmm._kernels.compiled.compiler import ANY_MATRIX, ANY_SINGLES, ANY_VECTOR, written
from daskgmm._kernels.compiled.vectors import LANES, WIDTH
from daskgmm._kernels.layout import aligned, width_of
from daskgmm._types import FloatArray, IntArray

Integer: TypeAlias = Annotated[int, types.intp]
Boolean: TypeAlias = Annotated[bool, types.boolean]
Floats1: TypeAlias = Annotated[FloatArray, written(1)]
Floats2: TypeAlias = Annotated[FloatArray, written(2)]
Floats3: TypeAlias = Annotated[FloatArray, written(3)]
Floats4: TypeAlias = Annotated[FloatArray, written(4)]
Integers1: TypeAlias = Annotated[IntArray, written(1, types.int64)]
Integers2: TypeAlias = Annotated[IntArray, written(2, types.int64)]
SingleArray: TypeAlias = NDArray[np.float32]
Float: TypeAlias = Annotated[float, types.float64]
Singles1: TypeAlias = Annotated[SingleArray, written(1, types.float32)]
Singles2: TypeAlias = Annotated[SingleArray, written(2, types.float32)]
Singles4: TypeAlias = Annotated[SingleArray, written(4, types.float32)]


# The rows come as float64 and as float32, of which one is empty, and then their weights.
ROWS = ANY_MATRIX, ANY_SINGLES, ANY_VECTOR

TILE = 256  # rows a tile, unless there are very many components
_MOST_PAIRS = 2**20  # of components and rows in a tile: short tiles save memory, and are slow
# Room for a vector that starts at the last row, and no power of two: those share cache sets.
OVERHANG = WIDTH + 8
_KEPT_BYTES = 2**23  # the most scratch memory that an idle thread holds on to
_KEPT_SHAPES = 64
_ALIGNED_FROM = 1024  # values, from which faster loads repay a slower allocation


class Components(NamedTuple):
    """The parameters of cⱼ - ½‖Uⱼᵀ(x - μⱼ)‖², padded with zeros."""

    constants: Floats1  # (k,)
    means: Floats2  # (k, pitch)
    panels: Floats4  # (k or 1, width / PANEL, d, PANEL): a dense U, PANEL columns at a time
    scales: Floats2  # (k, pitch): a diagonal U; (k, 1): an isotropic one
    origin: Integer  # the component with the largest constant; a shared U whitens about its mean
    white_means: Floats2  # (k, pitch): whitened by a shared U, plain for an isotropic one, or none
    centre: Floats1  # (d,) or longer: what was taken from the means, and must be from the rows


class Buffers(NamedTuple):
    """Matrices with a column for each row of a tile."""

    tile: Floats2  # (width, ·): the rows
    spare: Floats2  # (width, ·)
    copy: Floats2  # (width, ·): the rows that matter to one component
    per_row: Floats2  # (4, ·): see `softmax`
    joint: Floats2  # (k, ·): log joint densities, and then weighted responsibilities
    kept: Floats2  # (1, ·): the responsibilities of the rows in `copy`
    places: Integers1  # (·,): where those rows are in the tile


class Sums(NamedTuple):
    """What a sweep adds to."""

    totals: Floats1  # (2,): Σ w log p(x) and -Σ w log max r; empty if only labels are wanted
    weight: Floats1  # (k,)
    first: Floats2  # (k, pitch)
    second: Floats3  # (k or 1, width, width), or (1, k, pitch) for diagonals


class ByRow(NamedTuple):
    """What a sweep writes for each row."""

    log_density: Floats1  # (n,)
    labels: Integers1  # (n,)
    proba: Floats2  # (n, k)


class _Scratch(threading.local):
    """Each thread keeps its buffers, since fresh pages are slow to touch and views to make."""

    def __init__(self) -> None:
        self.memory = aligned((0,))
        self.views: dict[tuple[int, int, type], tuple[FloatArray, Buffers]] = {}

    def buffers(self, d: int, k: int, dtype: type = np.float64) -> Buffers:
        """Zeroed buffers, which are the caller's until its thread asks again."""
        key = width_of(d), k, dtype
        used, buffers = self.views.get(key) or self._carve(*key)
        used.fill(0.0)
        return buffers

    def _carve(self, width: int, k: int, dtype: type) -> tuple[FloatArray, Buffers]:
        ends = np.cumsum([width, width, width, 4, k, 1])
        rows = min(WIDTH * math.ceil(_MOST_PAIRS / k / WIDTH), TILE)
        size = ends[-1] * (rows + OVERHANG)
        memory = self.memory if len(self.memory) >= size else aligned((size,))
        used = memory[:size]
        table = used.reshape(-1, rows + OVERHANG).view(dtype)
        places = np.zeros(table.shape[1], np.int64)
        carved = used, Buffers._make([*np.split(table, ends[:-1]), places])
        if memory.nbytes <= _KEPT_BYTES:
            if memory is not self.memory or len(self.views) == _KEPT_SHAPES:
                self.memory, self.views = memory, {}
            self.views[width, k, dtype] = carved
        return carved


def pitch_of(n: int) -> int:
    return n + -n % LANES


def zero_rows(k: int, d: int) -> FloatArray:
    """(k, pitch) zeros."""
    shape = k, pitch_of(d)
    if k * d < _ALIGNED_FROM:
        return np.zeros(shape)
    zeros = aligned(shape)
    zeros.fill(0.0)
    return zeros


def singles(n_rows: int, n_columns: int) -> SingleArray:
    """Float32 zeros that start on a cache line."""
    zeros = aligned((n_rows, n_columns), np.float32)
    zeros.fill(0.0)
    return zeros


def padded_rows(matrix: FloatArray, d: int) -> FloatArray:
    """A (k, d) or (k, 1) matrix as (k, pitch), with zeros after the first d columns."""
    out = zero_rows(len(matrix), d)
    out[:, :d] = matrix
    return out


scratch = _Scratch()
