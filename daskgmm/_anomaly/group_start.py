"""A start for a mixture that is to find an anomalous group.

The likeliest fit often splits the normal rows instead. So one component starts from each of
several guesses at the group: the rows that score worst, and each light cluster.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskgmm._anomaly.scores import Score, quantile
from daskgmm._components.statistics import DegenerateError
from daskgmm._em.accelerate import Iterate, evaluate, squarem
from daskgmm._em.m_step import MStep
from daskgmm._em.spec import Start
from daskgmm._model.mixture import Mixture
from daskgmm._model.model import Model
from daskgmm._starts.automatic import Automatic
from daskgmm._starts.kmeans import kmeans, one_hot
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.sample import Sample
from daskgmm._types import BoolArray, FloatArray

CRISP = 0.9  # a group stands apart if its members belong to it with this mean probability

# The guesses: these shares of the largest group allowed, and the clusters of these mixtures.
_SHARES = 0.025, 0.05, 0.125, 0.25, 0.4, 0.5, 0.65, 0.75, 0.85, 0.95
_CLUSTERS, _ROWS_A_CLUSTER = (5, 10, 20), 4

_KMEANS_STEPS = 20
_TOL, _STEPS = 1e-5, 90  # of EM from a guess: a group gains its members slowly
_TIED_TOL, _TIED_STEPS = 1e-4, 30
_ENOUGH = 2.5  # times the rows that a component needs; fewer fit themselves too well to be judged
_MOST_ANOMALY = 20.0  # that one row adds to a group's, so that no single stray decides
_ANOMALOUS = 1 / 3  # of the highest anomaly among the guesses
_SAME_GROUP = 1.2  # guesses whose weights differ by no larger factor
_CHANCE_GAIN = 5.0  # nats, and one a column, that a component on a cluster's tail may gain


@dataclass(frozen=True)
class _Guess:
    point: Iterate
    members: FloatArray  # (n,): each row's probability of the lightest component, the group
    rows: float  # in the group, as a multiple of those that a component needs
    crispness: float
    anomaly: float  # how far below other rows the members score, in all
    cohesion: float  # the likelihood with one covariance for all, which no collapse can raise

    @property
    def weight(self) -> float:
        return float(self.point.mixture.weights.min())


@dataclass
class GroupStart(Start):
    k: int
    partitioner: Partitioner
    score: Score
    tied: Model  # whose components share one covariance
    most: float  # the largest share of the weight that the group may have

    def initialize(self, m_step: MStep) -> Mixture:
        model = m_step.model
        free = self._follow(Automatic(self.k, self.partitioner).initialize(MStep(model)))
        guesses = [free]
        for group in self._groups(model):
            with suppress(DegenerateError):
                guesses.extend(self._guesses_from(group, model))
        real = [g for g in guesses if g.weight <= self.most and self._is_real(g, free)]
        return m_step.update((_choose(real) if real else free).point.statistics)

    @property
    def _batch(self) -> Sample:
        return self.partitioner.batch

    @cached_property
    def _scores(self) -> FloatArray:
        return self.score(self._batch.rows)

    @cached_property
    def _anomalies(self) -> FloatArray:
        ordinary = quantile(self._scores, self._batch.rows, self.most)
        return np.clip(ordinary - self._scores, -_MOST_ANOMALY, _MOST_ANOMALY)

    def _groups(self, model: Model) -> Iterator[BoolArray]:
        batch, scores = self._batch, self._scores
        groups = [scores <= quantile(scores, batch.rows, share * self.most) for share in _SHARES]
        for k in _CLUSTERS:
            if len(batch) >= _ROWS_A_CLUSTER * k:
                clusters = Automatic(k, self.partitioner).initialize(MStep(model)).density
                labels = clusters.labels(batch.rows)
                groups += [labels == j for j in np.unique(labels)]
        for group in {np.packbits(group).tobytes(): group for group in groups}.values():
            if not group.all() and batch.weights[group].sum() <= self.most * batch.weight:
                yield group

    def _guesses_from(self, group: BoolArray, model: Model) -> Iterator[_Guess]:
        batch, rng = self._batch, self.partitioner.rng("normal rows")
        labels = np.full(len(batch), self.k - 1)
        normal = self.partitioner.view("scaled")[~group], batch.weights[~group]
        labels[~group] = kmeans(*normal, self.k - 1, rng, _KMEANS_STEPS)
        resp = one_hot(labels, self.k, np.ones(len(labels))).toarray()
        guess = self._follow(self._mixture(model, resp))
        yield guess
        if guess.rows < _ENOUGH:  # with its own covariance, it neither gains nor loses a member
            start = self._mixture(self.tied, resp)
            moved = squarem(MStep(self.tied), batch, start, _TIED_TOL, _TIED_STEPS).mixture
            yield self._follow(self._mixture(model, moved.density.responsibilities(batch.rows)))

    def _follow(self, start: Mixture) -> _Guess:
        batch, model = self._batch, start.model
        point = squarem(MStep(model), batch, start, _TOL, _STEPS)
        resp = point.mixture.density.responsibilities(batch.rows)
        members = resp[point.mixture.sizes.argmin()]
        return _Guess(
            point,
            members,
            rows=members @ batch.counts / model.rows_needed,
            crispness=crispness(members, batch),
            anomaly=(members * batch.weights) @ self._anomalies,
            cohesion=self._log_likelihood(self.tied, resp),
        )

    def _is_real(self, guess: _Guess, free: _Guess) -> bool:
        """Whether the group adds more to the `free` fit than an ordinary cluster's tail would."""
        batch, d, members = self._batch, self.partitioner.summary.d, guess.members
        density, model = free.point.mixture.density, free.point.mixture.model
        resp = density.responsibilities(batch.rows) * batch.weights
        others = resp @ members <= resp.sum(axis=1) / 2  # the free fit may have the group already
        if not others.any():
            return False
        without = density.only(others).responsibilities(batch.rows)
        with_group = np.vstack([without * (1 - members), members])

        def gain(model: Model) -> float:
            return self._log_likelihood(model, with_group) - self._log_likelihood(model, without)

        added = model.n_parameters(2) - model.n_parameters(1)
        penalty = added * np.log(batch.counts.sum()) / 2  # BIC's
        return gain(self.tied) > d + _CHANCE_GAIN or (
            guess.rows >= _ENOUGH and gain(model) > penalty
        )

    def _mixture(self, model: Model, resp: FloatArray) -> Mixture:
        return MStep(model).update_from(self._batch.values, resp * self._batch.weights)

    def _log_likelihood(self, model: Model, resp: FloatArray) -> float:
        """Of the batch's rows in all, after an M-step from these responsibilities."""
        point = evaluate(MStep(model), self._batch, self._mixture(model, resp))
        return point.objective * self._batch.counts.sum()


def crispness(members: FloatArray, batch: Sample) -> float:
    """The members' mean probability of being members."""
    weights = members * batch.weights
    return float(np.average(members, weights=weights)) if weights.any() else 0.0


def _choose(guesses: list[_Guess]) -> _Guess:
    """The lightest group that clearly stands apart, or else the most cohesive anomalous one."""
    if apart := [guess for guess in guesses if guess.rows >= _ENOUGH and guess.crispness >= CRISP]:
        least = min(guess.weight for guess in apart)
        same = [guess for guess in apart if guess.weight <= _SAME_GROUP * least]
        return max(same, key=lambda guess: guess.point.objective)
    most = max(guess.anomaly for guess in guesses)
    anomalous = [guess for guess in guesses if guess.anomaly >= min(_ANOMALOUS * most, most)]
    return max(anomalous, key=lambda guess: (round(guess.rows, 2) >= 1, guess.cohesion))
