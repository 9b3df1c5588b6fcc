"""One column's distribution in each of n rows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import log_softmax, logsumexp, ndtri, softmax

from daskgmm._components.conditional import Conditional
from daskgmm._encoding.encoding import POSITIVE, ZERO, Encoding
from daskgmm._kernels.quantiles import lower_quantiles
from daskgmm._model.density import Density
from daskgmm._types import BoolArray, FloatArray

_MOST_LOG = 345.0  # the largest logarithm of a value whose square is still a float


@dataclass(frozen=True)
class Numbers:
    """A mixture of normals and, with noise, a last component that is uniform."""

    weights: FloatArray  # (k, n)
    means: FloatArray  # (k, n)
    sds: FloatArray  # (k, n)
    ends_in_uniform: bool = False

    @classmethod
    def of(cls, conditional: Conditional, offsets: FloatArray, i: int) -> Numbers:
        """Column i, given the other cells of each row."""
        weights = softmax(_without_number(conditional, offsets, i), axis=0)
        return cls(weights, *_means_and_sds(conditional, i), conditional.noise is not None)

    @property
    def mean(self) -> FloatArray:
        return (self.weights * self.means).sum(axis=0)

    @property
    def sd(self) -> FloatArray:
        return np.sqrt((self.weights * (self.sds**2 + (self.means - self.mean) ** 2)).sum(axis=0))

    def quantile(self, probability: float | FloatArray, small: bool) -> FloatArray:
        """The upper tail is the lower one of the mirror image, where nothing rounds to 1."""
        signs = np.where(np.broadcast_to(probability, self.weights.shape[1]) > 0.5, -1.0, 1.0)
        tails = np.where(signs < 0, 1 - probability, probability)
        means = self.means * signs
        own = means + self.sds * ndtri(tails)
        if self.ends_in_uniform:
            own[-1] = means[-1] + self.sds[-1] * math.sqrt(12) * (tails - 0.5)
        found = lower_quantiles(
            self.weights, means, self.sds, self.ends_in_uniform, tails, own, small
        )
        return found * signs


@dataclass(frozen=True)
class Choices:
    """A coded column, given the others. A log-scaled feature's own logarithm is not given."""

    log_weights: FloatArray  # (k, n)
    by_component: FloatArray  # (k, levels)
    own: FloatArray  # (k, n): the log probability of the row's own level, or NaN if it is missing

    @classmethod
    def of(
        cls, conditional: Conditional, density: Density, encoding: Encoding, feature: int
    ) -> Choices:
        i, offsets = encoding.code_column[feature] - encoding.n_numeric, density.offsets
        if feature in encoding.log_scaled:
            joint = _without_number(conditional, offsets, encoding.number_column[feature])
        else:
            joint = _log_joint(conditional, offsets)
        parts = [part.coded for part in _parts(conditional) if part.coded]
        own, slots, lifts = (
            np.vstack([each.log_prob(i) for each in parts]),
            parts[0].slots[i],
            encoding.slot_table.lifts,
        )
        lifted = np.where(slots < len(lifts) - 1, own + lifts[slots], np.nan)
        proba = density.parameters.blocks[-1]
        if conditional.noise is not None:
            proba = np.vstack([proba, encoding.slot_table.shares])
        return cls(log_softmax(joint - own, axis=0), proba[:, encoding.slots(feature)], lifted)

    @cached_property
    def proba(self) -> FloatArray:
        """(levels, n)"""
        return self.by_component.T @ np.exp(self.log_weights)

    @property
    def surprise(self) -> FloatArray:
        """The log probability of the likeliest level, less that of the row's own."""
        own = logsumexp(self.log_weights + np.nan_to_num(self.own), axis=0)
        lag = np.maximum(np.log(self.proba.max(axis=0)) - own, 0)
        return np.where(np.isnan(self.own[0]), np.nan, lag)


@dataclass(frozen=True)
class LogScaled:
    """Exactly 0, or else a mixture of lognormals."""

    zeros: FloatArray  # (n,): the probability of 0
    logs: Numbers

    @classmethod
    def of(
        cls, conditional: Conditional, density: Density, encoding: Encoding, feature: int
    ) -> LogScaled:
        signs = Choices.of(conditional, density, encoding, feature)
        weights = softmax(signs.log_weights + np.log(signs.by_component[:, [POSITIVE]]), axis=0)
        moments = _means_and_sds(conditional, encoding.number_column[feature])
        logs = Numbers(weights, *moments, conditional.noise is not None)
        return cls(signs.proba[ZERO], logs)

    @cached_property
    def _moments(self) -> tuple[FloatArray, FloatArray]:
        """(k, n) means and variances. A component without weight may be beyond all floats."""
        logs = self.logs
        is_uniform = np.arange(len(logs.means))[::-1, None] < logs.ends_in_uniform
        means = np.where(logs.weights > 0, logs.means, 0)
        return unlogged_moments(self.zeros, means, logs.sds, is_uniform)

    @cached_property
    def mean(self) -> FloatArray:
        return (self.logs.weights * self._moments[0]).sum(axis=0)

    @property
    def sd(self) -> FloatArray:
        means, variances = self._moments
        return np.sqrt((self.logs.weights * (variances + (means - self.mean) ** 2)).sum(axis=0))

    def quantile(self, probability: float, small: bool) -> FloatArray:
        positive = probability > self.zeros
        among_logs = np.where(positive, (probability - self.zeros) / (1 - self.zeros), 0.5)
        logs = self.logs.quantile(among_logs, small)
        return np.where(positive, np.exp(np.minimum(logs, _MOST_LOG)), 0)


def unlogged_moments(
    zeros: FloatArray, means: FloatArray, sds: FloatArray, is_uniform: BoolArray | bool = False
) -> tuple[FloatArray, FloatArray]:
    """The mean and variance of a log-scaled column, from its share of zeros and its logarithm.

    The logarithm is normal, except in the background, where it is uniform.
    """

    def log_mean_of_exp(n: int) -> FloatArray:
        """log E exp(n (log x - μ))"""
        if not np.any(is_uniform):
            return (n * sds) ** 2 / 2
        half_width = n * math.sqrt(3) * sds
        uniform = half_width + np.log(-np.expm1(-2 * half_width) / (2 * half_width))
        return np.where(is_uniform, uniform, (n * sds) ** 2 / 2)

    first, second = log_mean_of_exp(1), log_mean_of_exp(2)
    mean, square = (
        np.exp(np.minimum(means + first, _MOST_LOG)),
        np.exp(np.minimum(2 * means + second, 2 * _MOST_LOG)),
    )
    spread = -np.expm1(2 * first - second)  # 1 - mean² / square, without cancelling digits
    return (1 - zeros) * mean, (1 - zeros) * (square * spread + zeros * mean**2)


def _parts(conditional: Conditional) -> list[Conditional]:
    """That of the clusters, and then that of any background."""
    return [conditional] if conditional.noise is None else [conditional, conditional.noise]


def _log_joint(conditional: Conditional, offsets: FloatArray) -> FloatArray:
    """(k, n), and a further line for any background."""
    joint = conditional.log_density + offsets[:, None]
    return joint if conditional.noise is None else np.vstack([joint, conditional.noise.log_density])


def _means_and_sds(conditional: Conditional, i: int) -> tuple[FloatArray, FloatArray]:
    """Of a numeric column, shaped as `_log_joint`."""
    shape = conditional.log_density.shape
    means, sds = (
        np.broadcast_to(each[:, i], shape) for each in (conditional.means, conditional.sds)
    )
    if conditional.noise is None:
        return means, sds
    noise_means, noise_sds = _means_and_sds(conditional.noise, i)
    return np.vstack([means, noise_means]), np.vstack([sds, noise_sds])


def _without_number(conditional: Conditional, offsets: FloatArray, i: int) -> FloatArray:
    """The log joint density of each row's values other than that in one numeric column."""
    joint, cells = _log_joint(conditional, offsets), conditional.cells[i]
    if (present := ~np.isnan(cells)).any():
        means, sds = _means_and_sds(conditional, i)
        own = ((cells - means) / sds) ** 2 / 2 + np.log(sds * math.sqrt(math.tau))
        if conditional.noise is not None:
            own[-1] = np.log(sds[-1] * math.sqrt(12))
        joint += np.where(present, own, 0.0)
    return joint
