"""The Gaussian E-step and moments, as other packages call them."""

from __future__ import annotations

import math
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from daskgmm._kernels.levels import NO_LOOKUP, Lookup
from daskgmm._kernels.loader import SMALL_WORK, compiled
from daskgmm._kernels.results import SweepResult, Wanted
from daskgmm._kernels.sweep import DIAGONAL, ISOTROPIC, SHARED, TRIANGULAR
from daskgmm._kernels.vectors import LANES
from daskgmm._types import FloatArray, IntArray, Rows

# Components that trail a row's likeliest by more than a margin, in nats, may be left out.
_EXACT_MARGIN = math.log(1e10)  # with log k added, they hold under 1e-10 of the row together
_ROUGH_MARGIN = math.log(1e3)


class Kernel:
    """Evaluates cⱼ - ½‖Uⱼᵀ(x - μⱼ)‖² for k components. One whose c is -inf gets no row."""

    def __init__(self, form: int, constants: FloatArray, means: FloatArray, factors: FloatArray):
        _check_components(form, constants, means, factors)
        self.k, self.d = means.shape
        self._density = form, constants, means, factors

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
        wanted = Wanted(moments or impute, scores or proba, proba, impute)
        return self._sweep(rows, wanted, margin, rough, lookup)

    def labels(self, rows: Rows) -> IntArray:
        """Each row's likeliest component. Faster than asking for scores."""
        return self._sweep(rows, Wanted(scores=True), margin=0.0, rough=False).labels

    def _sweep(
        self, rows: Rows, wanted: Wanted, margin: float, rough: bool, lookup: Lookup = NO_LOOKUP
    ) -> SweepResult:
        _check_rows(rows.values, rows.weights, self.d)
        _check_lookup(lookup, len(rows), self.k)
        return self._sweeper.sweep(rows, wanted, margin, rough, lookup)

    @cached_property
    def _sweeper(self) -> Any:
        return compiled().Sweeper(*self._density)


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
    if resp.nnz * d > SMALL_WORK:
        return compiled().sparse_moments(form, values, resp, centres)
    centred = values.take(resp.indices, axis=0) - centres.repeat(np.diff(resp.indptr), axis=0)
    entries = np.arange(resp.nnz)
    by_entry = csr_array((resp.data, entries, resp.indptr), (k, resp.nnz), float)
    weight, first = by_entry @ np.ones(resp.nnz), by_entry @ centred
    if form in (DIAGONAL, ISOTROPIC):
        return weight, first, by_entry @ centred**2
    centred *= np.sqrt(resp.data)[:, None]
    bounds = resp.indptr.tolist() if form == TRIANGULAR else (0, resp.nnz)
    parts = (centred[start:stop] for start, stop in pairwise(bounds))
    return weight, first, np.array([part.T @ part for part in parts])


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
    if len(lookup.codes) != n or lookup.tables.log_proba.shape[1] != k + -k % LANES:
        raise ValueError(f"The levels are not those of {n} rows under {k} components.")
