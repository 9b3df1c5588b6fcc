"""Moments from responsibilities that are mostly zero: each component gathers its own rows."""

from __future__ import annotations

from numba import types

from daskgmm._kernels.compiled import scatter
from daskgmm._kernels.compiled.compiler import ANY_MATRIX, ANY_SINGLES, given, grouped, kernel
from daskgmm._kernels.compiled.layout import TILE, Buffers, SingleArray, Sums
from daskgmm._kernels.compiled.softmax import WEIGHT
from daskgmm._kernels.compiled.sweep import TRIANGULAR, is_dense, pad, take
from daskgmm._types import FloatArray, IntArray


@kernel(
    *(ANY_MATRIX, ANY_SINGLES, given(1, types.int64), given(1, types.int64), given(1)),
    *(types.intp, given(2), grouped(Buffers), grouped(Sums)),
)
def add_moments(
    doubles: FloatArray,
    singles: SingleArray,
    starts: IntArray,
    members: IntArray,
    shares: FloatArray,
    form: int,
    centres: FloatArray,
    buffers: Buffers,
    sums: Sums,
) -> None:
    """Component j has the rows `members[starts[j] : starts[j + 1]]`, with those `shares`."""
    tile, spare, resp = buffers.tile, buffers.spare, buffers.per_row[WEIGHT : WEIGHT + 1]
    for j in range(len(centres)):
        centre, first = centres[j : j + 1], sums.first[j : j + 1]
        for start in range(starts[j], starts[j + 1], TILE):
            count = min(TILE, starts[j + 1] - start)
            take(doubles, singles, members[start : start + count], tile)
            for t in range(count):
                resp[0, t] = shares[start + t]
            n = pad(tile, count, buffers.per_row)
            sums.weight[j] += scatter.row_sum(resp, n, 0)
            if is_dense(form):
                second = sums.second[j if form == TRIANGULAR else 0]
                scatter.add_dense(tile, n, resp, centre, 0, spare, first, second)
            else:
                scatter.add_diagonal(tile, n, resp, centre, first, sums.second[0][j : j + 1])
