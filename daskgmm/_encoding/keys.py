"""The keys of groups: one 64-bit number for each combination of levels in some columns."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from daskgmm._encoding.levels import Factorized, Levels, keys_of, plain_labels
from daskgmm._types import FloatArray, IntArray

# The key of a row that lacks a value in any of the columns.
MISSING_KEY = np.iinfo(np.int64).min


def scrambled(bits: np.ndarray) -> np.ndarray:
    """A one-to-one mix of unsigned 64-bit numbers, whose results look random."""
    bits = (bits + np.uint64(0x9E3779B97F4A7C15)) * np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(32)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(29)
    return bits


def combined_keys(columns: Sequence[FloatArray]) -> IntArray:
    """One key for each row, from the keys of its levels, in which NaN is a missing value."""
    bits, missing = np.zeros(len(columns[0]), np.uint64), np.zeros(len(columns[0]), bool)
    for column in columns:
        bits = scrambled(bits ^ scrambled(column.view(np.uint64)))
        missing |= np.isnan(column)
    return np.where(missing, MISSING_KEY, bits.view(np.int64))


def row_keys(columns: Sequence[Factorized]) -> IntArray:
    """The same from a block's columns. A single one needs only its labels' keys scrambled."""
    if len(columns) > 1:
        return combined_keys([column.keys for column in columns])
    (column,) = columns
    each_label = replace(column, positions=np.arange(len(column.labels) + 1))
    return combined_keys([each_label.keys])[column.positions]


def recognized_keys(
    columns: Sequence[Factorized], fitted: Sequence[Levels], names: Sequence[Hashable]
) -> IntArray:
    """The keys of new rows, in which another spelling of a fitted level counts as that level."""
    recognized = []
    for column, levels, name in zip(columns, fitted, names, strict=True):
        levels.check_kind(column.labels, name)
        recognized.append(replace(column, label_keys=levels.recognized_keys(column.labels)))
    return row_keys(recognized)


@dataclass(frozen=True)
class GroupLabels:
    """The levels that make up each of G groups."""

    names: tuple[Hashable, ...]  # of the columns
    labels: Sequence[np.ndarray]  # (G,) for each column

    def __reduce__(self) -> tuple[type[GroupLabels], tuple[object, ...]]:
        return type(self), (self.names, self.labels)  # what is cached is quick to make again

    def __len__(self) -> int:
        return len(self.labels[0])

    @cached_property
    def keys(self) -> IntArray:
        return combined_keys([keys_of(column) for column in self.labels])

    def find(self, keys: IntArray) -> IntArray:
        """Each key's group, and G for one that is not listed."""
        places = self._positions.get_indexer(keys)
        places[places < 0] = len(self)
        return places

    def position(self, key: Any) -> int:
        """`find` for one key as a user gives it: a value, or a tuple for several columns."""
        values = key if isinstance(key, tuple | list) else (key,)
        if len(values) != len(self.names):
            raise ValueError(f"A key has one value for each of {list(self.names)}, unlike {key!r}.")
        pairs = zip(values, self.names, strict=True)
        columns = [Factorized.of(pd.Series([value]), name) for value, name in pairs]
        return int(self.find(recognized_keys(columns, self.levels, self.names))[0])

    @cached_property
    def levels(self) -> list[Levels]:
        """The different labels of each column."""
        return [Levels(own, np.ones(len(own)), len(own)) for own in map(pd.unique, self.labels)]

    def index(self) -> pd.Index:
        """As `groupby` would label the groups."""
        columns = [pd.Index(each, tupleize_cols=False).infer_objects() for each in self.labels]
        if len(columns) == 1:
            return columns[0].rename(self.names[0])
        return pd.MultiIndex.from_arrays(columns, names=self.names)

    @cached_property
    def _positions(self) -> pd.Index:
        index = pd.Index(self.keys)
        assert index.is_unique  # this builds its hash table, before any threads share it
        return index


@dataclass(frozen=True)
class GroupTally:
    """The groups among some rows. Those of blocks join."""

    keys: IntArray  # (G,)
    labels: Sequence[np.ndarray]  # (G,) for each column
    n_rows: IntArray  # (G,)
    weight: float  # of all their rows

    @classmethod
    def of(cls, columns: Sequence[Factorized], weights: FloatArray | None) -> GroupTally:
        keys = row_keys(columns)
        found, counts, examples = _distinct(keys, None)
        kept = found != MISSING_KEY
        labels = [column.labels[column.positions[examples[kept]]] for column in columns]
        weight = counts[kept].sum() if weights is None else weights[keys != MISSING_KEY].sum()
        return cls(found[kept], labels, counts[kept], float(weight))

    @classmethod
    def join(cls, parts: Sequence[GroupTally]) -> GroupTally:
        parts = [part for part in parts if len(part.keys)] or parts[:1]
        found, counts, examples = _distinct(
            np.concatenate([part.keys for part in parts]),
            np.concatenate([part.n_rows for part in parts]),
        )
        columns = zip(*(part.labels for part in parts), strict=True)
        labels = [_joined(column)[examples] for column in columns]
        return cls(found, labels, counts, sum(part.weight for part in parts))

    def ascending(self, names: Sequence[Hashable]) -> tuple[GroupLabels, IntArray]:
        """The groups in the order of their labels, and the number of rows in each."""
        ranks, columns = [], []
        for name, labels in zip(names, self.labels, strict=True):
            column = Factorized.of(labels, name)
            levels = Levels(column.labels, np.ones(len(column.labels)), 1).ascending(name)
            ranks.append(levels.find(column.keys))
            columns.append(plain_labels(levels.labels)[ranks[-1]])
        order = np.lexsort(ranks[::-1])
        return GroupLabels(tuple(names), [each[order] for each in columns]), self.n_rows[order]


def _distinct(keys: IntArray, counts: IntArray | None) -> tuple[IntArray, IntArray, IntArray]:
    """The different keys, how often each occurs, and the position of one occurrence."""
    codes, found = pd.factorize(keys)
    examples = np.empty(len(found), np.int64)
    examples[codes] = np.arange(len(keys))
    return found, np.bincount(codes, counts, len(found)).astype(np.int64), examples


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """NumPy would round large integers to join them with the floats of another block."""
    alike = len({part.dtype for part in parts}) == 1
    return np.concatenate(parts, dtype=None if alike else object)
