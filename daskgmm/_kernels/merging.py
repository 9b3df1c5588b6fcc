"""How much components overlap, which decides what merging two of them costs."""

from __future__ import annotations

import math

from numba import types

from daskgmm._kernels.compiler import given, kernel, written
from daskgmm._types import FloatArray, IntArray


@kernel(given(1, types.int64), given(1, types.int64), given(1), written(2))
def add_overlaps(rows: IntArray, components: IntArray, resp: FloatArray, out: FloatArray) -> None:
    """out[a, b] += Σ H(rₐ, r_b) for a < b, over responsibilities sorted by row and component.

    H(p, q) = (p + q) log(p + q) - p log p - q log q.
    """
    for first in range(len(rows)):
        second = first + 1
        while second < len(rows) and rows[second] == rows[first]:
            p, q = resp[first], resp[second]
            entropy = -p * math.log(p / (p + q)) - q * math.log(q / (p + q))
            out[components[first], components[second]] += entropy
            second += 1
