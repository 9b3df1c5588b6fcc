"""Mixtures of every size, from many components down to as few as BIC asks for.

A path begins with small k-means cells. Each step merges the components that lose the least
likelihood, and lets EM settle the rest. All of it happens on one batch of rows in memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from daskgmm._components.statistics import DegenerateError
from daskgmm._em.accelerate import converge
from daskgmm._em.e_step import converted
from daskgmm._em.m_step import MStep
from daskgmm._em.merging import Merges, merge_down
from daskgmm._model.mixture import Mixture
from daskgmm._model.model import Model
from daskgmm._model.registry import ModelType
from daskgmm._starts.automatic import Automatic
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.summary import DataSummary

# Each step keeps at least this share of the components.
SHRINKAGE = 0.8
# A path ends once this many mixtures in a row have had a worse BIC than its best one.
_PATIENCE = 2
# The steps of EM for the first mixture, and for each later one.
_FIRST_STEPS = 12
_LATER_STEPS = 6
# Where a mixture's components may be the clusters themselves, EM gets this many steps.
_FINAL_STEPS = 60
# EM stops when it gains less log-likelihood than this for each row.
_TOL = 1e-3
# With a background, a path is tried without each of these shares of the sparsest rows.
_NOISE_SHARES = 0.02, 0.2, 0.6
# A mixture is tried only if the batch has this many values for each of its parameters.
_VALUES_A_PARAMETER = 3
# A step of EM with a costlier covariance type may take this many multiplications.
_MOST_STEP_WORK = 2e9
# Factors are tried among this many numeric columns or more. Fewer can afford full covariances.
_FACTOR_COLUMNS = 12


@dataclass(frozen=True)
class Fit:
    """A mixture and how well it describes the batch."""

    mixture: Mixture
    log_likelihood: float  # the total
    n_rows: float

    @property
    def k(self) -> int:
        return self.mixture.k

    @property
    def bic(self) -> float:
        return self.mixture.n_parameters * math.log(self.n_rows) - 2 * self.log_likelihood

    @property
    def aic(self) -> float:
        return 2 * self.mixture.n_parameters - 2 * self.log_likelihood


def lowest_bic(fits: Sequence[Fit]) -> Fit:
    return min(fits, key=lambda fit: fit.bic)


class Paths:
    """Fits the mixtures of one clustering, all to the same batch of about `size` rows."""

    def __init__(self, summary: DataSummary, seed: int, size: int, noise: bool) -> None:
        self.summary = summary
        self.noise = noise
        self._partitioner = Partitioner(summary, seed, size)
        self.batch = self._partitioner.batch
        # Heavy or repeated rows count only for the evidence that they hold.
        self.n_rows = max(float(self.batch.counts.sum()), 2.0)

    def from_cells(self, covariance_type: str, k: int, attempt: int = 0) -> list[Fit]:
        """The path that begins with k cells. Each `attempt` has other ones."""
        shares = _NOISE_SHARES if self.noise else (0.0,)
        paths = [self._path(self._cells(covariance_type, k, share, attempt)) for share in shares]
        return min(paths, key=lambda path: lowest_bic(path).bic)

    def with_correlations(self, diagonal: Sequence[Fit]) -> list[Fit]:
        """The best mixture of each other type. They begin from the path of diagonal covariances."""
        wanted = 2 * lowest_bic(diagonal).k + 2
        found: list[Fit] = []
        for name in self.covariance_types[1:]:
            affordable = [fit for fit in diagonal if self._affords(name, fit.k)]
            start = min(affordable, key=lambda fit: abs(fit.k - wanted), default=None)
            with suppress(DegenerateError):
                path = self._path(self._converted(start.mixture, name)) if start else []
                found.append(lowest_bic([*path, self._single(name)]))
        return found

    def of_size(self, k: int, covariance_types: Sequence[str]) -> Fit:
        """The best mixture of just k components, from the start that `GaussianMixture` has."""
        found: list[Fit] = []
        for name in covariance_types:
            if not found or self._affords(name, k):
                m_step = MStep(ModelType(name, noise=self.noise).for_rows(self.summary, k))
                start = Automatic(k, self._partitioner)
                mixture = start.improve(m_step, start.initialize(m_step))
                found.append(self._settled(mixture, _FINAL_STEPS, _TOL / 100))
        return lowest_bic(found)

    def converged(self, fit: Fit) -> Fit:
        return self._settled(fit.mixture, _FINAL_STEPS, _TOL / 100)

    @cached_property
    def covariance_types(self) -> list[str]:
        """Those that differ for these columns, with the cheapest first."""
        d = self.summary.encoding.n_numeric
        others = ["tied", "full"] if d > 1 else []
        return ["diag", *others, *(["factor"] if d >= _FACTOR_COLUMNS else [])]

    def _path(self, start: Mixture) -> list[Fit]:
        m_step, path = MStep(start.model), [self._settled(start, _FIRST_STEPS)]
        while (last := path[-1]).k > 1 and lowest_bic(path).k <= path[-_PATIENCE:][0].k:
            # Far from the best size, all merges that BIC rewards are made at once.
            merges = Merges.of(m_step, self.batch, last.mixture)
            saved = last.mixture.n_parameters - start.model.n_parameters(last.k - 1)
            reward = saved * math.log(self.n_rows) / 2 * self.summary.row_weight
            k = max(last.k - max((merges.losses < reward).sum(), 1), math.ceil(SHRINKAGE * last.k))
            k = min(int(k), last.k - 1)
            merged = m_step.update(merges.applied(last.k - k))
            path.append(self._settled(merge_down(m_step, self.batch, merged, k), _LATER_STEPS))
        if last.k > 1:
            path.append(self._single(start.model.settings["covariance_type"]))
        return path

    def _cells(self, covariance_type: str, k: int, noise_share: float, attempt: int = 0) -> Mixture:
        model, partitioner = self._model(covariance_type, k), self._partitioner
        if (1 - noise_share) * len(self.batch) >= 2 * k:
            partitioner = partitioner.without_sparsest(noise_share)
        cells = partitioner.kmeans("scaled", k, attempt)
        clusters = partitioner.mixture(MStep(replace(model, background=None)), cells, k)
        return clusters.with_noise(model, noise_share)

    def _single(self, covariance_type: str) -> Fit:
        return self._settled(self._cells(covariance_type, 1, _NOISE_SHARES[0] * self.noise), 3)

    def _converted(self, mixture: Mixture, covariance_type: str) -> Mixture:
        """The same components with another type of covariance."""
        model = self._model(covariance_type, mixture.k)
        clusters = converted(MStep(replace(model, background=None)), self.batch, mixture)
        return clusters.with_noise(model, mixture.parameters.noise)

    def _settled(self, start: Mixture, steps: int, tol: float = _TOL) -> Fit:
        found = converge(MStep(start.model), self.batch, start, tol, steps, rough=tol >= _TOL)
        return Fit(found.mixture, found.objective * self.n_rows, self.n_rows)

    def _affords(self, covariance_type: str, k: int) -> bool:
        model = ModelType(covariance_type).for_columns(self.summary.encoding)
        enough = model.n_parameters(k) * _VALUES_A_PARAMETER <= self.n_rows * model.d
        return enough and model.cost(k).row_work * len(self.batch) <= _MOST_STEP_WORK

    def _model(self, covariance_type: str, k: int) -> Model:
        # All sizes must share one prior for BIC to compare them. It is another for one component,
        # and for as many as there are distinct rows.
        k = min(max(k, 2), len(self.summary.sample) - 1)
        return ModelType(covariance_type, noise=self.noise).for_rows(self.summary, k)
