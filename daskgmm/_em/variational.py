"""The M-step of variational Bayes: a prior on the weights, and another on the Gaussians."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import betaln, digamma, gammaln

from daskgmm._components.categorical.dirichlet import dirichlet_penalty
from daskgmm._components.gaussian.wishart import NormalWishart
from daskgmm._em.accelerate import converge
from daskgmm._em.e_step import EStep
from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep, sizes_of
from daskgmm._em.merging import Merges, merged
from daskgmm._em.trials import LONG_TRIAL_STEPS, PATIENCE, TRIAL_STEPS
from daskgmm._model.density import Density
from daskgmm._model.mixture import Mixture
from daskgmm._model.values import ModelParameters
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FloatArray, IntArray

_EMPTIED = 0.1  # a cluster with fewer rows is empty


@dataclass(frozen=True)
class WeightPrior:
    stick_breaking: bool  # a Dirichlet process; else a Dirichlet distribution
    concentration: float  # γ

    def posterior(self, sizes: FloatArray) -> FloatArray:
        """(2, k) Beta parameters of the sticks, or (k,) of a Dirichlet."""
        if not self.stick_breaking:
            return self.concentration + sizes
        sticks = np.full((2, len(sizes)), float(self.concentration))
        sticks[0] = 1 + sizes
        sticks[1, :-1] += sizes[:0:-1].cumsum()[::-1]
        return sticks

    def weights(self, sizes: FloatArray) -> FloatArray:
        weights = self.posterior(sizes)
        if self.stick_breaking:
            taken, left = weights / weights.sum(axis=0)
            weights = taken * np.append(1.0, np.cumprod(left[:-1]))
        return weights / weights.sum()

    def expected_log_weights(self, sizes: FloatArray) -> FloatArray:
        return self._expected_logs(self.posterior(sizes))

    def penalty(self, sizes: FloatArray) -> float:
        """-KL(posterior ‖ prior), less the constants that scikit-learn leaves out."""
        posterior = self.posterior(sizes)
        if self.stick_breaking:
            normalizer = betaln(*posterior).sum()
        else:
            normalizer = gammaln(posterior).sum() - gammaln(posterior.sum())
        return float(normalizer - sizes @ self._expected_logs(posterior))

    def _expected_logs(self, posterior: FloatArray) -> FloatArray:
        expected = digamma(posterior) - digamma(posterior.sum(axis=0))
        if not self.stick_breaking:
            return expected
        taken, left = expected
        taken[1:] += left[:-1].cumsum()
        return taken


def reordered_sticks(sticks: Sequence[FloatArray], order: IntArray) -> tuple[FloatArray, ...]:
    """Beta parameters for breaking the stick by index, from those for breaking it in `order`.

    Both give the same expected log weights. The new parameters are so large that the expected
    logarithm of each break is the logarithm of its mean.
    """
    logs = WeightPrior(True, 1.0)._expected_logs(np.array(sticks)[:, order])[order.argsort()]
    taken = np.exp(logs - logs.max()).clip(min=1e-150) * 1e200
    return taken, np.append(taken[:0:-1].cumsum()[::-1], 0.0) + taken.sum()


@dataclass(frozen=True)
class Variational(MStep):
    """A mixture stands for the posterior: its sizes are the counts that update both priors."""

    weight_prior: WeightPrior
    component_prior: NormalWishart  # of the numeric columns
    n_components: int
    inflation: float = 1.0  # the weight that counts as one row in the posterior
    may_collapse: ClassVar[bool] = False
    is_separable: ClassVar[bool] = False

    def update(self, statistics: Any, previous: Mixture | None = None) -> Mixture:
        (first, *others), prior = self.model.completed(statistics), self.model.prior
        first = first if self.inflation == 1 else first * (1 / self.inflation)
        pairs = zip(self.model.components[1:], others, strict=True)
        levels = (component.maximize(own, prior, None) for component, own in pairs)
        parameters = ModelParameters((self.component_prior.posterior(first, prior), *levels))
        return Mixture(self.model, sizes_of(first), parameters)

    def density(self, mixture: Mixture) -> Density:
        """exp E[log π p(x)]: the same components, each with another offset."""
        log_weights = self.weight_prior.expected_log_weights(mixture.sizes)
        offsets = log_weights + self.component_prior.offsets(mixture.sizes)
        return Density(self.model, offsets, mixture.parameters)

    def weights(self, mixture: Mixture) -> FloatArray:
        return self.weight_prior.weights(mixture.sizes)

    def penalty(self, mixture: Mixture) -> float:
        sizes, encoding = mixture.sizes, self.model.encoding
        penalty = self.weight_prior.penalty(sizes) + self.component_prior.penalty(
            mixture.numeric, sizes
        )
        if not encoding.is_plain:
            penalty += dirichlet_penalty(encoding.slot_table, mixture.level_proba, sizes)
        return penalty * self.inflation

    def lower_bound(self, objective: float, scored: Mixture, statistics: Any) -> float:
        """The total over rows, after the M-step."""
        updated = self.update(statistics)
        before, after = (
            self.density(each).expected_log_joint(statistics) + self.penalty(each)
            for each in (scored, updated)
        )
        ridge = self.component_prior.ridge_cost(
            updated.numeric, statistics.weight, self.model.prior
        )
        return float(objective * statistics.weight.sum() + after - before - ridge)

    def defects(self, mixture: Mixture, summary: DataSummary) -> list[str]:
        return []  # the prior keeps every component wide

    def own_bound(self, objective: float, scored: Mixture, weight: float) -> float:
        return objective * weight - self.component_prior.ridge_cost(
            scored.numeric, scored.sizes * self.inflation, self.model.prior
        )

    def bound_scale(self, weight: float) -> float:
        return weight

    def order(self, mixture: Mixture) -> IntArray:
        """The bound of stick-breaking depends on the order, so the fitted one stays."""
        return np.arange(mixture.k) if self.weight_prior.stick_breaking else mixture.ascending()

    def adopt(self, mixture: Mixture, sample: Sample) -> Mixture:
        return self._padded(EStep(mixture.density).on(sample).statistics)

    def simplify(self, mixture: Mixture, summary: DataSummary, seed: int) -> Mixture:
        """Merge components while the bound rises. Plain steps take hundreds of passes to empty one.

        The sample keeps its own weight, since scaled up its noise would look like evidence. And as
        in a start, no row weighs enough to keep a component alive.
        """
        effort, rng = Effort.of(self.model, mixture.k, summary), np.random.default_rng((seed, 3))
        batch, sample = (summary.batch(n, rng) for n in (effort.batch_rows, len(summary.sample)))
        tol = max(0.01 / sample.weight, 1e-5)
        steps = max(round(LONG_TRIAL_STEPS * effort.share), TRIAL_STEPS)
        best = latest = converge(self, sample, self.adopt(mixture, sample), tol, steps, True)
        plain, at_once, failures = MStep(self.model), max(mixture.k // 4, 1), 0
        thin = effort.judging_rows * summary.row_weight / self.inflation
        while failures < PATIENCE and effort.can_merge:
            if len(occupied := np.flatnonzero(latest.mixture.sizes > _EMPTIED)) < 2:
                break
            merges = Merges.of(plain, batch, latest.mixture[occupied])
            fewer = self._padded(merged(latest.statistics[occupied], *merges.cheapest(at_once)))
            latest = converge(self, sample, fewer, tol, steps, True)
            if latest.objective > best.objective:
                best, failures = latest, 0
            elif at_once > 1:
                latest, at_once = best, at_once // 2
            # Later merges may make up for this loss, so go on from the worse mixture. Clusters
            # with few rows always lose by a first merge, so that does not count as a failure.
            elif np.median(latest.mixture.sizes[: len(occupied) - 1]) >= thin:
                failures += 1
        return self._padded(best.statistics)

    def _padded(self, statistics: Any) -> Mixture:
        """The posterior, heaviest first as stick-breaking expects, and filled up with empties."""
        parts = [statistics[np.argsort(-statistics.weight, kind="stable")]]
        if lacking := self.n_components - len(statistics.weight):
            parts.append(statistics[np.zeros(lacking, int)] * 0)
        return self.update(type(statistics).concatenate(parts))
