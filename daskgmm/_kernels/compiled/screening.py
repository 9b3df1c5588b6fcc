"""Whether to screen, and with how long a head: decided by counting pairs, never by a clock.

Costs are in float64 multiply-adds of a well-fed processor. They are rough fits to measurements,
and an error in them costs only time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from daskgmm._kernels.compiled.bits import WORD
from daskgmm._kernels.compiled.layout import pitch_of, singles, zero_rows
from daskgmm._kernels.compiled.pairs import GROUP, Batch
from daskgmm._kernels.compiled.screened import Limits
from daskgmm._kernels.compiled.vectors import SINGLE_WIDTH, WIDTH
from daskgmm._kernels.layout import PANEL, aligned
from daskgmm._kernels.sweep import DIAGONAL, SHARED, TRIANGULAR

NO_LIMITS = Limits(1.0, math.inf, math.inf)

# Smaller jobs would feel the preparation and the trial batch, should these prove wasted.
_LEAST_ROWS = 400
_LEAST_COST = 3e7
_SURE_GAIN = 0.85  # of the plain sweep's cost: nearer to it, errors in the costs would decide
FEW = 2.0  # pairs a row that the screen must be able to afford, to be worth a trial
_RUN_SHARE = 8  # a typical run has this many times a component's own share of the rows

_TRIANGULAR_HEAD = 1 / 4  # of the features
# A diagonal head starts with a few sums, which suffice if the features are correlated. If they let
# too many pairs pass, it takes enough to tell most components apart, and from there it grows.
_FEW_SUMS = 4
_ENOUGH_SUMS = 20
_GROWTH = 1.5
_NEW_HEAD_COST = 100  # of preparing another head, for each feature of each component
_MISSING_HEAD = 1 / 3  # of the features; no tighter bound follows it
_LEAST_MISSING_FEATURES = 16  # with fewer, a bound costs nearly as much as the exact value
_MOST_PASSING = 0.6  # of the pairs with missing values, beyond which bounds save nothing

# The most rows, pairs and cells in a batch. Dense components need long runs of rows. For the
# others, it is worth more that the batch stays in the cache.
_LONG_BATCH = 2048, 2**20, 2**20
_SHORT_BATCH = 256, 2**18, 2**14


class Costs:
    """What one complete row costs."""

    def __init__(self, form: int, k: int, d: int, n: int, moments: bool, rough: bool):
        self.form, self.k, self.d, self.n = form, k, d, n
        distance = self._distance(d)
        if form == TRIANGULAR:
            # A component's run of rows is padded to whole vectors, a waste if it is short.
            padded = distance * (1 + WIDTH / (1 + _RUN_SHARE * batch_size(n, k, d, True) / k))
            self.dropped, exact, pair_scatter = padded / 4 + 250, 1.7 * padded + 700, padded + 250
            scatter = distance / 3  # the plain sweep leaves out most rows too
        else:
            self.dropped, exact = d + 100.0, 4.0 * d + 200
            scatter, pair_scatter = 2.3 * d, 8.0 * d + 100
        softmax = 25
        self.plain = k * (distance + softmax + (scatter if moments else 0)) / (2 if rough else 1)
        self.kept = exact + (pair_scatter if moments else 0)
        self.by_row = 8 * d + 300  # for its copy, and the bookkeeping

    def attempts(self) -> Iterator[tuple[int, Limits]]:
        """The heads to try in turn, each with the limits at which the next takes over."""
        if self.form == SHARED or self.n < _LEAST_ROWS or self.n * self.plain < _LEAST_COST:
            return
        d = self.d
        if self.form == TRIANGULAR:
            head = whole_panels(d * _TRIANGULAR_HEAD)
            yield head, self.limits(head, head)
            return
        head = min(_FEW_SUMS, d)
        while True:
            longer = min(whole_panels(max(head * _GROWTH, min(d / 3, _ENOUGH_SUMS))), d)
            yield head, self.limits(head, longer)
            if head == d:
                return
            head = longer

    def limits(self, head: int, longer: int) -> Limits:
        most_wasted = math.inf
        if longer > head:  # the waste is taken to fall as the square of the head's length
            saved = self.dropped * (1 - (head / longer) ** 2)
            more = (
                self._screen(longer)
                - self._screen(head)
                + _NEW_HEAD_COST * self.k * self.d / self.n
            )
            most_wasted = more / saved
        most_spent = (_SURE_GAIN * self.plain - self._screen(head) - self.by_row) / self.dropped
        return Limits(self.kept / self.dropped, most_spent, most_wasted)

    def _screen(self, head: int) -> float:
        return self.k * ((self._distance(head) if self.form == TRIANGULAR else 2.2 * head) / 2 + 5)

    def _distance(self, d: int) -> float:
        if self.form == TRIANGULAR:
            return d * (d + PANEL) / 2
        return 2.0 * d if self.form == DIAGONAL else 1.2 * d


def attempts_with_missing_values(k: int, d: int) -> Iterator[tuple[int, Limits]]:
    """As `Costs.attempts`. The last one has no head, and evaluates all pairs."""
    if d >= _LEAST_MISSING_FEATURES and k * _MOST_PASSING > FEW:
        head = pitch_of(whole_panels(min(d * _MISSING_HEAD, max(_ENOUGH_SUMS, d / 4))))
        yield head, Limits(1.0, k * _MOST_PASSING, math.inf)
    yield 0, NO_LIMITS


def whole_panels(length: float) -> int:
    return PANEL * math.ceil(length / PANEL)


def batch_size(n: int, k: int, d: int, dense: bool) -> int:
    most_rows, most_pairs, most_cells = _LONG_BATCH if dense else _SHORT_BATCH
    size = max(min(n, most_rows, most_pairs // k, most_cells // max(d, 1)), 1)
    return size + -size % WORD


def new_batch(size: int, k: int, d: int) -> Batch:
    stride = size + 16  # no power of two: those share cache sets
    room = k * size + SINGLE_WIDTH
    return Batch(
        rows=zero_rows(size, d),
        bounds=aligned((k, stride), np.float32),
        group=singles(GROUP, stride),
        marks=singles(4, stride),
        per_row=np.ones((4, stride)),
        labels=np.empty(size, np.int64),
        starts=np.empty(k + 1, np.int64),
        pairs=np.empty(room, np.int64),
        values=np.empty((1, room)),
    )
