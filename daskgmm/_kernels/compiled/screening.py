"""Decides from operation counts whether to prune by upper bounds, and on how many dimensions.

Costs are in float64 multiply-adds of a well-fed processor. They are rough fits to measurements,
and an error in them costs only time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from daskgmm._kernels.compiled.bits import WORD
from daskgmm._kernels.compiled.layout import pitch_of, singles, zero_rows
from daskgmm._kernels.compiled.pairs import GROUP, Batch
from daskgmm._kernels.compiled.screened import Limits
from daskgmm._kernels.compiled.vectors import SINGLE_WIDTH, WIDTH
from daskgmm._kernels.layout import PANEL, aligned
from daskgmm._kernels.sweep import DIAGONAL, SHARED, TRIANGULAR

# The lengths of a model's heads, and the limits at which the next attempt takes over.
Attempt = tuple[tuple[int, ...], Limits]

NO_LIMITS = Limits(1.0, math.inf, math.inf)

# Smaller jobs would feel the preparation and the trial batch, should these prove wasted.
_LEAST_ROWS = 400
_LEAST_COST = 3e7
# A smaller job still gets one attempt, with a few sums, if the means promise that it will pay.
_LEAST_COST_OF_ONE = 1e7
_SURE_GAIN = 0.85  # of the plain sweep's cost: nearer to it, errors in the costs would decide
FEW = 2.0  # pairs a row that the screen must be able to afford, to be worth a trial
_RUN_SHARE = 8  # a typical run has this many times a component's own share of the rows

_HEAD = 1 / 3  # of the features; a shorter head is cheaper, and lets more pairs pass
_ENOUGH_FEATURES = 16  # for a triangular head, unless that is less than a quarter of them
_ENOUGH_SUMS = 20  # so many sums of features tell most diagonal components apart
# If features are correlated, a few sums rule out most pairs, and only the rest need a longer head.
_FEW_SUMS = 4
_GROWTH = 1.5  # of a head that lets too many pairs pass
_SECOND_HEAD_COST = 120.0  # of a pair that the longer diagonal head drops
_NEW_HEAD_COST = 100  # of preparing another diagonal head, for each feature of each component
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
            self.dropped, exact, pair_scatter = padded / 4 + 400, padded + 400, padded + 250
            scatter = distance / 3  # the plain sweep leaves out most rows too
        else:
            self.dropped = exact = 4.0 * d + 200
            scatter, pair_scatter = 2.3 * d, 8.0 * d + 100
        softmax = 25
        self.plain = k * (distance + softmax + (scatter if moments else 0)) / (2 if rough else 1)
        self.kept = exact + (pair_scatter if moments else 0)
        self.by_row = 8 * d + 300  # for its copy, and the bookkeeping

    def attempts(self, differ_in_sums: Callable[[], bool]) -> Iterator[Attempt]:
        """Longer and longer heads, to be tried in turn."""
        d, triangular, cost = self.d, self.form == TRIANGULAR, self.n * self.plain
        if self.n < _LEAST_ROWS or cost < _LEAST_COST_OF_ONE or self.form == SHARED or not d:
            return
        enough = max(_ENOUGH_FEATURES, d / 4) if triangular else _ENOUGH_SUMS
        head = whole_panels(min(d * _HEAD, enough))
        ample = cost >= _LEAST_COST
        if not triangular and head == _ENOUGH_SUMS and (ample or differ_in_sums()):
            yield (_FEW_SUMS, head), self.limits(_FEW_SUMS, head)
        while ample:
            longer = min(whole_panels(head * _GROWTH), whole_panels(d))
            yield (head,) if triangular else (min(head, d), 0), self.limits(head, longer)
            if head >= d:
                return
            head = longer

    def limits(self, head: int, longer: int) -> Limits:
        triangular, most_wasted = self.form == TRIANGULAR, math.inf
        two_heads = not triangular and head == _FEW_SUMS and longer == _ENOUGH_SUMS
        dropped = _SECOND_HEAD_COST if two_heads else self.dropped
        if longer > head:
            more = self._screen(longer) - self._screen(head)
            if not (triangular or two_heads):
                more += _NEW_HEAD_COST * self.k * self.d / self.n
            # A longer head saves less of a triangular pair, which is mostly dropped soon anyway.
            most_wasted = more / dropped / (1 - (head / longer) ** (1 if triangular else 2))
        most_spent = (_SURE_GAIN * self.plain - self._screen(head) - self.by_row) / dropped
        return Limits(self.kept / dropped, most_spent, most_wasted)

    def _screen(self, head: int) -> float:
        return self.k * ((self._distance(head) if self.form == TRIANGULAR else 2.2 * head) / 2 + 5)

    def _distance(self, d: int) -> float:
        if self.form == TRIANGULAR:
            return d * (d + PANEL) / 2
        return 2.0 * d if self.form == DIAGONAL else 1.2 * d


def attempts_with_missing_values(k: int, d: int) -> Iterator[Attempt]:
    """As `Costs.attempts`. The last one has no head, and evaluates all pairs."""
    if d >= _LEAST_MISSING_FEATURES and k * _MOST_PASSING > FEW:
        head = pitch_of(whole_panels(min(d * _HEAD, max(_ENOUGH_SUMS, d / 4))))
        yield (head,), Limits(1.0, k * _MOST_PASSING, math.inf)
    yield (0,), NO_LIMITS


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
