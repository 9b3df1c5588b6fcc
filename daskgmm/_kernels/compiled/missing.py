"""Gaussian components on rows with missing values, as models for the screened sweep.

`completion.py` fills in the missing values, and the blocks for complete rows do the rest.

A bound is the same computation on the first few features, the head, in float64. Each later
feature i is given the highest density that it can have: Uᵢᵢ/√(2π) if the row has it, and else 1.
"""

from __future__ import annotations

import math
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from daskgmm._kernels.compiled import distances, pairs, scatter
from daskgmm._kernels.compiled.bits import NOT_NEGATIVE
from daskgmm._kernels.compiled.compiler import (
    ANY_MATRIX,
    ANY_SINGLES,
    block,
    inlined,
    kernel,
    written,
)
from daskgmm._kernels.compiled.completion import Workspace, complete
from daskgmm._kernels.compiled.layout import (
    TILE,
    Buffers,
    Components,
    Floats1,
    Floats2,
    Floats3,
    Integer,
    Integers1,
    Integers2,
    SingleArray,
    Sums,
    pitch_of,
    scratch,
)
from daskgmm._kernels.compiled.pairs import Batch, component_of, row_of, run_length
from daskgmm._kernels.compiled.screened import Screen, discounts_for
from daskgmm._kernels.compiled.terms import add_table_rows
from daskgmm._kernels.compiled.vectors import (
    LANES,
    WIDTH,
    load,
    splat,
    store,
    where_less,
)
from daskgmm._kernels.layout import PANEL, aligned
from daskgmm._types import FloatArray, IntArray

SLACK = 2.0**-16  # a bound is raised by this share of its terms, for the rounding to float32
_LOG_2_PI = math.log(2 * math.pi)


class Patterns(NamedTuple):
    """Which features the b rows of a batch lack, and what a sweep finds out about their values."""

    head: Integer  # features in a bound; 0 if there are no bounds
    ceilings: Floats1  # (k,): the constants, relative to the screen's base
    log_sds: Floats2  # (d, k or more): what each missing feature adds to a bound
    features: Integers2  # (b, d + 1): a row's missing features in order, and then -1
    counts: Integers2  # (2, b): how many a row lacks in all, and how many in the head
    groups: Integers1  # (b,): the same number for neighbours that lack the same features
    lanes: Floats2  # (b, LANES): room for `add_table_rows`
    log_volumes: Floats2  # (k, b): ½ log|2πC| of the pairs that were evaluated
    entropy: Floats1  # (n,) or empty: receives Σ w r ½ log|2πeC|
    imputed: Floats2  # (n, d) or no rows: the missing cells receive Σ w r x̂


@kernel(ANY_MATRIX, ANY_SINGLES, written(2, types.uint16))
def describe_patterns(doubles: FloatArray, singles: SingleArray, out: NDArray[np.uint16]) -> None:
    """Write a hash of which features each row lacks, and how many, up to the largest uint16."""
    for row in range(out.shape[1]):
        key = count = 0
        for i in range(max(doubles.shape[1], singles.shape[1])):
            absent = math.isnan(doubles[row, i] if len(doubles) else singles[row, i])
            key, count = 2 * key + absent, count + absent
            key = (key & 0xFFFF) + (key >> 16) * 0x1021
        out[0, row], out[1, row] = key, min(count, 0xFFFF)


@block
def find_patterns(patterns: Patterns, rows: FloatArray, n: int) -> None:
    head, _, _, features, counts, groups, _, _, _, _ = patterns
    for t in range(n):
        count = in_head = 0
        for i in range(features.shape[1] - 1):
            features[t, count & NOT_NEGATIVE] = i
            count += math.isnan(rows[t, i])
            in_head = count if i < head else in_head
        features[t, count], counts[0, t], counts[1, t] = -1, count, in_head
        same = t > 0
        for a in range(count + 1):
            same = same and features[t, a] == features[t - 1, a]
        groups[t] = groups[t - 1] if same else t


@block
def add_entropy(patterns: Patterns, listed: IntArray, resp: FloatArray, start: int) -> None:
    for p in range(len(listed) if len(patterns.entropy) else 0):
        j, t = component_of(listed[p]), row_of(listed[p])
        entropy = patterns.log_volumes[j, t] + 0.5 * patterns.counts[0, t]
        patterns.entropy[start + t] += resp[p] * entropy


@inlined
def noise_volume(patterns: Patterns, j: int, t: int) -> float:
    """½ log|2πD|, for the variances D that row t's missing values have on their own."""
    log_volume = 0.0
    for a in range(patterns.counts[0, t]):
        log_volume += patterns.log_sds[patterns.features[t, a] & NOT_NEGATIVE, j]
    return log_volume


@block
def add_imputed(
    patterns: Patterns,
    run: IntArray,
    resp: FloatArray,
    start: int,
    mean: FloatArray,
    tile: FloatArray,
) -> None:
    """For a run of one component's pairs, whose x̂ - μ is in the tile."""
    for p in range(len(run) if len(patterns.imputed) else 0):
        t = row_of(run[p])
        for a in range(patterns.counts[0, t]):
            i = patterns.features[t, a]
            patterns.imputed[start + t, i] += resp[p] * (mean[i] + tile[i, p])


class DensePairs(NamedTuple):
    """Components with a triangular U, each its own or one for all."""

    components: Components
    precisions: Floats3  # (k or 1, d, pitch)
    head_precisions: Floats3  # (k or 1, head, head): of the marginal on the head
    patterns: Patterns
    space: Workspace
    origin: Floats2  # (1, pitch): zeros, the mean of centred rows
    all_rows: Integers1  # (b,): 0, 1, 2, ...
    buffers: Buffers

    def prepare(self, batch: Batch, n: int) -> None:
        find_patterns(self.patterns, batch.rows, n)

    def bound(self, batch: Batch, n: int, first: int, out: SingleArray) -> None:
        patterns, space, rows, nothing = self.patterns, self.space, batch.rows, batch.values[0][:0]
        tile, squares = self.buffers.tile[: patterns.head], self.buffers.joint
        for j in range(first, first + len(out)):
            own = min(j, len(self.precisions) - 1)
            panels = self.components.panels[own][: patterns.head // PANEL]
            mean, precision = self.components.means[j:], self.head_precisions[own]
            counts = patterns.counts[1]
            for at in range(0, n, TILE):
                run = self.all_rows[at : min(at + TILE, n)]
                size = complete(space, mean, precision, counts, rows, run, tile, nothing, tile)
                distances.triangular(tile, size, self.origin[0], panels, 0, 0.0, squares)
                for t in range(0, size, WIDTH):
                    volume = load(self.space.log_volumes, 0, t)
                    volume = volume * where_less(volume, 0.0, 1 - SLACK, 1 + SLACK)
                    bound = patterns.ceilings[j] + volume + load(squares, 0, t) * (1 - SLACK)
                    store(out, j - first, at + t, bound)
        add_table_rows(patterns.log_sds, patterns.features[:n], patterns.lanes, first, out)

    def refine(self, batch: Batch, listed: IntArray, values: FloatArray, margin: float) -> int:
        return len(listed)

    def evaluate(self, rows: FloatArray, listed: IntArray, values: FloatArray) -> None:
        tile, out, volumes = self.buffers.tile, self.buffers.joint, self.space.log_volumes
        counts, origin = self.patterns.counts[0], self.origin[0]
        while len(listed):
            j, run = component_of(listed[0]), listed[: run_length(listed)]
            own = min(j, len(self.precisions) - 1)
            mean, precision = self.components.means[j:], self.precisions[own]
            n = complete(self.space, mean, precision, counts, rows, run, tile, values[:0], tile)
            panels, constant = self.components.panels[own], self.components.constants[j]
            distances.triangular(tile, n, origin, panels, 0, constant, out)
            for p in range(len(run)):
                t = row_of(run[p])
                log_volume = volumes[0, p] + counts[t] * (_LOG_2_PI / 2)
                values[p] += out[0, p] + log_volume
                self.patterns.log_volumes[j, t] = log_volume
            listed, values = listed[len(run) :], values[len(run) :]

    def add(
        self, rows: FloatArray, listed: IntArray, resp: FloatArray, start: int, sums: Sums
    ) -> None:
        tile, spare, _, _, shares, _, _ = self.buffers
        counts = self.patterns.counts[0]
        add_entropy(self.patterns, listed, resp, start)
        summed = len(sums.weight) > 0
        while len(listed) and (summed or len(self.patterns.imputed)):
            j, run = component_of(listed[0]), listed[: run_length(listed)]
            own = min(j, len(self.precisions) - 1)
            mean, precision = self.components.means[j:], self.precisions[own]
            second, own_resp = (sums.second[own], resp) if summed else (tile, resp[:0])
            n = complete(self.space, mean, precision, counts, rows, run, tile, own_resp, second)
            if summed:
                for p in range(n):
                    shares[0, p] = resp[p] if p < len(run) else 0.0
                scatter.add_dense(tile, n, shares, self.origin, spare, sums.first[j], second)
            add_imputed(self.patterns, run, resp, start, mean[0], tile)
            listed, resp = listed[len(run) :], resp[len(run) :]


class IndependentPairs(NamedTuple):
    """Components with a diagonal U. A missing value has its own mean and variance."""

    components: Components
    patterns: Patterns
    heads: Floats2  # (head, b or more): the first features of the batch

    def prepare(self, batch: Batch, n: int) -> None:
        find_patterns(self.patterns, batch.rows, n)
        pairs.transpose(batch.rows, 0, n, self.heads, 0)

    def bound(self, batch: Batch, n: int, first: int, out: SingleArray) -> None:
        patterns, means, scales = self.patterns, self.components.means, self.components.scales
        for t in range(0, n, WIDTH):
            for a in range(first, first + len(out), 2):
                b = min(a + 1, first + len(out) - 1)
                square_a = square_b = splat(0.0)
                for i in range(len(self.heads)):
                    x = load(self.heads, i, t)
                    ya = where_less(x, math.inf, (x - means[a, i]) * scales[a, i], 0.0)
                    yb = where_less(x, math.inf, (x - means[b, i]) * scales[b, i], 0.0)
                    square_a += ya * ya
                    square_b += yb * yb
                store(out, a - first, t, patterns.ceilings[a] - (0.5 - SLACK) * square_a)
                store(out, b - first, t, patterns.ceilings[b] - (0.5 - SLACK) * square_b)
        add_table_rows(patterns.log_sds, patterns.features[:n], patterns.lanes, first, out)

    def refine(self, batch: Batch, listed: IntArray, values: FloatArray, margin: float) -> int:
        return len(listed)

    def evaluate(self, rows: FloatArray, listed: IntArray, values: FloatArray) -> None:
        pairs.evaluate_diagonal(rows, listed, self.components, values)
        for p in range(len(listed)):
            j, t = component_of(listed[p]), row_of(listed[p])
            self.patterns.log_volumes[j, t] = log_volume = noise_volume(self.patterns, j, t)
            values[p] += log_volume

    def add(
        self, rows: FloatArray, listed: IntArray, resp: FloatArray, start: int, sums: Sums
    ) -> None:
        _, _, _, features, counts, _, _, _, _, imputed = self.patterns
        means, scales = self.components.means, self.components.scales
        add_entropy(self.patterns, listed, resp, start)
        if len(sums.weight):
            pairs.add_diagonal(rows, listed, resp, means, sums)
        for p in range(len(listed) if len(sums.weight) or len(imputed) else 0):
            j, t = component_of(listed[p]), row_of(listed[p])
            for a in range(counts[0, t]):
                i = features[t, a] & NOT_NEGATIVE
                if len(sums.weight):
                    sums.second[0, j, i] += resp[p] / (scales[j, i] * scales[j, i])
                if len(imputed):
                    imputed[start + t, i] += resp[p] * means[j, i]


class Ceilings:
    """What bounds k components on rows with missing values, besides the head."""

    def __init__(self, constants: FloatArray, inverse_sds: FloatArray, d: int):
        """`inverse_sds` broadcast to (k, d). They are the highest that a feature can have."""
        k, self.base = len(constants), float(constants.max())
        self.log_sds = np.zeros((d, k + -k % LANES))
        self.log_sds[:, :k] = _LOG_2_PI / 2 - np.log(inverse_sds).T
        ceilings = (constants - self.base) * (1 - SLACK)
        self.ceilings = ceilings + SLACK * (1 + d + abs(self.log_sds[:, :k]).sum(axis=0))

    def patterns(
        self, batch: Batch, head: int, entropy: FloatArray, imputed: FloatArray
    ) -> tuple[Patterns, Screen]:
        b, d = len(batch.rows), len(self.log_sds)
        with np.errstate(over="ignore"):
            ceilings = self.ceilings[: None if head else 0].astype(np.float32)
        patterns = Patterns(
            head,
            self.ceilings,
            self.log_sds,
            features=np.empty((b, d + 1), np.int64),
            counts=np.empty((2, b), np.int64),
            groups=np.empty(b, np.int64),
            lanes=np.empty((b, LANES)),
            log_volumes=np.empty((len(self.ceilings), b)),
            entropy=entropy,
            imputed=imputed,
        )
        discounts = discounts_for(ceilings, head / d)
        return patterns, Screen(self.base, discounts, np.zeros_like(ceilings), two_sided=False)


class MissingBounds(Ceilings):
    """The part of a model for missing values that all sweeps with one density share."""

    def __init__(self, components: Components, factors: FloatArray, d: int):
        self.components, self.d, self.dense = Components(*components), d, factors.ndim == 3
        diagonals = factors.diagonal(axis1=1, axis2=2) if self.dense else factors
        super().__init__(components.constants, diagonals, d)
        self.precisions_of = cache(partial(_precisions, factors))

    def model(
        self, batch: Batch, head: int, most_missing: int, entropy: FloatArray, imputed: FloatArray
    ) -> tuple[DensePairs | IndependentPairs, Screen]:
        (b, pitch), d, m = batch.rows.shape, self.d, most_missing
        patterns, screen = self.patterns(batch, head, entropy, imputed)
        if not self.dense:
            heads = np.zeros((head, batch.marks.shape[1]))
            return IndependentPairs(self.components, patterns, heads), screen
        # Within the head, the rest of the volume is found exactly.
        log_sds = np.where(np.arange(d)[:, None] < head, _LOG_2_PI / 2, self.log_sds)
        patterns = patterns._replace(log_sds=log_sds)
        space = Workspace(
            patterns.features,
            patterns.groups,
            centred=np.empty((WIDTH, pitch)),
            gradients=np.empty((m, WIDTH)),
            matrix=aligned((m * (m + 1) // 2, WIDTH)),
            column=np.empty((m, WIDTH)),
            log_volumes=np.empty((1, TILE)),
        )
        precisions = self.precisions_of(d), self.precisions_of(head)
        room = np.zeros((1, pitch)), np.arange(b), scratch.buffers(d, 1)
        return DensePairs._make([self.components, *precisions, patterns, space, *room]), screen


def _precisions(factors: FloatArray, m: int) -> FloatArray:
    """Those of the marginals on the first m features, with rows padded to whole registers."""
    precisions, own = np.zeros((len(factors), m, pitch_of(m))), factors[:, :m, :m]
    np.matmul(own, own.mT, out=precisions[:, :, :m])
    return precisions
