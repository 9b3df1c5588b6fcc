"""Tests whether a mixture already describes a batch, so that no other start can be much likelier.

Each row is given to one cluster at random, by its probabilities. If the mixture is right, the rows
of each cluster are then normal. A poor local optimum has a cluster that is not, such as one that
holds two groups. Splitting that cluster pays only if it gains more than merging two others loses.
Real data rarely passes, and gets the whole search.
"""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from daskgmm._components.prior import rows_for_a_shape
from daskgmm._em.m_step import MStep
from daskgmm._em.merging import Merges
from daskgmm._model.mixture import Mixture
from daskgmm._summaries.sample import Sample
from daskgmm._types import PIECE_VALUES, ROUNDING, FloatArray, IntArray

_CRISP = 0.01  # clusters stand apart if the rows' entropy, -log(top probability), averages less
_FALSE_ALARMS = 1 / 3  # how many of all the clusters' axes may seem not to be normal by chance
_MOST_MISFIT = 100.0  # with more, better optima may exist that no one split and merge leads to
_BALL_ROWS = 5  # a clump is looked for in balls that should hold so many rows
_CLUMP_ROWS = 18  # chance puts more in only one such ball of 200,000


class Verdict(NamedTuple):
    adequate: bool
    # If the clusters hide a dense clump: each row's cluster, which is k for the clump's rows.
    with_clump: IntArray | None = None


def judged(mixture: Mixture, batch: Sample, overlapping: bool) -> Verdict:
    """Clusters that overlap can pass only if `overlapping`, since they need steps of EM first."""
    model, k, (n, d) = mixture.model, mixture.k, batch.values.shape
    plain = model.encoding.is_plain and not model.background and not batch.rows.has_missing
    if not plain or n < k * rows_for_a_shape(d):
        return Verdict(False)
    found = mixture.density.evaluate(batch.rows, proba=True, rough=True)
    crisp = found.entropy < _CRISP * batch.weight
    # The test allows any correlation, so it cannot see what a model without correlations lacks.
    if not (crisp or (overlapping and model.rows_needed > d)):
        return Verdict(False)
    labels = found.labels
    if not crisp:
        chosen = np.random.default_rng(0).random(n) * batch.weights
        labels = (found.proba.cumsum(axis=1)[:, :-1] < chosen[:, None]).sum(axis=1)
    sizes = np.bincount(labels, minlength=k)
    if sizes.min() <= 2 * d:
        return Verdict(False)
    order = labels.astype(np.min_scalar_type(k)).argsort(kind="stable")
    axes = _standardized(batch.values.take(order, axis=0), sizes)
    if axes is None or (misfit := _misfit(axes, sizes)) > _MOST_MISFIT:
        return Verdict(False)
    if not crisp and len(clump := _densest_clump(axes[d:], sizes)) > _CLUMP_ROWS:
        labels[order[clump]] = k
        return Verdict(False, labels)
    # On a normal, each axis's misfit is chi-squared with two degrees of freedom.
    if misfit < 2 * math.log(k * len(axes) / _FALSE_ALARMS):
        return Verdict(True)
    # The misfit is only an estimate of what a split gains, so that may be up to twice as much.
    loss = Merges.of(MStep(model), batch, mixture).losses[0] / batch.weight * batch.counts.sum()
    return Verdict(2 * misfit < loss)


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
    """The rows in the fullest ball of any cluster."""
    ends = sizes.cumsum().tolist()
    balls = (first + _fullest_ball(axes[:, first:end]) for first, end in pairwise([0, *ends]))
    return max(balls, key=len)


def _fullest_ball(axes: FloatArray) -> IntArray:
    """Of balls about some of one cluster's rows, the one that holds the most rows.

    The normal's distribution function spreads the rows evenly over a unit cube, so all balls can
    have one radius.
    """
    (d, n), cube = axes.shape, ndtr(axes).astype(np.float32)
    log_volume = math.log(_BALL_ROWS / n)
    squared_radius = math.exp(2 / d * (log_volume + math.lgamma(d / 2 + 1))) / math.pi
    centres = slice(None, None, max(_BALL_ROWS, n * n // PIECE_VALUES))
    # |x - c|² < r² if and only if x·c - |x|²/2 > (|c|² - r²)/2.
    halves, closeness = np.einsum("dn,dn->n", cube, cube) / 2, cube.T[centres] @ cube
    closeness -= halves
    inside = closeness > halves[centres, None] - squared_radius / 2
    return np.flatnonzero(inside[inside.sum(axis=1, dtype=np.int32).argmax()])
