"""One column's distribution in each of n rows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import log_softmax, logsumexp, ndtri, softmax

from daskgmm._encoding.encoding import POSITIVE, ZERO, Encoding
from daskgmm._families.conditional import Conditional
from daskgmm._families.family import Density
from daskgmm._kernels.quantiles import lower_quantiles
from daskgmm._types import FloatArray

_MOST_LOG = 345.0  # of an amount whose square is still a float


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
        joint = _without_number(conditional, offsets, i)
        means, sds = _normals(conditional, i)
        if (noise := conditional.noise) is None:
            return cls(softmax(joint, axis=0), means, sds)
        present = ~np.isnan(conditional.cells[i])
        width, ones = noise.box.widths[i], np.ones(len(present))
        return cls(
            softmax(np.vstack([joint, noise.log_joint + np.where(present, math.log(width), 0)]), 0),
            np.vstack([means, noise.box.centre[i] * ones]),
            np.vstack([sds, width / math.sqrt(12) * ones]),
            ends_in_uniform=True,
        )

    @property
    def mean(self) -> FloatArray:
        return (self.weights * self.means).sum(axis=0)

    @property
    def sd(self) -> FloatArray:
        return np.sqrt((self.weights * (self.sds**2 + (self.means - self.mean) ** 2)).sum(axis=0))

    def quantile(self, probability: float | FloatArray) -> FloatArray:
        """The upper tail is the lower one of the mirror image, where nothing rounds to 1."""
        signs = np.where(np.broadcast_to(probability, self.weights.shape[1]) > 0.5, -1.0, 1.0)
        tails = np.where(signs < 0, 1 - probability, probability)
        means = self.means * signs
        own = means + self.sds * ndtri(tails)
        if self.ends_in_uniform:
            own[-1] = means[-1] + self.sds[-1] * math.sqrt(12) * (tails - 0.5)
        found = lower_quantiles(self.weights, means, self.sds, self.ends_in_uniform, tails, own)
        return found * signs


@dataclass(frozen=True)
class Choices:
    """A coded column. Of an amount, the logarithm is not given either."""

    log_weights: FloatArray  # (k, n)
    by_component: FloatArray  # (k, levels)
    own: FloatArray  # (k, n): the log probability of the row's own level, or NaN for a hole

    @classmethod
    def of(
        cls, conditional: Conditional, density: Density, encoding: Encoding, feature: int
    ) -> Choices:
        coded, i = conditional.coded, encoding.code_column[feature] - encoding.n_numeric
        assert coded is not None
        joint = conditional.log_density + density.offsets[:, None]
        if feature in encoding.amounts:
            joint = _without_number(conditional, density.offsets, encoding.number_column[feature])
        own, slots = coded.log_prob(i), coded.slots[i]
        lifted = np.where(slots < len(coded.lifts) - 1, own + coded.lifts[slots], np.nan)
        proba = density.parameters.proba[:, encoding.slots(feature)]
        return cls(log_softmax(joint - own, axis=0), proba, lifted)

    @cached_property
    def proba(self) -> FloatArray:
        """(levels, n)"""
        return self.by_component.T @ np.exp(self.log_weights)

    @property
    def surprise(self) -> FloatArray:
        """How much less likely the row's own level is than the likeliest, in nats."""
        own = logsumexp(self.log_weights + np.nan_to_num(self.own), axis=0)
        lag = np.maximum(np.log(self.proba.max(axis=0)) - own, 0)
        return np.where(np.isnan(self.own[0]), np.nan, lag)


@dataclass(frozen=True)
class Amounts:
    """Exactly 0, or else a mixture of lognormals."""

    zeros: FloatArray  # (n,): the probability of 0
    logs: Numbers

    @classmethod
    def of(
        cls, conditional: Conditional, density: Density, encoding: Encoding, feature: int
    ) -> Amounts:
        signs = Choices.of(conditional, density, encoding, feature)
        weights = softmax(signs.log_weights + np.log(signs.by_component[:, [POSITIVE]]), axis=0)
        logs = Numbers(weights, *_normals(conditional, encoding.number_column[feature]))
        return cls(signs.proba[ZERO], logs)

    @cached_property
    def _moments(self) -> tuple[FloatArray, FloatArray]:
        """(k, n) means and variances. A component without weight may be beyond all floats."""
        logs = self.logs
        return amount_moments(self.zeros, np.where(logs.weights > 0, logs.means, 0), logs.sds)

    @cached_property
    def mean(self) -> FloatArray:
        return (self.logs.weights * self._moments[0]).sum(axis=0)

    @property
    def sd(self) -> FloatArray:
        means, variances = self._moments
        return np.sqrt((self.logs.weights * (variances + (means - self.mean) ** 2)).sum(axis=0))

    def quantile(self, probability: float) -> FloatArray:
        positive = probability > self.zeros
        among_logs = np.where(positive, (probability - self.zeros) / (1 - self.zeros), 0.5)
        return np.where(positive, np.exp(np.minimum(self.logs.quantile(among_logs), _MOST_LOG)), 0)


def amount_moments(
    zeros: FloatArray, means: FloatArray, sds: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """The mean and variance of an amount, from its share of zeros and its logarithm's normal."""
    mean, square = (
        np.exp(np.minimum(n * means + (n * sds) ** 2 / 2, n * _MOST_LOG)) for n in (1, 2)
    )
    spread = -np.expm1(-(sds**2))  # 1 - mean² / square, without cancelling
    return (1 - zeros) * mean, (1 - zeros) * (square * spread + zeros * mean**2)


def _normals(conditional: Conditional, i: int) -> tuple[FloatArray, FloatArray]:
    """The (k, n) means and sds of a numeric column."""
    shape = conditional.log_density.shape
    return np.broadcast_to(conditional.means[:, i], shape), np.broadcast_to(
        conditional.sds[:, i], shape
    )


def _without_number(conditional: Conditional, offsets: FloatArray, i: int) -> FloatArray:
    """(k, n): the log joint density of a row's other cells."""
    joint, cells = conditional.log_density + offsets[:, None], conditional.cells[i]
    if (present := ~np.isnan(cells)).any():
        means, sds = _normals(conditional, i)
        own = ((cells - means) / sds) ** 2 / 2 + np.log(sds * math.sqrt(math.tau))
        joint += np.where(present, own, 0.0)
    return joint
