"""Bounded, weighted samples of rows: how they are drawn in a scan, and used on the driver."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from daskgmm._kernels.projection import project
from daskgmm._summaries.columns import Columns
from daskgmm._types import FloatArray, IntArray, Mapper, Rows

FEWEST_ROWS = 20  # fewer show nothing reliable of a distribution: no variance, grid or constraint
SOME_ROWS = 3000  # so many show a column's scale and levels, and are quick to sort
MANY_ROWS = 2**13  # so many also show tails and small groups
_NEARLY_ALL = 1.4  # a sample with at most this many times the rows wanted is used whole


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
        return cls.join([cls(rows.values, rng.random(len(rows)) / weights, weights, weights)], size)

    @classmethod
    def join(cls, parts: Sequence[Reservoir], size: int) -> Reservoir:
        """At most `size` rows of all parts. They are copied once, so no block is kept alive."""
        keys = np.concatenate([part.keys for part in parts])
        limit = np.partition(keys, size)[size] if len(keys) > size else np.inf
        kept = np.flatnonzero(keys < limit)
        values, filled = np.empty((len(kept), parts[0].values.shape[1])), 0
        for part in parts:
            own = part.values if limit == np.inf else part.values[np.flatnonzero(part.keys < limit)]
            values[filled : filled + len(own)] = own
            filled += len(own)
        weights = np.concatenate([part.weights for part in parts])[kept]
        counts = np.concatenate([part.counts for part in parts])[kept]
        return cls(values, keys[kept], np.maximum(weights, 1 / limit), counts)


@dataclass(frozen=True)
class Sample:
    """Rows on the driver that stand for all rows."""

    values: FloatArray  # (n, d)
    weights: FloatArray  # (n,): the weight in the whole data that each row stands for
    counts: FloatArray  # (n,): how many rows were seen to be this one
    mapper: Mapper = map
    offsets: FloatArray | None = None  # (n, k): as in `Rows`

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> Sample:
        offsets = None if self.offsets is None else self.offsets[rows]
        by_number = isinstance(rows, np.ndarray) and rows.dtype.kind == "i"
        values = (
            self.values.take(rows, axis=0) if by_number else self.values[rows]
        )  # take is faster
        return Sample(values, self.weights[rows], self.counts[rows], self.mapper, offsets)

    @classmethod
    def concatenate(cls, parts: Sequence[Sample]) -> Sample:
        fields = zip(*((each.values, each.weights, each.counts) for each in parts), strict=True)
        values, weights, counts = map(np.concatenate, fields)
        known = [each.offsets for each in parts if each.offsets is not None]
        offsets = np.concatenate(known) if known else None
        return cls(values, weights, counts, parts[0].mapper, offsets)

    @cached_property
    def rows(self) -> Rows:
        incomplete = bool(np.isnan(self.values).any())
        return Rows(self.values, self.weights, incomplete, offsets=self.offsets)

    @cached_property
    def weight(self) -> float:
        return float(self.weights.sum())

    def weighing(self, weight: float) -> Sample:
        return replace(self, weights=self.weights * (weight / self.weight))

    def with_shares(self, shares: FloatArray) -> Sample:
        """With this share of each row, and without the rows whose share is 0."""
        return replace(self, weights=self.weights * shares, counts=self.counts * shares)[shares > 0]

    def thin(self, size: int, rng: np.random.Generator) -> Sample:
        """About `size` different rows, which stand for the same weight. Heavy ones are kept."""
        if len(self) <= _NEARLY_ALL * size:
            return self
        keys = rng.random(len(self)) / self.weights
        limit = np.partition(keys, size)[size]
        kept = self[np.flatnonzero(keys < limit)]
        return replace(kept, weights=np.maximum(kept.weights, 1 / limit)).weighing(self.weight)

    def draw(self, size: int, row_weight: float, rng: np.random.Generator) -> Sample:
        """A batch whose weight is that of its own rows, so that no fit trusts it more than those.

        It has one row from each of `size` equal stretches of the weight, or else every row.
        """
        if len(self) <= _NEARLY_ALL * size:
            return self.as_seen(row_weight)
        places = (np.arange(size) + rng.random(size)) / size
        if self._cumulative is None:
            rows = (places * len(self)).astype(np.int64)
        else:
            rows = np.searchsorted(self._cumulative, places * self._cumulative[-1])
        values = self.values.take(rows, axis=0, mode="clip")
        offsets = None if self.offsets is None else self.offsets.take(rows, axis=0, mode="clip")
        return Sample(values, np.full(size, row_weight), np.ones(size), self.mapper, offsets)

    def as_seen(self, row_weight: float) -> Sample:
        """With the weight of its own rows, instead of that of all the rows they stand for."""
        seen = self.counts.sum() * row_weight
        return self if seen >= (1 - 1e-9) * self.weight else self.weighing(seen)

    def distinct(self, columns: Columns) -> Sample:
        """Each row once, sorted: neither the rows' order nor their repetition shows afterwards."""
        # The key is a random projection, which no change of units reorders.
        spans = np.where(columns.constant, np.inf, columns.high - columns.low)
        slopes = np.random.default_rng(0).uniform(0.5, 1, len(spans)) / spans
        keys = np.empty(len(self))
        project(self.values, np.where(columns.constant, 0.0, columns.low), slopes, keys)
        order = np.argsort(keys)
        ordered = self[order]
        if not len(ties := np.flatnonzero(np.diff(keys[order]) == 0)):
            return ordered
        first, second = ordered.values[ties], ordered.values[ties + 1]
        same = ((first == second) | (np.isnan(first) & np.isnan(second))).all(axis=1)
        new = np.ones(len(self), bool)
        new[ties[same] + 1] = False
        starts = np.flatnonzero(new)
        weights, counts = (np.add.reduceat(a, starts) for a in (ordered.weights, ordered.counts))
        return Sample(ordered.values[starts], weights, counts, self.mapper)

    def bin_starts(self, n_bins: int, unit: float) -> IntArray:
        """Where each bin of one sorted column starts. No bin has much weight or a wide range."""
        x = self.values[:, 0]
        by_weight = np.cumsum(self.weights) * (n_bins / 2 / self.weight)
        stretched = np.arcsinh((x - x[len(x) // 2]) / unit)
        by_value = (stretched - stretched[0]) * (n_bins / 2 / np.ptp(stretched))
        return np.flatnonzero(np.diff(by_weight.astype(int) + by_value.astype(int), prepend=-1))

    def binned(self, n_bins: int, unit: float) -> Sample:
        """One sorted column as the means of such bins."""
        x, starts = self.values[:, 0], self.bin_starts(n_bins, unit)
        weights, counts = (np.add.reduceat(a, starts) for a in (self.weights, self.counts))
        lowest = np.repeat(x[starts], np.diff(starts, append=len(x)))
        means = x[starts] + np.add.reduceat((x - lowest) * self.weights, starts) / weights
        return Sample(means[:, None], weights, counts, self.mapper)

    @cached_property
    def _cumulative(self) -> FloatArray | None:
        """None if all rows weigh the same."""
        return np.cumsum(self.weights) if np.ptp(self.weights) else None
