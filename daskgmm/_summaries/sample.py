"""Bounded, weighted samples of rows: how they are drawn in a scan, and used on the driver."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from daskgmm._types import FloatArray, Rows


@dataclass(frozen=True)
class Reservoir:
    """A priority sample: the rows with the smallest keys u/w, for uniform u.

    Cut at key τ, a kept row stands for weight max(w, 1/τ). That is unbiased whatever the blocks'
    sizes and weights, and reservoirs merge by cutting again.
    """

    values: FloatArray  # (n, d)
    keys: FloatArray  # (n,)
    weights: FloatArray  # (n,): what each row stands for
    counts: FloatArray  # (n,): each row's own weight

    @classmethod
    def of(cls, rows: Rows, size: int, rng: np.random.Generator) -> Reservoir:
        weights = rows.explicit_weights()
        return cls(rows.values, rng.random(len(rows)) / weights, weights, weights).cut(size)

    @classmethod
    def join(cls, parts: Sequence[Reservoir]) -> Reservoir:
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, fields))

    def cut(self, size: int) -> Reservoir:
        if len(self.keys) <= size:
            return replace(self, values=self.values.copy())  # a view would keep its block alive
        limit = np.partition(self.keys, size)[size]
        kept = np.flatnonzero(self.keys < limit)
        weights = np.maximum(self.weights[kept], 1 / limit)
        return Reservoir(self.values[kept], self.keys[kept], weights, self.counts[kept])


@dataclass(frozen=True)
class Sample:
    """Rows on the driver that stand for all rows."""

    values: FloatArray  # (n, d)
    weights: FloatArray  # (n,): the weight in the whole data that each row stands for
    counts: FloatArray  # (n,): how many rows were seen to be this one
    mapper: Callable[..., Iterable[Any]] = map  # may spread work over threads

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> Sample:
        return Sample(self.values[rows], self.weights[rows], self.counts[rows], self.mapper)

    def __add__(self, other: Sample) -> Sample:
        parts = [(each.values, each.weights, each.counts) for each in (self, other)]
        values, weights, counts = map(np.concatenate, zip(*parts, strict=True))
        return Sample(values, weights, counts, self.mapper)

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.values, self.weights, bool(np.isnan(self.values).any()))

    @cached_property
    def weight(self) -> float:
        return float(self.weights.sum())

    def weighing(self, weight: float) -> Sample:
        return replace(self, weights=self.weights * (weight / self.weight))

    def thin(self, size: int, rng: np.random.Generator, boost: FloatArray | float = 1.0) -> Sample:
        """About `size` rows, which stand for the same weight. `boost` raises a row's odds."""
        if len(self) <= 1.4 * size:
            return self
        odds = self.weights * boost
        keys = rng.random(len(self)) / odds
        limit = np.partition(keys, size)[size]
        kept = replace(self, weights=self.weights / np.minimum(odds * limit, 1))[keys < limit]
        return kept.weighing(self.weight)

    def distinct(self) -> Sample:
        """Each row once, sorted: neither the rows' order nor their repetition shows afterwards."""
        keys = np.nan_to_num(self.values, nan=np.inf) if self.rows.has_holes else self.values
        order = np.argsort(keys[:, 0])
        leading = keys[order, 0]
        if (leading[1:] != leading[:-1]).all():
            return self[order]
        order = np.lexsort(keys.T[::-1])
        keys = keys[order]
        starts = np.flatnonzero(np.r_[True, (keys[1:] != keys[:-1]).any(axis=1)])
        weights, counts = (np.add.reduceat(a[order], starts) for a in (self.weights, self.counts))
        return Sample(self.values[order[starts]], weights, counts, self.mapper)
