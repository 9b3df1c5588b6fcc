"""Sorts rows by the columns that they lack, so that equal patterns share one matrix inversion."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskgmm._types import PIECE_VALUES, BoolArray, FloatArray, IntArray


@dataclass(frozen=True)
class Batch:
    """r rows with p patterns, each of which leaves at most m variables hidden."""

    rows: IntArray  # (r,), sorted by pattern
    firsts: IntArray  # (p,): where each pattern's rows begin
    pattern_of: IntArray  # (r,)
    missing: BoolArray  # (d, p)
    hidden: IntArray  # (m, p): each pattern's hidden variables, padded with others
    is_hidden: BoolArray  # (m, p): False for the padding
    places: IntArray  # (k, m, r): of the rows' hidden variables, in a flattened (k, H, n) array

    @cached_property
    def both_hidden(self) -> BoolArray:
        """(m, m, 1, p)"""
        return (self.is_hidden[:, None] & self.is_hidden)[:, :, None]


@dataclass(frozen=True)
class Patterns:
    missing: FloatArray  # (d, n): 1 where a value is missing, and else 0
    batches: list[Batch]  # of the incomplete rows

    @classmethod
    def of(cls, missing: BoolArray, k: int, n_factors: int | None) -> Patterns:
        """The hidden variables are the factors. For None, they are the missing values."""
        batches = list(_batches(missing, k, n_factors)) if n_factors != 0 and missing.any() else []
        return cls(missing.astype(float), batches)


def _batches(missing: BoolArray, k: int, n_factors: int | None) -> Iterator[Batch]:
    """Those that lack the most come first, and a batch ends before its padding gets costly."""
    counts, keys = missing.sum(axis=0), np.packbits(missing, axis=0)
    order = np.lexsort((*keys, -counts))[: np.count_nonzero(counts)]
    keys, counts = keys[:, order], counts[order]
    numbers = np.append(0, (keys[:, 1:] != keys[:, :-1]).any(axis=0).cumsum())
    (d, n), start = missing.shape, 0
    while start < len(order):
        m = n_factors or int(counts[start])
        size = PIECE_VALUES // (k * m * d)
        if n_factors is None and m > 2:
            size = min(size, int((counts[start:] > m // 2).sum()))
        stop = max(start + size, int(numbers.searchsorted(numbers[start], "right")))
        rows, pattern_of = order[start:stop], numbers[start:stop] - numbers[start]
        firsts = pattern_of.searchsorted(np.arange(pattern_of[-1] + 1))
        lacking = missing[:, rows[firsts]]
        is_hidden = np.ones((m, len(firsts)), bool) if n_factors else lacking
        hidden = np.argsort(~is_hidden, axis=0, kind="stable")[:m]
        is_hidden = is_hidden[hidden, np.arange(len(firsts))]
        lines = np.arange(k)[:, None, None] * (n_factors or d) + hidden[:, pattern_of]
        yield Batch(rows, firsts, pattern_of, lacking, hidden, is_hidden, lines * n + rows)
        start = stop
