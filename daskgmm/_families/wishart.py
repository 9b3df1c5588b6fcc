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

from daskgmm._families.covariance import DIAGONAL, FULL, SPHERICAL, TIED
from daskgmm._families.floor import OWN_SHARE, rows_for_a_shape, shortfall
from daskgmm._families.gaussian import Gaussian, GaussianParameters
from daskgmm._families.moments import Moments
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FloatArray, checked

_MEAN_PRECISION = 0.01  # rows; with more, a far cluster would stretch towards the data's mean

CONJUGATE_TYPES = tuple(model.name for model in (FULL, TIED, DIAGONAL, SPHERICAL))


@dataclass(frozen=True)
class NormalWishart:
    family: Gaussian
    mean_precision: float  # β₀
    mean: FloatArray  # m₀: (d,)
    degrees_of_freedom: float  # ν₀
    covariance: FloatArray  # Ψ₀, as one component's covariance

    @classmethod
    def default(cls, family: Gaussian, summary: DataSummary, k: int) -> NormalWishart:
        """A weak prior on the data's mean, and the covariance of one of k cells that tile the data.

        The data's whole covariance, scikit-learn's prior, would prefer one wide component. Far
        clusters and sentinel values, which would swamp the others' spread, are left out.
        """
        model, floor, columns = family.model, family.floor, summary.columns
        assert floor is not None
        variance = summary.scales.bulk_variance(columns)
        varying = columns.variance > 0
        bulk_share = float((variance[varying] / columns.variance[varying]).min(initial=1))
        matrix = variance
        if model.dense and bulk_share == 1:
            centred = np.nan_to_num(summary.sample.values - columns.mean)
            scatter = centred.T @ (centred * summary.sample.weights[:, None])
            rescale = np.sqrt(variance / np.where(scatter.diagonal() > 0, scatter.diagonal(), 1))
            lacking = shortfall(summary.weight, rows_for_a_shape(max(summary.d, 1)))
            trust = summary.weight / (summary.weight + lacking * summary.d)  # in the correlations
            matrix = trust * scatter * np.outer(rescale, rescale)
            np.fill_diagonal(matrix, variance)
        cell = model.restrict(_cell(matrix, summary.mode_scales, k))
        # Constant and collinear columns get the floor that rows get.
        covariance = model.widen(cell, OWN_SHARE, floor.added * summary.d * columns.constant)
        return cls(
            family, _MEAN_PRECISION * bulk_share, columns.mean, max(summary.d, 1), covariance
        )

    def posterior(self, statistics: Moments) -> GaussianParameters:
        """m = m₀ + n(x̄ - m₀)/β, and νΣ = Ψ₀ + S + (nβ₀/β)(x̄ - m₀)(x̄ - m₀)ᵀ."""
        model, floor, centred = self.family.model, self.family.floor, statistics.centred()
        assert floor is not None
        sizes, gap = centred.weight, centred.centre - self.mean
        pull = self.mean_precision / (self.mean_precision + sizes)
        scatter = centred.second + model.outer(gap * (sizes * pull)[:, None], gap)
        own = floor.widen(model, model.estimate(scatter, sizes))
        freedom = model.expand(self._freedom(sizes))
        covariances = (self.covariance + (freedom - self.degrees_of_freedom) * own) / freedom
        means = centred.centre - pull[:, None] * gap
        return GaussianParameters(model, *floor.bound(model, means, covariances))

    def offsets(self, sizes: FloatArray) -> FloatArray:
        """E log N(x | μ, Λ⁻¹), less the log density under the posterior's own parameters."""
        d = len(self.mean)
        return (_log_det_excess(self._freedom(sizes), d) - d / (self.mean_precision + sizes)) / 2

    def penalty(self, parameters: GaussianParameters, sizes: FloatArray) -> float:
        """-KL(posterior ‖ prior), less the constants that scikit-learn leaves out."""
        model, (k, d) = self.family.model, parameters.means.shape
        beta, precisions = self.mean_precision + sizes, model.square(parameters.factors)
        gap = parameters.means - self.mean
        means = d / 2 * (sizes / beta - np.log(beta)).sum()
        means -= self.mean_precision / 2 * (precisions * model.outer(gap, gap)).sum()

        freedom, log_det = self._freedom(sizes), model.log_det(parameters.factors, d)
        wishart = (
            self.degrees_of_freedom * log_det
            + freedom * d / 2 * (1 + np.log(2 / freedom))
            + gammaln((freedom - np.arange(d)[:, None]) / 2).sum(axis=0)
            - (freedom - self.degrees_of_freedom) / 2 * _log_det_excess(freedom, d)
        )
        trace = (precisions * self.covariance).reshape(len(precisions), -1).sum(axis=1)
        repeats = d if model.isotropic else 1
        covariances = (wishart - trace * repeats / 2).sum() * k / len(precisions)
        return float(means + covariances + sizes.sum() * d / 2 * math.log(math.tau))

    def ridge_cost(self, parameters: GaussianParameters, sizes: FloatArray) -> float:
        """What the bound loses since scikit-learn counts `reg_covar` as scatter of the rows."""
        model, floor = self.family.model, self.family.floor
        assert floor is not None
        precisions = model.diagonal(model.square(parameters.factors))
        return float(sizes @ np.broadcast_to(precisions, parameters.means.shape) @ floor.added) / 2

    def to_attributes(self, sizes: FloatArray) -> dict[str, Any]:
        """The prior and the posterior's counts, under scikit-learn's names."""
        freedom, shape = self._freedom(sizes), _prior_shape(self.family, len(self.mean))
        return {
            "mean_precision_": self.mean_precision + sizes,
            "degrees_of_freedom_": float(freedom[0]) if self.family.model.shared else freedom,
            "mean_precision_prior_": self.mean_precision,
            "mean_prior_": self.mean,
            "degrees_of_freedom_prior_": self.degrees_of_freedom,
            "covariance_prior_": self.covariance.reshape(shape)[()],
        }

    @classmethod
    def from_attributes(
        cls, family: Gaussian, attributes: Mapping[str, Any], d: int
    ) -> NormalWishart:
        covariance = np.reshape(attributes["covariance_prior_"], family.model.shape(1, d))
        return cls(
            family,
            attributes["mean_precision_prior_"],
            checked(attributes["mean_prior_"], "mean_prior_", (d,)),
            attributes["degrees_of_freedom_prior_"],
            family.model.internal(covariance),
        )

    def _freedom(self, sizes: FloatArray) -> FloatArray:
        """ν for each covariance. Tied components share the rows equally."""
        shared = self.family.model.shared
        return self.degrees_of_freedom + (sizes.mean(keepdims=True) if shared else sizes)


def checked_prior_covariance(family: Gaussian, given: Any, d: int) -> FloatArray:
    """scikit-learn's `covariance_prior`, as one component's covariance."""
    one = checked(given, "covariance_prior", _prior_shape(family, d))
    return family.checked(one.reshape(family.model.shape(1, d)), "covariance_prior", 1, d)


def _cell(covariance: FloatArray, units: FloatArray, k: int) -> FloatArray:
    """Of one of k cells that are round in these units, as far as the data is wide enough.

    Clusters along a few axes share those, and each spans the whole of a column of noise. There it
    counts for d rows, as the prior does, or each further component would be charged for its width.
    """
    if covariance.ndim == 2:
        variances, axes = np.linalg.eigh(covariance / np.outer(units, units))
        roots = axes * units[:, None] * np.sqrt(_cell(variances.clip(0), np.ones(len(units)), k))
        return roots @ roots.T
    logs = np.log(np.sort((covariance / units**2)[covariance > 0])[::-1])
    # If the widest m axes are cut, the ratios of their sds to the cell's multiply to k.
    widths = (np.cumsum(logs) - 2 * math.log(k)) / np.arange(1, len(logs) + 1)
    return np.minimum(len(units) * covariance, np.exp(widths.max(initial=-np.inf)) * units**2)


def _prior_shape(family: Gaussian, d: int) -> tuple[int, ...]:
    shape = family.model.shape(1, d)
    return shape if family.model.shared else shape[1:]


def _log_det_excess(freedom: FloatArray, d: int) -> FloatArray:
    """E log|Λ| - log|E Λ| for a Wishart."""
    return digamma((freedom - np.arange(d)[:, None]) / 2).sum(axis=0) + d * np.log(2 / freedom)
