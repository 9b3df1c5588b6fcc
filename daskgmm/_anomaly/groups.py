"""The search for an anomalous group, for `method="component"`. It ends in a start for EM.

The likeliest mixture often splits the normal rows and gives the group no component. So one
component starts from each of several guesses at the group, and the best group is kept.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskgmm._anomaly.ensemble import MOST_COMPONENTS, ROWS_A_COMPONENT, Ensemble
from daskgmm._anomaly.fitting import Batch, Specs
from daskgmm._anomaly.scores import UNEQUAL, lightest, quantile
from daskgmm._em.e_step import EStep
from daskgmm._em.m_step import MStep
from daskgmm._em.selection import criteria
from daskgmm._em.spec import Candidate, FitResult, Start
from daskgmm._em.trials import PATIENCE, ROUND_STEPS
from daskgmm._model.mixture import Mixture
from daskgmm._model.model import Model
from daskgmm._model.registry import ModelType
from daskgmm._starts.classic import Given
from daskgmm._starts.kmeans import kmeans
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.sample import Sample
from daskgmm._types import BoolArray, FloatArray

# The lowest-scoring rows are guessed to be the group, up to these shares of its largest weight.
_GUESSED_SHARES = 0.1, 0.25, 0.5, 0.75, 0.95
# A group stands apart if its rows belong to it with this mean probability.
_DISTINCT = 0.9


@dataclass
class _FromResponsibilities(Start):
    k: int
    values: FloatArray  # (n, d)
    resp: FloatArray  # (k, n), times the rows' weights

    def initialize(self, m_step: MStep) -> Mixture:
        return MStep(m_step.model).update_from(self.values, self.resp)


@dataclass(frozen=True)
class _Grouping:
    """A mixture on the batch, some of whose components are taken for the group."""

    mixture: Mixture
    group: BoolArray  # (k,)
    sample: Sample

    @cached_property
    def resp(self) -> FloatArray:
        """(k, n)"""
        return self.mixture.density.responsibilities(self.sample.rows)

    @cached_property
    def members(self) -> FloatArray:
        """(n,): each row's probability of belonging to the group."""
        return np.asarray(self.resp[self.group].sum(axis=0))

    @property
    def weight(self) -> float:
        return float(self.mixture.weights[self.group].sum())

    def has_rows(self, times_needed: float = 1.0) -> bool:
        """Whether the group has this many times the rows that determine a component."""
        needed = self.mixture.model.rows_needed
        return bool(np.round(self.members @ self.sample.counts) >= times_needed * needed)

    @property
    def stands_apart(self) -> bool:
        weights = self.members * self.sample.weights
        return bool(weights @ self.members > _DISTINCT * weights.sum())


@dataclass(frozen=True)
class GroupSearch:
    batch: Batch
    spec: Specs
    ensemble: Ensemble

    def among_clusters(self) -> Start | None:
        """The best mixture by BIC, if it has several normal clusters and a group that stands apart.

        A group that lies between normal clusters shows only once each of them has a component.
        """
        mixture = self._best_by_bic()
        light = lighter_than_the_rest(mixture.weights, self.ensemble.group_weight)
        found = _Grouping(mixture, light, self._sample)
        if (~light).sum() > 1 and found.has_rows() and found.stands_apart:
            return self._start_from(found.resp)
        return None

    def start(self, k: int) -> Start:
        """With k components: the lightest group that stands apart, or else the most cohesive."""
        unguided = self._first_mixture(k)
        own = MStep(unguided.model)
        # A small group with a covariance of its own fits itself so well that it neither gains nor
        # loses a row. So groups are formed, and compared, with one covariance for all components.
        tied = ModelType("tied").for_rows(self.batch.summary, k)
        starts = [self._beside(group, k) for group in self._guesses]
        formed = self._groupings(start.initialize(MStep(tied)) for start in starts)
        starts += [self._start_from(each.resp) for each in formed]
        likeliest, *guided = self._groupings([unguided, *(each.initialize(own) for each in starts)])
        real = [
            each
            for each in (likeliest, *guided)
            if each.weight <= self.ensemble.group_weight and self._is_real(each, likeliest, tied)
        ]
        # A group with hardly more rows than its component needs always seems to stand apart.
        if apart := [g for g in real if g.has_rows(ROWS_A_COMPONENT) and g.stands_apart]:
            return self._start_from(min(apart, key=lambda each: each.weight).resp)
        best = max(
            real or [likeliest],
            key=lambda each: (each.has_rows(), self._log_likelihood(tied, each.resp)),
        )
        return self._start_from(best.resp)

    @cached_property
    def _partitioner(self) -> Partitioner:
        return Partitioner(self.batch.summary, self.batch.seed, len(self.batch))

    @property
    def _sample(self) -> Sample:
        return self._partitioner.batch

    @cached_property
    def _guesses(self) -> list[BoolArray]:
        """The rows that the default score ranks lowest, and each cluster of its mixtures."""
        sample, most = self._sample, self.ensemble.group_weight
        guide = self.ensemble.fit(self.batch)
        scores = guide.score(sample.rows)
        groups = [scores <= quantile(scores, sample.rows, s * most) for s in _GUESSED_SHARES]
        for fit, light in zip(guide.fits, guide.formula.light, strict=True):
            labels = fit.density.labels(sample.rows)
            groups += [labels == j for j in np.flatnonzero(light)]
        return [
            group
            for group in {group.tobytes(): group for group in groups}.values()
            if 0 < sample.weights[group].sum() <= most * sample.weight
        ]

    def _best_by_bic(self) -> Mixture:
        most = self.batch.summary.count_distinct(MOST_COMPONENTS)
        found: list[FitResult] = []
        best_k = 1
        # BIC may rise and fall, so the search goes a little beyond the best size so far.
        while sizes := range(len(found) + 1, min(best_k + PATIENCE, most) + 1):
            found += self._fit(map(self._first_mixture, sizes))
            best_k = min(found, key=_bic).mixture.k
        return found[best_k - 1].mixture

    def _first_mixture(self, k: int) -> Mixture:
        """The default start for the template, regularised so that no guess can fail."""
        spec = self.spec(self.batch.summary, self.batch.seed, n_components=k, reg_covar="auto")
        candidate = spec.candidates[0]
        return candidate.start.initialize(MStep(candidate.m_step.model))

    def _groupings(self, starts: Iterable[Mixture]) -> list[_Grouping]:
        """The mixtures after EM, each with its lightest component as the group."""
        mixtures = (result.mixture for result in self._fit(starts))
        return [_Grouping(m, np.arange(m.k) == m.sizes.argmin(), self._sample) for m in mixtures]

    def _fit(self, starts: Iterable[Mixture]) -> list[FitResult]:
        runs = (Candidate(MStep(each.model), Given(each)) for each in starts)
        return self.batch.fit([self.batch.spec(run, ROUND_STEPS) for run in runs])

    def _beside(self, group: BoolArray, k: int) -> Start:
        """One component on the group, and the others on k-means clusters of the remaining rows."""
        labels, rng = np.full(len(group), k - 1), self._partitioner.rng("normal rows")
        normal = self._partitioner.view("scaled")[~group], self._sample.weights[~group]
        labels[~group] = kmeans(*normal, k - 1, rng)
        return self._start_from(np.eye(k)[:, labels])

    def _is_real(self, guess: _Grouping, likeliest: _Grouping, tied: Model) -> bool:
        """Whether a component for the group adds more to the likeliest mixture than chance."""
        summary, members = self.batch.summary, guess.members
        resp = likeliest.resp * self._sample.weights
        others = resp @ members <= resp @ (1 - members)  # it may have the group already
        if not others.any():
            return False
        without = likeliest.mixture.density.only(others).responsibilities(self._sample.rows)
        with_group = np.vstack([without * (1 - members), members])
        gain = self._log_likelihood(tied, with_group) - self._log_likelihood(tied, without)
        # Chance alone gains about 1 for each new parameter, and log n for the choice of the rows.
        added = tied.n_parameters(2) - tied.n_parameters(1)
        return bool(gain > added + np.log(summary.counted_rows))

    def _start_from(self, resp: FloatArray) -> Start:
        weighted = resp * self._sample.weights
        return _FromResponsibilities(len(resp), self._sample.values, weighted)

    def _log_likelihood(self, model: Model, resp: FloatArray) -> float:
        """Of the batch's observations, after an M-step from these responsibilities."""
        mixture = self._start_from(resp).initialize(MStep(model))
        total = EStep(mixture.density).on(self._sample).log_likelihood
        return total / self.batch.summary.row_weight


def lighter_than_the_rest(weights: FloatArray, together: float) -> BoolArray:
    """The lightest components, up to the largest step in weight: a small cluster is no group."""
    ascending, n_light = np.sort(weights), lightest(weights, together).sum()
    ratios = ascending[:n_light] / ascending[1 : n_light + 1]
    if not n_light or ratios.min() > UNEQUAL:
        return np.zeros(len(weights), bool)
    return weights <= ascending[ratios.argmin()]


def _bic(result: FitResult) -> float:
    n = result.summary.counted_rows
    return criteria(result.lower_bounds[-1] * n, 0.0, result.mixture.n_parameters, n)["bic"]
