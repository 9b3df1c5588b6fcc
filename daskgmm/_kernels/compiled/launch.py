"""Pads a Gaussian density, picks a sweep for each job, lends it memory and trims its results."""

from __future__ import annotations

from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from daskgmm._kernels.compiled import label_search, screening
from daskgmm._kernels.compiled.bounds import (
    DiagonalBounds,
    DiagonalPairs,
    TriangularBounds,
    TriangularPairs,
)
from daskgmm._kernels.compiled.forms import class_of
from daskgmm._kernels.compiled.job import Job
from daskgmm._kernels.compiled.layout import Components, Sums, padded_rows, scratch, zero_rows
from daskgmm._kernels.compiled.missing import (
    DensePairs,
    IndependentPairs,
    MissingBounds,
)
from daskgmm._kernels.compiled.pairs import Batch
from daskgmm._kernels.compiled.rough import finish_roughly, in_float32
from daskgmm._kernels.compiled.screened import sweep_of
from daskgmm._kernels.compiled.sweep import SWEEPS
from daskgmm._kernels.compiled.sweeper import BaseSweeper
from daskgmm._kernels.compiled.terms import NoTerms, terms_of
from daskgmm._kernels.layout import PANEL, in_panels, width_of
from daskgmm._kernels.levels import NO_LOOKUP
from daskgmm._kernels.sweep import ISOTROPIC, SHARED, TRIANGULAR
from daskgmm._types import BoolArray, FloatArray

_NO_MATRIX, _NO_PANELS = np.empty((0, 0)), np.empty((0, 0, 0, PANEL))
_MOST_COPIED = 2**14  # values; larger matrices are made symmetric in place, which takes more calls
_SOME_MEANS = 32  # are enough to tell along which directions all of them spread
_LEAST_SPREAD = 0.5  # the share of their scatter that a few sums must hold

_MODELS = TriangularPairs, DiagonalPairs, DensePairs, IndependentPairs
SCREENED_SWEEPS = {model: sweep_of(model) for model in _MODELS}


class Sweeper(BaseSweeper):
    """Gaussians."""

    screened_sweeps = SCREENED_SWEEPS

    def __init__(self, form: int, constants: FloatArray, means: FloatArray, factors: FloatArray):
        k, d = means.shape
        self.form, self.k, self.d, self.factors = form, k, d, np.asarray(factors, float)
        self.dense = form in (TRIANGULAR, SHARED)
        panels, scales, white_means = _NO_PANELS, _NO_MATRIX, _NO_MATRIX
        origin = int(constants.argmax())
        if self.dense:
            panels = in_panels(self.factors)
        else:
            scales = padded_rows(factors, d)
        if form == SHARED:
            scales = np.ones((k, 1))
            white_means = padded_rows((means - means[origin]) @ self.factors[0], d)
        constants, means = constants.astype(float), padded_rows(means, d)
        if form == ISOTROPIC:
            white_means = means
        fields = constants, means, panels, scales, origin, white_means, np.zeros(d)
        self.components = class_of(form, d)(*fields)

    def _sweep_complete(self, job: Job, rough: bool) -> None:
        """If only labels are wanted, a search may find nearly all of them first."""
        many = self.k >= label_search.LEAST_COMPONENTS and len(job) >= label_search.LEAST_ROWS
        only_labels = not len(job.sums.totals) and job.lookup is NO_LOOKUP
        if not (many and only_labels and self._search):
            self._sweep_in_order(job, rough)
        elif len(left := self._search.label(job)):
            with job.part(left) as part:
                self._sweep_in_order(part, rough)

    @cached_property
    def _search(self) -> label_search.LabelSearch | None:
        suits = not self.dense and self.d >= label_search.LEAST_FEATURES and self._differ_in_sums()
        return label_search.LabelSearch.of(self.components, self.d) if suits else None

    def _differ_in_sums(self) -> bool:
        """Whether a few sums of neighbouring features hold most of the means' scatter."""
        some = np.s_[:: self.k // _SOME_MEANS + 1]
        means, scales = self.components.means[some], self.components.scales[some]
        with np.errstate(all="ignore"):
            gaps = ((means - means.mean(axis=0)) * scales.min(axis=0))[:, : self.d]
            sums = np.add.reduceat(gaps, np.arange(PANEL) * self.d // PANEL, axis=1)
            return bool(np.vdot(sums, sums) * PANEL / self.d >= _LEAST_SPREAD * np.vdot(gaps, gaps))

    def _sweep_in_order(self, job: Job, rough: bool) -> None:
        """The screen takes the leading rows while it pays, and a plain sweep takes the rest."""
        n, k, d, sums = len(job), self.k, self.d, job.sums
        rough = rough and job.lookup is NO_LOOKUP  # the sweeps in float32 take no terms
        costs = partial(screening.Costs, self.form, k, d, n, len(sums.weight) > 0)
        done, rounded = (
            self._sweep_screened(job, costs(rough).attempts(self._differ_in_sums), self._model),
            None,
        )
        if rough and done < n:
            rounded = in_float32(self.components, n - done, d, job.weights)
            if rounded is None and not done:  # against float64, the screen may pay after all
                done = self._sweep_screened(
                    job, costs(False).attempts(self._differ_in_sums), self._model
                )
        if done == n:
            return
        if rounded is None:
            self._sweep_plainly(job, self.components, done)
        else:
            self._sweep_plainly(job, rounded, done)
            if not finish_roughly(rounded, sums):
                job.clear()
                self._sweep_in_order(job, rough=False)
        if self.form == SHARED and len(sums.weight):  # see `scatter.add_pooled`
            means = self.components.means[:, :d]
            sums.second[0, :d, :d] -= sums.first[:, :d].T @ (means - means[self.components.origin])

    def _sweep_plainly(self, job: Job, components: Components, first_row: int) -> None:
        dtype = components.means.dtype.type
        terms = NoTerms() if job.lookup is NO_LOOKUP else terms_of(job.lookup)
        sweep = SWEEPS[type(components), type(terms), dtype is np.float32]
        given = terms, components, scratch.buffers(self.d, self.k, dtype)
        sweep(*job.cells, job.weights, *given, job.sums, job.by_row, first_row)

    def _model(self, batch: Batch, *heads: int) -> Any:
        return self._bounds.model(batch, *heads)

    @cached_property
    def _bounds(self) -> Any:
        return (TriangularBounds if self.dense else DiagonalBounds)(self.components, self.d)

    @cached_property
    def _missing_bounds(self) -> Any:
        return MissingBounds(self.components, self.factors, self.d)

    def _zero_moments(self) -> tuple[FloatArray, FloatArray]:
        k, d = self.k, self.d
        if self.dense:
            return zero_rows(k, d), np.zeros((len(self.factors), width_of(d), width_of(d)))
        return zero_rows(k, d), zero_rows(k, d)[None]

    def _trimmed(self, sums: Sums) -> tuple[FloatArray, FloatArray]:
        (_, weight, first, second), d = sums, self.d
        if not len(weight):
            return first, second
        if not self.dense:
            return first[:, :d], second[0, :, :d]
        second = second[:, :d, :d]
        if second.size <= _MOST_COPIED:
            return first[:, :d], np.where(_lower_triangle(d), second, second.mT)
        for a in range(1, d):
            second[:, :a, a] = second[:, a, :a]
        return first[:, :d], second


@cache
def _lower_triangle(d: int) -> BoolArray:
    """The part of a matrix of moments that the kernels fill."""
    return np.tri(d, dtype=bool)
