"""Sufficient statistics: what an E-step sums over rows, and an M-step needs."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from daskgmm._types import FloatArray


@dataclass(frozen=True)
class Statistics:
    """Sufficient statistics of k components. A family adds fields that are sums over rows.

    They are linear, so blocks add, and samples scale and subtract.
    """

    weight: FloatArray  # (k,): Σ r

    @property
    def total(self) -> float:
        """The weight of all rows, with those that belong to no component."""
        return float(self.weight.sum())

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(np.add, vars(self).values(), vars(other).values()))

    def __mul__(self, factor: float) -> Self:
        return type(self)(*(sums * factor for sums in vars(self).values()))

    def __sub__(self, other: Self) -> Self:
        return self + other * -1

    def __getitem__(self, components: np.ndarray) -> Self:
        return type(self)(*(sums[components] for sums in vars(self).values()))

    def merged_with(self, other: Self) -> Self:
        """Each component and its like in `other` as one. `+` is for more rows of the same one."""
        return self + other

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """The components of all parts, one after another."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class WrappingStatistics(Statistics):
    """Those of a family that wraps another. A subclass adds the other's, and one array."""

    @classmethod
    def of(cls, inner: Statistics, own: FloatArray) -> Self:
        return cls(inner.weight, inner, own)  # type: ignore[call-arg]

    def __add__(self, other: Self) -> Self:
        return self.of(*map(operator.add, self._parts, other._parts))

    def __mul__(self, factor: float) -> Self:
        return self.of(*(part * factor for part in self._parts))

    def __getitem__(self, components: np.ndarray) -> Self:
        return self.of(*(part[components] for part in self._parts))

    def merged_with(self, other: Self) -> Self:
        (inner, own), (others_inner, others_own) = self._parts, other._parts
        return self.of(inner.merged_with(others_inner), own + others_own)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        inner, own = zip(*(part._parts for part in parts), strict=True)
        return cls.of(type(inner[0]).concatenate(inner), np.concatenate(own))

    @property
    def _parts(self) -> list[Any]:
        return list(vars(self).values())[1:]
