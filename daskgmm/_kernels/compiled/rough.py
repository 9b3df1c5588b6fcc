"""The plain sweep in float32, for a fit's first steps. It is twice as fast.

Rows and means are centred in float64, and then rounded. Let u be float32's unit roundoff, σᵢ a
component's standard deviations and Uᵢ the rows of its factor. Rounding errors add as independent
ones do, so y = Uᵀ(x - μ) is off by about

    u (√d + 4) ‖y‖ √(Σ ‖Uᵢ‖² σᵢ²) + 2u √(Σ ‖Uᵢ‖² μᵢ²),

and a covariance by about 4u Σ ‖Uᵢ‖² σᵢ² of itself. A model is swept in float32 only if both
are small for the rows that its components could have drawn. Rows far from all components get the
same relative error.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import types

from daskgmm._kernels.compiled.compiler import block, grouped, kernel, written
from daskgmm._kernels.compiled.forms import Diagonal
from daskgmm._kernels.compiled.layout import Components, Sums, pitch_of
from daskgmm._kernels.compiled.vectors import LANES, load_register, store
from daskgmm._kernels.layout import PANEL
from daskgmm._types import FloatArray

_ROUNDOFF = 2.0**-24
_SUM_ERROR = 1e-5  # the share added to variances, lest rounding make that of a few rows negative
_TOLERANCE = 0.01  # of a log density, and as a share of a covariance
_REACH = 3.0  # how far ‖y‖ exceeds √d for the farthest rows that a component draws
_RANGE = 1e8  # deviations and weights within this factor of 1 have products that fit float32
_LEAST_ROWS_A_FEATURE = 16  # with fewer, checking a triangular factor would cost much of the gain
_LEAST_CELLS = 50_000  # n k d, from which the gain repays the check


def in_float32(components: Components, n: int, d: int, weights: FloatArray) -> Components | None:
    """The components in float32, unless that would be too coarse or gain nothing."""
    constants, means, panels, scales, origin, white_means, _ = components
    shared = len(panels) and len(white_means)
    if shared or n * len(means) * d < _LEAST_CELLS:
        return None
    if panels.size and n < _LEAST_ROWS_A_FEATURE * d:
        return None
    if len(weights) and not 1 / _RANGE < weights[weights.argmax()] < _RANGE:
        return None
    spare = np.empty((d + 2 if panels.size else 0, pitch_of(d)))
    if not _is_accurate(Components(*components), d, spare):
        return None
    centre = means[origin]
    means = means - centre
    exact = constants, means, panels, scales, means[: len(white_means)]
    rounded: list[Any] = [each.astype(np.float32) for each in exact]
    constants, means, panels, scales, white_means = rounded
    form = type(components) if len(panels) else Diagonal
    return form(constants, means, panels, scales, origin, white_means, centre)


def finish_roughly(components: Components, sums: Sums) -> bool:
    """Keep the variances of a sweep in float32 positive, and tell whether nothing overflowed."""
    if components.panels.size:
        k, width, _ = sums.second.shape
        sums.second.reshape(k, width * width)[:, :: width + 1] *= 1 + _SUM_ERROR
    else:
        sums.second[:] *= 1 + _SUM_ERROR
    return math.isfinite(sums.totals[0] + sums.second.sum())


@block
def _marginals(panels: FloatArray, spare: FloatArray) -> None:
    """Write U⁻¹ to `spare`, then a row of the ‖Uᵢ‖², and then one of the σᵢ²."""
    d = panels.shape[1]
    for i in range(d - 1, -1, -1):
        pivot = panels[i // PANEL, i, i % PANEL]
        spare[d, i], spare[d + 1, i] = pivot * pivot, 0.0
        for b in range(spare.shape[1]):
            spare[i, b] = 1 / pivot if b == i else 0.0
        for a in range(i + 1, d):
            entry = panels[a // PANEL, i, a % PANEL]
            spare[d, i] += entry * entry
            entry /= pivot
            for b in range(a - a % LANES, d, LANES):
                store(spare, i, b, load_register(spare, i, b) - entry * load_register(spare, a, b))
        for b in range(i, d):
            spare[d + 1, b] += spare[i, b] * spare[i, b]


@kernel(grouped(Components), types.intp, written(2))
def _is_accurate(components: Components, d: int, spare: FloatArray) -> bool:
    """`spare` has rows only for triangular factors."""
    constants, means, panels, scales, origin, _, _ = components
    root = math.sqrt(float(d))
    for j in range(len(means)):
        if len(spare):
            _marginals(panels[j], spare)
        squared_condition = squared_offset = 0.0
        for i in range(d):
            precision = spare[d, i] if len(spare) else scales[j, i] * scales[j, i]
            variance = spare[d + 1, i] if len(spare) else 1 / precision
            if not (precision < _RANGE * _RANGE and variance < _RANGE * _RANGE):
                return False
            gap = means[j, i] - means[origin, i]
            squared_condition += precision * variance
            squared_offset += precision * gap * gap
        reach = root + _REACH
        error = (root + 4) * math.sqrt(squared_condition) * reach + 2 * math.sqrt(squared_offset)
        error = reach * error + (2 * abs(constants[j]) if constants[j] > -math.inf else 0.0)
        if not (_ROUNDOFF * error < _TOLERANCE and 4 * _ROUNDOFF * squared_condition < _TOLERANCE):
            return False
    return True
