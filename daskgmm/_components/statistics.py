"""Sufficient statistics: what an E-step sums over rows, and an M-step needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from daskgmm._types import BoolArray, Clusters, FloatArray

EMPTY = 1e-30  # the share of the total weight that an empty cluster keeps, so that none is 0


class DegenerateError(ArithmeticError):
    """Statistics or parameters that describe no mixture, such as a singular covariance."""


@dataclass(frozen=True)
class Statistics:
    """The sufficient statistics of k clusters. A subclass adds fields that are sums over rows.

    Every field has the clusters on its first axis. Since they are sums, the statistics of blocks
    add up, and those of samples can be scaled and subtracted.
    """

    weight: FloatArray  # (k,): Σ r

    @property
    def total(self) -> float:
        """The weight of all rows, including any that belong to no cluster."""
        return float(self.weight.sum())

    @property
    def nonzero_weight(self) -> FloatArray:
        """(k,): with a trace added, so that the logarithm of an empty cluster's is finite."""
        return self.weight + 1e-12 * self.weight.sum()

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(np.add, vars(self).values(), vars(other).values()))

    def __mul__(self, factor: float) -> Self:
        return type(self)(*(sums * factor for sums in vars(self).values()))

    def __sub__(self, other: Self) -> Self:
        return self + other * -1

    def extrapolated(self, earlier: Self) -> Self:
        """As far again from these as they are from the `earlier` ones."""
        return self * 2 - earlier

    def __getitem__(self, clusters: Clusters) -> Self:
        return type(self)(*(sums[clusters] for sums in vars(self).values()))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """The clusters of all parts, one after another."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def merged_with(self, other: Self) -> Self:
        """Merges each cluster with the one at its place in `other`. `+` adds rows to a cluster."""
        return self + other

    def with_regression_from(self, other: Self, columns: BoolArray) -> Self:
        """These statistics, in which some columns depend on the rest as they do in `other`.

        It only speeds up EM for columns that few rows have, so a subclass need not do it.
        """
        return self
