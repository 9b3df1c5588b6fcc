"""The levels of one categorical column, and how often each occurs.

A level's key is a float that stands for it in any block, whatever the column's type there.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from daskgmm._types import FloatArray, InputError, IntArray

MAX_LEVELS = 1000  # that a model tells apart; rarer ones are pooled
_TALLIED_LEVELS = 20_000  # kept on the way, so that a level may be rare in some blocks

_EXACT = 2**53  # floats hold all integers below it
_LONE = 1.5  # rows: a level with fewer was seen once
_RECURRING = 4.5  # and one with more will be seen again
# Rows of a new level, beside those of the levels seen once. Good and Turing's estimate has none.
_UNSEEN_ROWS = 0.01
_ID_SHARE, _ID_ROWS = 0.8, 20  # an ID has this share of lone rows, among at least so many


@dataclass(frozen=True)
class Levels:
    """A tally. Those of blocks join, in bounded memory."""

    labels: np.ndarray  # (L,): numbers, or objects
    weights: FloatArray  # (L,)
    n_rows: float  # that have any level
    pooled: float = 0.0  # the weight of the levels that are not listed
    pooled_lone: float = 0.0  # of those among them that were seen once
    least_share: float = 0.0  # that a detector takes a recurring level to have

    @classmethod
    def join(cls, parts: Sequence[Levels]) -> Levels:
        parts = [part for part in parts if part.n_rows] or parts[:1]
        keys = np.concatenate([part.keys for part in parts])
        _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
        joined = cls(
            np.concatenate([part.labels for part in parts])[firsts],
            np.bincount(places, np.concatenate([part.weights for part in parts])).astype(float),
            sum(part.n_rows for part in parts),
            sum(part.pooled for part in parts),
            sum(part.pooled_lone for part in parts),
        )
        return joined.commonest(_TALLIED_LEVELS)

    def __len__(self) -> int:
        return len(self.labels)

    def __mul__(self, factor: float) -> Levels:
        totals = (each * factor for each in (self.n_rows, self.pooled, self.pooled_lone))
        return Levels(self.labels, self.weights * factor, *totals)

    @cached_property
    def keys(self) -> FloatArray:
        return keys_of(self.labels)

    @property
    def weight(self) -> float:
        return float(self.weights.sum() + self.pooled)

    @property
    def row_weight(self) -> float:
        """The weight that counts as one row: 1, unless the weights are shares."""
        return min(self.weight / self.n_rows, 1.0) if self.n_rows else 1.0

    @property
    def unseen_proba(self) -> float:
        """That a new row's level is not listed: about the share of lone and of pooled rows."""
        weight = self._lone(self.weights) + self.pooled + _UNSEEN_ROWS * self.row_weight
        return weight / (self.weight + self.row_weight)

    @property
    def least_shares(self) -> FloatArray:
        """(L,): however rare a level is, it makes a row no odder than this share would."""
        recurs = self.weights > _RECURRING * self.row_weight
        return np.maximum(recurs * self.least_share, self.unseen_proba)

    @property
    def is_identifier(self) -> bool:
        lone = self._lone(self.weights) + self.pooled_lone
        return self.n_rows >= _ID_ROWS and lone > _ID_SHARE * self.weight

    def commonest(self, limit: int) -> Levels:
        """With at most so many levels, in the same order. The rest is pooled."""
        if len(self) <= limit:
            return self
        order = np.lexsort([self.keys, -self.weights])
        kept, dropped = np.sort(order[:limit]), self.weights[order[limit:]]
        pooled, lone = self.pooled + dropped.sum(), self.pooled_lone + self._lone(dropped)
        return Levels(self.labels[kept], self.weights[kept], self.n_rows, pooled, lone)

    def ascending(self, name: Hashable) -> Levels:
        """In an order that depends on neither the blocks nor the column's type."""
        try:
            order = np.argsort(self.labels, kind="stable")
        except TypeError:
            kinds = {type(label).__name__: label for label in self.labels}
            raise InputError(
                f"Column {name!r} mixes levels of several types, such as {list(kinds.values())}. "
                "Convert it to one, as with astype(str), or give read_csv its dtype."
            ) from None
        return replace(self, labels=plain_labels(self.labels[order]), weights=self.weights[order])

    def find(self, keys: FloatArray) -> IntArray:
        """Each key's position, and the position after the last for one that is not listed."""
        places = self._index.get_indexer(keys)
        places[places < 0] = len(self)
        return places

    def check_kind(self, labels: np.ndarray, name: Hashable) -> None:
        """Labels of another kind would pass for unseen levels."""
        if len(labels) and kind_of(labels[0]) != kind_of(self.labels[0]):
            new, fitted = (each[:1].tolist()[0] for each in (labels, self.labels))
            raise InputError(
                f"Column {name!r} holds {new!r}, but its fitted levels are such as {fitted!r}. "
                "Give it the type that it had in the fit, as with read_csv's dtype=, which is "
                '"boolean" for flags with holes.'
            )

    @cached_property
    def _index(self) -> pd.Index:
        index = pd.Index(self.keys)
        assert index.is_unique  # this builds its hash table, before any threads share it
        return index

    def _lone(self, weights: FloatArray) -> float:
        return float(weights[weights < _LONE * self.row_weight].sum())


@dataclass(frozen=True)
class Factorized:
    """One block's column, as positions among its labels. A hole has -1."""

    positions: IntArray
    labels: np.ndarray

    @classmethod
    def of(cls, column: Any, name: Hashable) -> Factorized:
        try:
            positions, found = pd.factorize(column)
        except TypeError as error:
            raise InputError(f"Column {name!r} cannot be a category: {error}.") from None
        labels = plain_labels(found)
        if (absent := pd.isna(labels)).any():  # Arrow tells NaN from null
            positions = np.append(np.where(absent, -1, np.cumsum(~absent) - 1), -1)[positions]
        return cls(positions, labels[~absent])

    @property
    def keys(self) -> FloatArray:
        """(n,), with NaN for a hole."""
        return np.append(keys_of(self.labels), np.nan)[self.positions]

    def tally(self, weights: FloatArray | None) -> Levels:
        """A row of weight 0 does not count."""
        sums = np.bincount(self.positions + 1, weights, len(self.labels) + 1)[1:].astype(float)
        present = self.positions >= 0 if weights is None else (self.positions >= 0) & (weights > 0)
        found = Levels(self.labels[sums > 0], sums[sums > 0], int(present.sum()))
        return found.commonest(_TALLIED_LEVELS)


def kind_of(label: Any) -> tuple[bool, ...]:
    """Text never equals a number, a date a time, or a time without a zone one that has it."""
    has_zone = getattr(label, "tzinfo", None) is not None
    return *(isinstance(label, kind) for kind in (str, date, datetime)), has_zone


def plain_labels(found: Any) -> np.ndarray:
    """As NumPy's numbers if they are numbers, and else as Python's objects."""
    if isinstance(found.dtype, np.dtype) and found.dtype.kind in "biuf":
        return np.asarray(found)
    objects = pd.Index(found, tupleize_cols=False).astype(object)
    inferred = objects.infer_objects()
    return np.asarray(inferred if inferred.dtype.kind in "biuf" else objects)


def keys_of(labels: np.ndarray) -> FloatArray:
    """A number is its own key, so 1, 1.0 and True are one level. Other labels are hashed."""
    if labels.dtype != object:
        keys = labels.astype(float)
    elif pd.api.types.infer_dtype(labels) == "string":
        return _hashes(labels)
    else:
        keys = np.array([float(x) if isinstance(x, Number | np.bool_) else np.inf for x in labels])  # type: ignore[arg-type]
    if (others := ~(abs(keys) < _EXACT)).any():
        keys[others] = _hashes(np.array(list(map(str, labels[others])), object))
    return keys + 0.0  # no -0.0


def _hashes(texts: np.ndarray) -> FloatArray:
    """Of 52 bits, and beyond every number that is its own key."""
    return (pd.util.hash_array(texts, categorize=False) >> 12) * 2.0 + _EXACT
