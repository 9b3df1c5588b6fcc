"""The float32 distances from which `FactorScreen` picks its candidates."""

from __future__ import annotations

from numba import types

from daskgmm._kernels.compiled.compiler import given, inlined, kernel, written
from daskgmm._kernels.compiled.layout import SingleArray
from daskgmm._kernels.compiled.vectors import SINGLE_WIDTH, Vector, load, store, zeros_for
from daskgmm._kernels.layout import PANEL
from daskgmm._types import FloatArray


@inlined
def _add_square(out: SingleArray, j: int, at: int, projected: Vector) -> None:
    if j < len(out):  # the last panel is padded
        store(out, j, at, load(out, j, at) + projected * projected)


@kernel(
    *(given(2), given(1), given(1), *[given(2, types.float32)] * 3),
    *(types.intp, *[written(2, types.float32)] * 3),
)
def sum_factor_squares(
    values: FloatArray,
    origin: FloatArray,
    scales: FloatArray,
    means: SingleArray,
    inverse_sds: SingleArray,
    projections: SingleArray,
    q: int,
    tile: SingleArray,
    whole: SingleArray,
    explained: SingleArray,
) -> None:
    """D into `whole`, and ‖Vx - Vμ‖² onto `explained`. A vector holds one column of many rows."""
    n, d = values.shape
    for at in range(0, n, SINGLE_WIDTH):
        for t in range(SINGLE_WIDTH):
            row = min(at + t, n - 1)
            for i in range(d):
                tile[i, t] = (values[row, i] - origin[i]) * scales[i]
        for j in range(0, len(means), 2):
            other = min(j + 1, len(means) - 1)
            first = second = zeros_for(tile)
            for i in range(d):
                x = load(tile, i, 0)
                u = x * inverse_sds[j, i] - means[j, i]
                v = x * inverse_sds[other, i] - means[other, i]
                first += u * u
                second += v * v
            store(whole, j, at, first)
            store(whole, other, at, second)
        for line in range(0, len(projections), PANEL):
            a = b = c = e = zeros_for(tile)
            for i in range(d):
                x = load(tile, i, 0)
                a += x * projections[line, i]
                b += x * projections[line + 1, i]
                c += x * projections[line + 2, i]
                e += x * projections[line + 3, i]
            _add_square(explained, line // q, at, a + projections[line, d])
            _add_square(explained, (line + 1) // q, at, b + projections[line + 1, d])
            _add_square(explained, (line + 2) // q, at, c + projections[line + 2, d])
            _add_square(explained, (line + 3) // q, at, e + projections[line + 3, d])
