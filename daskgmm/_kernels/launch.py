"""The kernels' interface: checks shapes, pads a density, lends buffers and trims the results."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from daskgmm._kernels.distances import PANEL
from daskgmm._kernels.holes import HOLES, Holes, hash_patterns, sweep_holes
from daskgmm._kernels.layout import (
    TILE,
    ByRow,
    Components,
    SingleArray,
    Sums,
    aligned,
    pitch_of,
    scratch,
    width_of,
)
from daskgmm._kernels.levels import NO_LOOKUP, Lookup
from daskgmm._kernels.packing import mirror, pack_panels
from daskgmm._kernels.rough import in_float32, sweep_roughly
from daskgmm._kernels.screening import sweep_if_it_pays
from daskgmm._kernels.sparse import add_moments
from daskgmm._kernels.sweep import DIAGONAL, ISOTROPIC, SHARED, TRIANGULAR, sweep
from daskgmm._types import FloatArray, IntArray, Rows

_NO_VECTOR, _NO_MATRIX, _NO_MATRICES = np.empty(0), np.empty((0, 0)), np.empty((0, 0, 0))
_NO_PANELS, _NO_SINGLES = np.empty((0, 0, 0, PANEL)), np.empty((0, 0), np.float32)
_NOTHING_BY_ROW = ByRow(_NO_VECTOR, np.empty(0, np.int64), _NO_MATRIX)
_ALIGNED_FROM = 1024  # values from which faster loads repay a slower allocation

# Components that trail a row's likeliest by more than a margin, in nats, may be left out.
_EXACT_MARGIN = math.log(1e10)  # with log k added, they hold under 1e-10 of the row together
_ROUGH_MARGIN = math.log(1e3)


class SweepResult(NamedTuple):
    """What a sweep found. What was not asked for is empty."""

    log_likelihood: float  # Σ w log p(x)
    entropy: float  # -Σ w log max r
    weight: FloatArray  # (k,)
    first: FloatArray  # (k, d), about the means
    second: FloatArray  # (k, d, d), (1, d, d) or (k, d), about the means
    log_density: FloatArray  # (n,)
    labels: IntArray  # (n,)
    proba: FloatArray  # (n, k), times the rows' weights
    hole_entropy: FloatArray | float  # (n,): minus the expected log density of the missing cells
    imputed: FloatArray  # (n, d)


class _Wanted(NamedTuple):
    moments: bool = False
    scores: bool = False
    proba: bool = False
    impute: bool = False


class Kernel:
    """Evaluates cⱼ - ½‖Uⱼᵀ(x - μⱼ)‖² for k components. One whose c is -inf gets no row."""

    def __init__(self, form: int, constants: FloatArray, means: FloatArray, factors: FloatArray):
        _check_components(form, constants, means, factors)
        k, d = means.shape
        self.form, self.k, self.d, self.factors = form, k, d, np.asarray(factors, float)
        panels, scales, white_means = _NO_PANELS, _NO_MATRIX, _NO_MATRIX
        origin = int(constants.argmax())
        if form in (TRIANGULAR, SHARED):
            panels = np.zeros((len(factors), width_of(d) // PANEL, d, PANEL))
            pack_panels(self.factors, panels)
        else:
            scales = _padded(factors, d)
        if form == SHARED:
            scales = np.ones((k, 1))
            white_means = _padded((means - means[origin]) @ self.factors[0], d)
        constants, means = constants.astype(float), _padded(means, d)
        self.components = Components(
            int(form), constants, means, panels, scales, origin, white_means, np.zeros(d)
        )

    def __call__(
        self,
        rows: Rows,
        *,
        moments: bool = False,
        scores: bool = False,
        proba: bool = False,
        impute: bool = False,
        rough: bool = False,
        lookup: Lookup = NO_LOOKUP,
    ) -> SweepResult:
        """Sweep the rows.

        `rough` allows errors of about 0.01 nats, and drops of responsibilities below 1e-3 of a
        row's largest, where that is faster. A `lookup` adds the rows' levels, and counts them.
        """
        margin = _ROUGH_MARGIN if rough else _EXACT_MARGIN + math.log(self.k)
        wanted = _Wanted(moments or impute, scores or proba, proba, impute)
        return self._sweep(rows, wanted, margin, rough, lookup)

    def labels(self, rows: Rows) -> IntArray:
        """Each row's likeliest component. Faster than asking for scores."""
        return self._sweep(rows, _Wanted(scores=True), margin=0.0, rough=False).labels

    def _sweep(
        self, rows: Rows, wanted: _Wanted, margin: float, rough: bool, lookup: Lookup = NO_LOOKUP
    ) -> SweepResult:
        _check_rows(rows.values, rows.weights, self.d)
        _check_lookup(lookup, len(rows), self.k)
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
            sweep_holes(*cells, weights, *lookup, self.components, buffers, sums, by_row, holes)
            hole_entropy, imputed = holes.entropy, holes.imputed
        elif lookup is not NO_LOOKUP:  # a screen's bounds know no levels
            sweep(*cells, weights, *lookup, self.components, scratch.buffers(d, k), sums, by_row, 0)
        else:
            rounded = in_float32(self.components, n, d, weights) if rough else None
            given = cells, weights, self.components, sums, by_row
            done = sweep_if_it_pays(*given, margin, against_float32=rounded is not None)
            if done < n and rounded is not None:
                if not sweep_roughly(cells, weights, rounded, sums, by_row, done):
                    return self._sweep(rows, wanted, margin, rough=False)
            elif done < n:
                buffers = scratch.buffers(d, k)
                sweep(*cells, weights, *lookup, self.components, buffers, sums, by_row, done)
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


def weighted_moments(
    form: int, values: FloatArray, resp: csr_array, centres: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Σ r, Σ r (x - c) and Σ r (x - c)(x - c)ᵀ of complete rows, laid out as in `SweepResult`.

    `resp` is (k, n), and holds weighted responsibilities. The cost follows its non-zeros.
    """
    _check_form_and_means(form, centres)
    k, d = centres.shape
    _check_rows(values, None, d)
    if resp.format != "csr" or resp.shape != (k, len(values)):
        raise ValueError(
            f"The responsibilities must be a CSR array of shape {(k, len(values))}, "
            f"not {resp.format.upper()} of shape {resp.shape}."
        )
    sums = _zero_sums(form, k, d)
    starts, members = (np.ascontiguousarray(each, np.int64) for each in (resp.indptr, resp.indices))
    shares, buffers = np.ascontiguousarray(resp.data, float), scratch.buffers(d, 1)
    cells = _by_precision(values)
    add_moments(*cells, starts, members, shares, form, _padded(centres, d), buffers, sums)
    return _trimmed(form, sums, d)


def _check_form_and_means(form: int, means: FloatArray) -> None:
    if form not in (TRIANGULAR, SHARED, DIAGONAL, ISOTROPIC):
        raise ValueError(f"There is no form {form!r} of a precision factor.")
    if means.ndim != 2 or not len(means):
        raise ValueError(f"The means must have shape (components, features), not {means.shape}.")


def _check_components(
    form: int, constants: FloatArray, means: FloatArray, factors: FloatArray
) -> None:
    _check_form_and_means(form, means)
    k, d = means.shape
    if constants.shape != (k,):
        raise ValueError(
            f"There are {k} means, but the constants (weights) have shape {constants.shape}."
        )
    shape = {TRIANGULAR: (k, d, d), SHARED: (1, d, d), DIAGONAL: (k, d), ISOTROPIC: (k, 1)}[form]
    if factors.shape != shape:
        raise ValueError(
            f"Means of shape {means.shape} need precision factors of shape {shape}, "
            f"not {factors.shape}."
        )
    if constants[constants.argmax()] == -np.inf:
        raise ValueError("Every component has a weight of 0.")


def _check_rows(values: FloatArray, weights: FloatArray | None, d: int) -> None:
    if values.ndim != 2 or values.shape[1] != d:
        raise ValueError(f"The means have {d} features, but the rows have shape {values.shape}.")
    if weights is not None and weights.shape != (len(values),):
        raise ValueError(f"There are {len(values)} rows, but weights of shape {weights.shape}.")


def _check_lookup(lookup: Lookup, n: int, k: int) -> None:
    if lookup is NO_LOOKUP:
        return
    if len(lookup.codes) != n or lookup.tables.log_proba.shape[1] != pitch_of(k):
        raise ValueError(f"The levels are not those of {n} rows under {k} components.")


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
    mirror(second)
    return weight, first[:, :d], second[:, :d, :d]
