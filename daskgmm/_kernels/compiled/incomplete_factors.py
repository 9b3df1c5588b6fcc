"""Factor analysers on rows with missing values, as a model for the screened sweep.

It is the fast path of the E-step for `_components/normal/conditioning.py`, which has the
mathematics. A vector's lanes are rows. As for Gaussians, a bound is the same computation on the
first few features, and gives each later one the highest density that it can have.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from daskgmm._kernels.compiled import pairs
from daskgmm._kernels.compiled.compiler import block
from daskgmm._kernels.compiled.completion import invert, packed
from daskgmm._kernels.compiled.layout import Floats1, Floats2, Floats3, Integers1, SingleArray, Sums
from daskgmm._kernels.compiled.missing import (
    SLACK,
    Ceilings,
    Patterns,
    add_entropy,
    add_imputed,
    find_patterns,
    noise_volume,
)
from daskgmm._kernels.compiled.pairs import Batch, component_of, row_of, run_length
from daskgmm._kernels.compiled.screened import Screen
from daskgmm._kernels.compiled.terms import add_table_rows
from daskgmm._kernels.compiled.vectors import WIDTH, load, splat, store, total, where_less
from daskgmm._kernels.layout import PANEL, aligned, width_of
from daskgmm._kernels.sweep import FactorDensity
from daskgmm._types import FloatArray, IntArray

# Rows of `Room.found`.
_SQUARE, _LOG_VOLUME, _SHARE = range(3)


class Analysers(NamedTuple):
    constants: Floats1  # (k,)
    means: Floats2  # (k, d)
    loadings: Floats3  # (k, d, q + PANEL): Λ, padded with zeros
    probes: Floats3  # (k, q, d): B, with E[z] = B(x̂ - μ)
    precisions: Floats2  # (k, d): 1/ψ
    latent_log_dets: Floats1  # (k,): -log|A₀|


class Room(NamedTuple):
    """For one component and one vector of rows. Each matrix has WIDTH columns."""

    tile: Floats2  # (width, ·): x̂ - μ
    observed: Floats2  # (width, ·): 1/ψ, and 0 for a missing value
    weighted: Floats2  # (width, ·): one factor's loadings times that
    matrix: Floats2  # (q (q + 1) / 2 + PANEL, ·): the lower triangle of A, and then of -A⁻¹
    column: Floats2  # (q, ·)
    pulls: Floats2  # (q, ·): Ju
    latent: Floats2  # (q, ·): E[z]
    found: Floats2  # (3, ·): the squared distance, ½ log(|A₀|/|A|), and the responsibility


@block
def _condition(own: Analysers, j: int, rows: FloatArray, run: IntArray, d: int, room: Room) -> None:
    """Condition component j on the first d features of up to WIDTH rows."""
    tile, observed, weighted, matrix, column, pulls, latent, found = room
    loadings, q = own.loadings[j], len(latent)
    pairs.gather(rows, run, tile[: d + -d % PANEL])
    for i in range(d):
        x = load(tile, i, 0)
        store(tile, i, 0, where_less(x, math.inf, x - own.means[j, i], 0.0))
        store(observed, i, 0, where_less(x, math.inf, own.precisions[j, i], 0.0))
    for f in range(q):
        pull, row = splat(0.0), packed(f, 0)
        for i in range(d):
            slope = load(observed, i, 0) * loadings[i, f]
            store(weighted, i, 0, slope)
            pull += slope * load(tile, i, 0)
        store(pulls, f, 0, pull)
        for g in range(0, f + 1, PANEL):  # what spills into the next row is overwritten later
            a = b = c = e = splat(0.0)
            for i in range(d):
                slope = load(weighted, i, 0)
                a += slope * loadings[i, g]
                b += slope * loadings[i, g + 1]
                c += slope * loadings[i, g + 2]
                e += slope * loadings[i, g + 3]
            store(matrix, row + g, 0, a)
            store(matrix, row + g + 1, 0, b)
            store(matrix, row + g + 2, 0, c)
            store(matrix, row + g + 3, 0, e)
        store(matrix, row + f, 0, load(matrix, row + f, 0) + 1.0)
    store(found, _LOG_VOLUME, 0, invert(matrix, column, q) - 0.5 * own.latent_log_dets[j])

    square = splat(0.0)
    for f in range(q):
        z = splat(0.0)
        for g in range(q):
            z = z - load(matrix, packed(f, g), 0) * load(pulls, g, 0)
        store(latent, f, 0, z)
        square += z * z
    for i in range(d):
        fitted, centred, precision = splat(0.0), load(tile, i, 0), load(observed, i, 0)
        for f in range(q):
            fitted += load(latent, f, 0) * loadings[i, f]
        square += (centred - fitted) * precision * (centred - fitted)
        store(tile, i, 0, where_less(0.0, precision, centred, fitted))
    store(found, _SQUARE, 0, square)


@block
def _add_moments(own: Analysers, j: int, room: Room, first: FloatArray, second: FloatArray) -> None:
    """Add Σ r E[u] to `first`, and Σ r E[z uᵀ] and a row of Σ r E[u²] to `second`."""
    tile, observed, _, matrix, _, _, latent, found = room
    loadings, q, shares = own.loadings[j], len(latent), load(found, _SHARE, 0)
    # The M-step takes z to be B(x̂ - μ). If ψ is tiny, even the solution's rounding would upset it.
    for f in range(q):
        z, probe = splat(0.0), own.probes[j, f]
        for i in range(len(probe)):
            z += load(tile, i, 0) * probe[i]
        store(latent, f, 0, z)
    for i in range(len(loadings)):
        weighted = shares * load(tile, i, 0)
        lacking = where_less(0.0, load(observed, i, 0), 0.0, shares)
        share_lacking, square = total(lacking), weighted * load(tile, i, 0)
        for f in range(q):
            covariance = splat(0.0)  # of this factor and the missing value
            for g in range(q if share_lacking else 0):
                covariance = covariance - load(matrix, packed(f, g), 0) * loadings[i, g]
            covariance = covariance * lacking
            square += covariance * loadings[i, f]
            second[f, i] += total(load(latent, f, 0) * weighted + covariance)
        first[i] += total(weighted)
        second[q, i] += total(square) + share_lacking / own.precisions[j, i]


class IncompleteFactorPairs(NamedTuple):
    analysers: Analysers
    patterns: Patterns
    room: Room
    all_rows: Integers1  # (b,): 0, 1, 2, ...

    def prepare(self, batch: Batch, n: int) -> None:
        find_patterns(self.patterns, batch.rows, n)

    def bound(self, batch: Batch, n: int, first: int, out: SingleArray) -> None:
        patterns, found = self.patterns, self.room.found
        for j in range(first, first + len(out)):
            for t in range(0, n, WIDTH):
                run = self.all_rows[t : min(t + WIDTH, n)]
                _condition(self.analysers, j, batch.rows, run, patterns.head, self.room)
                bound = patterns.ceilings[j] + load(found, _LOG_VOLUME, 0) * (1 + SLACK)
                store(out, j - first, t, bound - load(found, _SQUARE, 0) * (0.5 - SLACK))
        add_table_rows(patterns.log_sds, patterns.features[:n], patterns.lanes, first, out)

    def refine(self, batch: Batch, listed: IntArray, values: FloatArray, margin: float) -> int:
        return len(listed)

    def evaluate(self, rows: FloatArray, listed: IntArray, values: FloatArray) -> None:
        own, found = self.analysers, self.room.found
        while len(listed):
            j, run = component_of(listed[0]), listed[: run_length(listed[:WIDTH])]
            _condition(own, j, rows, run, own.means.shape[1], self.room)
            for p in range(len(run)):
                t = row_of(run[p])
                log_volume = found[_LOG_VOLUME, p] + noise_volume(self.patterns, j, t)
                values[p] += own.constants[j] + log_volume - 0.5 * found[_SQUARE, p]
                self.patterns.log_volumes[j, t] = log_volume
            listed, values = listed[len(run) :], values[len(run) :]

    def add(
        self, rows: FloatArray, listed: IntArray, resp: FloatArray, start: int, sums: Sums
    ) -> None:
        own, room = self.analysers, self.room
        add_entropy(self.patterns, listed, resp, start)
        while len(listed) and (len(sums.weight) or len(self.patterns.imputed)):
            j, run = component_of(listed[0]), listed[: run_length(listed[:WIDTH])]
            _condition(own, j, rows, run, own.means.shape[1], room)
            for p in range(WIDTH):
                room.found[_SHARE, p] = resp[p] if p < len(run) else 0.0
            if len(sums.weight):
                _add_moments(own, j, room, sums.first[j], sums.second[j])
            add_imputed(self.patterns, run, resp, start, own.means[j], room.tile)
            listed, resp = listed[len(run) :], resp[len(run) :]


class FactorBounds(Ceilings):
    """The part of an `IncompleteFactorPairs` that all sweeps with one density share."""

    def __init__(self, density: FactorDensity):
        constants, means, loadings, uniquenesses, probes, _, latent_log_dets = density
        k, self.q, self.d = loadings.shape
        super().__init__(constants, uniquenesses**-0.5, self.d)
        by_feature = np.zeros((k, self.d, self.q + PANEL))
        by_feature[:, :, : self.q] = loadings.mT
        arrays = constants, means, by_feature, probes, 1 / uniquenesses, latent_log_dets
        self.analysers = Analysers._make(np.array(each, float, order="C") for each in arrays)

    def model(
        self, batch: Batch, head: int, most_missing: int, entropy: FloatArray, imputed: FloatArray
    ) -> tuple[IncompleteFactorPairs, Screen]:
        q, width = self.q, width_of(self.d)
        lengths = width, width, width, q * (q + 1) // 2 + PANEL, q, q, q, 3
        room = Room._make(aligned((length, WIDTH)) for length in lengths)
        patterns, screen = self.patterns(batch, head, entropy, imputed)
        all_rows = np.arange(len(batch.rows))
        return IncompleteFactorPairs(self.analysers, patterns, room, all_rows), screen
