"""The levels of one categorical column, and how often each occurs.

Each level has a key: a float that identifies it in every block, whatever type the column has there.
Blocks store keys in place of levels, so they stay arrays of floats.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from daskgmm._types import FloatArray, InputError, IntArray

# A model tells this many levels of a column apart, and pools the rarer ones.
MAX_LEVELS = 1000
# A scan counts more levels than that, since one that is rare in a block may be common overall.
_TALLIED_LEVELS = 20_000

# A float holds every integer below this exactly.
_EXACT = 2**53
# A level whose weight is less than this many rows counts as seen once.
_SINGLETON_ROWS = 1.5
# A level whose weight is more than this many rows is expected to occur again.
_RECURRING_ROWS = 4.5
# These rows are added to the Good-Turing estimate, so that a new level is never impossible.
_UNSEEN_ROWS = 0.01
# A column is an ID if more than this share of its rows have a level of their own.
_ID_SHARE = 0.8
# With fewer rows than this, an ordinary category could look like an ID.
_ID_ROWS = 20


@dataclass(frozen=True)
class Levels:
    """The levels of a column with their weights. The counts of blocks join in bounded memory."""

    labels: np.ndarray  # (L,): numbers or objects
    weights: FloatArray  # (L,)
    n_rows: float  # the rows in which the column is not missing
    pooled: float = 0.0  # the weight of the levels that are not listed
    pooled_lone: float = 0.0  # the part of that weight from levels that were seen once
    least_share: float = 0.0  # a detector takes a recurring level to be at least this common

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
        """The Good-Turing estimate of the probability that a new row's level is not listed."""
        weight = self._singleton_weight(self.weights) + self.pooled + _UNSEEN_ROWS * self.row_weight
        return weight / (self.weight + self.row_weight)

    @property
    def least_shares(self) -> FloatArray:
        """(L,): the lowest share of rows that a detector assumes for each level."""
        recurs = self.weights > _RECURRING_ROWS * self.row_weight
        return np.maximum(recurs * self.least_share, self.unseen_proba)

    @property
    def is_identifier(self) -> bool:
        lone = self._singleton_weight(self.weights) + self.pooled_lone
        return self.n_rows >= _ID_ROWS and lone > _ID_SHARE * self.weight

    def commonest(self, limit: int) -> Levels:
        """The `limit` commonest levels, in the same order, with all others pooled."""
        if len(self) <= limit:
            return self
        order = np.lexsort([self.keys, -self.weights])
        kept, dropped = np.sort(order[:limit]), self.weights[order[limit:]]
        pooled, lone = (
            self.pooled + dropped.sum(),
            self.pooled_lone + self._singleton_weight(dropped),
        )
        return Levels(self.labels[kept], self.weights[kept], self.n_rows, pooled, lone)

    def ascending(self, name: Hashable) -> Levels:
        """The levels sorted, so that their order does not depend on the blocks."""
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

    def exact_places(self, labels: Any) -> list[int] | None:
        """The labels' positions if all are listed as they are, which saves hashing them."""
        try:
            return [self._places[label] for label in labels.tolist()]
        except KeyError:
            return None

    def recognized_keys(self, labels: np.ndarray) -> FloatArray:
        """The keys of new labels, where another spelling of a listed level gets that level's key.

        A label that is not listed as it is may differ in the spaces around it, in case, or in the
        width of its floats. It must then match exactly one level.
        """
        keys = keys_of(labels)
        if not len(unlisted := np.flatnonzero(self.find(keys) == len(self))):
            return keys
        new = _stripped(labels[unlisted])
        keys[unlisted] = keys_of(new)
        listed = self._by_loose_spelling(new.dtype)
        for at, spelling in zip(unlisted, _loose_spellings(new, self.labels.dtype), strict=True):
            if len(matches := listed.get(spelling, [])) == 1:
                keys[at] = self.keys[matches[0]]
        return keys

    @property
    def case_variants(self) -> list[list[str]]:
        """The groups of levels that differ only by case."""
        if self.labels.dtype != object:
            return []
        groups = self._by_loose_spelling(self.labels.dtype).values()
        return [sorted(self.labels[i] for i in group) for group in groups if len(group) > 1]

    def check_kind(self, labels: np.ndarray, name: Hashable) -> None:
        """Refuse labels of another kind than the fitted ones, which would all count as unseen."""
        if len(labels) and len(self) and kind_of(labels[0]) != kind_of(self.labels[0]):
            new, fitted = (each[:1].tolist()[0] for each in (labels, self.labels))
            raise InputError(
                f"Column {name!r} holds {new!r}, but its fitted levels are such as {fitted!r}. "
                "Give it the type that it had in the fit, as with read_csv's dtype=, which is "
                '"boolean" for flags with missing values.'
            )

    @cached_property
    def _places(self) -> dict[Hashable, int]:
        return {label: place for place, label in enumerate(self.labels.tolist())}

    @cached_property
    def _index(self) -> pd.Index:
        index = pd.Index(self.keys)
        assert index.is_unique  # This builds the hash table before threads share the index.
        return index

    def _by_loose_spelling(self, other: np.dtype) -> dict[Hashable, list[int]]:
        """The levels' positions, by what is compared with labels of the `other` type."""
        if (found := self._spellings.get(other)) is None:
            found = {}
            for place, spelling in enumerate(_loose_spellings(self.labels, other)):
                found.setdefault(spelling, []).append(place)
            self._spellings[other] = found
        return found

    @cached_property
    def _spellings(self) -> dict[np.dtype, dict[Hashable, list[int]]]:
        return {}

    def _singleton_weight(self, weights: FloatArray) -> float:
        return float(weights[weights < _SINGLETON_ROWS * self.row_weight].sum())


@dataclass(frozen=True)
class Factorized:
    """One block's column, as positions among its labels. A missing value has the position -1."""

    positions: IntArray
    labels: np.ndarray
    label_keys: FloatArray | None = None  # if they are already known

    @classmethod
    def of(cls, column: Any, name: Hashable, fitted: Levels | None = None) -> Factorized:
        """Labels lose the spaces around them, and take the spelling of the `fitted` levels."""
        cells = _cells(column)
        if fitted is not None and isinstance(cells, pd.Categorical):  # Its codes spare a search.
            few = len(cells.categories) <= len(fitted)
            if few and (listed := fitted.exact_places(cells.categories.to_numpy(object))):
                return cls(cells.codes.astype(np.int64), fitted.labels[listed], fitted.keys[listed])
        try:
            positions, found = pd.factorize(cells)
        except (TypeError, NotImplementedError) as error:
            raise InputError(
                f"Column {name!r} cannot be a category: {error}. Leave it out with `columns=`."
            ) from None
        if fitted is not None and (listed := fitted.exact_places(found)) is not None:
            return cls(positions, fitted.labels[listed], fitted.keys[listed])
        labels = plain_labels(found)
        if (absent := pd.isna(labels)).any():  # Arrow tells NaN from null, and we do not.
            positions = np.append(np.where(absent, -1, np.cumsum(~absent) - 1), -1)[positions]
            labels = labels[~absent]
        spelt = _stripped(labels) if fitted is None else _respelt(labels, fitted)
        if spelt is labels:
            return cls(positions, labels)
        _, firsts, places = np.unique(keys_of(spelt), return_index=True, return_inverse=True)
        return cls(np.append(places, -1)[positions], spelt[firsts])

    @property
    def keys(self) -> FloatArray:
        """(n,): each row's key, or NaN where the value is missing."""
        keys = keys_of(self.labels) if self.label_keys is None else self.label_keys
        return np.append(keys, np.nan)[self.positions]

    def tally(self, weights: FloatArray | None) -> Levels:
        """The weight of each level. A row of weight 0 does not count."""
        sums = np.bincount(self.positions + 1, weights, len(self.labels) + 1)[1:].astype(float)
        present = self.positions >= 0 if weights is None else (self.positions >= 0) & (weights > 0)
        found = Levels(self.labels[sums > 0], sums[sums > 0], int(present.sum()))
        return found.commonest(_TALLIED_LEVELS)


def _cells(column: Any) -> Any:
    """A column's own array. From a series, pandas would build an index, and widen float16."""
    if not isinstance(column, pd.Series):
        return column
    is_number = isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"
    return column.to_numpy() if is_number else column.array


def _stripped(labels: np.ndarray) -> np.ndarray:
    """The labels without spaces around their text. It is the same array if none has any."""
    if labels.dtype != object or not any(isinstance(x, str) and x != x.strip() for x in labels):
        return labels
    return np.fromiter((x.strip() if isinstance(x, str) else x for x in labels), object)


def _respelt(labels: np.ndarray, fitted: Levels) -> np.ndarray:
    """The labels as the fitted levels spell them. It is the same array if none changes."""
    keys = fitted.recognized_keys(labels)
    if (keys == keys_of(labels)).all():
        return labels
    places = fitted.find(keys)
    spelt = _stripped(labels).astype(np.result_type(labels, fitted.labels))
    listed = places < len(fitted)
    spelt[listed] = fitted.labels[places[listed]]
    return spelt


def _loose_spellings(labels: np.ndarray, other: np.dtype) -> list[Hashable]:
    """What is compared of labels that do not match exactly those of the `other` type."""
    if labels.dtype.kind != "f":
        return [x.strip().casefold() if isinstance(x, str) else x for x in labels.tolist()]
    width = np.float16 if np.float16 in (labels.dtype, other) else np.float32
    with np.errstate(over="ignore"):
        rounded = labels.astype(width)
    # Whole numbers are codes, which rounding would confuse.
    return np.where(labels == labels.round(), labels, rounded).tolist()


def kind_of(label: Any) -> tuple[bool, ...]:
    """Labels of different kinds are never equal: numbers, text, dates, naive and zoned times."""
    has_zone = getattr(label, "tzinfo", None) is not None
    return *(isinstance(label, kind) for kind in (str, date, datetime)), has_zone


def plain_labels(found: Any) -> np.ndarray:
    """Distinct values as an array of NumPy numbers if they are numbers, or else of objects."""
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
        keys[others] = _hashes(np.array(list(map(_as_text, labels[others])), object))
    return keys + 0.0  # This turns -0.0 into 0.0.


def _as_text(label: Any) -> str:
    """An instant has the same text in every time zone."""
    return str(label.astimezone(UTC) if isinstance(label, datetime) and label.tzinfo else label)


def _hashes(texts: np.ndarray) -> FloatArray:
    """Hashes of 52 bits, placed above every number that is its own key."""
    return (pd.util.hash_array(texts, categorize=False) >> 12) * 2.0 + _EXACT
