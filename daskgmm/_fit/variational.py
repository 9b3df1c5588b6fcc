"""The update rule of variational Bayes, with scikit-learn's posterior.

The posterior follows from a `Mixture`: with nⱼ its sizes, the means' precision is β₀ + nⱼ, the
degrees of freedom ν₀ + nⱼ, and its covariances are the Wishart's inverse scale divided by those.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.special import betaln, digamma, gammaln

from daskgmm._fit.accelerate import climb
from daskgmm._fit.floor import OWN_SHARE, Floor
from daskgmm._fit.merging import apply_merges
from daskgmm._fit.rules import Rule
from daskgmm._fit.sketchpad import Sketchpad
from daskgmm._fit.subject import Subject
from daskgmm._model.covariance import Structure
from daskgmm._model.density import Density, Mixture
from daskgmm._model.moments import Moments
from daskgmm._model.sample import Sample
from daskgmm._types import FloatArray


@dataclass(frozen=True)
class Prior:
    stick_breaking: bool  # a Dirichlet process; else a Dirichlet distribution
    concentration: float  # γ
    mean_precision: float  # β₀
    mean: FloatArray  # m₀: (d,)
    degrees_of_freedom: float  # ν₀
    covariance: FloatArray  # Ψ₀, as one component's covariance

    def concentrations(self, sizes: FloatArray) -> FloatArray:
        """The weights' posterior: (2, k) Beta parameters of the sticks, or (k,) of a Dirichlet."""
        if not self.stick_breaking:
            return self.concentration + sizes
        later = np.r_[np.cumsum(sizes[:0:-1])[::-1], 0.0]
        return np.array([1 + sizes, self.concentration + later])

    def weights(self, sizes: FloatArray) -> FloatArray:
        weights = self.concentrations(sizes)
        if self.stick_breaking:
            taken, left = weights / weights.sum(axis=0)
            weights = taken * np.r_[1.0, np.cumprod(left[:-1])]
        return weights / weights.sum()

    def expected_log_weights(self, sizes: FloatArray) -> FloatArray:
        posterior = self.concentrations(sizes)
        expected = digamma(posterior) - digamma(posterior.sum(axis=0))
        if not self.stick_breaking:
            return expected
        return expected[0] + np.r_[0.0, np.cumsum(expected[1, :-1])]

    def freedom(self, structure: Structure, sizes: FloatArray) -> FloatArray:
        """ν for each covariance. Tied components share the rows equally."""
        return self.degrees_of_freedom + (sizes.mean(keepdims=True) if structure.shared else sizes)

    def density(self, mixture: Mixture) -> Density:
        """exp E[log π N(x)]: a Gaussian with another constant for each component."""
        d, sizes = len(self.mean), mixture.sizes
        spread = _log_det_excess(self.freedom(mixture.structure, sizes), d)
        offsets = (
            self.expected_log_weights(sizes) + (spread - d / (self.mean_precision + sizes)) / 2
        )
        return Density(mixture.structure, offsets, mixture.means, mixture.factors)


def _log_det_excess(freedom: FloatArray, d: int) -> FloatArray:
    """E log|Λ| - log|E Λ| for a Wishart."""
    return digamma((freedom - np.arange(d)[:, None]) / 2).sum(axis=0) + d * np.log(2 / freedom)


@dataclass(frozen=True)
class Variational(Rule):
    prior: Prior
    may_collapse: ClassVar[bool] = False

    def update(self, moments: Moments) -> Mixture:
        """m = m₀ + n(x̄ - m₀)/β, and νΣ = Ψ₀ + S + (nβ₀/β)(x̄ - m₀)(x̄ - m₀)ᵀ."""
        structure, prior, centred = self.structure, self.prior, moments.centred()
        sizes, gap = centred.weight, centred.centre - prior.mean
        pull = prior.mean_precision / (prior.mean_precision + sizes)
        scatter = centred.second + structure.outer(gap * (sizes * pull)[:, None], gap)
        own = self.floor.widen(structure, structure.estimate(scatter, sizes))
        freedom = structure.expand(prior.freedom(structure, sizes))
        covariances = (prior.covariance + (freedom - prior.degrees_of_freedom) * own) / freedom
        means = centred.centre - pull[:, None] * gap
        return Mixture.of(structure, sizes, means, self.floor.clamp(structure, covariances))

    def density(self, mixture: Mixture) -> Density:
        return self.prior.density(mixture)

    def penalty(self, mixture: Mixture) -> float:
        """-KL(posterior ‖ prior), less the constants that scikit-learn leaves out."""
        structure, prior, sizes = self.structure, self.prior, mixture.sizes
        k, d = mixture.means.shape
        posterior = prior.concentrations(sizes)
        if prior.stick_breaking:
            weights = betaln(*posterior).sum()
        else:
            weights = gammaln(posterior).sum() - gammaln(posterior.sum())
        weights -= sizes @ prior.expected_log_weights(sizes)

        beta, precisions = prior.mean_precision + sizes, structure.square(mixture.factors)
        gap = mixture.means - prior.mean
        means = d / 2 * (sizes / beta - np.log(beta)).sum()
        means -= prior.mean_precision / 2 * (precisions * structure.outer(gap, gap)).sum()

        freedom, log_det = prior.freedom(structure, sizes), structure.log_det(mixture.factors, d)
        wishart = (
            prior.degrees_of_freedom * log_det
            + freedom * d / 2 * (1 + np.log(2 / freedom))
            + gammaln((freedom - np.arange(d)[:, None]) / 2).sum(axis=0)
            - (freedom - prior.degrees_of_freedom) / 2 * _log_det_excess(freedom, d)
        )
        trace = (precisions * prior.covariance).reshape(len(precisions), -1).sum(axis=1)
        repeats = 1 if structure.dense else d / precisions.shape[1]
        covariances = (wishart - trace * repeats / 2).sum() * k / len(precisions)
        return float(weights + means + covariances + sizes.sum() * d / 2 * math.log(math.tau))

    def lower_bound(self, objective: float, scored: Mixture, moments: Moments) -> float:
        """The total over rows, after the M-step."""
        updated = self.update(moments)
        before, after = (
            self.density(each).expected_log_joint(moments) + self.penalty(each)
            for each in (scored, updated)
        )
        # scikit-learn counts `reg_covar` as scatter of the rows.
        precisions = self.structure.diagonal(self.structure.square(updated.factors))
        ridge = moments.weight @ np.broadcast_to(precisions, updated.means.shape) @ self.floor.added
        return float(objective * moments.weight.sum() + after - before - ridge / 2)

    def simplify(self, mixture: Mixture, sample: Sample, pad: Sketchpad) -> Mixture:
        """Merge components while the bound rises. Plain steps take hundreds of passes to empty one.

        The sample counts as the rows that it has: scaled up, its noise would look like evidence.
        """
        own = sample.weighing(min(sample.counts.sum(), sample.weight))
        small = pad.focus(own, self.density(mixture))
        start = self.update(own.totals(mixture.density).moments)
        k, tol = len(mixture.sizes), max(0.01 / own.weight, 1e-5)
        best = latest = climb(self, own, _heaviest_first(start), tol, 15)
        failures = 0
        while failures < 3:
            density = self.density(latest.mixture)
            values, resp = density.impute(small.rows), small.responsibilities(density)
            resp = resp[resp @ small.counts > 0.1]
            if len(resp) < 2:
                break
            resp[resp < 1e-4] = 0.0
            dense, keep = self.structure.dense, len(resp) - 1
            resp = apply_merges(resp, pad.merges(small, values, resp, dense, keep))
            resp = np.r_[resp, np.zeros((k - keep, len(small)))] * small.weights
            merged = self.update_from(values, resp)
            latest = climb(self, own, _heaviest_first(merged), tol, 15)
            best, failures = (
                (latest, 0) if latest.objective > best.objective else (best, failures + 1)
            )
        scaled = self.update(best.moments * (sample.weight / own.weight))
        return scaled.reorder(scaled.ascending())


def _heaviest_first(mixture: Mixture) -> Mixture:
    """The order that stick-breaking expects."""
    return mixture.reorder(np.argsort(-mixture.sizes, kind="stable"))


def default_priors(
    subject: Subject, structure: Structure, floor: Floor, k: int, stick_breaking: bool
) -> Prior:
    """scikit-learn's, from the data's mean and covariance, unless far rows inflate those.

    A prior as wide as the gap between far, tight clusters would swamp their own spread.
    """
    columns, sample, n = subject.columns, subject.sample, subject.weight
    unbiased = n / (n - 1) if n > 1 else 1.0
    variance, capped = columns.variance * unbiased, subject.scales.bulk_variance(columns) * unbiased
    shrinkage = float((capped[variance > 0] / variance[variance > 0]).min(initial=1))
    matrix = capped
    if structure.dense and shrinkage == 1:
        centred = np.nan_to_num(sample.values - columns.mean)
        scatter = centred.T @ (centred * sample.weights[:, None])
        rescale = np.sqrt(variance / np.where(scatter.diagonal() > 0, scatter.diagonal(), 1))
        matrix = scatter * np.outer(rescale, rescale)
        np.fill_diagonal(matrix, variance)
    # Constant and collinear columns get the floor that rows get.
    covariance = structure.widen(
        structure.restrict(matrix),
        floor.share or OWN_SHARE,
        floor.added * subject.d * columns.constant,
    )
    return Prior(stick_breaking, 1 / k, shrinkage, columns.mean, subject.d, covariance)
