"""The bounds that `label_search.py` puts on diagonal Gaussians, for a vector of rows in float32.

`bounds.py` explains heads and the allowance for rounding. Here the sums of up to L features are
taken in float32, so g = (L + 4) √L u max|U|, and the norms are those of all features.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from daskgmm._kernels.compiled.bits import NOT_NEGATIVE, bits_at_most, list_bits
from daskgmm._kernels.compiled.bounds import Allowances
from daskgmm._kernels.compiled.compiler import block, inlined
from daskgmm._kernels.compiled.layout import Components, Float, Integers1, SingleArray, Singles2
from daskgmm._kernels.compiled.vectors import (
    SINGLE_WIDTH,
    Vector,
    item,
    load,
    store,
    where_less,
    zeros_for,
)
from daskgmm._kernels.layout import PANEL, width_of
from daskgmm._types import FloatArray, IntArray

# The columns of a head's table. After the first three, each sum has a scale and a shift. The sum
# times the scale, less the shift, is its standard score over √2.
CEILING, GAIN, LOWEST_PEAK, SCALE, SHIFT = range(5)

ALL_LANES = 2**SINGLE_WIDTH - 1 if SINGLE_WIDTH < 64 else -1


class Head(NamedTuple):
    """The marginals on m sums."""

    edges: Integers1  # (m + 1,): sum a is of the features from edges[a] to edges[a + 1]
    table: Singles2  # (k, 3 + 2m), with m padded to whole panels
    widening: Float  # what a lower bound multiplies the squared distance by

    @classmethod
    def of(
        cls, components: Components, means: FloatArray, variances: FloatArray, m: int, eta: float
    ) -> Head:
        """The (k, d) moments are in the common frame."""
        k, d = means.shape
        edges, longest = np.arange(m + 1) * d // m, math.ceil(d / m)
        mean_norms = np.einsum("kd,kd->k", means, means)
        if m < d:
            blocks = np.eye(m).repeat(np.diff(edges), axis=0)
            means, variances = means @ blocks, variances @ blocks
        factor_norms = longest / variances.min(axis=1)
        own = Allowances.of(components, factor_norms, mean_norms, longest + 4, m, eta)
        table = np.zeros((k, SCALE + 2 * width_of(m)), np.float32)
        table[:, :SCALE] = np.transpose([own.ceilings, own.gains, own.lowest_peaks])
        scales = own.shrinkage / np.sqrt(2 * variances)
        table[:, SCALE::2][:, :m], table[:, SHIFT::2][:, :m] = scales, scales * means
        return cls(edges, table, own.widening)


@block
def sum_features(tile: SingleArray, edges: IntArray, sums: SingleArray) -> None:
    for a in range(len(edges) - 1):
        entry = zeros_for(tile)
        for i in range(edges[a] & NOT_NEGATIVE, edges[a + 1]):
            entry += load(tile, i, 0)
        store(sums, a, 0, entry)


@inlined
def reaching(floors: Vector, bounds: Vector) -> int:
    """A bit for each lane whose bound is above its floor, or is NaN."""
    return bits_at_most(bounds, floors) ^ ALL_LANES


@inlined
def half_square(table: SingleArray, j: int, sums: SingleArray, m: int) -> Vector:
    """Half of component j's squared distances, on m sums that fill whole panels."""
    even = odd = zeros_for(sums)
    first = 0
    while True:
        at = SCALE + 2 * first
        a = load(sums, first, 0) * item(table, j, at) - item(table, j, at + 1)
        b = load(sums, first + 1, 0) * item(table, j, at + 2) - item(table, j, at + 3)
        c = load(sums, first + 2, 0) * item(table, j, at + 4) - item(table, j, at + 5)
        e = load(sums, first + 3, 0) * item(table, j, at + 6) - item(table, j, at + 7)
        even, odd, first = even + a * a + c * c, odd + b * b + e * e, first + 4
        if first >= m:
            return even + odd


@inlined
def bound(table: SingleArray, j: int, sums: SingleArray, m: int, norms: Vector) -> Vector:
    peaks = item(table, j, CEILING) + item(table, j, GAIN) * norms
    return peaks - half_square(table, j, sums, m)


@block
def shorten(
    table: SingleArray, sums: SingleArray, norms: Vector, floors: Vector, listed: IntArray
) -> int:
    """Move the listed components that reach any row's floor to the front, and count them.

    The head has one panel of sums.
    """
    left = 0
    for place in range(len(listed)):
        j = listed[left & NOT_NEGATIVE] = listed[place]
        left += reaching(floors, bound(table, j, sums, PANEL, norms)) != 0
    return left


@block
def list_near_box(
    columns: SingleArray, box: SingleArray, norm: float, floor: float, k: int, out: IntArray
) -> int:
    """List the components that reach the floor somewhere in a box of (m, 2) lows and highs.

    `columns` is the transpose of a head's table, so here a vector's lanes are components.
    """
    count, floors = 0, zeros_for(box) + floor
    for j in range(0, k, SINGLE_WIDTH):
        square = zeros_for(box)
        for a in range(len(box)):
            scale, shift = load(columns, SCALE + 2 * a, j), load(columns, SHIFT + 2 * a, j)
            below, above = scale * item(box, a, 0) - shift, shift - scale * item(box, a, 1)
            gap = where_less(below, above, above, below)
            gap = where_less(0.0, gap, gap, 0.0)
            square += gap * gap
        bits = reaching(floors, load(columns, CEILING, j) + load(columns, GAIN, j) * norm - square)
        if k - j < SINGLE_WIDTH:
            bits &= (1 << (k - j)) - 1
        count = list_bits(bits, j, out, count)
    return count
