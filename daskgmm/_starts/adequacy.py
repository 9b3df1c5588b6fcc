"""Tests whether a mixture already describes a batch, so that no other start can be much likelier.

Each row is given to one cluster at random, by its probabilities. If the mixture is right, the rows
of each cluster are then normal. A poor local optimum has a cluster that is not, such as one that
holds two groups. Splitting that cluster pays only if it gains more than merging two others loses.
Real data rarely passes, and gets the whole search.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from daskgmm._components.prior import Prior, rows_for_a_shape
from daskgmm._em.m_step import MStep
from daskgmm._em.merging import Merges
from daskgmm._model.mixture import Mixture
from daskgmm._summaries.sample import Sample
from daskgmm._types import PIECE_VALUES, ROUNDING, FloatArray, IntArray

_CRISP = 0.01  # clusters stand apart if the rows' entropy, -log(top probability), averages less
_FALSE_ALARMS = 1 / 3  # how many of all the clusters' axes may seem not to be normal by chance
_MOST_MISFIT = 100.0  # with more, better optima may exist that no one split and merge leads to
# A clump is looked for in balls that should hold so many rows. A faint one needs the larger.
_BALL_ROWS = 5, 25
_CLUMP_GAIN = 11.0  # log-likelihood; chance makes only one ball in 200,000 so full


class Verdict(NamedTuple):
    adequate: bool
    # If the clusters hide a dense clump: each row's cluster, which is k for the clump's rows.
    with_clump: IntArray | None = None


def judged(mixture: Mixture, batch: Sample, overlapping: bool) -> Verdict:
    """Clusters that overlap can pass only if `overlapping`, since they need steps of EM first."""
    model, k, n = mixture.model, mixture.k, len(batch)
    if not model.encoding.is_plain or model.background or batch.rows.has_missing:
        return Verdict(False)
    values = _without_redundant_columns(batch.values, model.prior)
    if not (d := values.shape[1]) or n < k * rows_for_a_shape(d):
        return Verdict(False)
    found = mixture.density.evaluate(batch.rows, proba=True, rough=True)
    crisp = found.entropy < _CRISP * batch.weight
    # The test allows any correlation, so it cannot see what a model without correlations lacks.
    # In one column, a faint clump hides among the many rows that lie over it.
    if not (crisp or (overlapping and model.rows_needed > model.d and d > 1)):
        return Verdict(False)
    labels = found.labels
    if not crisp:
        chosen = np.random.default_rng(0).random(n) * batch.weights
        labels = (found.proba.cumsum(axis=1)[:, :-1] < chosen[:, None]).sum(axis=1)
    sizes = np.bincount(labels, minlength=k)
    if sizes.min() <= 2 * d:
        return Verdict(False)
    order = labels.astype(np.min_scalar_type(k)).argsort(kind="stable")
    axes = _standardized(values.take(order, axis=0), sizes)
    if axes is None:
        return Verdict(False)
    # On a normal, each axis's misfit is chi-squared with two degrees of freedom.
    misfit, by_chance = _misfit(axes, sizes), 2 * math.log(k * len(axes) / _FALSE_ALARMS)
    # Clusters that overlap and are clearly not normal can be rearranged in many likelier ways.
    if misfit > (_MOST_MISFIT if crisp else 2 * by_chance):
        return Verdict(False)
    if not crisp and len(clump := _densest_clump(axes[d:], sizes)):
        labels[order[clump]] = k
        return Verdict(False, labels)
    if misfit < by_chance:
        return Verdict(True)
    # The misfit is only an estimate of what a split gains, so that may be up to twice as much.
    loss = Merges.of(MStep(model), batch, mixture).losses[0] / batch.weight * batch.counts.sum()
    return Verdict(2 * misfit < loss)


def _without_redundant_columns(values: FloatArray, prior: Prior) -> FloatArray:
    """A constant, or a total of other columns, has the same spread in every cluster: none."""
    if prior.types is None:
        return values
    kept = ~prior.types.constant
    if prior.null is not None:
        kept[prior.null.dependent_columns(prior.types)] = False
    return values if kept.all() else values[:, kept]


def _standardized(values: FloatArray, sizes: IntArray) -> FloatArray | None:
    """(2d, n): the columns and then their principal axes, with mean 0 and variance 1 in a cluster.

    The rows are sorted by cluster, and `sizes` counts those of each.
    """
    (n, d), starts = values.shape, sizes.cumsum() - sizes
    clusters = list(map(slice, starts.tolist(), (starts + sizes).tolist()))
    centred = np.array(values.T, float, order="C")
    centred -= (np.add.reduceat(centred, starts, axis=1) / sizes).repeat(sizes, axis=1)
    covariances = np.array([centred[:, at] @ centred[:, at].T for at in clusters])
    covariances /= sizes[:, None, None]
    if not (sds := np.sqrt(covariances.diagonal(axis1=1, axis2=2))[:, :, None]).all():
        return None
    variances, directions = np.linalg.eigh(covariances / sds / sds.mT)
    if variances.min() < np.finfo(np.float32).eps:
        return None
    axes = np.empty((2 * d, n))
    for at, sd, turn in zip(clusters, sds, directions / np.sqrt(variances)[:, None], strict=True):
        np.matmul(turn.T, np.divide(centred[:, at], sd, out=axes[:d, at]), out=axes[d:, at])
    return axes


def _misfit(axes: FloatArray, sizes: IntArray) -> float:
    """About the most log-likelihood that splitting a cluster along one of its axes would gain.

    It is Jarque and Bera's statistic, with a logarithm that makes it sensitive to two groups:
    kurtosis less squared skewness is 3 for a normal, and nears 1 for two groups of any sizes.
    """
    squares, starts = axes * axes, sizes.cumsum() - sizes
    skewness = np.add.reduceat(squares * axes, starts, axis=1) / sizes
    kurtosis = np.add.reduceat(squares * squares, starts, axis=1) / sizes
    peakedness = np.log(np.maximum(kurtosis - skewness**2 - 1, ROUNDING) / 2)
    return float((sizes / 6 * (skewness**2 + peakedness**2)).max())


def _densest_clump(axes: FloatArray, sizes: IntArray) -> IntArray:
    """The rows in the ball that is most overfull, or none if chance explains every ball."""
    clump, most_gain = np.empty(0, np.int64), _CLUMP_GAIN
    for first, end in pairwise([0, *sizes.cumsum().tolist()]):
        for expected, rows in _fullest_balls(axes[:, first:end]):
            gain = len(rows) * math.log(len(rows) / expected) - len(rows) + expected  # Poisson's
            if len(rows) > expected and gain > most_gain:
                clump, most_gain = first + rows, gain
    return clump


def _fullest_balls(axes: FloatArray) -> Iterator[tuple[int, IntArray]]:
    """For each size of ball: the rows that it should hold, and those in one cluster's fullest.

    The normal's distribution function spreads the rows evenly over a unit cube, so all balls of a
    size can have one radius.
    """
    (d, n), cube = axes.shape, ndtr(axes).astype(np.float32)
    centres = slice(None, None, max(_BALL_ROWS[0], n * n // PIECE_VALUES))
    # |x - c|² < r² if and only if x·c - |x|²/2 > (|c|² - r²)/2.
    halves, closeness = np.einsum("dn,dn->n", cube, cube) / 2, cube.T[centres] @ cube
    closeness -= halves
    for expected in _BALL_ROWS:
        squared_radius = (
            math.exp(2 / d * (math.log(expected / n) + math.lgamma(d / 2 + 1))) / math.pi
        )
        inside = closeness > halves[centres, None] - squared_radius / 2
        yield expected, np.flatnonzero(inside[inside.sum(axis=1, dtype=np.int32).argmax()])
