"""The values that every layer shares."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

FloatArray: TypeAlias = NDArray[np.float64]
IntArray: TypeAlias = NDArray[np.int64]
BoolArray: TypeAlias = NDArray[np.bool_]

Clusters: TypeAlias = np.ndarray | slice  # an index into the clusters of a mixture
Mapper: TypeAlias = Callable[..., Iterable[Any]]  # like `map`, but it may use several threads

FLOAT, INTEGER, BOOLEAN = np.dtype(float), np.dtype(np.int64), np.dtype(bool)

# The most floats in a temporary array. Larger work is done in pieces, which stay in the cache.
PIECE_VALUES = 2**19

LAST_DIGITS = 1e-14  # a few operations on a float may change it by this share
SUM_ERROR = 1e-12  # a sum over one block of rows may be wrong by this share
ROUNDING = 1e-9  # sums over rows that differ by a smaller share may differ by rounding alone

NOISE = -1  # the cluster of a row that belongs to the background

# What users pass and get: NumPy, pandas or Dask, or the name of a column.
Data: TypeAlias = Any


@dataclass(frozen=True)
class Rows:
    """Decoded rows, ready for a kernel."""

    values: FloatArray  # (n, d), in any memory order
    weights: FloatArray | None = None  # (n,); None is a weight of 1 for each row
    has_missing: bool = False  # whether `values` may hold NaN
    # (n, k): added to each row's log-odds of each cluster. A known label is -inf for all others.
    offsets: FloatArray | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> Rows:
        weights = None if self.weights is None else self.weights[rows]
        offsets = None if self.offsets is None else self.offsets[rows]
        return Rows(self.values[rows], weights, self.has_missing, offsets=offsets)

    def explicit_weights(self) -> FloatArray:
        return np.ones(len(self)) if self.weights is None else self.weights

    def column(self, position: int | None) -> Rows:
        """The values that one column has, or everything for None."""
        if position is None:
            return self
        single = Rows(self.values[:, position : position + 1], self.weights)
        return single[~np.isnan(single.values[:, 0])] if self.has_missing else single


@dataclass(frozen=True)
class RowsWithColumns(Rows):
    """With some of the user's columns beside them, as pandas series."""

    columns: Sequence[Any] = ()

    def __getitem__(self, rows: Any) -> RowsWithColumns:
        own, columns = super().__getitem__(rows), [column.iloc[rows] for column in self.columns]
        return RowsWithColumns(own.values, own.weights, own.has_missing, columns)


# One block's rows by class. Without labels there is one group.
NO_CLASS = None
Groups: TypeAlias = Mapping[Hashable, Rows]


class InputError(Exception):
    """Bad input that a task found. The driver raises it again as a plain ValueError."""


def checked(given: Any, name: str, shape: tuple[int, ...]) -> FloatArray:
    """What a user gave as `name`, if it is finite and has this shape."""
    if given is None:
        raise ValueError(f"{name} is not set.")
    array = np.array(given, dtype=float)  # a lazy result must not see later changes
    if array.shape != shape:
        raise ValueError(f"{name} should have the shape {shape}, but has {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} should hold finite numbers.")
    return array
