"""Pads a density, lends buffers, picks a sweep and trims its results."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from daskgmm._kernels.compiled.layout import (
    TILE,
    ByRow,
    Components,
    SingleArray,
    Sums,
    pitch_of,
    scratch,
)
from daskgmm._kernels.compiled.levels import NO_LEVELS, level_tables
from daskgmm._kernels.compiled.missing import HOLES, Holes, hash_patterns, sweep_holes
from daskgmm._kernels.compiled.rough import in_float32, sweep_roughly
from daskgmm._kernels.compiled.screening import sweep_if_it_pays
from daskgmm._kernels.compiled.sparse import add_moments
from daskgmm._kernels.compiled.sweep import sweep
from daskgmm._kernels.layout import PANEL, aligned, in_panels, width_of
from daskgmm._kernels.levels import NO_LOOKUP, Lookup
from daskgmm._kernels.results import SweepResult, Wanted
from daskgmm._kernels.sweep import DIAGONAL, ISOTROPIC, SHARED, TRIANGULAR
from daskgmm._types import FloatArray, Rows

_NO_VECTOR, _NO_MATRIX, _NO_MATRICES = np.empty(0), np.empty((0, 0)), np.empty((0, 0, 0))
_NO_PANELS, _NO_SINGLES = np.empty((0, 0, 0, PANEL)), np.empty((0, 0), np.float32)
_NOTHING_BY_ROW = ByRow(_NO_VECTOR, np.empty(0, np.int64), _NO_MATRIX)
_ALIGNED_FROM = 1024  # values from which faster loads repay a slower allocation


class Sweeper:
    """A density, padded for the kernels."""

    def __init__(self, form: int, constants: FloatArray, means: FloatArray, factors: FloatArray):
        k, d = means.shape
        self.form, self.k, self.d, self.factors = form, k, d, np.asarray(factors, float)
        panels, scales, white_means = _NO_PANELS, _NO_MATRIX, _NO_MATRIX
        origin = int(constants.argmax())
        if form in (TRIANGULAR, SHARED):
            panels = in_panels(self.factors)
        else:
            scales = _padded(factors, d)
        if form == SHARED:
            scales = np.ones((k, 1))
            white_means = _padded((means - means[origin]) @ self.factors[0], d)
        constants, means = constants.astype(float), _padded(means, d)
        self.components = Components(
            int(form), constants, means, panels, scales, origin, white_means, np.zeros(d)
        )

    def sweep(
        self, rows: Rows, wanted: Wanted, margin: float, rough: bool, lookup: Lookup
    ) -> SweepResult:
        levels = NO_LEVELS
        if lookup is not NO_LOOKUP:
            levels = lookup.codes, level_tables(*lookup.tables, lookup.codes.shape[1])
        n, k, d = len(rows.values), self.k, self.d
        weights = _NO_VECTOR if rows.weights is None else np.asarray(rows.weights, float)
        cells = _by_precision(rows.values)
        if wanted.moments:
            sums = _zero_sums(self.form, k, d)
        else:
            sums = Sums(np.zeros(2), _NO_VECTOR, _NO_MATRIX, _NO_MATRICES)
        by_row = _NOTHING_BY_ROW
        if wanted.scores:
            proba = np.zeros((n if wanted.proba else 0, k))
            by_row = ByRow(np.empty(n), np.empty(n, np.int64), proba)

        hole_entropy: FloatArray | float = 0.0
        imputed = rows.values
        if rows.has_holes:
            holes = self._holes(cells, len(by_row.labels), wanted.impute)
            buffers = scratch.buffers(d, k, holes=True)
            sweep_holes(*cells, weights, *levels, self.components, buffers, sums, by_row, holes)
            hole_entropy, imputed = holes.entropy, holes.imputed
        elif lookup is not NO_LOOKUP:  # a screen's bounds know no levels
            sweep(*cells, weights, *levels, self.components, scratch.buffers(d, k), sums, by_row, 0)
        else:
            rounded = in_float32(self.components, n, d, weights) if rough else None
            given = cells, weights, self.components, sums, by_row
            done = sweep_if_it_pays(*given, margin, against_float32=rounded is not None)
            if done < n and rounded is not None:
                if not sweep_roughly(cells, weights, rounded, sums, by_row, done):
                    return self.sweep(rows, wanted, margin, False, lookup)
            elif done < n:
                buffers = scratch.buffers(d, k)
                sweep(*cells, weights, *levels, self.components, buffers, sums, by_row, done)
        log_likelihood, entropy = sums.totals
        found = _trimmed(self.form, sums, self.d)
        return SweepResult(log_likelihood, entropy, *found, *by_row, hole_entropy, imputed)

    @cached_property
    def _precisions(self) -> FloatArray:
        if self.form in (TRIANGULAR, SHARED):
            return np.ascontiguousarray(self.factors @ self.factors.mT)
        return self.components.scales[:, None] ** 2

    def _holes(self, cells: tuple[FloatArray, SingleArray], scored: int, impute: bool) -> Holes:
        n, d = max(len(cells[0]), len(cells[1])), self.d
        keys = np.empty(n, np.uint16)
        hash_patterns(*cells, keys)
        return Holes(
            order=np.argsort(keys, kind="stable"),
            precisions=self._precisions,
            covariance=np.empty((d, d)) if self.form in (TRIANGULAR, SHARED) else _NO_MATRIX,
            runs=np.empty((TILE, HOLES + d), np.int64),
            entropy=np.empty(scored),
            imputed=np.zeros((n if impute else 0, d)),
        )


def sparse_moments(
    form: int, values: FloatArray, resp: csr_array, centres: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    k, d = centres.shape
    sums = _zero_sums(form, k, d)
    starts, members = (np.ascontiguousarray(each, np.int64) for each in (resp.indptr, resp.indices))
    shares, buffers = np.ascontiguousarray(resp.data, float), scratch.buffers(d, 1)
    cells = _by_precision(values)
    add_moments(*cells, starts, members, shares, form, _padded(centres, d), buffers, sums)
    return _trimmed(form, sums, d)


def _by_precision(values: Any) -> tuple[FloatArray, SingleArray]:
    """The values as float64 and as float32, of which one is empty: one signature serves both."""
    if values.dtype == np.float32:
        return _NO_MATRIX, values
    return np.asarray(values, float), _NO_SINGLES


def _zeros(k: int, d: int) -> FloatArray:
    """A row of whole registers for each component."""
    shape = k, pitch_of(d)
    if k * d < _ALIGNED_FROM:
        return np.zeros(shape)
    zeros = aligned(shape)
    zeros.fill(0.0)
    return zeros


def _padded(matrix: FloatArray, d: int) -> FloatArray:
    out = _zeros(len(matrix), d)
    out[:, :d] = matrix
    return out


def _zero_sums(form: int, k: int, d: int) -> Sums:
    if form in (TRIANGULAR, SHARED):
        second = np.zeros((k if form == TRIANGULAR else 1, width_of(d), width_of(d)))
    else:
        second = _zeros(k, d)[None]
    return Sums(np.zeros(2), np.zeros(k), _zeros(k, d), second)


def _trimmed(form: int, sums: Sums, d: int) -> tuple[FloatArray, FloatArray, FloatArray]:
    _, weight, first, second = sums
    if not len(weight):
        return weight, first, second
    if form in (DIAGONAL, ISOTROPIC):
        return weight, first[:, :d], second[0, :, :d]
    for a in range(1, d):  # the kernels fill only the lower triangles
        second[:, :a, a] = second[:, a, :a]
    return weight, first[:, :d], second[:, :d, :d]
