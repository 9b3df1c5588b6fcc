"""One number for each row, by which a sample is sorted."""

from __future__ import annotations

import math

from daskgmm._kernels.compiler import ANY_MATRIX, given, kernel, written
from daskgmm._types import FloatArray


@kernel(ANY_MATRIX, given(1), given(1), written(1))
def project(values: FloatArray, origin: FloatArray, slopes: FloatArray, out: FloatArray) -> None:
    """Σᵢ slopeᵢ (xᵢ - originᵢ), to the same bits for equal rows. A hole counts as √(i + 2)."""
    for row in range(len(values)):
        total = 0.0
        for i in range(values.shape[1]):
            x = values[row, i]
            total += math.sqrt(i + 2) if math.isnan(x) else slopes[i] * (x - origin[i])
        out[row] = total
