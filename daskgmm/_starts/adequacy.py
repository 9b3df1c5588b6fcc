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
from daskgmm._types import FloatArray

_CRISP = 0.01  # clusters stand apart if the rows' entropy, -log(top probability), averages less
_LOW_DIMENSION = 3  # overlapping clusters are tested only in so few columns, where a grid sees all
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
    testable = overlapping and d <= _LOW_DIMENSION and model.rows_needed > d
    if not (crisp or (testable and n >= mixture.k * _FEWEST_SIDE ** max(d, 2) * _ROWS_A_CELL)):
        return np.inf
    labels = found.labels
    if not crisp:
        chosen = np.random.default_rng(0).random(n) * batch.weights
        labels = (found.proba.cumsum(axis=1)[:, :-1] < chosen[:, None]).sum(axis=1)
    excess = variance = 0.0
    for j in range(mixture.k):
        axes = _standardized(batch.values[labels == j])
        if axes is None or not _look_normal(axes):
            return np.inf
        if not crisp:
            statistic, freedom = _chi_squared(axes[d:])
            excess, variance = excess + statistic - freedom, variance + 2 * freedom
    chance = _CHANCE_SDS * variance**0.5
    return chance if excess <= chance else np.inf


def _standardized(values: FloatArray) -> FloatArray | None:
    """(2d, n): the columns and then their principal axes, each with mean 0 and variance 1."""
    n, d = values.shape
    if n <= 2 * d:
        return None
    centred = np.ascontiguousarray(values.T) - values.mean(axis=0)[:, None]
    covariance = centred @ centred.T / n
    if not (sds := np.sqrt(covariance.diagonal())[:, None]).all():
        return None
    variances, directions = np.linalg.eigh(covariance / sds / sds.T)
    if variances[0] < np.finfo(np.float32).eps:
        return None
    centred /= sds
    return np.vstack([centred, (directions / np.sqrt(variances)).T @ centred])


def _look_normal(axes: FloatArray) -> bool:
    n, squares = axes.shape[1], axes * axes
    skewness = np.einsum("an,an->a", squares, axes) / n
    kurtosis = np.einsum("an,an->a", squares, squares) / n
    jarque_bera = n / 6 * (skewness**2 + (kurtosis - 3) ** 2 / 4)
    return bool(jarque_bera.max() < _JARQUE_BERA and (kurtosis - skewness**2).min() > _TWO_GROUPS)


def _chi_squared(axes: FloatArray) -> tuple[float, int]:
    """On a grid whose cells are equally likely under a normal, and its degrees of freedom."""
    d, n = axes.shape
    side = max(int((n / _ROWS_A_CELL) ** (1 / d)), 1)
    places = np.minimum((ndtr(axes) * side).astype(np.int64), side - 1)
    counts = np.bincount(side ** np.arange(d) @ places, minlength=side**d)
    return float(counts @ counts * side**d / n - n), side**d - 1
