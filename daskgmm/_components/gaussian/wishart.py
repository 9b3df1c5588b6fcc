"""The conjugate prior of Gaussians, and scikit-learn's variational posterior under it.

The posterior follows from the parameters and the sizes nⱼ: the means' precision is β₀ + nⱼ, the
degrees of freedom ν₀ + nⱼ, and the covariances are the Wishart's inverse scale divided by those.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import digamma, gammaln

from daskgmm._components.gaussian.codec import checked_matrices
from daskgmm._components.gaussian.covariance import (
    DIAGONAL,
    FULL,
    SPHERICAL,
    TIED,
    CovarianceStructure,
)
from daskgmm._components.gaussian.moments import Moments
from daskgmm._components.gaussian.parameters import GaussianParameters
from daskgmm._components.gaussian.regularization import bounded, with_ridge
from daskgmm._components.prior import Prior, rows_for_a_shape, shortfall
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import ROUNDING, FloatArray, checked

# The prior mean is worth this many rows. With more, far clusters would stretch towards it.
_MEAN_PRECISION = 0.01

CONJUGATE_TYPES = tuple(structure.name for structure in (FULL, TIED, DIAGONAL, SPHERICAL))


@dataclass(frozen=True)
class NormalWishart:
    structure: CovarianceStructure
    mean_precision: float  # β₀
    mean: FloatArray  # m₀: (d,)
    degrees_of_freedom: float  # ν₀
    covariance: FloatArray  # Ψ₀, as one component's covariance

    @classmethod
    def default(
        cls, structure: CovarianceStructure, prior: Prior, summary: DataSummary, k: int
    ) -> NormalWishart:
        """A weak prior on the data's mean, and the covariance of one of k cells that tile the data.

        The data's whole covariance, scikit-learn's prior, would prefer one wide component. Far
        clusters and fill values such as -999, which would swamp the others' spread, are left out.
        """
        columns, variance = summary.columns, summary.bulk_variance
        varying = columns.variance > 0
        bulk_share = float((variance[varying] / columns.variance[varying]).min(initial=1))
        matrix = variance
        if structure.dense and bulk_share == 1:
            centred = np.nan_to_num(summary.sample.values - columns.mean)
            scatter = centred.T @ (centred * summary.sample.weights[:, None])
            rescale = np.sqrt(variance / np.where(scatter.diagonal() > 0, scatter.diagonal(), 1))
            lacking = shortfall(n := summary.evidence, rows_for_a_shape(max(summary.d, 1)))
            trust = n / (n + lacking * summary.d)  # in the correlations
            matrix = trust * scatter * np.outer(rescale, rescale)
            np.fill_diagonal(matrix, variance)
        cell = structure.restrict(_cell(matrix, summary.mode_scales, k))
        # Constant and collinear columns get the ridge that real rows get.
        covariance = structure.widen(cell, ROUNDING, prior.ridge * summary.d * columns.constant)
        return cls(
            structure, _MEAN_PRECISION * bulk_share, columns.mean, max(summary.d, 1), covariance
        )

    def posterior(self, statistics: Moments, prior: Prior) -> GaussianParameters:
        """m = m₀ + n(x̄ - m₀)/β, and νΣ = Ψ₀ + S + (nβ₀/β)(x̄ - m₀)(x̄ - m₀)ᵀ."""
        structure, centred = self.structure, statistics.centred()
        sizes, gap = centred.weight, centred.centre - self.mean
        pull = self.mean_precision / (self.mean_precision + sizes)
        scatter = centred.second + structure.outer(gap * (sizes * pull)[:, None], gap)
        own = with_ridge(structure, prior, structure.estimate(scatter, sizes))
        freedom = structure.expand(self._freedom(sizes))
        covariances = (self.covariance + (freedom - self.degrees_of_freedom) * own) / freedom
        means = centred.centre - pull[:, None] * gap
        return bounded(structure, prior, means, covariances)

    def offsets(self, sizes: FloatArray) -> FloatArray:
        """E log N(x | μ, Λ⁻¹), less the log density under the posterior's own parameters."""
        d = len(self.mean)
        return (_log_det_excess(self._freedom(sizes), d) - d / (self.mean_precision + sizes)) / 2

    def penalty(self, parameters: GaussianParameters, sizes: FloatArray) -> float:
        """-KL(posterior ‖ prior), less the constants that scikit-learn leaves out."""
        structure, (k, d) = self.structure, parameters.means.shape
        beta, precisions = self.mean_precision + sizes, structure.square(parameters.factors)
        gap = parameters.means - self.mean
        means = d / 2 * (sizes / beta - np.log(beta)).sum()
        means -= self.mean_precision / 2 * (precisions * structure.outer(gap, gap)).sum()

        freedom, log_det = self._freedom(sizes), structure.log_det(parameters.factors, d)
        wishart = (
            self.degrees_of_freedom * log_det
            + freedom * d / 2 * (1 + np.log(2 / freedom))
            + gammaln((freedom - np.arange(d)[:, None]) / 2).sum(axis=0)
            - (freedom - self.degrees_of_freedom) / 2 * _log_det_excess(freedom, d)
        )
        trace = (precisions * self.covariance).reshape(len(precisions), -1).sum(axis=1)
        repeats = d if structure.isotropic else 1
        covariances = (wishart - trace * repeats / 2).sum() * k / len(precisions)
        return float(means + covariances + sizes.sum() * d / 2 * math.log(math.tau))

    def ridge_cost(self, parameters: GaussianParameters, sizes: FloatArray, prior: Prior) -> float:
        """What the bound loses since scikit-learn counts `reg_covar` as scatter of the rows."""
        structure = self.structure
        precisions = structure.diagonal(structure.square(parameters.factors))
        return float((sizes @ parameters.for_each_column(precisions) * prior.ridge).sum()) / 2

    def to_attributes(self, sizes: FloatArray) -> dict[str, Any]:
        """The prior and the posterior's counts, under scikit-learn's names."""
        freedom, shape = self._freedom(sizes), _prior_shape(self.structure, len(self.mean))
        return {
            "mean_precision_": self.mean_precision + sizes,
            "degrees_of_freedom_": float(freedom[0]) if self.structure.shared else freedom,
            "mean_precision_prior_": self.mean_precision,
            "mean_prior_": self.mean,
            "degrees_of_freedom_prior_": self.degrees_of_freedom,
            "covariance_prior_": self.covariance.reshape(shape)[()],
        }

    @classmethod
    def from_attributes(
        cls, structure: CovarianceStructure, attributes: Mapping[str, Any], d: int
    ) -> NormalWishart:
        covariance = np.reshape(attributes["covariance_prior_"], structure.shape(1, d))
        return cls(
            structure,
            attributes["mean_precision_prior_"],
            checked(attributes["mean_prior_"], "mean_prior_", (d,)),
            attributes["degrees_of_freedom_prior_"],
            structure.internal(covariance),
        )

    def _freedom(self, sizes: FloatArray) -> FloatArray:
        """ν for each covariance. Tied components share the rows equally."""
        shared = self.structure.shared
        return self.degrees_of_freedom + (sizes.mean(keepdims=True) if shared else sizes)


def checked_prior_covariance(structure: CovarianceStructure, given: Any, d: int) -> FloatArray:
    """scikit-learn's `covariance_prior`, as one component's covariance."""
    one = checked(given, "covariance_prior", _prior_shape(structure, d))
    return checked_matrices(structure, one.reshape(structure.shape(1, d)), "covariance_prior", 1, d)


def _cell(covariance: FloatArray, units: FloatArray, k: int) -> FloatArray:
    """The covariance of one of k equal cells, as round in these units as the data allows.

    Only the widest axes are cut. Every cell spans the whole of a narrower axis, such as a column of
    noise. Its variance there is multiplied by d, the number of rows that the prior stands for.
    """
    if covariance.ndim == 2:
        variances, axes = np.linalg.eigh(covariance / np.outer(units, units))
        roots = axes * units[:, None] * np.sqrt(_cell(variances.clip(0), np.ones(len(units)), k))
        return roots @ roots.T
    logs = np.log(np.sort((covariance / units**2)[covariance > 0])[::-1])
    # If the widest m axes are cut, the ratios of their sds to the cell's multiply to k.
    widths = (np.cumsum(logs) - 2 * math.log(k)) / np.arange(1, len(logs) + 1)
    return np.minimum(len(units) * covariance, np.exp(widths.max(initial=-np.inf)) * units**2)


def _prior_shape(structure: CovarianceStructure, d: int) -> tuple[int, ...]:
    shape = structure.shape(1, d)
    return shape if structure.shared else shape[1:]


def _log_det_excess(freedom: FloatArray, d: int) -> FloatArray:
    """E log|Λ| - log|E Λ| for a Wishart."""
    return digamma((freedom - np.arange(d)[:, None]) / 2).sum(axis=0) + d * np.log(2 / freedom)
