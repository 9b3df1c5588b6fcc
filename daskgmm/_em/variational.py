"""The M-step of variational Bayes: a prior on the weights, and the family's on the components."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import betaln, digamma, gammaln

from daskgmm._em.accelerate import squarem
from daskgmm._em.e_step import EStep
from daskgmm._em.m_step import MStep, sizes_of
from daskgmm._families.family import Density
from daskgmm._families.mixture import Mixture
from daskgmm._families.wishart import NormalWishart
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FloatArray


@dataclass(frozen=True)
class WeightPrior:
    stick_breaking: bool  # a Dirichlet process; else a Dirichlet distribution
    concentration: float  # γ

    def posterior(self, sizes: FloatArray) -> FloatArray:
        """(2, k) Beta parameters of the sticks, or (k,) of a Dirichlet."""
        if not self.stick_breaking:
            return self.concentration + sizes
        later = np.append(np.cumsum(sizes[:0:-1])[::-1], 0.0)
        return np.array([1 + sizes, self.concentration + later])

    def weights(self, sizes: FloatArray) -> FloatArray:
        weights = self.posterior(sizes)
        if self.stick_breaking:
            taken, left = weights / weights.sum(axis=0)
            weights = taken * np.append(1.0, np.cumprod(left[:-1]))
        return weights / weights.sum()

    def expected_log_weights(self, sizes: FloatArray) -> FloatArray:
        posterior = self.posterior(sizes)
        expected = digamma(posterior) - digamma(posterior.sum(axis=0))
        if not self.stick_breaking:
            return expected
        return expected[0] + np.append(0.0, np.cumsum(expected[1, :-1]))

    def penalty(self, sizes: FloatArray) -> float:
        """-KL(posterior ‖ prior), less the constants that scikit-learn leaves out."""
        posterior = self.posterior(sizes)
        if self.stick_breaking:
            normalizer = betaln(*posterior).sum()
        else:
            normalizer = gammaln(posterior).sum() - gammaln(posterior.sum())
        return float(normalizer - sizes @ self.expected_log_weights(sizes))


@dataclass(frozen=True)
class Variational(MStep):
    """A mixture stands for the posterior: its sizes are the counts that update both priors."""

    weight_prior: WeightPrior
    component_prior: NormalWishart
    may_collapse: ClassVar[bool] = False

    def update(self, statistics: Any, previous: Mixture | None = None) -> Mixture:
        return Mixture(
            self.family, sizes_of(statistics), self.component_prior.posterior(statistics)
        )

    def density(self, mixture: Mixture) -> Density:
        """exp E[log π p(x)]: the same components, each with another offset."""
        log_weights = self.weight_prior.expected_log_weights(mixture.sizes)
        offsets = log_weights + self.component_prior.offsets(mixture.sizes)
        return self.family.density(offsets, mixture.parameters)

    def weights(self, mixture: Mixture) -> FloatArray:
        return self.weight_prior.weights(mixture.sizes)

    def penalty(self, mixture: Mixture) -> float:
        components = self.component_prior.penalty(mixture.parameters, mixture.sizes)
        return self.weight_prior.penalty(mixture.sizes) + components

    def lower_bound(self, objective: float, scored: Mixture, statistics: Any) -> float:
        """The total over rows, after the M-step."""
        updated = self.update(statistics)
        before, after = (
            self.density(each).expected_log_joint(statistics) + self.penalty(each)
            for each in (scored, updated)
        )
        ridge = self.component_prior.ridge_cost(updated.parameters, statistics.weight)
        return float(objective * statistics.weight.sum() + after - before - ridge)

    def defects(self, mixture: Mixture, summary: DataSummary) -> list[str]:
        return []  # the prior keeps every component wide

    def simplify(self, mixture: Mixture, sample: Sample, partitioner: Any) -> Mixture:
        """Merge components while the bound rises. Plain steps take hundreds of passes to empty one.

        The sample counts as the rows that it has: scaled up, its noise would look like evidence.
        """
        own = sample.weighing(min(sample.counts.sum(), sample.weight))
        small = partitioner.focus(own, self.density(mixture))
        start = self.update(EStep(mixture.density).on(own).statistics)
        k, tol = mixture.k, max(0.01 / own.weight, 1e-5)
        best = latest = squarem(self, own, _heaviest_first(start), tol, 15)
        failures = 0
        while failures < 3:
            density = self.density(latest.mixture)
            values, resp = density.impute(small.rows), density.responsibilities(small.rows)
            resp = resp[resp @ small.counts > 0.1]
            if len(resp) < 2:
                break
            resp[resp < 1e-4] = 0.0
            resp = partitioner.merge_one_pair(small, values, resp, self.family)
            resp = np.r_[resp, np.zeros((k - len(resp), len(small)))] * small.weights
            merged = self.update_from(values, resp)
            latest = squarem(self, own, _heaviest_first(merged), tol, 15)
            best, failures = (
                (latest, 0) if latest.objective > best.objective else (best, failures + 1)
            )
        scaled = self.update(best.statistics * (sample.weight / own.weight))
        return scaled[scaled.ascending()]


def _heaviest_first(mixture: Mixture) -> Mixture:
    """The order that stick-breaking expects."""
    return mixture[np.argsort(-mixture.sizes, kind="stable")]
