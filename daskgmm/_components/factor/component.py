"""Factor analysers: Gaussians with Σ = ΛΛᵀ + Ψ, for wide data. Nothing here is d × d."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from daskgmm._components.component import ColumnMoments, Component, Cost, Responsibilities
from daskgmm._components.conditional import Conditional
from daskgmm._components.factor.codec import FACTOR, FactorCodec
from daskgmm._components.factor.moments import FactorMoments
from daskgmm._components.factor.normals import LowRank
from daskgmm._components.factor.parameters import Factors, column_squares, pooled
from daskgmm._components.factor.start import first_factors
from daskgmm._components.gaussian.covariance import DIAGONAL
from daskgmm._components.gaussian.regularization import regularized, with_ridge
from daskgmm._components.normal.sweep import CompiledSweep
from daskgmm._components.prior import IMAGINARY_ROWS, Prior, shortfall
from daskgmm._types import PIECE_VALUES, ROUNDING, FloatArray, IntArray

# A cluster is given imaginary rows until it has this many real ones for each factor. A larger
# number would cost small, real clusters some of their likelihood.
_ROWS_A_FACTOR = 20


def default_n_factors(d: int) -> int:
    """1 for 4 columns, 8 for 192 and 16 for 768."""
    return max(round(math.sqrt(d / 3)), 1)


@dataclass(frozen=True)
class FactorAnalyzer(Component):
    n_factors: int  # q
    name: str = FACTOR

    codec = FactorCodec()

    def log_prob(self, parameters: Factors, values: FloatArray) -> FloatArray:
        """Of complete rows. The sweep from `compile` takes missing values too."""
        centred = np.ascontiguousarray(values.T, float) - parameters.means[:, :, None]
        return parameters.log_peaks[:, None] - LowRank(parameters).distances(centred)[0] / 2

    def statistics(
        self, values: FloatArray, resp: Responsibilities, parameters: Factors | None
    ) -> FactorMoments:
        """A start has no factors yet to take expectations under, so it fits some to each group."""
        if parameters is not None:
            return FactorMoments.of_rows(parameters, values, csr_array(resp))
        first = first_factors(values, csr_array(resp), self.n_factors)
        return FactorMoments.expected(first, resp.sum(axis=1))

    def maximize(
        self, statistics: FactorMoments, prior: Prior, previous: Factors | None
    ) -> Factors:
        """The prior's bound on a column's variance given the others raises its uniqueness."""
        own, sizes = statistics.estimate(), statistics.weight.clip(min=0)
        if prior.types is not None:
            own = _with_imaginary_rows(own, sizes / prior.row_weight)
        own = replace(own, uniquenesses=own.uniquenesses + ROUNDING * own.variances + prior.ridge)
        if prior.types is None:
            return own
        conditional = own.conditional_variances
        raised = regularized(DIAGONAL, prior, sizes, own.means, conditional).covariances
        lacking = raised - with_ridge(DIAGONAL, prior, conditional)
        if lacking.max() <= 0:
            return own
        return replace(own, uniquenesses=own.uniquenesses + lacking.clip(min=0))

    def expected_log_prob(self, parameters: Factors, statistics: FactorMoments) -> FloatArray:
        return statistics.lower_bound(parameters)

    def n_parameters(self, k: int) -> int:
        """Rotating the factors changes nothing, and no covariance has more than a full one."""
        d, q = self.d, self.n_factors
        return k * (d + min(d * q - q * (q - 1) // 2 + d, d * (d + 1) // 2))

    def moments(self, parameters: Factors) -> ColumnMoments:
        return ColumnMoments(
            parameters.means, parameters.variances, parameters.conditional_variances
        )

    def draw(self, parameters: Factors, labels: IntArray, rng: np.random.Generator) -> FloatArray:
        rows, latent = (rng.standard_normal((len(labels), n)) for n in (self.d, self.n_factors))
        for j, mean in enumerate(parameters.means):
            own = labels == j
            unique = rows[own] * np.sqrt(parameters.uniquenesses[j])
            rows[own] = mean + latent[own] @ parameters.loadings[j] + unique
        return rows

    def cost(self, k: int) -> Cost:
        n_values = k * self.d * (self.n_factors + 2)
        return Cost(n_values, n_values, min(self.n_factors + 2, self.d + 1))

    def merge_loss(
        self, statistics: FactorMoments, parameters: Factors, prior: Prior, a: IntArray, b: IntArray
    ) -> FloatArray:
        """½ (n log|Σ| - nₐ log|Σₐ| - n_b log|Σ_b|), from covariances that have had their prior."""
        sizes = statistics.nonzero_weight
        both, apart = sizes[a] + sizes[b], sizes * parameters.log_peaks
        n_pieces = min(
            len(a) * self.d * (2 * self.n_factors + 1) // PIECE_VALUES + 1, max(len(a), 1)
        )
        peaks = [
            pooled(parameters[a[at]], parameters[b[at]], sizes[a[at]] / both[at]).log_peaks
            for at in np.array_split(np.arange(len(a)), n_pieces)
        ]
        return apart[a] + apart[b] - both * np.concatenate(peaks)

    def condition(self, parameters: Factors, values: FloatArray) -> Conditional:
        return LowRank(parameters).condition(values)

    def expected_statistics(self, parameters: Factors, sizes: FloatArray) -> FactorMoments:
        return FactorMoments.expected(parameters, sizes)

    def compile(self, offsets: FloatArray, parameters: Factors) -> CompiledSweep:
        return CompiledSweep(offsets, LowRank(parameters))


def _with_imaginary_rows(own: Factors, rows: FloatArray) -> Factors:
    """Widens clusters with few rows, which would fit those far better than they fit new ones.

    Imaginary rows without correlations weaken the loadings. The uniquenesses also grow by the
    regression's error, which a new row meets twice: once in the estimate of the loadings, and once
    in its own residual.
    """
    n_slopes = own.loadings.shape[1] + 1
    enough = n_slopes * _ROWS_A_FACTOR
    if rows.min() >= enough:
        return own
    rows = np.maximum(rows, 1.0)[:, None]
    lacking = shortfall(rows, enough) ** 2
    uncorrelated = IMAGINARY_ROWS * lacking / (rows + IMAGINARY_ROWS * lacking)
    uniquenesses = own.uniquenesses + uncorrelated * column_squares(own.loadings)
    uniquenesses *= 1 + 2 * n_slopes * lacking / np.maximum(rows - n_slopes, n_slopes)
    return Factors(own.means, own.loadings * np.sqrt(1 - uncorrelated)[:, None], uniquenesses)
