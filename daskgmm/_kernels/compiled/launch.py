"""Pads a Gaussian density, picks a sweep for each job, lends it memory and trims its results."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from daskgmm._kernels.compiled import screening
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
    describe_patterns,
)
from daskgmm._kernels.compiled.rough import finish_roughly, in_float32
from daskgmm._kernels.compiled.screened import sweep_of
from daskgmm._kernels.compiled.screening import Attempt
from daskgmm._kernels.compiled.sweep import SWEEPS
from daskgmm._kernels.compiled.terms import NoTerms, terms_of
from daskgmm._kernels.layout import PANEL, in_panels, width_of
from daskgmm._kernels.levels import NO_LOOKUP, Lookup
from daskgmm._kernels.results import SweepResult, Wanted
from daskgmm._kernels.sweep import SHARED, TRIANGULAR
from daskgmm._types import BoolArray, FloatArray, IntArray, Rows

_NO_MATRIX, _NO_PANELS = np.empty((0, 0)), np.empty((0, 0, 0, PANEL))
_MOST_COPIED = 2**14  # values; larger matrices are made symmetric in place, which takes more calls

_MODELS = TriangularPairs, DiagonalPairs, DensePairs, IndependentPairs
SCREENED_SWEEPS = {model: sweep_of(model) for model in _MODELS}


class Sweeper:
    """A Gaussian density, in the forms that the kernels take. Threads may share it."""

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
        fields = constants, means, panels, scales, origin, white_means, np.zeros(d)
        self.components = class_of(form, d)(*fields)

    def sweep(
        self, rows: Rows, wanted: Wanted, margin: float, rough: bool, lookup: Lookup
    ) -> SweepResult:
        job = Job.of(rows, lookup, wanted, margin, self.k, self._zero_moments)
        entropy: FloatArray | float = 0.0
        imputed = rows.values
        if rows.has_missing and (patterns := _patterns(job))[1].any():
            entropy, imputed = self._sweep_by_pattern(job, patterns, rough, wanted.impute)
        else:
            self._sweep_complete(job, rough)
        return job.result(self._trimmed(job.sums), entropy, imputed)

    def _sweep_complete(self, job: Job, rough: bool) -> None:
        """The screen takes the leading rows while it pays, and a plain sweep takes the rest."""
        n, k, d, sums = len(job), self.k, self.d, job.sums
        rough = rough and job.lookup is NO_LOOKUP  # the sweeps in float32 take no terms
        costs = partial(screening.Costs, self.form, k, d, n, len(sums.weight) > 0)
        done, rounded = self._sweep_screened(job, costs(rough).attempts()), None
        if rough and done < n:
            rounded = in_float32(self.components, n - done, d, job.weights)
            if rounded is None and not done:  # against float64, the screen may pay after all
                done = self._sweep_screened(job, costs(False).attempts())
        if done == n:
            return
        if rounded is None:
            self._sweep_plainly(job, self.components, done)
        else:
            self._sweep_plainly(job, rounded, done)
            if not finish_roughly(rounded, sums):
                job.clear()
                self._sweep_complete(job, rough=False)
        if self.form == SHARED and len(sums.weight):  # see `scatter.add_pooled`
            means = self.components.means[:, :d]
            sums.second[0, :d, :d] -= sums.first[:, :d].T @ (means - means[self.components.origin])

    def _sweep_plainly(self, job: Job, components: Components, first_row: int) -> None:
        dtype = components.means.dtype.type
        terms = NoTerms() if job.lookup is NO_LOOKUP else terms_of(job.lookup)
        sweep = SWEEPS[type(components), type(terms), dtype is np.float32]
        given = terms, components, scratch.buffers(self.d, self.k, dtype)
        sweep(*job.cells, job.weights, *given, job.sums, job.by_row, first_row)

    def _sweep_screened(self, job: Job, attempts: Iterable[Attempt], *for_missing: Any) -> int:
        """Try each head in turn while that may pay, and count the rows that are done."""
        n, done, kept_a_row, batch = len(job), 0, screening.FEW, None
        for heads, limits in attempts:
            if kept_a_row * limits.kept_cost > limits.most_spent:
                continue
            if batch is None:
                size = screening.batch_size(n, self.k, self.d, self.dense)
                batch = screening.new_batch(size, self.k, self.d)
            bounds = self._missing_bounds if for_missing else self._bounds
            model, screen = bounds.model(batch, *heads, *for_missing)
            stop, kept = job.run(SCREENED_SWEEPS[type(model)], model, screen, batch, limits, done)
            done, kept_a_row = stop, kept / (stop - done)
            if done == n:
                break
        return done

    @cached_property
    def _bounds(self) -> Any:
        return (TriangularBounds if self.dense else DiagonalBounds)(self.components, self.d)

    @cached_property
    def _missing_bounds(self) -> Any:
        return MissingBounds(self.components, self.factors, self.d)

    def _sweep_by_pattern(
        self, job: Job, patterns: IntArray, rough: bool, impute: bool
    ) -> tuple[FloatArray, FloatArray]:
        """Sweep the complete rows as usual, and the others in the order of their patterns.

        Returns the entropy of each row's missing values, and the rows with those imputed.
        """
        counts = patterns[1]
        if len(complete := np.flatnonzero(counts == 0)):
            with job.part(complete) as part:
                self._sweep_complete(part, rough)
        order = np.flatnonzero(counts)
        order = order[np.lexsort(patterns[:, order])]
        entropy = np.zeros(len(job.by_row.log_density))
        imputed = np.array(job.values[: len(job) if impute else 0], float)
        with job.part(order) as part:
            own_entropy = np.zeros(len(part.by_row.log_density))
            filled = np.nan_to_num(imputed[order], copy=False) if impute else imputed
            most = counts.max() if self.d < np.iinfo(counts.dtype).max else self.d
            attempts = screening.attempts_with_missing_values(self.k, self.d)
            self._sweep_screened(part, attempts, int(most), own_entropy, filled)
        if len(entropy):
            entropy[order] = own_entropy / part.weights if len(part.weights) else own_entropy
        if impute:
            imputed[order] = filled
        return entropy, imputed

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


def _patterns(job: Job) -> IntArray:
    """(2, n): a hash of which features each row lacks, and how many."""
    patterns: Any = np.empty((2, len(job)), np.uint16)
    describe_patterns(*job.cells, patterns)
    return patterns
