"""The sweep that evaluates few components for each row, a batch of rows at a time.

The screen bounds every pair from above, and guesses each row's component. The guess's exact value,
less the margin, is the row's floor. Only pairs whose bound reaches the floor are evaluated, and
each raises the floor if it can. Those that end within the margin of the best share the row.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numba import types

from daskgmm._kernels.compiled import bounds, pairs
from daskgmm._kernels.compiled.bits import bits_not_less, count_bits, lowest_bit
from daskgmm._kernels.compiled.bounds import FLOOR, GUESS, NORM, ROUNDOFF, Screen
from daskgmm._kernels.compiled.compiler import block, grouped, kernel
from daskgmm._kernels.compiled.layout import (
    TILE,
    Buffers,
    ByRow,
    Components,
    Float,
    Floats2,
    Integers1,
    SingleArray,
    Singles2,
    Sums,
)
from daskgmm._kernels.compiled.pairs import ROW_BITS, component_of, row_of
from daskgmm._kernels.compiled.softmax import exp, log
from daskgmm._kernels.compiled.sweep import ROWS, TRIANGULAR
from daskgmm._kernels.compiled.vectors import (
    SINGLE_WIDTH,
    WIDTH,
    load,
    store,
)
from daskgmm._types import FloatArray

# Rows of the `per_row` buffer.
TOP, MASS, LOG_MASS, SCALE = range(4)

_TRIAL = 32  # rows in the first batch, which is dear if screening does not pay
_PENDING = 256  # pairs evaluated together: more keep the processor busy, fewer raise floors sooner
_UNROLLED = 4  # pairs listed without a branch, which could not be predicted


class Batch(NamedTuple):
    """Room for b rows. Lists of pairs have room for them all, and for one more vector."""

    rows: Floats2  # (b, pitch), padded with zeros
    heads: Singles2  # (m, ·)
    bounds: Singles2  # (k, ·)
    marks: Singles2  # (3, ·): see `bounds`
    per_row: Floats2  # (4, ·)
    labels: Integers1  # (b,)
    starts: Integers1  # (k + 1,)
    pairs: Integers1
    values: Floats2  # (1, ·): the pairs' log joint densities, and then their responsibilities


class Limits(NamedTuple):
    """When to stop, in the costs of evaluating one pair, and for the average row."""

    kept_cost: Float  # of a pair that is kept
    most_spent: Float  # on all pairs
    most_wasted: Float  # on pairs that pass the screen and are then dropped


@block
def _read(values: FloatArray | SingleArray, rows: FloatArray) -> None:
    for t in range(len(values)):
        for i in range(values.shape[1]):
            rows[t, i] = values[t, i]


@block
def _list_guesses(batch: Batch, n: int) -> None:
    """Pair each row with its guess, in a counting sort."""
    starts, labels = batch.starts, batch.labels
    for j in range(len(starts)):
        starts[j] = 0
    for t in range(n):
        labels[t] = int(batch.marks[GUESS, t])
        starts[labels[t] + 1] += 1
    for j in range(1, len(starts)):
        starts[j] += starts[j - 1]
    for t in range(n):
        batch.pairs[starts[labels[t]]] = labels[t] << ROW_BITS | t
        starts[labels[t]] += 1


@block
def _list_passing(batch: Batch, n: int, gains: SingleArray, j: int, count: int) -> tuple[int, int]:
    """List the pairs that reach their floors, from component j on, until enough are pending."""
    marks, listed, enough = batch.marks, batch.pairs, count + _PENDING
    while j < len(gains) and count < enough:
        for t in range(0, n, SINGLE_WIDTH):
            most = load(batch.bounds, j, t) + gains[j] * load(marks, NORM, t)
            bits = bits_not_less(most, load(marks, FLOOR, t))
            if n - t < SINGLE_WIDTH:
                bits &= (1 << (n - t)) - 1
            at, count = count, count + count_bits(bits)
            while True:
                for step in range(_UNROLLED):
                    listed[(at + step) & 0xFFFFFFFF] = (j << ROW_BITS) + t + lowest_bit(bits)
                    bits &= bits - 1
                at += _UNROLLED
                if not bits:
                    break
        j += 1
    return j, count


@block
def _keep_close(batch: Batch, start: int, stop: int, margin: float) -> int:
    """Drop the pairs that trail their row's best by more than the margin. Returns the new stop."""
    listed, values, top = batch.pairs[start:stop], batch.values[0][start:stop], batch.per_row[TOP]
    kept = 0
    for p in range(len(listed)):
        pair, value = listed[p], values[p]
        listed[kept], values[kept] = pair, value
        kept += not value < top[row_of(pair)] - margin
    return start + kept


@block
def _evaluate(
    components: Components, buffers: Buffers, batch: Batch, start: int, stop: int, margin: float
) -> int:
    """Evaluate some pairs, raise their rows' floors, and keep the close ones."""
    listed, values, top = batch.pairs[start:stop], batch.values[0][start:stop], batch.per_row[TOP]
    if components.form == TRIANGULAR:
        pairs.evaluate_triangular(batch.rows, listed, components, buffers, values)
    else:
        pairs.evaluate_diagonal(batch.rows, listed, components, values)
    stop = _keep_close(batch, start, stop, margin)
    largest = components.constants[components.origin]
    for p in range(stop - start):
        t = row_of(listed[p])
        top[t] = max(top[t], values[p])
        floor = top[t] - largest - margin  # ≤ 0
        batch.marks[FLOOR, t] = floor * (1 + ROUNDOFF) - abs(largest) * ROUNDOFF**2
    return stop


@block
def _softmax(batch: Batch, count: int, n: int, weights: FloatArray, totals: FloatArray) -> None:
    """`softmax.softmax` for a list of pairs."""
    listed, values, per_row = batch.pairs, batch.values, batch.per_row
    for t in range(n):
        per_row[MASS, t] = 0.0
    for p in range(count - 1, -1, -1):  # backwards, so that the first of equals is the label
        t = row_of(listed[p])
        values[0, p] -= per_row[TOP, t]
        batch.labels[t] = component_of(listed[p]) if values[0, p] == 0 else batch.labels[t]
    for p in range(0, count, WIDTH):
        store(values, 0, p, exp(load(values, 0, p)))
    for p in range(count):
        per_row[MASS, row_of(listed[p])] += values[0, p]
    for t in range(0, n, WIDTH):
        store(per_row, LOG_MASS, t, log(load(per_row, MASS, t)))
    likelihood = entropy = 0.0
    for t in range(n):
        weight = weights[t] if len(weights) else 1.0
        per_row[SCALE, t] = weight / per_row[MASS, t]
        likelihood += weight * (per_row[TOP, t] + per_row[LOG_MASS, t])
        entropy += weight * per_row[LOG_MASS, t]
    totals[0] += likelihood
    totals[1] += entropy
    for p in range(count):
        values[0, p] *= per_row[SCALE, row_of(listed[p])]


@block
def _select(
    components: Components,
    screen: Screen,
    buffers: Buffers,
    batch: Batch,
    n: int,
    d: int,
    margin: float,
) -> tuple[int, int]:
    """List the close pairs with their values. Counts those that passed the screen, and them."""
    for t in range(n):
        batch.pairs[t], batch.per_row[TOP, t] = t, -math.inf
    for t in range(0, n, TILE):
        size = pairs.gather(batch.rows, batch.pairs[t : min(t + TILE, n)], buffers.tile)
        bounds.narrow(buffers, size, screen, batch.heads, batch.marks, t)
    bounds.bound(components.form, batch.heads, n, screen, batch.bounds)
    bounds.guess(batch.bounds, n, screen, d, batch.marks)
    _list_guesses(batch, n)
    j = passed = kept = 0
    _evaluate(components, buffers, batch, kept, n, margin)
    while j < len(screen.gains):
        j, listed = _list_passing(batch, n, screen.gains, j, kept)
        passed += listed - kept
        kept = _evaluate(components, buffers, batch, kept, listed, margin)
    return passed, _keep_close(batch, 0, kept, margin)


@kernel(
    *ROWS,
    *map(grouped, (Components, Buffers, Sums, ByRow, Screen, Batch, Limits)),
    types.intp,
    types.float64,
)
def sweep_screened(
    doubles: FloatArray,
    singles: SingleArray,
    weights: FloatArray,
    components: Components,
    buffers: Buffers,
    sums: Sums,
    by_row: ByRow,
    screen: Screen,
    batch: Batch,
    limits: Limits,
    first_row: int,
    margin: float,
) -> tuple[int, int]:
    """`sweep`, while few pairs pass. Returns the next row, and how many pairs were kept."""
    n_rows, d = max(len(doubles), len(singles)), max(doubles.shape[1], singles.shape[1])
    start, n, wasted, kept = first_row, _TRIAL, 0, 0
    while start < n_rows:
        n = min(n, n_rows - start)
        if len(doubles):
            _read(doubles[start : start + n], batch.rows)
        else:
            _read(singles[start : start + n], batch.rows)
        passed, count = _select(components, screen, buffers, batch, n, d, margin)
        _softmax(batch, count, n, weights[start : start + n], sums.totals)

        listed, resp = batch.pairs[:count], batch.values[0]
        if len(by_row.labels):
            for t in range(n):
                by_row.log_density[start + t] = batch.per_row[TOP, t] + batch.per_row[LOG_MASS, t]
                by_row.labels[start + t] = batch.labels[t]
        if len(by_row.proba):
            for p in range(count):
                by_row.proba[start + row_of(listed[p]), component_of(listed[p])] = resp[p]
        if len(sums.weight) and components.form == TRIANGULAR:
            pairs.add_triangular(batch.rows, listed, resp, components.means, buffers, sums)
        elif len(sums.weight):
            pairs.add_diagonal(batch.rows, listed, resp, components.means, sums)

        start, n = start + n, len(batch.rows)
        done, wasted, kept = start - first_row, wasted + passed - count, kept + count
        spent = wasted + kept * limits.kept_cost
        if spent > limits.most_spent * done or wasted > limits.most_wasted * done:
            break
    return start, kept
