"""What a scan asks of each block.

A query has `map`, from a block's rows to a small result, `merge`, from several results to one,
and `size`, roughly the floats in a result.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol, TypeVar

import numpy as np

from daskgmm._encoding.encoding import Encoding
from daskgmm._types import FloatArray, Groups, Mapper, Rows

Key = TypeVar("Key")
Value = TypeVar("Value")
Position = tuple[int, int, int]  # a block's index, the piece's, and how many blocks were joined


class Scannable(Protocol):
    """What the survey needs of the engine's table."""

    encoding: Encoding
    n_blocks: int
    mapper: Mapper

    def scan(self, query: Any) -> Any: ...


class Question(Protocol):
    """A query about one class or column. Its answers add up."""

    @property
    def size(self) -> int: ...

    def __call__(self, rows: Rows) -> Any: ...


@dataclass(frozen=True)
class Selection:
    """Which part of the data one mixture describes."""

    group: Hashable = None
    column: int | None = None


@dataclass(frozen=True)
class QueryBatch:
    """Many questions in one scan. The answers are keyed by position."""

    asked: Sequence[tuple[Selection, Question]]

    @property
    def size(self) -> int:
        return sum(question.size for _, question in self.asked)

    def map(self, groups: Groups, position: Position) -> dict[int, Any]:
        return {
            index: question(groups[selection.group].column(selection.column))
            for index, (selection, question) in enumerate(self.asked)
            if selection.group in groups
        }

    def merge(self, results: Sequence[Mapping[int, Any]]) -> dict[int, Any]:
        return {index: reduce(operator.add, parts) for index, parts in collect(results).items()}


def collect(mappings: Sequence[Mapping[Key, Value]]) -> dict[Key, list[Value]]:
    collected = defaultdict(list)
    for mapping in mappings:
        for key, value in mapping.items():
            collected[key].append(value)
    return collected


@dataclass(frozen=True)
class Distinct:
    """Up to `limit` different rows. It is its own answer."""

    limit: int
    values: FloatArray

    @property
    def size(self) -> int:
        return self.limit * self.values.shape[1]

    def __call__(self, rows: Rows) -> Distinct:
        keys = np.where(np.isnan(rows.values), np.inf, rows.values)
        found = np.unique(keys, axis=0)[: self.limit]
        return Distinct(self.limit, np.where(np.isinf(found), np.nan, found))

    def __add__(self, other: Distinct) -> Distinct:
        return self(Rows(np.concatenate([self.values, other.values])))


@dataclass(frozen=True)
class SumQuery:
    """The total of `measure(label, rows)`, a few floats, over all classes and blocks."""

    measure: Callable[[Hashable, Rows], Sequence[float]]
    size: int

    def map(self, groups: Groups, position: Position) -> FloatArray:
        return self.merge([np.array(self.measure(*group)) for group in groups.items()])

    def merge(self, results: Sequence[FloatArray]) -> FloatArray:
        return sum(results, np.zeros(self.size))


def check_scored(weight: float) -> None:
    if not weight:
        raise ValueError("X has no rows to score: it is empty, all skipped, or all of weight zero.")
