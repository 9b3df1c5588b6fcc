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

from daskgmm._kernels.compiled.compiler import written
from daskgmm._kernels.compiled.vectors import LANES, WIDTH
from daskgmm._kernels.layout import aligned, width_of
from daskgmm._types import FloatArray, IntArray

Integer: TypeAlias = Annotated[int, types.intp]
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

TILE = 256  # rows a tile, unless there are very many components
_MOST_PAIRS = 2**20  # of components and rows in a tile: short tiles save memory, and are slow
# Room for a vector that starts at the last row, and no power of two: those share cache sets.
OVERHANG = WIDTH + 8
_KEPT_BYTES = 2**23  # the most scratch memory that an idle thread holds on to
_KEPT_SHAPES = 64


class Components(NamedTuple):
    """The parameters of cⱼ - ½‖Uⱼᵀ(x - μⱼ)‖², padded with zeros."""

    form: Integer
    constants: Floats1  # (k,)
    means: Floats2  # (k, pitch)
    panels: Floats4  # (k or 1, width / PANEL, d, PANEL): a dense U, PANEL columns at a time
    scales: Floats2  # (k, pitch): a diagonal U; (k, 1): an isotropic one
    origin: Integer  # the component with the largest constant; a shared U whitens about its mean
    white_means: Floats2  # (k, pitch): the means, whitened by a shared U
    centre: Floats1  # (d,) or longer: what was taken from the means, and must be from the rows


class Buffers(NamedTuple):
    """Matrices with a column for each row of a tile."""

    tile: Floats2  # (width, ·): the rows
    spare: Floats2  # (width, ·)
    copy: Floats2  # (width, ·): the rows as one component needs them
    per_row: Floats2  # (3, ·): see `softmax`
    joint: Floats2  # (k, ·): log joint densities, and then weighted responsibilities
    log_volumes: Floats2  # (k, ·): see `holes`


class Sums(NamedTuple):
    """What a sweep adds to."""

    totals: Floats1  # (2,): Σ w log p(x) and -Σ w log max r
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
        self.views: dict[tuple[int, int, bool, type], tuple[FloatArray, Buffers]] = {}

    def buffers(self, d: int, k: int, holes: bool = False, dtype: type = np.float64) -> Buffers:
        """Zeroed buffers, which are the caller's until its thread asks again."""
        key = width_of(d), k, holes, dtype
        used, buffers = self.views.get(key) or self._carve(*key)
        used.fill(0.0)
        return buffers

    def _carve(self, width: int, k: int, holes: bool, dtype: type) -> tuple[FloatArray, Buffers]:
        ends = np.cumsum([width, width, width, 3, k, k if holes else 0])
        rows = min(WIDTH * math.ceil(_MOST_PAIRS / k / WIDTH), TILE)
        size = ends[-1] * (rows + OVERHANG)
        memory = self.memory if len(self.memory) >= size else aligned((size,))
        used = memory[:size]
        carved = used, Buffers(*np.split(used.reshape(-1, rows + OVERHANG).view(dtype), ends[:-1]))
        if memory.nbytes <= _KEPT_BYTES:
            if memory is not self.memory or len(self.views) == _KEPT_SHAPES:
                self.memory, self.views = memory, {}
            self.views[width, k, holes, dtype] = carved
        return carved


def pitch_of(n: int) -> int:
    return n + -n % LANES


scratch = _Scratch()
