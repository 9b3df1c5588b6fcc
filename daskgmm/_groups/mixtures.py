"""The parameters and statistics of many mixtures, with a leading axis of G groups."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, Self

import numpy as np

from daskgmm._components.gaussian.covariance import DIAGONAL, FULL, CovarianceStructure
from daskgmm._components.gaussian.moments import Moments
from daskgmm._types import FloatArray, IntArray

LOG_ROOT_TAU = math.log(math.tau) / 2

# The weight of a component without rows, so that one can divide by it.
_LEAST_WEIGHT = 1e-15


class Room(NamedTuple):
    """What the arrays of a mixture can hold."""

    k: int
    dense: bool  # whether covariances have correlations
    n_factors: int = 0

    @classmethod
    def for_all(cls, rooms: Iterable[Room]) -> Room:
        return cls(*map(max, zip(*rooms, strict=True)))


@dataclass(frozen=True)
class ByGroup:
    """A value whose fields all have a leading axis of groups."""

    def __len__(self) -> int:
        return len(self._fields()[0])

    def __getitem__(self, groups: Any) -> Self:
        return type(self)(*(field[groups] for field in self._fields()))

    def __setitem__(self, groups: Any, other: Self) -> None:
        for field, new in zip(self._fields(), other._fields(), strict=True):
            field[groups] = new

    def repeated(self, n_groups: int) -> Self:
        """The first group's value, for each of this many groups."""
        return self[np.zeros(n_groups, np.int64)]

    def _fields(self) -> list[Any]:
        return list(vars(self).values())


@dataclass(frozen=True)
class Mixtures(ByGroup):
    """G mixtures of k components. One that has fewer gives the others a weight of 0.

    Whatever the covariance type, each component holds a whole matrix or a whole diagonal.
    """

    weights: FloatArray  # (G, k)
    means: FloatArray  # (G, k, d)
    covariances: FloatArray  # (G, k, d, d) or (G, k, d)
    factors: FloatArray  # the same shape: U, with U Uᵀ = Σ⁻¹
    proba: FloatArray  # (G, k, slots): the probabilities of the coded columns' levels
    loadings: FloatArray  # (G, k, q, d): with q = 0 unless the covariance type is "factor"

    @classmethod
    def of(
        cls, weights: FloatArray, means: FloatArray, covariances: FloatArray, proba: FloatArray
    ) -> Mixtures:
        loadings = np.empty((*weights.shape, 0, means.shape[2]))
        return cls(weights, means, covariances, factorize(covariances), proba, loadings)

    @property
    def room(self) -> Room:
        return Room(self.k, self.dense, self.loadings.shape[2])

    @property
    def k(self) -> int:
        return self.weights.shape[1]

    @property
    def d(self) -> int:
        return self.means.shape[2]

    @property
    def dense(self) -> bool:
        return self.covariances.ndim == 4

    @property
    def variances(self) -> FloatArray:
        """(G, k, d)"""
        return diagonals(self.covariances)

    @property
    def log_peaks(self) -> FloatArray:
        """(G, k): each component's log density at its mean."""
        return np.einsum("gkd->gk", np.log(diagonals(self.factors))) - self.d * LOG_ROOT_TAU

    def renumbered(self, order: IntArray) -> Mixtures:
        """With each group's components in a (G, k) order."""
        return self[np.arange(len(self))[:, None], order]

    def ascending(self) -> Mixtures:
        """In the order of the means, by first feature first, as a single mixture is."""
        columns = np.concatenate([self.means, self.proba], axis=2).transpose(2, 0, 1)
        return self.renumbered(np.lexsort([*columns[::-1], self.weights == 0]))

    def cut(self, room: Room) -> Mixtures:
        """The inverse of `padded`."""
        own = self[:, : room.k]
        own = replace(own, loadings=own.loadings[:, :, : room.n_factors])
        if room.dense or not self.dense:
            return own
        return replace(own, covariances=own.variances, factors=diagonals(own.factors))

    def padded(self, room: Room) -> Mixtures:
        """The same mixtures in larger arrays."""
        wide = self[:, np.minimum(np.arange(room.k), self.k - 1)]
        wide.weights[:, self.k :] = 0.0
        if lacking := room.n_factors - self.room.n_factors:
            more = (0, 0), (0, 0), (0, lacking), (0, 0)
            wide = replace(wide, loadings=np.pad(wide.loadings, more))
        if self.dense or not room.dense:
            return wide
        return replace(
            wide, covariances=as_matrices(wide.covariances), factors=as_matrices(wide.factors)
        )


@dataclass(frozen=True)
class GroupStatistics(ByGroup):
    """What an E-step sums over each group's rows."""

    log_likelihood: FloatArray  # (G,): Σ w log p(x), without the log-scaled columns' Jacobian
    entropy: FloatArray  # (G,): -Σ w log max r
    weight: FloatArray  # (G, k): Σ r
    first: FloatArray  # (G, k, d): Σ r (x - c)
    second: FloatArray  # shaped as the covariances: Σ r (x - c)(x - c)ᵀ
    centre: FloatArray  # (G, k, d): c
    counts: FloatArray  # (G, k, slots)

    @classmethod
    def zeros(cls, mixtures: Mixtures) -> GroupStatistics:
        """Of no rows, about the mixtures' means."""
        n_groups = len(mixtures)
        like = mixtures.weights, mixtures.means, mixtures.covariances, mixtures.proba
        weight, first, second, counts = (np.zeros(each.shape) for each in like)
        return cls(
            np.zeros(n_groups), np.zeros(n_groups), weight, first, second, mixtures.means, counts
        )

    @classmethod
    def total(cls, parts: Sequence[GroupStatistics]) -> GroupStatistics:
        """Of the rows of all parts, which have the same centres."""
        columns = zip(*(part._fields() for part in parts), strict=True)
        sums = (reduce(np.add, column) for column in columns)
        return replace(cls(*sums), centre=parts[0].centre)

    @property
    def moments(self) -> Moments:
        """As the statistics of G·k ordinary components."""
        sums = flat(self.weight), flat(self.first), flat(self.second), flat(self.centre)
        return Moments(*sums, layout_of(self.second))

    def with_moments(self, moments: Moments) -> GroupStatistics:
        names = "weight", "first", "second", "centre"
        shaped = {name: getattr(moments, name).reshape(getattr(self, name).shape) for name in names}
        return replace(self, **shaped)

    def cut(self, room: Room) -> GroupStatistics:
        """Of the components and correlations that there is room for."""
        k, second = room.k, self.second if room.dense else diagonals(self.second)
        sums = (each[:, :k] for each in (self.weight, self.first, second, self.centre, self.counts))
        return GroupStatistics(self.log_likelihood, self.entropy, *sums)

    def centred(self) -> GroupStatistics:
        """About the means of the rows. A component without rows keeps its centre."""
        return self.with_moments(
            replace(self, weight=self.weight + _LEAST_WEIGHT).moments.centred()
        )


def flat(values: np.ndarray) -> np.ndarray:
    """From (G, k, ...) to the (G·k, ...) of ordinary components."""
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def layout_of(covariances: FloatArray) -> CovarianceStructure:
    return FULL if covariances.ndim == 4 else DIAGONAL


def factorize(covariances: FloatArray) -> FloatArray:
    if not covariances.size:
        return covariances.copy()
    return layout_of(covariances).factorize(flat(covariances)).reshape(covariances.shape)


def diagonals(covariances: FloatArray) -> FloatArray:
    return covariances.diagonal(axis1=2, axis2=3) if covariances.ndim == 4 else covariances


def as_matrices(diagonal: FloatArray) -> FloatArray:
    return diagonal[..., None] * np.eye(diagonal.shape[-1])


def per_component(values: FloatArray, like: FloatArray) -> FloatArray:
    """Let (G, k) values broadcast against an array with further axes."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))
