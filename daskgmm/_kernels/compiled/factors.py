"""Factor analysers on complete rows, as a model for the screened sweep. A pair costs O(d·q).

With u = x - μ, a row's expected factors are z = Bu, for the component's (q, d) probes B. The exact
squared distance is ‖u - Λz‖²/ψ + ‖z‖², in which nothing cancels. The bound takes, in float32,

    (x - μ)ᵀΣ⁻¹(x - μ) = D - ‖Vx - Vμ‖²,    where D = Σ (x - μ)²/ψ and Σ⁻¹ = Ψ⁻¹ - VᵀV.

Rows and means are moved to a common origin first. With M = Σ μ²/ψ, each Vx is then off by about
ε(√D + √M), and ‖Vx - Vμ‖² ≤ D, so the distance is off by about ε(D + √(DM) + εM).
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from daskgmm._kernels.compiled import screening
from daskgmm._kernels.compiled.compiler import block, inlined
from daskgmm._kernels.compiled.incomplete_factors import FactorBounds, IncompleteFactorPairs
from daskgmm._kernels.compiled.job import Job
from daskgmm._kernels.compiled.layout import (
    Float,
    Floats1,
    Floats2,
    SingleArray,
    Singles1,
    Singles2,
    Sums,
    padded_rows,
    singles,
    zero_rows,
)
from daskgmm._kernels.compiled.pairs import GROUP, Batch, component_of, row_of, run_length
from daskgmm._kernels.compiled.screened import Screen, sweep_of
from daskgmm._kernels.compiled.sweeper import BaseSweeper
from daskgmm._kernels.compiled.vectors import (
    DEPTH,
    LANES,
    SINGLE_WIDTH,
    Vector,
    add_stacked,
    add_sums,
    load,
    load_register,
    repeat,
    splat,
    spread,
    square_root,
    stack,
    store,
    where_less,
    zeros_for,
)
from daskgmm._kernels.layout import PANEL
from daskgmm._kernels.sweep import FactorDensity
from daskgmm._types import FloatArray, IntArray

_SCREENED_FROM = 4  # components; with fewer, evaluating all pairs costs less than choosing
# Rounding errors grow as the root of the number of terms. ε is float32's rounding times √d + 8
# times a slack, which is dozens of standard deviations, or a few for a rough E-step.
_SLACK = 4.0
_ROUGH_SLACK = 0.5
_CEILING_SLACK = 2.0**-22  # covers the rounding to float32 of a ceiling, and of sums with it


class Exact(NamedTuple):
    """The parameters in float64. Each matrix has its rows padded to whole registers."""

    constants: Floats1  # (k,)
    means: Floats2  # (k, pitch)
    probes: Floats2  # (k q, pitch): B
    loadings: Floats2  # (k q, pitch): Λᵀ
    precisions: Floats2  # (k, pitch): 1/ψ


class Rounded(NamedTuple):
    """The parameters of the bounds, in a common origin and unit."""

    frame: Floats2  # (2, d): the origin, and what a centred feature is multiplied by
    ceilings: Singles1  # (k,)
    inverse_sds: Singles2  # (k, d): 1/√ψ
    means: Singles2  # (k, d): μ/√ψ
    mean_squares: Singles1  # (k,): M
    projections: Singles2  # (k q or more, d + 1): V, and then -Vμ


@inlined
def _add_square(out: SingleArray, j: int, projected: Vector) -> None:
    store(out, j, 0, load(out, j, 0) + projected * projected)


@block
def _project(
    exact: Exact, rows: FloatArray, run: IntArray, tile: FloatArray, latent: FloatArray
) -> None:
    """Write u and z of DEPTH pairs of one component. The last pair fills any places left over."""
    j, q = component_of(run[0]), len(latent) - 1
    for lane in range(DEPTH):
        t = row_of(run[min(lane, len(run) - 1)])
        for i in range(0, tile.shape[1], LANES):
            store(tile, lane, i, load_register(rows, t, i) - load_register(exact.means, j, i))
        for f in range(q + 1):
            latent[f, lane] = 0.0
    for f in range(0, q, 2):  # two factors at a time, so that no sum waits for itself
        g = min(f + 1, q - 1)
        first = second = splat(0.0)
        for i in range(0, tile.shape[1], LANES):
            centred = stack(tile, 0, i)
            first += centred * repeat(exact.probes, j * q + f, i)
            second += centred * repeat(exact.probes, j * q + g, i)
        add_sums(latent, f, 0, first)
        if g > f:
            add_sums(latent, g, 0, second)


class FactorPairs(NamedTuple):
    exact: Exact
    rounded: Rounded
    epsilon: Float
    vectors: Singles2  # (d · b / SINGLE_WIDTH, SINGLE_WIDTH): the batch, a vector of rows at a time
    explained: Singles2  # (GROUP + PANEL, SINGLE_WIDTH): ‖Vx - Vμ‖²
    tile: Floats2  # (DEPTH, pitch): u
    latent: Floats2  # (q + 1, DEPTH): z, and one more number for each pair

    def prepare(self, batch: Batch, n: int) -> None:
        frame = self.rounded.frame
        d = frame.shape[1]
        for t in range(n if len(self.rounded.ceilings) else 0):
            own, lane = self.vectors[t // SINGLE_WIDTH * d :], t % SINGLE_WIDTH
            for i in range(d):
                own[i, lane] = (batch.rows[t, i] - frame[0, i]) * frame[1, i]

    def bound(self, batch: Batch, n: int, first: int, out: SingleArray) -> None:
        _, ceilings, inverse_sds, means, mean_squares, projections = self.rounded
        d, q, last, explained = (
            means.shape[1],
            len(self.latent) - 1,
            first + len(out),
            self.explained,
        )
        for t in range(0, n, SINGLE_WIDTH):
            tile = self.vectors[t // SINGLE_WIDTH * d :]
            for j in range(first, last, 2):
                other = min(j + 1, last - 1)
                a = b = zeros_for(tile)
                for i in range(d):
                    x = load(tile, i, 0)
                    u, v = (
                        x * inverse_sds[j, i] - means[j, i],
                        x * inverse_sds[other, i] - means[other, i],
                    )
                    a += u * u
                    b += v * v
                store(out, j - first, t, a)
                store(out, other - first, t, b)
            for j in range(len(explained)):
                store(explained, j, 0, zeros_for(tile))
            for line in range(first * q, last * q, PANEL):
                a = b = c = e = zeros_for(tile)
                for i in range(d):
                    x = load(tile, i, 0)
                    a += x * projections[line, i]
                    b += x * projections[line + 1, i]
                    c += x * projections[line + 2, i]
                    e += x * projections[line + 3, i]
                _add_square(explained, line // q - first, a + projections[line, d])
                _add_square(explained, (line + 1) // q - first, b + projections[line + 1, d])
                _add_square(explained, (line + 2) // q - first, c + projections[line + 2, d])
                _add_square(explained, (line + 3) // q - first, e + projections[line + 3, d])
            for j in range(first, last):
                whole, mean_square = load(out, j - first, t), mean_squares[j]
                error = whole + square_root(whole * mean_square) + self.epsilon * mean_square
                square = whole - load(explained, j - first, 0) - error * self.epsilon
                # A distance that has overflowed rules nothing out.
                store(out, j - first, t, ceilings[j] - 0.5 * where_less(0.0, square, square, 0.0))

    def refine(self, batch: Batch, listed: IntArray, values: FloatArray, margin: float) -> int:
        return len(listed)

    def evaluate(self, rows: FloatArray, listed: IntArray, values: FloatArray) -> None:
        (constants, _, _, loadings, precisions), tile, latent = self.exact, self.tile, self.latent
        q = len(latent) - 1
        while len(listed):
            j, count = component_of(listed[0]), run_length(listed[:DEPTH])
            _project(self.exact, rows, listed[:count], tile, latent)
            squares = splat(0.0)
            for i in range(0, tile.shape[1], LANES):
                residual = stack(tile, 0, i)
                for f in range(q):
                    residual = residual - spread(latent, f, 0) * repeat(loadings, j * q + f, i)
                squares += residual * repeat(precisions, j, i) * residual
            add_sums(latent, q, 0, squares)
            for lane in range(count):
                distance = latent[q, lane]
                for f in range(q):
                    distance += latent[f, lane] * latent[f, lane]
                values[lane] += constants[j] - 0.5 * distance
            listed, values = listed[count:], values[count:]

    def add(
        self, rows: FloatArray, listed: IntArray, resp: FloatArray, start: int, sums: Sums
    ) -> None:
        """A component's matrix in `sums.second` has Σ r z uᵀ, and then a row of Σ r u²."""
        tile, latent, q = self.tile, self.latent, len(self.latent) - 1
        while len(listed) and len(sums.weight):
            j, count = component_of(listed[0]), run_length(listed[:DEPTH])
            _project(self.exact, rows, listed[:count], tile, latent)
            second = sums.second[j]
            for lane in range(count):
                latent[q, lane] = resp[lane]
            for i in range(0, tile.shape[1], LANES):
                total, squares = load_register(sums.first, j, i), load_register(second, q, i)
                for lane in range(DEPTH):
                    centred = load_register(tile, lane, i)
                    weighted = centred * latent[q, lane]
                    total += weighted
                    squares += weighted * centred
                    store(tile, lane, i, weighted)
                store(sums.first, j, i, total)
                store(second, q, i, squares)
            for f in range(q):
                factors = spread(latent, f, 0)
                for i in range(0, tile.shape[1], LANES):
                    total = add_stacked(stack(tile, 0, i) * factors)
                    store(second, f, i, load_register(second, f, i) + total)
            listed, resp = listed[count:], resp[count:]


_SWEEPS = {model: sweep_of(model) for model in (FactorPairs, IncompleteFactorPairs)}


class FactorSweeper(BaseSweeper):
    """Factor analysers."""

    dense, screened_sweeps = True, _SWEEPS

    def __init__(self, density: FactorDensity):
        constants, means, loadings, uniquenesses, probes, explained, _ = self.density = density
        k, q, d = self.shape = loadings.shape
        self.k, self.d = k, d
        matrices = means, probes.reshape(k * q, d), loadings.reshape(k * q, d), 1 / uniquenesses
        self.exact = Exact._make([constants.astype(float), *(padded_rows(a, d) for a in matrices)])
        bounded = slice(k if k >= _SCREENED_FROM else 0)
        origin, units = np.sort(means, axis=0)[k // 2], uniquenesses.min(axis=0) ** -0.5
        centred, inverse_sds = means[bounded] - origin, uniquenesses[bounded] ** -0.5
        lines, base = len(centred) * q, float(constants.max())
        projections = singles(lines + -lines % PANEL, d + 1)
        with np.errstate(over="ignore"):
            projections[:lines, :d] = (explained[bounded] / units).reshape(lines, d)
            projections[:lines, d] = -(explained[bounded] @ centred[:, :, None]).ravel()
            centred *= inverse_sds
            ceilings = (constants[bounded] - base) * (1 - _CEILING_SLACK) + _CEILING_SLACK
            arrays = ceilings, inverse_sds / units, centred, np.einsum("kd,kd->k", centred, centred)
            rounded = [np.array(each, np.float32, order="C") for each in arrays]
        self.rounded = Rounded._make([np.array([origin, units]), *rounded, projections])
        self.screen = Screen(
            base, np.zeros_like(rounded[0]), np.zeros_like(rounded[0]), two_sided=False
        )

    def _sweep_complete(self, job: Job, rough: bool) -> None:
        k, q, d = self.shape
        size = screening.batch_size(len(job), k, d, dense=True)
        model = FactorPairs(
            self.exact,
            self.rounded,
            epsilon=(_ROUGH_SLACK if rough else _SLACK) * 2.0**-24 * (math.sqrt(d) + 8),
            vectors=singles(d * size // SINGLE_WIDTH, SINGLE_WIDTH),
            explained=singles(GROUP + PANEL, SINGLE_WIDTH),
            tile=zero_rows(DEPTH, d),
            latent=np.zeros((q + 1, DEPTH)),
        )
        batch = screening.new_batch(size, k, d)
        job.run(_SWEEPS[FactorPairs], model, self.screen, batch, screening.NO_LIMITS, 0)

    @cached_property
    def _missing_bounds(self) -> FactorBounds:
        return FactorBounds(self.density)

    def _trimmed(self, sums: Sums) -> tuple[FloatArray, FloatArray]:
        return sums.first[:, : self.d], sums.second[:, :, : self.d]

    def _zero_moments(self) -> tuple[FloatArray, FloatArray]:
        k, q, d = self.shape
        return zero_rows(k, d), zero_rows(k * (q + 1), d).reshape(k, q + 1, -1)
