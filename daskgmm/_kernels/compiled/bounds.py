"""Upper bounds on Gaussian log joint densities of complete rows, from a few numbers in float32.

Let y = Uᵀ(x - μ). A component's marginal on m < d linear combinations of the features, the head,
has a squared distance of at most ‖y‖². For a triangular U the head is the first m features. For a
diagonal one it is the sums of m blocks of neighbours, whose marginal is diagonal too, and which
tell more than single features where neighbours are correlated.

Heads are moved to a common origin and unit in float64, and then rounded. Below, x, μ and U are the
head's. With u float32's unit roundoff, the computed ỹ is off by at most

    E = g (‖x‖ + ‖μ‖),    g = (m + 4) u ‖U‖_F for a triangular U, and 4 u max|U| for a diagonal one.

Now ‖y‖² ≥ (1 - η)‖ỹ‖² - E²/η for any η in (0, 1), and E² ≤ 2g²(‖x‖² + ‖μ‖²), so

    c - ½‖y‖²  ≤  (c + g²‖μ‖²/η)  -  ½(1 - η)‖ỹ‖²  +  (g²/η) ‖x‖².
                     the ceiling                       the gain

Likewise ‖y‖² ≤ (1 + η)‖ỹ‖² + (1 + 1/η)E² gives a lower bound, if the head has all features.
Where float32 is too coarse the bound is loose, which costs time and never accuracy.
"""

from __future__ import annotations

import math
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numba import types

from daskgmm._kernels.compiled import distances, pairs, scatter
from daskgmm._kernels.compiled.bits import NOT_NEGATIVE
from daskgmm._kernels.compiled.compiler import block, given, kernel, written
from daskgmm._kernels.compiled.layout import (
    OVERHANG,
    TILE,
    Buffers,
    Components,
    Float,
    Floats1,
    Floats2,
    Integers1,
    SingleArray,
    Singles1,
    Singles2,
    Singles4,
    Sums,
    padded_rows,
    scratch,
    singles,
)
from daskgmm._kernels.compiled.pairs import (
    FLOOR,
    NORM,
    Batch,
    component_of,
    lowered,
    row_of,
    run_length,
)
from daskgmm._kernels.compiled.screened import Screen, discounts_for
from daskgmm._kernels.compiled.vectors import (
    LANES,
    WIDTH,
    load,
    load_register,
    splat,
    store,
    total,
    where_less,
    zero_register,
)
from daskgmm._kernels.layout import PANEL, aligned, width_of
from daskgmm._types import FloatArray, IntArray

_ROUNDOFF = 2.0**-23  # twice u
_ERROR = 1.05 * 2.0**-24  # u, with room for second-order terms and the rounding of the gain
ETA = 2.0**-8  # trades the bound's relative slack against its absolute one
_LARGEST = 1e18  # the squared norm up to which no product overflows; beyond it, all pairs pass
LOWER_GAIN = 1.1  # a lower bound has (1 + η) times the gain, and this covers its rounding too
_TYPICAL = 15  # components whose medians give the origin and the units


class Allowances(NamedTuple):
    """What turns the computed squared distances of k heads into bounds."""

    ceilings: SingleArray
    gains: SingleArray
    lowest_peaks: FloatArray  # the counterpart of the ceilings in a lower bound
    shrinkage: float  # what U is multiplied by before it is rounded
    widening: float  # what a lower bound multiplies the computed squared distance by

    @classmethod
    def of(
        cls,
        components: Components,
        factor_norms: FloatArray,
        mean_norms: FloatArray,
        roundings: int,
        m: int,
        eta: float = ETA,
    ) -> Allowances:
        """From the squared norms of each U and each μ."""
        constants, shrinkage = components.constants - _base(components), _shrinkage(m, eta)
        with np.errstate(over="ignore", invalid="ignore"):
            gains = (roundings * _ERROR) ** 2 / eta * factor_norms
            errors = gains * mean_norms + _ROUNDOFF
            ceilings = constants * (1 - 2 * _ROUNDOFF) + errors
            peaks = constants * (1 + 2 * _ROUNDOFF) - LOWER_GAIN * errors
            beyond = ~(m * factor_norms + mean_norms < _LARGEST)
            ceilings[beyond], peaks[beyond] = math.inf, -math.inf
            rounded = ceilings.astype(np.float32), gains.astype(np.float32)
        return cls(*rounded, peaks, shrinkage, (1 + eta) / shrinkage**4)


@block
def to_frame(
    rows: FloatArray, n: int, frame: FloatArray, out: SingleArray, norms: SingleArray
) -> None:
    """Move n rows to the common origin and units, round them, and note their squared norms."""
    for t in range(n):
        squares = zero_register(frame)
        for i in range(0, frame.shape[1], LANES):
            x = load_register(rows, t, i) - load_register(frame, 0, i)
            x = x * load_register(frame, 1, i)
            store(out, t, i, x)
            squares += x * x
        norm = total(squares)
        norms[t] = norm if norm < _LARGEST else math.inf


class TriangularPairs(NamedTuple):
    """The head grows by its own length for the pairs that pass, until it has all features."""

    components: Components
    buffers: Buffers
    frame: Floats2  # (2, pitch): the origin, and what a centred feature is multiplied by
    ceilings: Singles1
    gains: Singles1
    means: Singles2  # (k, d), in that frame
    panels: Singles4  # as in `Components`, in that frame
    lowest_peaks: Floats1  # (k,): the counterpart of the ceilings in a lower bound
    widening: Float  # what a lower bound multiplies the computed squared distance by
    rows: Singles2  # (b, pitch): the batch, in that frame
    heads: Singles2  # (head, b or more): the features that all pairs meet
    tile: Singles2  # (width + 2, TILE or more): some pairs' rows, and two lines of their sums

    def prepare(self, batch: Batch, n: int) -> None:
        to_frame(batch.rows, n, self.frame, self.rows, batch.marks[NORM])
        pairs.transpose(self.rows, 0, n, self.heads, 0)

    def bound(self, batch: Batch, n: int, first: int, out: SingleArray) -> None:
        for j in range(first, first + len(out)):
            panels, ceiling = self.panels[j][: len(self.heads) // PANEL], self.ceilings[j]
            distances.triangular(self.heads, n, self.means[j], panels, 0, ceiling, out[j - first :])

    def refine(self, batch: Batch, listed: IntArray, values: FloatArray, margin: float) -> int:
        width, floors, norms = len(self.tile) - 2, batch.marks[FLOOR], batch.marks[NORM]
        out, halves, zero = self.tile[width:], self.tile[width + 1], np.float32(0)
        left = done = 0
        while done < len(listed):
            j, length = component_of(listed[done]), run_length(listed[done:])
            run, terms, ceiling, gain = (
                listed[left:],
                values[left:],
                self.ceilings[j],
                self.gains[j],
            )
            for p in range(length):
                run[p], terms[p], halves[p] = listed[done + p], values[done + p], zero
            done += length
            first, last = 0, min(2 * len(self.heads), width)
            while first < width:
                tile, panels = self.tile[:last], self.panels[j][: last // PANEL]
                n = pairs.gather(self.rows, run[:length], tile)
                distances.triangular(tile, n, self.means[j], panels, first // PANEL, zero, out)
                passing = 0
                for p in range(length):
                    pair, term, half = run[p], terms[p], halves[p] + out[0, p]
                    t, at = row_of(pair), passing & NOT_NEGATIVE
                    run[at], terms[at], halves[at] = pair, term, half
                    passing += not ceiling + half + gain * norms[t] + term < floors[t]
                first, last, length = last, min(last + len(self.heads), width), passing
            for p in range(length):
                t = row_of(run[p])
                least = (
                    self.lowest_peaks[j] - LOWER_GAIN * gain * norms[t] + self.widening * halves[p]
                )
                least = lowered(terms[p] + least - margin)
                floors[t] = least if least > floors[t] else floors[t]
                terms[p] = terms[p] + ceiling + gain * norms[t] + halves[p]
            left += length
        return left

    def evaluate(self, rows: FloatArray, listed: IntArray, values: FloatArray) -> None:
        constants, means, panels, _, _, _, _ = self.components
        tile, out = self.buffers.tile, self.buffers.joint
        while len(listed):
            j, length = component_of(listed[0]), run_length(listed)
            n = pairs.gather(rows, listed[:length], tile)
            distances.triangular(tile, n, means[j], panels[j], 0, constants[j], out)
            for p in range(length):
                values[p] += out[0, p]
            listed, values = listed[length:], values[length:]

    def add(
        self, rows: FloatArray, listed: IntArray, resp: FloatArray, start: int, sums: Sums
    ) -> None:
        tile, spare, _, _, shares, _, _ = self.buffers
        while len(listed) and len(sums.weight):
            j, length = component_of(listed[0]), run_length(listed)
            n = pairs.gather(rows, listed[:length], tile)
            for p in range(n):
                shares[0, p] = resp[p] if p < length else 0.0
            mean = self.components.means[j:]
            scatter.add_dense(tile, n, shares, mean, spare, sums.first[j], sums.second[j])
            listed, resp = listed[length:], resp[length:]


class SummedHead(NamedTuple):
    """A diagonal head of m sums. The arrays with a column for each sum may be padded with zeros."""

    edges: Integers1  # (m + 1,): sum a is of the features from edges[a] to edges[a + 1]
    ceilings: Singles1
    gains: Singles1
    means: Singles2  # (k, m or more)
    scales: Singles2  # (k, m or more)


@block
def _sum_features(
    tile: FloatArray, frame: FloatArray, edges: IntArray, heads: SingleArray, t: int
) -> None:
    """Write the heads of a vector of rows from column t on, and their norms in the last line."""
    norm = splat(0.0)
    for a in range(len(edges) - 1):
        entry = splat(0.0)
        for i in range(edges[a] & NOT_NEGATIVE, edges[a + 1]):
            entry += (load(tile, i, 0) - frame[0, i]) * frame[1, i]
        store(heads, a, t, entry)
        norm += entry * entry
    store(heads, len(heads) - 1, t, where_less(norm, _LARGEST, norm, math.inf))


class DiagonalPairs(NamedTuple):
    """All pairs meet the first head. Those that pass meet a longer one, if it has any sums."""

    components: Components
    frame: Floats2  # (2, pitch): the origin, and what a centred feature is multiplied by
    first: SummedHead
    second: SummedHead
    first_heads: Singles2  # (m + 1, b or more)
    second_heads: Singles2  # (padded m + 1, b or more)
    by_row: Singles2  # (b, padded m): the transpose of the second heads
    tile: Floats2  # (width, WIDTH)

    def prepare(self, batch: Batch, n: int) -> None:
        for t in range(0, n, WIDTH):
            pairs.transpose(batch.rows, t, WIDTH, self.tile, 0)
            _sum_features(self.tile, self.frame, self.first.edges, self.first_heads, t)
            _sum_features(self.tile, self.frame, self.second.edges, self.second_heads, t)
        for t in range(n):
            batch.marks[NORM, t] = self.first_heads[-1, t]
        pairs.transpose(self.second_heads, 0, self.by_row.shape[1], self.by_row[: n + -n % 4], 0)

    def bound(self, batch: Batch, n: int, first: int, out: SingleArray) -> None:
        (_, ceilings, _, means, scales), own = self.first, slice(first, first + len(out))
        distances.diagonal(self.first_heads[:-1], n, means[own], scales[own], ceilings[own], out)

    def refine(self, batch: Batch, listed: IntArray, values: FloatArray, margin: float) -> int:
        (_, ceilings, gains, means, scales), by_row = self.second, self.by_row
        if not by_row.shape[1]:
            return len(listed)
        norms, floors, passing = self.second_heads[-1], batch.marks[FLOOR], 0
        for p in range(len(listed)):
            pair, term, square = listed[p], values[p], zero_register(by_row)
            j, t = component_of(pair), row_of(pair)
            for a in range(0, by_row.shape[1], 2 * LANES):
                y = load_register(by_row, t, a) - load_register(means, j, a)
                y = y * load_register(scales, j, a)
                square += y * y
            bound = ceilings[j] - np.float32(0.5) * total(square) + gains[j] * norms[t]
            listed[passing & NOT_NEGATIVE], values[passing & NOT_NEGATIVE] = pair, term
            passing += not bound + term < floors[t]
        return passing

    def evaluate(self, rows: FloatArray, listed: IntArray, values: FloatArray) -> None:
        pairs.evaluate_diagonal(rows, listed, self.components, values)

    def add(
        self, rows: FloatArray, listed: IntArray, resp: FloatArray, start: int, sums: Sums
    ) -> None:
        if len(sums.weight):
            pairs.add_diagonal(rows, listed, resp, self.components.means, sums)


class TriangularBounds:
    """The part of a `TriangularPairs` that all sweeps with one density share."""

    def __init__(self, components: Components, d: int):
        i = np.arange(d)
        diagonals = components.panels[:, i // PANEL, i, i % PANEL]
        frame = frame_of(components.means, diagonals, d)
        origin, units = frame[:, :d]
        with np.errstate(over="ignore", invalid="ignore"):
            means = (components.means[:, :d] - origin) * units
            panels: SingleArray = np.empty(components.panels.shape, np.float32)
            rescaling = (_shrinkage(d) / units)[:, None].repeat(PANEL, axis=1)
            np.multiply(components.panels, rescaling, out=panels)
            flat = panels.reshape(len(panels), -1)
            factor_norms = np.einsum("ki,ki->k", flat, flat) * (1 + flat.shape[1] * _ROUNDOFF)
            mean_norms = np.einsum("kd,kd->k", means, means)
            rounded, self.log_diagonals = means.astype(np.float32), np.log(diagonals / units)
        own = Allowances.of(components, factor_norms, mean_norms, d + 4, d)
        self.components, self.d = Components(*components), d
        self.allowances = frame, own.ceilings, own.gains
        self.shared = rounded, panels, own.lowest_peaks, own.widening

    def model(self, batch: Batch, head: int) -> tuple[TriangularPairs, Screen]:
        rows, heads = singles(*batch.rows.shape), singles(head, batch.marks.shape[1])
        tile = singles(width_of(self.d) + 2, TILE + OVERHANG)
        buffers, (_, _, gains) = scratch.buffers(self.d, 1), self.allowances
        fields = self.components, buffers, *self.allowances, *self.shared, rows, heads, tile
        model = TriangularPairs._make(fields)
        # Without the later features' part of the constant, a bound is the head's own log density.
        discounts = self.log_diagonals[:, head:].sum(axis=1).astype(np.float32)
        return model, Screen(_base(self.components), discounts, gains, two_sided=True)


class DiagonalBounds:
    """The part of a `DiagonalPairs` that all sweeps with one density share."""

    def __init__(self, components: Components, d: int):
        self.components, self.d = Components(*components), d
        self.frame = frame_of(components.means, components.scales, d)
        self.head_of = cache(partial(_summed, self.components, self.frame, d))

    def model(self, batch: Batch, head: int, longer: int) -> tuple[DiagonalPairs, Screen]:
        """`longer` is the length of the second head, or 0."""
        first, second, stride = self.head_of(head), self.head_of(longer), batch.marks.shape[1]
        padded = second.means.shape[1]
        heads = singles(head + 1, stride), singles(padded + 1, stride)
        room = singles(len(batch.rows), padded), aligned((width_of(self.d), WIDTH))
        discounts = discounts_for(first.ceilings, head / self.d)
        screen = Screen(_base(self.components), discounts, first.gains, two_sided=False)
        return DiagonalPairs(self.components, self.frame, first, second, *heads, *room), screen


def _summed(components: Components, frame: FloatArray, d: int, m: int) -> SummedHead:
    """The marginals on m sums."""
    k = len(components.means) if m else 0
    means, scales = np.zeros((2, k, m + -m % (2 * LANES)), np.float32)
    edges, norms = np.arange(m + 1) * d // max(m, 1), np.empty((2, k))
    spare = np.empty((2, frame.shape[1]))
    _fill_sums(
        components.means,
        components.scales,
        frame,
        edges,
        _shrinkage(m),
        spare,
        means,
        scales,
        norms,
    )
    if not m:
        return SummedHead(edges, means.ravel(), means.ravel(), means, scales)
    own = Allowances.of(components, norms[0], norms[1], 4, m)
    return SummedHead(edges, own.ceilings, own.gains, means, scales)


@kernel(
    *[given(2)] * 3,
    given(1, types.int64),
    types.float64,
    written(2),
    *[written(2, types.float32)] * 2,
    written(2),
)
def _fill_sums(
    means: FloatArray,
    scales: FloatArray,
    frame: FloatArray,
    edges: IntArray,
    shrinkage: float,
    spare: FloatArray,
    head_means: SingleArray,
    head_scales: SingleArray,
    norms: FloatArray,
) -> None:
    """Also write each head's max U², and its ‖μ‖² as if no terms of a sum cancelled."""
    for j in range(len(head_means)):
        for i in range(0, frame.shape[1], LANES):
            units = load_register(frame, 1, i)
            sds = units / load_register(scales, j, i)
            store(spare, 0, i, (load_register(means, j, i) - load_register(frame, 0, i)) * units)
            store(spare, 1, i, sds * sds)
        least, mean_norm = math.inf, 0.0
        for a in range(len(edges) - 1):
            mean = size = variance = 0.0
            for i in range(edges[a] & NOT_NEGATIVE, edges[a + 1]):
                mean, size, variance = (
                    mean + spare[0, i],
                    size + abs(spare[0, i]),
                    variance + spare[1, i],
                )
            head_means[j, a], head_scales[j, a] = mean, shrinkage / math.sqrt(variance)
            least, mean_norm = variance if variance < least else least, mean_norm + size * size
        norms[0, j], norms[1, j] = 1 / least, mean_norm


def frame_of(means: FloatArray, inverse_sds: FloatArray, d: int) -> FloatArray:
    """(2, pitch): a typical component's mean as the origin, and its inverse sds as multipliers."""
    return padded_rows(np.array([_median(_typical(a)[:, :d]) for a in (means, inverse_sds)]), d)


def _typical(by_component: FloatArray) -> FloatArray:
    return by_component[:: math.ceil(len(by_component) / _TYPICAL)]


def _median(matrix: FloatArray) -> FloatArray:
    return np.sort(matrix, axis=0)[len(matrix) // 2]  # far faster than np.median


def _shrinkage(m: int, eta: float = ETA) -> float:
    """What U is multiplied by. It takes up the 1 - η, and the rounding of the sum of squares."""
    return math.sqrt(1 - eta - (m + 8) * _ROUNDOFF)


def _base(components: Components) -> float:
    return components.constants[components.origin]
