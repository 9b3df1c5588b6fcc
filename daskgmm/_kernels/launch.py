"""The Gaussian E-step and moments, as other packages call them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from daskgmm._kernels.layout import rows_at
from daskgmm._kernels.levels import NO_LOOKUP, Lookup
from daskgmm._kernels.loader import compiled
from daskgmm._kernels.results import SweepResult, Wanted
from daskgmm._kernels.sweep import DIAGONAL, ISOTROPIC, SHARED, TRIANGULAR
from daskgmm._kernels.vectors import LANES
from daskgmm._types import PIECE_VALUES, FloatArray, IntArray, Rows

# A component may be left out if its log joint density is more than a margin below the best.
_ROUGH_MARGIN = math.log(1e3)
_NEGLIGIBLE = 1e-10  # of a row: the most that those left out of an exact E-step hold together

_PIECE_VALUES = 2**16  # are centred at a time, so that their copy stays in the cache
_PRODUCTS_A_CALL = 8000  # take about as long as the NumPy calls for one component
_LEAST_PIECE_ROWS = 512  # fewer would slow the matrix products of wide rows


def exact_margin(k: int) -> float:
    return math.log(k / _NEGLIGIBLE)


class BaseKernel:
    """A compiled E-step for k components of d features."""

    k: int
    d: int
    _sweeper: Any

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

        `rough` allows errors of about 0.01 in a log density, and drops responsibilities below
        1e-3 of a row's largest, where that is faster. A `lookup` adds the rows' levels and
        offsets, and counts the levels.
        """
        margin = _ROUGH_MARGIN if rough else exact_margin(self.k)
        wanted = Wanted(moments, scores or proba, proba, impute)
        return self._sweep(rows, wanted, margin, rough, lookup)

    def labels(self, rows: Rows) -> IntArray:
        """Each row's likeliest component. Faster than asking for scores."""
        return self._sweep(rows, Wanted(only_labels=True), margin=0.0, rough=False).labels

    def _sweep(
        self, rows: Rows, wanted: Wanted, margin: float, rough: bool, lookup: Lookup = NO_LOOKUP
    ) -> SweepResult:
        _check_rows(rows.values, rows.weights, self.d)
        _check_lookup(lookup, len(rows), self.k)
        return self._sweeper.sweep(rows, wanted, margin, rough, lookup)


class Kernel(BaseKernel):
    """Evaluates cⱼ - ½‖Uⱼᵀ(x - μⱼ)‖² for k components. One whose c is -inf gets no row."""

    def __init__(self, form: int, constants: FloatArray, means: FloatArray, factors: FloatArray):
        _check_components(form, constants, means, factors)
        self.k, self.d = means.shape
        self._sweeper = compiled().Sweeper(form, constants, means, factors)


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
    weight, first = resp @ np.ones(len(values)), np.zeros((k, d))
    dense = form in (TRIANGULAR, SHARED)
    second = np.zeros((1 if form == SHARED else k, d, d) if dense else (k, d))
    n_products = resp.nnz * (d * d if dense else 4 * d)
    if 0 < n_products <= min(_PRODUCTS_A_CALL * k, 4 * PIECE_VALUES):
        _add_moments_together(values, resp, centres, first, second)
        return weight, first, second
    for j, shares, centred in centred_members(values, resp, centres):
        first[j] += shares @ centred
        if dense:
            centred *= np.sqrt(shares)[:, None]
            second[0 if form == SHARED else j] += centred.T @ centred
        else:
            second[j] += shares @ np.square(centred, out=centred)
    return weight, first, second


def _add_moments_together(
    values: FloatArray, resp: csr_array, centres: FloatArray, first: FloatArray, second: FloatArray
) -> None:
    """For many small components, with a few NumPy calls for each feature instead."""
    lengths = np.diff(resp.indptr)
    filled = np.flatnonzero(lengths)
    starts, centred = resp.indptr[filled], centres.T.repeat(lengths, axis=1)
    np.subtract(rows_at(values, resp.indices).T, centred, out=centred)
    weighted = centred * resp.data
    first[filled] = np.add.reduceat(weighted, starts, axis=1).T
    if second.ndim == 2:
        second[filled] = np.add.reduceat(weighted * centred, starts, axis=1).T
    elif len(second) < len(first):
        products = weighted @ centred.T
        second[0] = (products + products.T) / 2
    else:
        for a, column in enumerate(weighted):
            sums = np.add.reduceat(centred[: a + 1] * column, starts, axis=1).T
            second[filled, a, : a + 1] = second[filled, : a + 1, a] = sums


def centred_members(
    values: FloatArray, resp: csr_array, centres: FloatArray
) -> Iterator[tuple[int, FloatArray, FloatArray]]:
    """For pieces of each component's rows: the component, their r, and a fresh array of x - c."""
    size = max(_PIECE_VALUES // max(values.shape[1], 1), _LEAST_PIECE_ROWS)
    for j, (start, stop) in enumerate(pairwise(resp.indptr.tolist())):
        for at in range(start, stop, size):
            piece = slice(at, min(at + size, stop))
            centred = rows_at(values, resp.indices[piece]).astype(float, copy=False)
            centred -= centres[j]
            yield j, resp.data[piece], centred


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
    if lookup.codes.shape[1] and (len(lookup.codes), lookup.tables.log_proba.shape[1]) != (
        n,
        k + -k % LANES,
    ):
        raise ValueError(f"The levels are not those of {n} rows under {k} components.")
    if len(lookup.offsets) and lookup.offsets.shape != (n, k):
        raise ValueError(f"The offsets must have shape {(n, k)}, not {lookup.offsets.shape}.")
