"""The Gaussians' E-step on the compiled kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial

from daskgmm._components.component import Posterior
from daskgmm._components.conditional import Conditional
from daskgmm._components.gaussian.moments import Moments
from daskgmm._components.gaussian.parameters import GaussianParameters
from daskgmm._components.incomplete import posterior_of
from daskgmm._kernels.launch import Kernel
from daskgmm._kernels.levels import NO_LOOKUP, Lookup
from daskgmm._types import FloatArray, IntArray, Rows

# Up to so many rows × clusters × columns, rows with missing values are scored without compiling.
_FEW_VALUES = 2**13


class GaussianSweep:
    """It keeps no responsibilities unless it is asked for them."""

    def __init__(
        self,
        offsets: FloatArray,
        parameters: GaussianParameters,
        condition: Callable[..., Conditional],
    ) -> None:
        self._offsets, self._condition = offsets, partial(condition, parameters)
        self._means, self._structure = parameters.means, parameters.structure
        self._parameters = parameters

    @cached_property
    def _kernel(self) -> Kernel:
        constants, factors = self._offsets + self._parameters.log_peaks, self._parameters.factors
        return Kernel(self._structure.form, constants, self._means, factors)

    def evaluate(
        self, rows: Rows, lookup: Lookup, statistics: bool, scores: bool, proba: bool, rough: bool
    ) -> Posterior:
        if not statistics and self._is_small(rows):
            return self._in_numpy(rows, lookup)[0]
        swept = self._kernel(
            rows, moments=statistics, scores=scores, proba=proba, rough=rough, lookup=lookup
        )
        moments = Moments(swept.weight, swept.first, swept.second, self._means, self._structure)
        by_row = swept.log_density, swept.labels, swept.proba, swept.missing_entropy
        return Posterior(swept.log_likelihood, swept.entropy, moments, *by_row)

    def labels(self, rows: Rows) -> IntArray:
        if self._is_small(rows):
            return self._in_numpy(rows, NO_LOOKUP)[0].labels
        return self._kernel.labels(rows)

    def expectations(self, rows: Rows, lookup: Lookup) -> FloatArray:
        rows = Rows(rows.values, None, True)
        if not self._is_small(rows):
            return self._kernel(rows, impute=True, lookup=lookup).imputed
        found, means = self._in_numpy(rows, lookup)
        return (means * found.proba.T[:, None]).sum(axis=0).T

    def _is_small(self, rows: Rows) -> bool:
        return rows.has_missing and rows.values.size * len(self._means) <= _FEW_VALUES

    def _in_numpy(self, rows: Rows, lookup: Lookup) -> tuple[Posterior, FloatArray]:
        given = self._condition(rows.values)
        joint = given.log_density + self._offsets[:, None]
        return posterior_of(joint, given.missing_entropy, rows, lookup), given.means
