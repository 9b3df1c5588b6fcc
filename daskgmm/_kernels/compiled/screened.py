"""The sweep that evaluates few components for each row, a batch of rows at a time.

A cheap upper bound on every log joint density comes first, and gives a guess of each row's
component. The guess's exact value, less the margin, is the row's floor. Only pairs whose bound
reaches the floor are evaluated, and each raises the floor if it can. The pairs that end within the
margin of the best one share the row.

What depends on the kind of component is in a `model`: a named tuple with these methods.

    prepare(batch, n)                       Do what the n rows of a batch need once.
    bound(batch, n, first, out)             Bound the components from `first` on, for all rows.
    refine(batch, pairs, values, margin)    Move the pairs that tighter bounds leave to the front,
                                            and count them. `values` moves with them, and holds
                                            what other terms add to each pair.
    evaluate(rows, pairs, values)           Add the pairs' exact log joint densities to `values`.
    add(rows, pairs, resp, start, sums)     Add the pairs' statistics, given their weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from daskgmm._kernels.compiled.bits import NOT_NEGATIVE, WORD, bits_at_most, list_bits
from daskgmm._kernels.compiled.compiler import block, grouped, kernel, method
from daskgmm._kernels.compiled.layout import (
    ROWS,
    Boolean,
    ByRow,
    Float,
    SingleArray,
    Singles1,
    Sums,
)
from daskgmm._kernels.compiled.pairs import (
    ESTIMATE,
    FLOOR,
    GROUP,
    GUESS,
    NORM,
    ROW_BITS,
    Batch,
    component_of,
    lowered,
    row_of,
)
from daskgmm._kernels.compiled.softmax import exp, log
from daskgmm._kernels.compiled.terms import Terms, add_terms, find_slots
from daskgmm._kernels.compiled.vectors import (
    LANES,
    SINGLE_WIDTH,
    WIDTH,
    load,
    load_register,
    store,
    where_less,
    zeros_for,
)
from daskgmm._types import FloatArray, IntArray

# Rows of `Batch.per_row`.
TOP, MASS, LOG_MASS, SCALE = range(4)

_TRIAL = 32  # rows in the first batch, which is wasted work if screening does not pay
_PENDING = 256  # pairs evaluated together: more keep the processor busy, fewer raise floors sooner
_BASE_SLACK = 2.0**-44  # covers the float64 rounding of exact values, which include the base

_prepare, _bound, _refine = method("prepare"), method("bound"), method("refine")
_evaluate, _add = method("evaluate"), method("add")


class Screen(NamedTuple):
    """How to read a model's bounds. With empty gains, all pairs are evaluated."""

    base: Float  # bounds and floors are relative to it, which keeps them small
    discounts: Singles1  # (k,): a row's guess is the component whose bound, less this, is highest
    gains: Singles1  # (k,): times a row's norm, this covers the rounding errors of a bound
    # Whether `refine` finds lower bounds too. Then it raises the floors itself and writes its upper
    # bounds to `values`, and labels need exact values only where the two bounds leave a doubt.
    two_sided: Boolean


def discounts_for(ceilings: SingleArray, seen: float) -> SingleArray:
    """For bounds that see this share of each squared distance, and take the rest to be like it."""
    return np.where(np.isfinite(ceilings), ceilings, 0) * np.float32(1 - seen)


class Limits(NamedTuple):
    """When to stop. The costs are for the average row, in units of a pair that is dropped."""

    kept_cost: Float  # of a pair that is kept
    most_spent: Float  # on all pairs
    most_wasted: Float  # on pairs that pass the screen and are then dropped


@block
def _copy_columns(values: FloatArray | SingleArray, first: int, rows: FloatArray) -> None:
    # Eight rows at a time use whole cache lines on both sides, in C and in Fortran order.
    for start in range(0, len(values), 8):
        some, copies = values[start : start + 8], rows[start:]
        for i in range(first, values.shape[1]):
            for t in range(len(some)):
                copies[t, i] = some[t, i]


@block
def read(doubles: FloatArray, singles: SingleArray, rows: FloatArray) -> None:
    whole = doubles.shape[1] // LANES * LANES if doubles.strides[1] == doubles.itemsize else 0
    for t in range(len(doubles)):
        for i in range(0, whole, LANES):
            store(rows, t, i, load_register(doubles, t, i))
    _copy_columns(doubles, whole, rows)
    _copy_columns(singles, whole, rows)


@block
def _keep_bounds(screen: Screen, batch: Batch, n: int, first: int, last: int) -> None:
    """Allow for rounding in a group's bounds, keep them, and improve each row's guess."""
    marks, bounds = batch.marks, batch.bounds[first:last]
    discounts, gains = screen.discounts[first:], screen.gains[first:]
    for t in range(0, n, SINGLE_WIDTH):
        best, guess, norm = load(marks, ESTIMATE, t), load(marks, GUESS, t), load(marks, NORM, t)
        label = zeros_for(marks) + float(first)
        for j in range(len(bounds)):
            bound = load(batch.group, j, t)
            estimate = bound - discounts[j]
            guess, label = where_less(best, estimate, label, guess), label + 1.0
            best = where_less(best, estimate, estimate, best)
            bound += gains[j] * norm
            store(bounds, j, t, where_less(bound, math.inf, bound, math.inf))  # never NaN
        store(marks, ESTIMATE, t, best)
        store(marks, GUESS, t, guess)


@block
def _list_guesses(batch: Batch, n: int) -> None:
    """Pair each row with its guess, in a counting sort. NaN keeps these pairs off later lists."""
    starts, labels = batch.starts, batch.labels
    for j in range(len(starts)):
        starts[j] = 0
    for t in range(n):
        labels[t] = j = int(batch.marks[GUESS, t])
        starts[j + 1] += 1
        batch.bounds[j, t] = math.nan
    for j in range(1, len(starts)):
        starts[j] += starts[j - 1]
    for t in range(n):
        batch.pairs[starts[labels[t]]] = labels[t] << ROW_BITS | t
        starts[labels[t]] += 1


@block
def _list_passing(batch: Batch, n: int, screened: bool, j: int, count: int) -> tuple[int, int]:
    """List the pairs that reach their floors, from component j on, until enough are pending."""
    bounds, marks, enough = batch.bounds, batch.marks, count + _PENDING
    while j < len(bounds) and count < enough:
        for start in range(0, n, WORD):
            bits = -1
            if screened:
                bits = 0
                for t in range(0, WORD, SINGLE_WIDTH):
                    floors = load(marks, FLOOR, start + t)
                    bits |= bits_at_most(floors, load(bounds, j, start + t)) << t
            if n - start < WORD:
                bits &= (1 << (n - start)) - 1
            count = list_bits(bits, (j << ROW_BITS) + start, batch.pairs, count)
        j += 1
    return j, count


@block
def _keep_close(batch: Batch, start: int, stop: int, margin: float) -> int:
    """Drop the pairs that trail their row's best by more than the margin. Returns the new stop."""
    listed, values, top = batch.pairs[start:stop], batch.values[0][start:stop], batch.per_row[TOP]
    kept = 0
    for p in range(len(listed)):
        pair, value = listed[p], values[p]
        listed[kept & NOT_NEGATIVE], values[kept & NOT_NEGATIVE] = pair, value
        kept += not value < top[row_of(pair)] - margin
    return start + kept


@block
def _write_terms(terms: Terms, first_row: int, pairs: IntArray, values: FloatArray) -> None:
    _, offsets, log_proba, _, slots, _ = terms
    if not len(slots):
        for p in range(len(pairs)):
            values[p] = 0.0
        return
    for p in range(len(pairs)):
        j, t = component_of(pairs[p]), row_of(pairs[p])
        value = offsets[first_row + t, j] if len(offsets) else 0.0
        for i in range(slots.shape[1]):
            value += log_proba[slots[t, i], j]
        values[p] = value


@block
def _raise_floors(batch: Batch, start: int, stop: int, base: float, margin: float) -> None:
    listed, values, top = batch.pairs[start:stop], batch.values[0][start:stop], batch.per_row[TOP]
    for p in range(len(listed)):
        t = row_of(listed[p])
        top[t] = best = values[p] if values[p] > top[t] else top[t]
        batch.marks[FLOOR, t] = lowered(best - base - margin - abs(base) * _BASE_SLACK)


@block
def _keep_contested(batch: Batch, count: int, n: int) -> int:
    """Label each row at which only one upper bound reaches the floor. Keep the others' pairs."""
    listed, rivals, kept = batch.pairs, batch.per_row[MASS], 0
    for t in range(n):
        rivals[t] = 0.0
    for p in range(count):
        pair = listed[kept] = listed[p]
        passes = not batch.values[0, p] < batch.marks[FLOOR, row_of(pair)]
        kept += passes
        rivals[row_of(pair)] += passes
    count, kept = kept, 0
    for p in range(count):
        pair = listed[kept] = listed[p]
        if rivals[row_of(pair)] > 1:
            kept += 1
        else:
            batch.labels[row_of(pair)] = component_of(pair)
    return kept


@block
def _softmax(batch: Batch, count: int, n: int, weights: FloatArray, totals: FloatArray) -> None:
    """`softmax.softmax` for a list of pairs. The first of equal components is the label."""
    listed, values, per_row, labels = batch.pairs, batch.values, batch.per_row, batch.labels
    for t in range(n):
        per_row[MASS, t] = 0.0
    for p in range(count):
        j, t = component_of(listed[p]), row_of(listed[p])
        values[0, p] -= per_row[TOP, t]
        labels[t] = j if (values[0, p] == 0) & (j < labels[t]) else labels[t]
    if not len(totals):  # only the labels are wanted
        return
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
def _report(
    batch: Batch, count: int, n: int, start: int, terms: Terms, weight: FloatArray, by_row: ByRow
) -> None:
    """Write the results by row, and add the components' weights and the counts of levels."""
    log_density, labels, proba = by_row
    for t in range(n if len(labels) else 0):
        labels[start + t] = batch.labels[t]
    for t in range(n if len(log_density) else 0):
        log_density[start + t] = batch.per_row[TOP, t] + batch.per_row[LOG_MASS, t]
    for p in range(count):
        j, t, share = component_of(batch.pairs[p]), row_of(batch.pairs[p]), batch.values[0, p]
        if len(weight):
            weight[j] += share
        if len(proba):
            proba[start + t, j] = share
        for i in range(terms.slots.shape[1] if len(terms.counts) else 0):
            terms.counts[terms.slots[t, i], j] += share


def _sweep_pairs(
    doubles: FloatArray,
    singles: SingleArray,
    weights: FloatArray,
    terms: Terms,
    model: Any,
    screen: Screen,
    batch: Batch,
    sums: Sums,
    by_row: ByRow,
    limits: Limits,
    first_row: int,
    margin: float,
) -> tuple[int, int]:
    """Sweep the rows while few pairs pass. Returns the next row, and how many pairs were kept."""
    n_rows, k, screened = max(len(doubles), len(singles)), len(batch.bounds), len(screen.gains) > 0
    start, n, wasted, all_kept = first_row, _TRIAL if screened else len(batch.rows), 0, 0
    postponed = screen.two_sided and not len(sums.totals)  # exact values wait until the end
    while start < n_rows:
        n = min(n, n_rows - start)
        read(doubles[start : start + n], singles[start : start + n], batch.rows)
        find_slots(terms, start, n)
        for t in range(n):
            batch.per_row[TOP, t] = batch.marks[FLOOR, t] = batch.marks[ESTIMATE, t] = -math.inf
            batch.marks[GUESS, t] = 0.0
        _prepare(model, batch, n)
        j = kept = listed = 0
        if screened:
            for first in range(0, k, GROUP):
                group = batch.group[: k - first]
                _bound(model, batch, n, first, group)
                add_terms(terms, start, n, first, group)
                _keep_bounds(screen, batch, n, first, first + len(group))
            _list_guesses(batch, n)
            listed = n
        for t in range(n):
            batch.labels[t] = k - 1
        while True:
            wasted += listed - kept
            pairs, values = batch.pairs[kept:listed], batch.values[0][kept:listed]
            _write_terms(terms, start, pairs, values)
            if postponed or (screened and j > 0):
                listed = kept + _refine(model, batch, pairs, values, margin)
            if postponed and j == k:
                kept, listed = 0, _keep_contested(batch, listed, n)
            if not postponed or j == k:
                pairs, values = batch.pairs[kept:listed], batch.values[0][kept:listed]
                _write_terms(terms, start, pairs, values)
                _evaluate(model, batch.rows, pairs, values)
                listed = _keep_close(batch, kept, listed, margin)
                _raise_floors(batch, kept, listed, screen.base, margin)
            kept = listed
            if j == k:
                break
            j, listed = _list_passing(batch, n, screened, j, kept)
        kept = _keep_close(batch, 0, kept, margin)

        _softmax(batch, kept, n, weights[start : start + n], sums.totals)
        _report(batch, kept, n, start, terms, sums.weight, by_row)
        _add(model, batch.rows, batch.pairs[:kept], batch.values[0], start, sums)

        start, n = start + n, len(batch.rows)
        done, wasted, all_kept = start - first_row, wasted - kept, all_kept + kept
        spent = wasted + all_kept * limits.kept_cost
        if spent > limits.most_spent * done or wasted > limits.most_wasted * done:
            break
    return start, all_kept


def sweep_of(model: type) -> Callable[..., tuple[int, int]]:
    """The kernel for one kind of model."""
    groups = map(grouped, (Terms, model, Screen, Batch, Sums, ByRow, Limits))
    return kernel(*ROWS, *groups, types.intp, types.float64)(_sweep_pairs)
