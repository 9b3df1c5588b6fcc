"""The Gaussians' E-step on the compiled kernel."""

from __future__ import annotations

from daskgmm._components.component import Posterior
from daskgmm._components.gaussian.moments import Moments
from daskgmm._components.gaussian.parameters import GaussianParameters
from daskgmm._kernels.launch import Kernel
from daskgmm._kernels.levels import Lookup
from daskgmm._types import FloatArray, IntArray, Rows


class GaussianSweep:
    """It keeps no responsibilities unless it is asked for them."""

    def __init__(self, offsets: FloatArray, parameters: GaussianParameters) -> None:
        self._means, self._structure = parameters.means, parameters.structure
        constants = offsets + parameters.log_peaks
        self._kernel = Kernel(self._structure.form, constants, self._means, parameters.factors)

    def evaluate(
        self, rows: Rows, lookup: Lookup, statistics: bool, scores: bool, proba: bool, rough: bool
    ) -> Posterior:
        swept = self._kernel(
            rows, moments=statistics, scores=scores, proba=proba, rough=rough, lookup=lookup
        )
        moments = Moments(swept.weight, swept.first, swept.second, self._means, self._structure)
        by_row = swept.log_density, swept.labels, swept.proba, swept.hole_entropy
        return Posterior(swept.log_likelihood, swept.entropy, moments, *by_row)

    def labels(self, rows: Rows) -> IntArray:
        return self._kernel.labels(rows)

    def expectations(self, rows: Rows, lookup: Lookup) -> FloatArray:
        return self._kernel(Rows(rows.values, None, True), impute=True, lookup=lookup).imputed
