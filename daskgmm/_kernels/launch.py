"""The kernels' interface: pads a density, lends buffers and trims the results."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from daskgmm._kernels.distances import PANEL
from daskgmm._kernels.holes import HOLES, hash_patterns, sweep_holes
from daskgmm._kernels.sweep import DIAGONAL, SHARED, TILE, sweep
from daskgmm._kernels.vectors import WIDTH
from daskgmm._types import BoolArray, FloatArray, IntArray, Rows

# Room for a vector that starts at the last row, and no power of two: those share cache sets.
_STRIDE = TILE + WIDTH + 8
_NO_WEIGHTS, _NO_PANELS = np.empty(0), np.empty((0, 0, 0, PANEL))
_thread = threading.local()


@dataclass(frozen=True)
class Swept:
    """What a sweep found. What was not asked for is empty."""

    log_likelihood: float  # Σ w log p(x)
    doubt: float  # -Σ w log max r
    weight: FloatArray  # (k,)
    first: FloatArray  # (k, d), about the means
    second: FloatArray  # (k, d, d), (1, d, d) or (k, d), about the means
    log_density: FloatArray  # (n,)
    labels: IntArray  # (n,)
    proba: FloatArray  # (n, k), times the rows' weights
    hole_entropy: FloatArray | float  # (n,): minus the expected log density of the missing cells
    imputed: FloatArray  # (n, d)

    @property
    def unit_free_score(self) -> FloatArray:
        """The log density plus the missing cells' expected one: holes do not shift its unit."""
        return self.log_density - self.hole_entropy


class Kernel:
    """Evaluates cⱼ - ½‖Uⱼᵀ(x - μⱼ)‖² for k components."""

    def __init__(self, form: int, constants: FloatArray, means: FloatArray, factors: FloatArray):
        d = means.shape[1]
        width = d + -d % PANEL
        self.form, self.d, self.dense = form, d, form < DIAGONAL
        self.constants = constants
        self.means = _padded(means, width)
        self.factors = factors
        self.panels, self.scales = _NO_PANELS, np.ones((len(means), 1))
        if self.dense:
            panels = _padded(factors, width).reshape(len(factors), d, -1, PANEL)
            self.panels = np.ascontiguousarray(panels.transpose(0, 2, 1, 3))
        else:
            self.scales = _padded(np.broadcast_to(factors, means.shape), width)
        self.origin, self.white_means = 0, self.means
        if form == SHARED:
            self.origin = int(constants.argmax())
            self.white_means = _padded((means - means[self.origin]) @ factors[0], width)

    @cached_property
    def precisions(self) -> FloatArray:
        return self.factors @ self.factors.mT if self.dense else self.scales[:, None] ** 2

    def __call__(
        self,
        rows: Rows,
        *,
        moments: bool = False,
        scores: bool = False,
        proba: bool = False,
        impute: bool = False,
    ) -> Swept:
        (k, width), n, d = self.means.shape, len(rows), self.d
        summed, scored = moments or impute, n * (scores or proba)
        sums, weight, first = np.zeros(2), np.zeros(k * summed), np.zeros((k * summed, width))
        matrices, height = (len(self.factors), width) if self.dense else (1, k)
        second = np.zeros((matrices, height * summed, width))
        by_row = np.empty(scored), np.empty(scored, np.int64), np.empty((n * proba, k))
        copies_rows = rows.has_holes or (summed and self.dense)
        buffers = _buffers(width, width, k, 3, width * copies_rows, *(k,) * rows.has_holes)
        arguments = (
            *(rows.values, _NO_WEIGHTS if rows.weights is None else rows.weights),
            *(self.form, self.constants, self.means, self.panels, self.scales),
            *buffers[:4],
            *(sums, weight, first, second, *by_row),
        )
        entropy: FloatArray | float = 0.0
        imputed = rows.values
        if rows.has_holes:
            entropy, imputed = np.empty(scored), np.zeros((n * impute, d))
            keys = np.empty(n, np.uint16)
            hash_patterns(rows.values, keys)
            covariance = np.empty((d * self.dense, d))
            spares = *buffers[4:], covariance, np.empty((TILE, HOLES + d), np.int64)
            order = np.argsort(keys, kind="stable")
            sweep_holes(*arguments, order, self.precisions, *spares, entropy, imputed)
        else:
            sweep(*arguments, self.origin, self.white_means, buffers[4])
            if moments and self.form == SHARED:  # see `add_pooled`
                second[0] -= np.einsum("ji,jl->il", first, self.means - self.means[self.origin])
        if moments and self.dense:
            second = second[:, :d, :d]
            second = np.where(_lower_triangle(d), second, second.mT)
        elif moments:
            second = second[0, :, :d]
        return Swept(sums[0], sums[1], weight, first[:, :d], second, *by_row, entropy, imputed)


def _padded(array: FloatArray, width: int) -> FloatArray:
    out = np.zeros((*array.shape[:-1], width))
    out[..., : array.shape[-1]] = array
    return out


def _buffers(*heights: int) -> list[FloatArray]:
    """Zeroed matrices with a column for each row of a tile, which start on cache lines."""
    size = sum(heights) * _STRIDE
    memory = getattr(_thread, "memory", np.empty(0))
    if len(memory) < size + 8:  # each thread keeps its own, since fresh pages are slow to touch
        memory = np.empty(size + 8)
        if size < 2**20:
            _thread.memory = memory
    memory[: size + 8] = 0.0
    start = -memory.ctypes.data % 64 // 8
    rest, matrices = memory[start : start + size].reshape(-1, _STRIDE), []
    for height in heights:
        matrices.append(rest[:height])
        rest = rest[height:]
    return matrices


@cache
def _lower_triangle(d: int) -> BoolArray:
    return np.tri(d, dtype=bool)
