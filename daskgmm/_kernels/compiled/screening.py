"""Whether to screen, and with how long a head: decided by counting pairs, never by a clock.

Costs are in float64 multiply-adds of a well-fed processor. They are rough fits to measurements,
and an error in them costs only time.
"""

from __future__ import annotations

import math

import numpy as np

from daskgmm._kernels.compiled.bounds import Screen, fill_screen
from daskgmm._kernels.compiled.layout import ByRow, Components, SingleArray, Sums, aligned, scratch
from daskgmm._kernels.compiled.screened import Batch, Limits, sweep_screened
from daskgmm._kernels.compiled.vectors import LANES, SINGLE_WIDTH, WIDTH
from daskgmm._kernels.layout import PANEL
from daskgmm._kernels.sweep import DIAGONAL, SHARED, TRIANGULAR
from daskgmm._types import FloatArray

# Smaller jobs would feel the preparation and the trial batch, should these prove wasted.
_LEAST_ROWS, _LEAST_COST = 400, 3e7
_SURE_GAIN = 0.85  # of the plain sweep's cost: nearer to it, errors in the costs would decide
_FEW = 2  # pairs a row that the screen must be able to afford, to be worth a trial
_FIRST_HEAD = 1 / 3  # of the features; a shorter head is cheaper, and lets more pairs pass
_LONGEST_FIRST_SUMS = 20  # so many sums of features already tell most components apart
_GROWTH = 1.5  # of a head that lets too many pass, which is taken to halve the waste
_RUN_SHARE = 8  # a typical run has this many times a component's own share of the rows
_TYPICAL = 15  # components whose medians give the origin and the units

# The most rows and pairs in a batch. Triangular components need long runs of rows; for the others
# the cache is worth more.
_LONG_BATCH, _SHORT_BATCH = (2048, 2**20), (256, 2**18)
_MOST_CELLS = 2**18


def sweep_if_it_pays(
    cells: tuple[FloatArray, SingleArray],
    weights: FloatArray,
    components: Components,
    sums: Sums,
    by_row: ByRow,
    margin: float,
    against_float32: bool,
) -> int:
    """Sweep the leading rows with a screen while that is cheaper than without, and count them."""
    form, k = components.form, len(components.means)
    n, d = max(cells[0].shape, cells[1].shape)
    if n < _LEAST_ROWS or form == SHARED:
        return 0
    costs = _Costs(form, k, d, _batch_size(components, n), moments=len(sums.weight) > 0)
    if against_float32:
        costs.plain /= 2
    if n * costs.plain < _LEAST_COST:
        return 0
    first = d * _FIRST_HEAD if form == TRIANGULAR else min(d * _FIRST_HEAD, _LONGEST_FIRST_SUMS)
    done, head, kept_a_row = 0, _head_of(first, d), float(_FEW)
    while done < n:
        longer = _head_of(head * _GROWTH, d)
        limits = costs.limits(head, longer)
        if kept_a_row * limits.kept_cost > limits.most_spent:
            break
        screen, batch = _screen(components, d, head), _batch(components, n - done, head)
        given = components, scratch.buffers(d, 1), sums, by_row, screen, batch, limits
        stop, kept = sweep_screened(*cells, weights, *given, done, margin)
        if head == d:
            return stop
        done, head, kept_a_row = stop, longer, kept / (stop - done)
    return done


class _Costs:
    """What one row costs."""

    def __init__(self, form: int, k: int, d: int, batch: int, moments: bool):
        self.form, self.k = form, k
        distance = self._distance(d)
        if form == TRIANGULAR:
            # A component's run of rows is padded to whole vectors, which is dear if it is short.
            padded = distance * (1 + WIDTH / (1 + _RUN_SHARE * batch / k))
            scatter, self.pair, pair_scatter = distance, padded + 150, padded + 250
        else:
            scatter, self.pair, pair_scatter = 2.3 * d, 4.0 * d + 150, 10.0 * d + 200
        softmax = 25
        self.plain = k * (distance + softmax + (scatter if moments else 0))
        self.kept = self.pair + (pair_scatter if moments else 0)
        self.guess = self.pair + 20 * d + 400  # with the row's copy and bookkeeping

    def limits(self, head: int, longer: int) -> Limits:
        most_wasted = math.inf
        if longer > head:
            most_wasted = 2 * (self._screen(longer) - self._screen(head)) / self.pair
        most_spent = (_SURE_GAIN * self.plain - self._screen(head) - self.guess) / self.pair
        return Limits(self.kept / self.pair, most_spent, most_wasted)

    def _screen(self, head: int) -> float:
        return self.k * (self._distance(head) / 2 + 8)

    def _distance(self, d: int) -> float:
        if self.form == TRIANGULAR:
            return d * (d + PANEL) / 2
        return 2.0 * d if self.form == DIAGONAL else 1.2 * d


def _head_of(length: float, d: int) -> int:
    return min(PANEL * math.ceil(length / PANEL), d)


def _screen(components: Components, d: int, head: int) -> Screen:
    k = len(components.means)
    some = slice(None, None, math.ceil(k / _TYPICAL))
    panels, scales = np.empty((0, 0, 0, PANEL), np.float32), np.empty((0, 0), np.float32)
    if components.form == TRIANGULAR:
        edges, i = np.arange(head + 1), np.arange(head)
        units = _median(components.panels[some, i // PANEL, i, i % PANEL])
        panels = np.zeros((k, math.ceil(head / PANEL), head, PANEL), np.float32)
    else:
        edges = np.arange(head + 1) * d // head
        sizes = edges[1:] - edges[:-1]  # dividing by their roots keeps an isotropic U isotropic
        units = _median(components.scales[some, :d]) / np.sqrt(sizes).repeat(sizes)
        scales = np.empty((k, head), np.float32)
    origin = _median(components.means[some, : len(units)])
    ceilings, gains = np.empty((2, k), np.float32)
    means = np.empty((k, head), np.float32)
    screen = Screen(edges, origin, units, ceilings, gains, means, panels, scales)
    fill_screen(components, screen, np.empty((3, d)))
    return screen


def _median(matrix: FloatArray) -> FloatArray:
    return np.sort(matrix, axis=0)[len(matrix) // 2].copy()  # far faster than np.median


def _batch_size(components: Components, n: int) -> int:
    k, pitch = components.means.shape
    longest, most_pairs = _LONG_BATCH if components.form == TRIANGULAR else _SHORT_BATCH
    size = max(min(n, longest, most_pairs // k, _MOST_CELLS // pitch), 1)
    return size + -size % SINGLE_WIDTH


def _batch(components: Components, n: int, head: int) -> Batch:
    (k, pitch), size = components.means.shape, _batch_size(components, n)
    stride = size + 16  # no power of two: those share cache sets
    singles, rows = aligned((head + 3 + k, stride), np.float32), aligned((size, pitch))
    singles[: head + 3] = rows[:, -LANES:] = 0.0
    room = k * size + SINGLE_WIDTH
    return Batch(
        rows=rows,
        heads=singles[:head],
        marks=singles[head : head + 3],
        bounds=singles[head + 3 :],
        per_row=np.ones((4, stride)),
        labels=np.empty(size, np.int64),
        starts=np.empty(k + 1, np.int64),
        pairs=np.empty(room, np.int64),
        values=np.empty((1, room)),
    )
