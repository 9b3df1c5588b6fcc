"""The plain sweep in float32, for a fit's first steps with few features. It is twice as fast.

Rows and means are centred in float64, and then rounded. With u float32's unit roundoff, σᵢ a
component's standard deviations and Uᵢ the rows of its factor, y = Uᵀ(x - μ) is off by at most

    u (d + 4) ρ ‖y‖ + 2u Σ ‖Uᵢ‖ |μᵢ|,    where ρ = Σ ‖Uᵢ‖ σᵢ,

and a covariance by about u ρ² of itself. A model is swept in float32 only if both are small for
the rows that its components could have drawn. Rows far from all get the same relative error.
"""

from __future__ import annotations

import math

import numpy as np
from numba import types

from daskgmm._kernels.compiled.compiler import block, grouped, kernel, written
from daskgmm._kernels.compiled.layout import ByRow, Components, SingleArray, Sums, scratch
from daskgmm._kernels.compiled.levels import NO_LEVELS
from daskgmm._kernels.compiled.sweep import ROUNDED, SHARED, TRIANGULAR, sweep_in_float32
from daskgmm._kernels.layout import PANEL
from daskgmm._types import FloatArray

_ROUNDOFF = 2.0**-24
_SUM_ERROR = 1e-5  # added to variances, or a component of a few rows could get a negative one
_TOLERANCE = 0.01  # in nats, and as a share of a covariance
_REACH = 3.0  # how far ‖y‖ exceeds √d for the farthest rows that a component draws
_RANGE = 1e8  # of deviations and weights about 1, within which their products are normal float32
_MOST_FEATURES = 20  # beyond them the check is dear, and the screen gains more
_LEAST_CELLS = 50_000  # n k d, from which the gain repays the check


def in_float32(components: Components, n: int, d: int, weights: FloatArray) -> Components | None:
    """The components in float32, unless that would be too coarse or gain nothing."""
    form, means = components.form, components.means
    if form == SHARED or d > _MOST_FEATURES or n * len(means) * d < _LEAST_CELLS:
        return None
    if len(weights) and not 1 / _RANGE < weights.max() < _RANGE:
        return None
    if not _is_accurate(components, d, np.empty((d + 1, d))):
        return None
    centre = means[components.origin]
    centred = components._replace(means=means - centre, centre=centre)
    return centred._replace(**{name: getattr(centred, name).astype(np.float32) for name in ROUNDED})


def sweep_roughly(
    cells: tuple[FloatArray, SingleArray],
    weights: FloatArray,
    components: Components,
    sums: Sums,
    by_row: ByRow,
    first_row: int,
) -> bool:
    """Sweep with float32 components, and tell whether nothing overflowed."""
    d = max(cells[0].shape[1], cells[1].shape[1])
    buffers = scratch.buffers(d, len(components.means), dtype=np.float32)
    sweep_in_float32(*cells, weights, *NO_LEVELS, components, buffers, sums, by_row, first_row)
    if components.form == TRIANGULAR:
        np.einsum("jii->ji", sums.second)[:] *= 1 + _SUM_ERROR
    else:
        sums.second[:] *= 1 + _SUM_ERROR
    return math.isfinite(sums.totals[0] + sums.second.sum())


@block
def _marginals(panels: FloatArray, spare: FloatArray) -> None:
    """Write U⁻¹, whose columns have the norms σᵢ, and then a row of the ‖Uᵢ‖²."""
    d = panels.shape[1]
    for i in range(d - 1, -1, -1):
        pivot = panels[i // PANEL, i, i % PANEL]
        spare[d, i] = pivot * pivot
        for b in range(d):
            spare[i, b] = 1 / pivot if b == i else 0.0
        for a in range(i + 1, d):
            entry = panels[a // PANEL, i, a % PANEL]
            spare[d, i] += entry * entry
            for b in range(a, d):
                spare[i, b] -= entry / pivot * spare[a, b]


@kernel(grouped(Components), types.intp, written(2))
def _is_accurate(components: Components, d: int, spare: FloatArray) -> bool:
    form, constants, means, panels, scales, origin, _, _ = components
    reach = math.sqrt(float(d)) + _REACH
    for j in range(len(means)):
        if form == TRIANGULAR:
            _marginals(panels[j], spare)
        condition = offset = 0.0
        for i in range(d):
            if form == TRIANGULAR:
                variance = 0.0
                for a in range(i + 1):
                    variance += spare[a, i] * spare[a, i]
                length, deviation = math.sqrt(spare[d, i]), math.sqrt(variance)
            else:
                length, deviation = scales[j, i], 1 / scales[j, i]
            if not (length < _RANGE and deviation < _RANGE):
                return False
            condition += length * deviation
            offset += length * abs(means[j, i] - means[origin, i])
        constant = abs(constants[j]) if constants[j] > -math.inf else 0.0
        error = reach * ((d + 4) * condition * reach + 2 * offset) + 2 * constant
        if not _ROUNDOFF * max(error, condition * condition) < _TOLERANCE:
            return False
    return True
