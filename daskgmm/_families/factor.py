"""Factor analysers: Gaussians with Σ = ΛΛᵀ + Ψ, for wide data. Nothing here is d × d."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from daskgmm._families.conditional import Conditional
from daskgmm._families.conditioning import condition_factors
from daskgmm._families.covariance import DIAGONAL, FULL, CovarianceModel
from daskgmm._families.factor_density import FactorDensity
from daskgmm._families.factor_moments import FactorMoments
from daskgmm._families.factor_start import first_factors
from daskgmm._families.family import Density
from daskgmm._families.floor import OWN_SHARE, Floor, shortfall
from daskgmm._families.gaussian import Gaussian, GaussianParameters
from daskgmm._families.loadings import Factors, column_squares, pooled
from daskgmm._families.normal import Normal, log_prob_one_by_one
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FloatArray, IntArray, Rows, checked

FACTOR = "factor"

# Thin components are steadied until they have this many rows for each factor and for the mean.
# More would cost the likelihood of small clusters. A lone one competes with none, and needs fewer.
_ROWS_A_FACTOR, _ROWS_A_FACTOR_ALONE = 20, 3
_IMAGINARY_ROWS = 1.0, 10.0  # that one without rows borrows: for its loadings, and its uniquenesses


@dataclass(frozen=True)
class FactorAnalyzer(Normal):
    model: CovarianceModel = DIAGONAL
    n_factors: int | None = None  # None follows the number of columns
    trusts_units = False

    @property
    def name(self) -> str:
        return FACTOR if self.n_factors is None else f"{self.n_factors}-{FACTOR}"

    def settings(self, d: int) -> dict[str, Any]:
        return {"covariance_type": FACTOR, "n_factors": self._q(d)}

    def check_width(self, d: int) -> None:
        if self.n_factors is not None and self.n_factors > d > 1:
            raise ValueError(
                f"n_factors={self.n_factors} is more than the {d} features. Use fewer factors, or "
                'covariance_type="full".'
            )

    def _q(self, d: int) -> int:
        """By default 1 for 4 columns, 8 for 192 and 16 for 768."""
        return min(self.n_factors or max(round(math.sqrt(d / 3)), 1), d)

    def log_prob(self, parameters: Factors, rows: Rows) -> FloatArray:
        return log_prob_one_by_one(self, parameters, rows)

    def density(self, offsets: FloatArray, parameters: Factors) -> Density:
        return FactorDensity(replace(self, floor=None), offsets, parameters)  # workers need none

    def statistics(self, values: FloatArray, resp: csr_array) -> FactorMoments:
        """With no factors yet to take expectations under, those of a first fit to each group."""
        own = first_factors(values, resp, self._q(values.shape[1]))
        return FactorMoments.expected(own, resp.sum(axis=1))

    def maximize(self, statistics: FactorMoments, previous: Factors | None) -> Factors:
        """The floor holds up each column's variance given the others, through its uniqueness."""
        own, floor = statistics.estimate(), self.floor
        if floor is None:
            return own
        sizes = statistics.weight.clip(min=0)
        if isinstance(floor, Floor):
            own = _steadied(own, sizes / floor.row_weight, floor)
        least = OWN_SHARE * own.variances + floor.added
        own = replace(own, uniquenesses=own.uniquenesses + least)
        if not isinstance(floor, Floor):
            return own
        conditional = own.conditional_variances
        raised = floor.apply(DIAGONAL, sizes, own.means, conditional)[1]
        lacking = raised - floor.widen(DIAGONAL, conditional)
        if lacking.max() <= 0:
            return own
        return replace(own, uniquenesses=own.uniquenesses + lacking.clip(min=0))

    def expected_log_prob(self, parameters: Factors, statistics: FactorMoments) -> FloatArray:
        return statistics.lower_bound(parameters)

    def n_parameters(self, k: int, d: int) -> int:
        """Rotating the factors changes nothing, and no covariance has more than a full one."""
        q = self._q(d)
        return k * (d + min(d * q - q * (q - 1) // 2 + d, d * (d + 1) // 2))

    def n_values(self, k: int, d: int) -> int:
        return k * d * (self._q(d) + 2)

    def rows_needed(self, d: int) -> int:
        return min(self._q(d) + 2, d + 1)

    def draw(self, parameters: Factors, labels: IntArray, rng: np.random.Generator) -> FloatArray:
        _, q, d = parameters.loadings.shape
        rows, latent = rng.standard_normal((len(labels), d)), rng.standard_normal((len(labels), q))
        for j, mean in enumerate(parameters.means):
            own = labels == j
            unique = rows[own] * np.sqrt(parameters.uniquenesses[j])
            rows[own] = mean + latent[own] @ parameters.loadings[j] + unique
        return rows

    def condition(self, parameters: Factors, values: FloatArray) -> Conditional:
        return condition_factors(parameters, values)

    def squared_change(self, change: FactorMoments, parameters: Factors) -> FloatArray:
        change = change.about(parameters)
        by_column = change.first**2 + column_squares(change.cross)
        by_column += change.second**2 / (2 * parameters.variances)
        return change.weight**2 + (by_column / parameters.variances).sum(axis=1)

    def merge_loss(
        self, statistics: FactorMoments, parameters: Factors, a: IntArray, b: IntArray
    ) -> FloatArray:
        """½ (n log|Σ| - nₐ log|Σₐ| - n_b log|Σ_b|), from covariances that are above the floor."""
        sizes = statistics.weight + 1e-12 * statistics.weight.sum()
        both, own = sizes[a] + sizes[b], sizes * parameters.log_peaks
        k = len(sizes)  # pairs at a time, which takes the memory of a few mixtures
        peaks = [
            pooled(parameters[a[at]], parameters[b[at]], sizes[a[at]] / both[at]).log_peaks
            for at in np.array_split(np.arange(len(a)), len(a) // max(k, 128) + 1)
        ]
        return own[a] + own[b] - both * np.concatenate(peaks)

    def defects(self, parameters: Factors, rows: FloatArray, summary: DataSummary) -> list[str]:
        assert self.floor is not None
        flat = parameters.conditional_variances <= self.floor.collapsed(parameters.variances)
        return self._collapses(parameters, flat, rows, summary)

    def after(self, batch: FactorMoments) -> Self:
        assert self.floor is not None
        return replace(self, floor=self.floor.after(batch.columns))

    def memory(self, statistics: FactorMoments) -> FloatArray:
        """(k, q + 1, d): the loadings and the uniquenesses, before the floor."""
        own = statistics.estimate()
        return np.concatenate([own.loadings, own.uniquenesses[:, None]], axis=1)

    def remembered(self, parameters: Factors, sizes: FloatArray, memory: Any) -> FactorMoments:
        if memory is not None:
            k, q, d = parameters.loadings.shape
            memory = checked(memory, "scatter", (k, q + 1, d))
            parameters = Factors(parameters.means, memory[:, :q], memory[:, q])
        return FactorMoments.expected(parameters, sizes)

    def checksum(self, parameters: Factors) -> int:
        return zlib.crc32(parameters.loadings.tobytes() + parameters.uniquenesses.tobytes())

    def to_attributes(self, parameters: Factors) -> dict[str, Any]:
        return {
            "means_": parameters.means,
            "loadings_": np.ascontiguousarray(parameters.loadings.mT),
            "uniquenesses_": parameters.uniquenesses,
        }

    def from_attributes(self, attributes: Mapping[str, Any], k: int, d: int) -> Factors:
        means = checked(attributes.get("means_"), "means_", (k, d))
        loadings = checked(attributes.get("loadings_"), "loadings_", (k, d, self._q(d)))
        uniquenesses = checked(attributes.get("uniquenesses_"), "uniquenesses_", (k, d))
        if uniquenesses.min() <= 0:
            raise ValueError("uniquenesses_ should be positive.")
        return Factors(means, np.ascontiguousarray(loadings.mT), uniquenesses)

    def as_sklearn(self, parameters: Factors) -> tuple[str, dict[str, Any]]:
        """scikit-learn has no factors, so it gets the same covariances in full."""
        covariances = parameters.loadings.mT @ parameters.loadings
        np.einsum("kii->ki", covariances)[:] += parameters.uniquenesses
        full = Gaussian(FULL)
        return full.as_sklearn(GaussianParameters.of(FULL, parameters.means, covariances))


def _steadied(own: Factors, rows: FloatArray, floor: Floor) -> Factors:
    """Widen thin components, which would else fit their own rows far better than new ones.

    Their uniquenesses allow for the regression's error, once in the fitted rows and once in new
    ones, and move to a ball of their own size in the columns' local scales. Their correlations
    are weakened a little.
    """
    spent = own.loadings.shape[1] + 1
    enough = spent * (_ROWS_A_FACTOR if len(rows) > 1 else _ROWS_A_FACTOR_ALONE)
    if rows.min() >= enough:
        return own
    rows = np.maximum(rows, 1.0)[:, None]
    lacking = shortfall(rows, enough) ** 2
    pull, rounding = (each * lacking / (rows + each * lacking) for each in _IMAGINARY_ROWS)
    uniquenesses = own.uniquenesses + pull * column_squares(own.loadings)
    uniquenesses *= 1 + 2 * spent * lacking / np.maximum(rows - spent, spent)
    units = np.where(floor.constant, 0.0, floor.scales.local**2)
    sizes = (uniquenesses / floor.scales.local**2).sum(axis=1) / max((~floor.constant).sum(), 1)
    uniquenesses += rounding * (np.outer(sizes, units) - uniquenesses)
    return Factors(own.means, own.loadings * np.sqrt(1 - pull)[:, None], uniquenesses)
