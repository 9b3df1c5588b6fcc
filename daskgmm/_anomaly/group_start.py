# mypy: disable-error-code="attr-defined"
"""A start for a mixture that is to find an anomalous group.

The likeliest fit often splits the normal rows instead. So one component starts from each of
several guesses at the group: the rows that score worst, and each light cluster.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from daskgmm._em.accelerate import Iterate, evaluate, squarem
from daskgmm._em.m_step import MStep
from daskgmm._em.spec import Start
from daskgmm._families.covariance import TIED
from daskgmm._families.family import DegenerateError
from daskgmm._families.gaussian import Gaussian
from daskgmm._families.mixture import Mixture
from daskgmm._starts.automatic import Automatic
from daskgmm._starts.kmeans import kmeans, one_hot
from daskgmm._starts.partitioner import Partitioner
from daskgmm._types import BoolArray, FloatArray, Rows

_SHARES = (0.025, 0.05, 0.125, 0.25, 0.4, 0.5, 0.65, 0.75, 0.85, 0.95)  # of `most`
_CLUSTERS = (5, 10, 20)
_ENOUGH = 2.5  # times the rows that a covariance needs


@dataclass(frozen=True)
class _Guess:
    point: Iterate
    weight: float  # of its lightest component, the group
    rows: float  # in the group, as a multiple of those that a covariance needs
    crispness: float  # the members' mean probability of being members
    anomaly: float  # how far below other rows the members score, in all
    cohesion: float  # the likelihood with one covariance for all, which no collapse can raise


@dataclass
class GroupStart(Start):
    k: int
    partitioner: Partitioner
    score: Callable[[Rows], FloatArray]
    most: float  # the largest share of the weight that the group may have

    def initialize(self, m_step: MStep) -> Mixture:
        pad = self.partitioner
        small, plain = pad.batch, MStep(m_step.family)
        tied = MStep(Gaussian(TIED, m_step.family.floor))
        scores = self.score(small.rows)
        order, below = np.argsort(scores, kind="stable"), np.empty(len(small))
        below[order] = np.cumsum(small.weights[order]) / small.weight
        # Bounded, so that no single stray decides.
        anomaly = np.clip(scores[order][np.argmax(below[order] >= self.most)] - scores, -20, 20)

        def follow(start: Mixture) -> _Guess:
            point = squarem(plain, small, start, 1e-5, 90)
            resp = point.mixture.density.responsibilities(small.rows)
            own = resp[point.mixture.sizes.argmin()]
            members = own * small.weights
            return _Guess(
                point,
                weight=point.mixture.weights.min(),
                rows=own @ small.counts / m_step.family.model.rows_needed(pad.summary.d),
                crispness=members @ own / max(members.sum(), 1e-300),
                anomaly=members @ anomaly,
                cohesion=evaluate(tied, small, _mixture(pad, tied, resp)).objective,
            )

        guesses = [follow(Automatic(self.k, pad).initialize(plain))]
        for group in self._groups(pad, below, plain):
            labels = np.full(len(small), self.k - 1)
            normal = pad.view("scaled")[~group], small.weights[~group]
            labels[~group] = kmeans(*normal, self.k - 1, pad.rng("normal rows"), 20)
            with suppress(DegenerateError):
                resp = one_hot(labels, self.k, np.ones(len(labels))).toarray()
                guesses.append(follow(_mixture(pad, plain, resp)))
                if guesses[-1].rows < _ENOUGH and m_step.family.model.dense:
                    # So few rows fit their own covariance too well to gain or lose a member.
                    moved = squarem(tied, small, _mixture(pad, tied, resp), 1e-4, 30).mixture
                    resp = moved.density.responsibilities(small.rows)
                    guesses.append(follow(_mixture(pad, plain, resp)))
        free = guesses[0].point.mixture
        light = [
            g for g in guesses if g.weight <= self.most and _is_real(g, free, plain, tied, pad)
        ]
        best = _choose(light) if light else guesses[0]
        return m_step.update(best.point.statistics)

    def _groups(self, pad: Partitioner, below: FloatArray, m_step: MStep) -> Iterator[BoolArray]:
        groups = [below <= max(share * self.most, below.min()) for share in _SHARES]
        for k in _CLUSTERS:
            if len(pad.batch) >= 4 * k:
                clusters = Automatic(k, pad).initialize(m_step).density
                labels = clusters.evaluate(pad.batch.rows, scores=True).labels
                groups += [labels == j for j in np.unique(labels)]
        for group in {np.packbits(group).tobytes(): group for group in groups}.values():
            if not group.all() and pad.batch.weights[group].sum() <= self.most * pad.batch.weight:
                yield group


def _is_real(guess: _Guess, free: Mixture, plain: MStep, tied: MStep, pad: Partitioner) -> bool:
    """Whether the group adds more to the `free` fit than the tail of an ordinary cluster would."""
    small, d, mixture = pad.batch, pad.summary.d, guess.point.mixture
    own = mixture.density.responsibilities(small.rows)[mixture.sizes.argmin()]
    resp = free.density.responsibilities(small.rows) * small.weights
    others = resp @ own <= 0.5 * resp.sum(axis=1)  # the free fit may have the group already
    if not others.any():
        return False
    without = free.density.only(others).responsibilities(small.rows)

    def gain(m_step: MStep) -> float:
        before, after = (
            evaluate(m_step, small, _mixture(pad, m_step, each)).objective
            for each in (without, np.vstack([without * (1 - own), own]))
        )
        return (after - before) * small.counts.sum()

    bic = (1 + d + plain.family.model.n_parameters(1, d)) * np.log(small.counts.sum()) / 2
    return gain(tied) > d + 5 or (guess.rows >= _ENOUGH and gain(plain) > bic)


def _mixture(pad: Partitioner, m_step: MStep, resp: FloatArray) -> Mixture:
    return m_step.update_from(pad.values, resp * pad.batch.weights)


def _choose(guesses: list[_Guess]) -> _Guess:
    """The lightest group that clearly stands apart, or else the most cohesive anomalous one."""
    if apart := [guess for guess in guesses if guess.rows >= _ENOUGH and guess.crispness >= 0.9]:
        least = min(guess.weight for guess in apart)
        same = [guess for guess in apart if guess.weight <= 1.2 * least]
        return max(same, key=lambda guess: guess.point.objective)
    most = max(guess.anomaly for guess in guesses)
    anomalous = [guess for guess in guesses if guess.anomaly >= min(most / 3, most)]
    return max(anomalous, key=lambda guess: (guess.rows > 0.99, guess.cohesion))
