"""Merges two clusters and starts a new one on poorly fitted rows, if the likelihood rises.

A rare group gains less than a small batch's sampling noise, so the start cannot see it. A fit looks
for one in its whole sample and in its first scan, and `partial_fit` in each new batch.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from daskgmm._components.statistics import DegenerateError
from daskgmm._em.e_step import EStep
from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._em.merging import Merges, merged
from daskgmm._em.trials import LONG_TRIAL_STEPS, tried
from daskgmm._model.mixture import Mixture
from daskgmm._model.values import ModelStatistics
from daskgmm._summaries.sample import Sample
from daskgmm._types import FloatArray, IntArray

_LOW_SHARE = 0.001  # the ordinary rows end at the score that this share of the weight lies below
_FAR = 10.0  # a row is far if its log density is this much lower still, as no Gaussian's tail is
_CENTRES = 8  # how many of the far rows are tried as the centre of a group


class Move(NamedTuple):
    """Cluster `freed` has been merged into `kept`, and now describes the far rows."""

    mixture: Mixture
    kept: IntArray  # (1,)
    freed: IntArray  # (1,)


def far_level(scores: FloatArray, weights: FloatArray) -> float:
    """The score below which a row is far."""
    some = len(scores) // 50  # sorting only the lowest few is much faster than sorting all
    lowest = np.flatnonzero(scores <= np.partition(scores, some)[some])
    lowest = lowest[np.argsort(scores[lowest], kind="stable")]
    place = np.searchsorted(np.cumsum(weights[lowest]), _LOW_SHARE * weights.sum())
    return float(scores[lowest[min(int(place), len(lowest) - 1)]]) - _FAR


def with_far_groups(
    effort: Effort, sample: Sample, mixture: Mixture, n_rows: int, seed: int
) -> Mixture:
    """Gives clusters to far groups in the sample of a table of `n_rows`, one after another."""
    if _LOW_SHARE * sample.weight <= sample.weights.min():  # even the lowest row is then ordinary
        return mixture
    affordable = effort.steps_worth(np.inf, n_rows, len(sample)) // (2 * LONG_TRIAL_STEPS)
    rng = np.random.default_rng((seed, 2))
    for _ in range(min(mixture.k - 1, affordable) if effort.can_merge else 0):
        scores = EStep(mixture.density, rough=True).scores(sample)
        excess = far_level(scores, sample.weights) - scores
        if (excess <= 0).all():
            break
        move = move_to_far_group(
            effort, sample, mixture, np.where(excess > 0, excess + _FAR, 0), rng
        )
        if move is None:
            break
        with suppress(DegenerateError):
            before, after = (
                tried(effort, sample, m, LONG_TRIAL_STEPS) for m in (mixture, move.mixture)
            )
            if after.objective > before.objective:
                mixture = after.mixture
                continue
        break
    return mixture


def move_to_far_group(
    effort: Effort, sample: Sample, mixture: Mixture, excess: FloatArray, rng: np.random.Generator
) -> Move | None:
    """A proposal, unless it clearly cannot pay. `excess` is how far each row scores too low."""
    m_step, far = MStep(effort.model), excess > 0
    with suppress(DegenerateError):
        group, gain = _costliest_group(mixture, sample[far], excess[far])
        batch = sample[~far].draw(effort.batch_rows, effort.model.prior.row_weight, rng)
        merges = Merges.of(m_step, batch, mixture)
        # Part of what merging seems to lose is only the batch's noise, which a cluster has fitted.
        loss = merges.losses[0] / batch.weight - 3 * effort.noise(len(batch)) / mixture.k
        if gain / sample.weight < max(loss / 2, effort.noise(len(sample)) / mixture.k):
            return None
        freed, kept = sorted(
            [merges.first[:1], merges.second[:1]], key=lambda j: mixture.sizes[j][0]
        )
        rest = merges.statistics * ((sample.weight - group.total) / batch.weight)
        return Move(m_step.update(reassigned(rest, kept, freed, group)), kept, freed)
    return None


def reassigned(
    statistics: ModelStatistics, kept: IntArray, freed: IntArray, new: ModelStatistics
) -> ModelStatistics:
    """With `freed` merged into `kept`, and `new` in its place. The rest keep their numbers."""
    others = np.setdiff1d(np.arange(len(statistics.weight)), [kept, freed])
    parts = ModelStatistics.concatenate([merged(statistics, kept, freed), new])
    return parts[np.argsort(np.r_[others, kept, freed])]


def _costliest_group(
    mixture: Mixture, far: Sample, excess: FloatArray
) -> tuple[ModelStatistics, float]:
    """Of far rows that lie together: their statistics, and the log-likelihood that they lack.

    A group reaches from its centre halfway to the nearest cluster.
    """
    values, losses = mixture.density.impute(far.rows), excess * far.weights
    units = np.sqrt(mixture.weights @ mixture.variances)
    points = values[:, : mixture.model.n_numeric] / units
    centres = points[np.argsort(losses, kind="stable")[:: -(len(losses) // _CENTRES + 1)]]
    reach = cdist(centres, mixture.means / units).min(axis=1, keepdims=True) / 2
    groups = cdist(centres, points) <= reach
    members = max(groups, key=lambda rows: losses[rows].sum())
    statistics = mixture.model.statistics(far.values, (far.weights * members)[None], values)
    return statistics, float(losses[members].sum())
