"""Exact statistics of each column."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskgmm._kernels.columns import describe
from daskgmm._types import BoolArray, FloatArray, Rows


@dataclass(frozen=True)
class Columns:
    """Exact statistics of the values that each column has. Every array is (d,)."""

    weight: FloatArray
    mean: FloatArray
    scatter: FloatArray
    low: FloatArray
    high: FloatArray

    @classmethod
    def of(cls, rows: Rows) -> Columns:
        table = np.zeros((5, rows.values.shape[1]))
        table[3], table[4] = np.inf, -np.inf
        describe(rows.values, np.empty(0) if rows.weights is None else rows.weights, table)
        return cls(*table)

    @classmethod
    def join(cls, parts: Sequence[Columns]) -> Columns:
        """Pool disjoint sets of rows: S = Σ Sᵢ + wᵢ(μᵢ - μ)²."""
        if len(parts) == 1:
            return parts[0]
        weights, means, scatters, lows, highs = np.array(
            [list(vars(part).values()) for part in parts]
        ).transpose(1, 0, 2)
        weight, low = weights.sum(axis=0), lows.min(axis=0)
        base = np.take_along_axis(means, weights.argmax(axis=0)[None], axis=0)[0]
        mean = base + (weights * (means - base)).sum(axis=0) / np.where(weight > 0, weight, 1)
        scatter = (scatters + weights * (means - mean) ** 2).sum(axis=0)
        return cls(weight, mean, scatter, low, highs.max(axis=0))

    def __getitem__(self, columns: slice) -> Columns:
        return Columns(*(array[columns] for array in vars(self).values()))

    @property
    def constant(self) -> BoolArray:
        return self.low >= self.high

    @property
    def variance(self) -> FloatArray:
        return self.scatter / np.where(self.weight > 0, self.weight, 1)
