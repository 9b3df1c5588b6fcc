"""Tests whether a mixture already describes a batch, so that no other start can be much likelier.

Each row is given to one cluster at random, by its probabilities. If the mixture is right, the rows
of each cluster are then normal. A poor local optimum has a cluster that is not, such as one that
holds two groups. Real data rarely passes, and gets the whole search.
"""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr

from daskgmm._components.prior import rows_for_a_shape
from daskgmm._model.mixture import Mixture
from daskgmm._summaries.sample import Sample
from daskgmm._types import FloatArray, IntArray

_CRISP = 0.01  # clusters stand apart if the rows' entropy, -log(top probability), averages less
# Clusters that overlap are also tested on a grid, which only a few columns leave rows enough for.
_ROWS_A_CELL = 10  # of that grid, on average
_FEWEST_SIDE = 5  # cells along each axis; a coarser grid would miss a small cluster
_CHANCE_SDS = 3.0  # by which the grid's chi-squared statistic may exceed its expected value
_JARQUE_BERA = 100.0  # skewness and kurtosis reject normality when their statistic is larger
# Kurtosis less squared skewness is 3 for a normal, and nears 1 for two groups of any sizes.
_TWO_GROUPS = 1.75


def unseen_gain(mixture: Mixture, batch: Sample, overlapping: bool) -> float:
    """The log-likelihood that one more cluster might gain unnoticed, or ∞ if the mixture fails.

    Clusters that overlap can pass only if `overlapping`, since they need steps of EM first.
    """
    model, (n, d) = mixture.model, batch.values.shape
    plain = model.encoding.is_plain and not model.background and not batch.rows.has_missing
    if not plain or n < mixture.k * rows_for_a_shape(d):
        return np.inf
    found = mixture.density.evaluate(batch.rows, proba=True, rough=True)
    crisp = found.entropy < _CRISP * batch.weight
    testable = overlapping and model.rows_needed > d
    if not (crisp or (testable and n >= mixture.k * _FEWEST_SIDE ** max(d, 2) * _ROWS_A_CELL)):
        return np.inf
    labels = found.labels
    if not crisp:
        chosen = np.random.default_rng(0).random(n) * batch.weights
        labels = (found.proba.cumsum(axis=1)[:, :-1] < chosen[:, None]).sum(axis=1)
    sizes = np.bincount(labels, minlength=mixture.k)
    if sizes.min() <= 2 * d:
        return np.inf
    order = labels.astype(np.min_scalar_type(mixture.k)).argsort(kind="stable")
    axes = _standardized(batch.values.take(order, axis=0), sizes)
    if axes is None or not _look_normal(axes, sizes):
        return np.inf
    if crisp:
        return 0.0
    tests = [_chi_squared(own) for own in np.split(axes[d:], sizes.cumsum()[:-1], axis=1)]
    statistic, freedom = map(sum, zip(*tests, strict=True))
    chance = _CHANCE_SDS * (2 * freedom) ** 0.5
    return chance if statistic - freedom <= chance else np.inf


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


def _look_normal(axes: FloatArray, sizes: IntArray) -> bool:
    squares, starts = axes * axes, sizes.cumsum() - sizes
    skewness = np.add.reduceat(squares * axes, starts, axis=1) / sizes
    kurtosis = np.add.reduceat(squares * squares, starts, axis=1) / sizes
    jarque_bera = sizes / 6 * (skewness**2 + (kurtosis - 3) ** 2 / 4)
    return bool(jarque_bera.max() < _JARQUE_BERA and (kurtosis - skewness**2).min() > _TWO_GROUPS)


def _chi_squared(axes: FloatArray) -> tuple[float, int]:
    """On a grid whose cells are equally likely under a normal, and its degrees of freedom."""
    d, n = axes.shape
    side = max(int((n / _ROWS_A_CELL) ** (1 / d)), 1)
    places = np.minimum((ndtr(axes) * side).astype(np.int64), side - 1)
    counts = np.bincount(side ** np.arange(d) @ places, minlength=side**d)
    return float(counts @ counts * side**d / n - n), side**d - 1
