"""Finds the likeliest of very many diagonal Gaussians, where the rows spread along few directions.

Rows are sorted so that neighbours have much the same candidates. For each vector of them:

1. The labels of the rows before it give each row a floor, which is a lower bound on its best value.
2. A few sums of features rule out the components that are far from the box around all the rows.
3. The same sums row by row, and then more sums, leave a few pairs of a row and a component.
4. All features give each of those pairs an upper and a lower bound.

It is all in float32. A row gets a label only if one component alone reaches its floor, so the label
is that of float64. The other rows are left to an ordinary sweep.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numba import types

from daskgmm._kernels.compiled import pairs, screened
from daskgmm._kernels.compiled.bits import NOT_NEGATIVE, WORD, list_bits
from daskgmm._kernels.compiled.bounds import ETA, LOWER_GAIN, frame_of, to_frame
from daskgmm._kernels.compiled.compiler import (
    ANY_MATRIX,
    ANY_SINGLES,
    block,
    given,
    grouped,
    kernel,
    written,
)
from daskgmm._kernels.compiled.heads import (
    CEILING,
    GAIN,
    LOWEST_PEAK,
    SCALE,
    SHIFT,
    Head,
    bound,
    half_square,
    list_near_box,
    reaching,
    shorten,
    sum_features,
)
from daskgmm._kernels.compiled.job import Job
from daskgmm._kernels.compiled.layout import (
    Components,
    Floats2,
    Integers1,
    SingleArray,
    Singles2,
    singles,
    zero_rows,
)
from daskgmm._kernels.compiled.pairs import component_of, row_of
from daskgmm._kernels.compiled.vectors import (
    LANES,
    SINGLE_WIDTH,
    item,
    load,
    load_register,
    store,
    total,
    where_less,
    zero_register,
    zeros_for,
)
from daskgmm._kernels.layout import PANEL, aligned, width_of
from daskgmm._types import PIECE_VALUES, FloatArray, IntArray

LEAST_COMPONENTS = 256  # with fewer, sorting the rows costs more than it saves
LEAST_FEATURES = 16  # with fewer, an ordinary sweep's bounds are as cheap
LEAST_ROWS = 2048  # with fewer, the rows of a vector are too far apart

_MOST_ROWS = 2**pairs.ROW_BITS  # that are sorted together
_RECENT = 32  # rows whose labels set the next vector's floors
_MORE_SUMS = 16
_TOGETHER = 32  # components: more keep the processor busy, and fewer raise the floors sooner
_FINE_ETA = 2.0**-13  # for the last bounds, whose slack decides how many rows are left over
# Work is counted in sums for one component and one vector of rows.
_PAIR_WORK = 256 // SINGLE_WIDTH  # of one pair on all features; a wider vector does more in a sum
_MOST_WORK = 12  # for the average component, beyond which an ordinary sweep is faster
_GRACE = 16  # vectors' worth of work that a search may be over that limit

# Rows of `Room.marks`, and of the keys.
_NORM, _FLOOR, _BEST, _RIVAL, _LABEL = range(5)
_SUM, _SCATTER = 1, 2


class LabelSearch(NamedTuple):
    """What all searches with one density share."""

    frame: Floats2  # (2, pitch): the origin, and what a centred feature is multiplied by
    columns: Singles2  # the transpose of the first head's table, padded to whole vectors
    first: Head
    second: Head
    whole: Head
    scales: Singles2  # (k, d or more): those of the whole head, for one row at a time
    shifts: Singles2

    @classmethod
    def of(cls, components: Components, d: int) -> LabelSearch:
        frame = frame_of(components.means, components.scales, d)
        (origin, units), k = frame[:, :d], len(components.means)
        with np.errstate(all="ignore"):  # a component beyond float32 gets an infinite ceiling
            means = (components.means[:, :d] - origin) * units
            variances = (units / components.scales[:, :d]) ** 2
            kinds = (PANEL, ETA), (_MORE_SUMS, ETA), (d, _FINE_ETA)
            first, second, whole = (Head.of(components, means, variances, *kind) for kind in kinds)
        columns = singles(first.table.shape[1], k + -k % SINGLE_WIDTH)
        columns[:, :k] = first.table.T
        scales, shifts = (singles(k, d + -d % SINGLE_WIDTH) for _ in range(2))
        scales[:, :d], shifts[:, :d] = (whole.table[:, at::2][:, :d] for at in (SCALE, SHIFT))
        return cls(frame, columns, first, second, whole, scales, shifts)

    def label(self, job: Job) -> IntArray:
        """Write the labels that are certain, and return the rows that have none."""
        (n, d), k, labels = job.values.shape, len(self.whole.table), job.by_row.labels
        lengths = width_of(d), PANEL, _MORE_SUMS, PANEL, _LABEL + 1
        matrices = [singles(length, SINGLE_WIDTH) for length in lengths]
        room = Room._make(
            [*matrices, *np.zeros((3, max(k, _TOGETHER * SINGLE_WIDTH) + WORD), np.int64)]
        )
        size = min(max(2 * PIECE_VALUES // d, LEAST_ROWS), _MOST_ROWS)
        size = math.ceil(n / math.ceil(n / size))
        rows, spare = aligned((size, self.scales.shape[1]), np.float32), zero_rows(WORD, d)
        rows[:, d:] = 0.0
        labels.fill(-1)
        for start in range(0, n, size):
            own, keys = labels[start : start + size], np.empty((3, size), np.float32)
            cells = (each[start : start + size] for each in job.cells)
            _round_rows(*cells, self.frame, spare, rows, keys)
            if not _search(rows, keys, _in_strips(keys[:, : len(own)]), self, room, own):
                break
        return np.flatnonzero(labels < 0)


class Room(NamedTuple):
    """For one vector of rows. Matrices have a column for each."""

    tile: Singles2  # (width, ·)
    first_sums: Singles2
    second_sums: Singles2
    box: Singles2  # the lowest and the highest of each first sum, in the first two columns
    marks: Singles2
    listed: Integers1  # (k or more,)
    visits: Integers1  # (k or more,): for each component, the last vector that it has been tried on
    pending: Integers1  # pairs of a component and a lane


def _in_strips(keys: SingleArray) -> IntArray:
    """Strips of rows with a like scatter among their features, each in the order of their sums.

    Every other strip runs backwards, so that each vector is near the one before it.
    """
    n = keys.shape[1]
    strips, length = np.empty(n, np.uint8), SINGLE_WIDTH * math.isqrt(n // SINGLE_WIDTH + 1)
    strips[_rough_order(keys[_SCATTER])] = np.arange(n) // length
    order = _rough_order(keys[_SUM] * (1 - 2 * (strips & 1).astype(np.float32)))
    return order[strips[order].argsort(kind="stable")]


def _rough_order(values: SingleArray) -> IntArray:
    """By the leading 16 bits of each value, which NumPy sorts in linear time."""
    bits = (values.view(np.int32) >> 16).astype(np.int16)
    return (bits ^ (bits >> 15 & 0x7FFF)).argsort(kind="stable")


@kernel(ANY_MATRIX, ANY_SINGLES, given(2), written(2), *[written(2, types.float32)] * 2)
def _round_rows(
    doubles: FloatArray,
    floats: SingleArray,
    frame: FloatArray,
    spare: FloatArray,
    rows: SingleArray,
    keys: SingleArray,
) -> None:
    """Move the rows to the common frame, and note each one's norm, sum and scatter."""
    n, d = max(len(doubles), len(floats)), max(doubles.shape[1], floats.shape[1])
    for start in range(0, n, len(spare)):
        stop = min(start + len(spare), n)
        screened.read(doubles[start:stop], floats[start:stop], spare)
        to_frame(spare, stop - start, frame, rows[start:], keys[_NORM][start:])
        for t in range(start, stop):
            sums = zero_register(frame)
            for i in range(0, frame.shape[1], LANES):
                gaps = load_register(spare, t - start, i) - load_register(frame, 0, i)
                sums += gaps * load_register(frame, 1, i)
            whole = total(sums)
            keys[_SUM, t], keys[_SCATTER, t] = whole, keys[_NORM, t] - whole * whole / d


@block
def _set_floors(whole: Head, recent: IntArray, labels: IntArray, vector: int, room: Room) -> None:
    """From the labels of recent rows."""
    table, tile, marks, widening = whole.table, room.tile, room.marks, np.float32(whole.widening)
    norms, floors = load(marks, _NORM, 0) * LOWER_GAIN, zeros_for(marks) - math.inf
    for row in recent:
        j = max(labels[row], 0)
        if room.visits[j] != vector:
            room.visits[j] = vector
            least = item(table, j, LOWEST_PEAK) - item(table, j, GAIN) * norms
            least = least - half_square(table, j, tile, len(tile)) * widening
            floors = where_less(floors, least, least, floors)
    store(marks, _FLOOR, 0, floors)


@block
def _try_pairs(
    search: LabelSearch, rows: SingleArray, own: IntArray, listed: IntArray, marks: SingleArray
) -> None:
    """Bound each pair on all features. Keep each row's floor, and its two highest upper bounds."""
    table, scales, shifts = search.whole.table, search.scales, search.shifts
    widening, lower_gain = np.float32(search.whole.widening), np.float32(LOWER_GAIN)
    for p in range(len(listed)):
        j, t = component_of(listed[p]), row_of(listed[p])
        squares, row = zeros_for(rows), own[t] & NOT_NEGATIVE
        for i in range(0, rows.shape[1], SINGLE_WIDTH):
            y = load(rows, row, i) * load(scales, j, i) - load(shifts, j, i)
            squares += y * y
        half, error = total(squares), item(table, j, GAIN) * marks[_NORM, t]
        most = item(table, j, CEILING) + error - half
        if most < marks[_FLOOR, t]:
            continue
        least = item(table, j, LOWEST_PEAK) - error * lower_gain - half * widening
        if least > marks[_FLOOR, t]:
            marks[_FLOOR, t] = least
        most = most if most < math.inf else np.float32(math.inf)  # never NaN
        marks[_RIVAL, t] = max(marks[_RIVAL, t], min(marks[_BEST, t], most))
        if most > marks[_BEST, t]:
            marks[_BEST, t], marks[_LABEL, t] = most, j


@kernel(
    *[given(2, types.float32)] * 2,
    given(1, types.int64),
    grouped(LabelSearch),
    grouped(Room),
    written(1, types.int64),
)
def _search(
    rows: SingleArray,
    keys: SingleArray,
    order: IntArray,
    search: LabelSearch,
    room: Room,
    labels: IntArray,
) -> bool:
    """Label the rows in this order. Returns whether that was quick enough to go on to the end."""
    tile, first_sums, second_sums, box, marks, listed, visits, pending = room
    k, credit = len(search.whole.table), _GRACE * _MOST_WORK * len(search.whole.table)
    for j in range(k):
        visits[j] = -1
    for start in range(0, len(order), SINGLE_WIDTH):
        own = order[start : start + SINGLE_WIDTH]
        pairs.gather(rows, own, tile)
        for t in range(SINGLE_WIDTH):
            marks[_NORM, t] = keys[_NORM, own[min(t, len(own) - 1)]]
            marks[_BEST, t] = marks[_RIVAL, t] = -math.inf
        _set_floors(search.whole, order[max(start - _RECENT, 0) : start], labels, start, room)

        sum_features(tile, search.first.edges, first_sums)
        sum_features(tile, search.second.edges, second_sums)
        norm, floor = marks[_NORM, 0], marks[_FLOOR, 0]
        for t in range(SINGLE_WIDTH):
            norm, floor = max(norm, marks[_NORM, t]), min(floor, marks[_FLOOR, t])
        for a in range(PANEL):
            low = high = first_sums[a, 0]
            for t in range(SINGLE_WIDTH):
                low, high = min(low, first_sums[a, t]), max(high, first_sums[a, t])
            box[a, 0], box[a, 1] = low, high
        count = list_near_box(search.columns, box, norm, floor, k, listed)

        norms, lanes = load(marks, _NORM, 0), (2 << (len(own) - 1)) - 1
        credit += _MOST_WORK * k
        for at in range(0, count, _TOGETHER):
            some, floors, n_pairs = (
                listed[at : min(at + _TOGETHER, count)],
                load(marks, _FLOOR, 0),
                0,
            )
            left = shorten(search.first.table, first_sums, norms, floors, some)
            for place in range(left):
                j = some[place]
                bits = reaching(
                    floors, bound(search.second.table, j, second_sums, _MORE_SUMS, norms)
                )
                n_pairs = list_bits(bits & lanes, j << pairs.ROW_BITS, pending, n_pairs)
            _try_pairs(search, rows, own, pending[:n_pairs], marks)
            credit -= len(some) * PANEL + left * len(second_sums) + n_pairs * _PAIR_WORK

        for t in range(len(own)):
            if marks[_RIVAL, t] < marks[_FLOOR, t] <= marks[_BEST, t]:
                labels[own[t]] = marks[_LABEL, t]
        if credit < 0:
            return False
    return True
