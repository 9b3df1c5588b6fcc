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

from daskgmm._model.density import Density
from daskgmm._model.moments import Totals
from daskgmm._types import FloatArray, Groups, Rows

Key = TypeVar("Key")
Value = TypeVar("Value")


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
class Questions:
    """Many questions in one scan. The answers are keyed by position."""

    asked: Sequence[tuple[Selection, Question]]

    @property
    def size(self) -> int:
        return sum(question.size for _, question in self.asked)

    def map(self, groups: Groups, position: tuple[int, int]) -> dict[int, Any]:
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
class Worst:
    """At most `limit` rows, those with the lowest scores."""

    limit: int
    scores: FloatArray
    values: FloatArray
    weights: FloatArray

    def cut(self) -> Worst:
        if len(self.scores) <= self.limit:
            return self
        kept = np.argsort(self.scores, kind="stable")[: self.limit]
        return Worst(self.limit, self.scores[kept], self.values[kept], self.weights[kept])

    def __add__(self, other: Worst) -> Worst:
        parts = [(each.scores, each.values, each.weights) for each in (self, other)]
        return Worst(self.limit, *map(np.concatenate, zip(*parts, strict=True))).cut()


@dataclass(frozen=True)
class Findings:
    totals: Totals
    worst: Worst | None

    def __add__(self, other: Findings) -> Findings:
        worst = self.worst + other.worst if self.worst and other.worst else None
        return Findings(self.totals + other.totals, worst)


@dataclass(frozen=True)
class EStep:
    """One E-step, and up to `n_worst` of the rows that score below `cutoff`."""

    density: Density
    n_worst: int = 0
    cutoff: float = -np.inf

    @property
    def size(self) -> int:
        k, d = self.density.means.shape
        return self.density.structure.n_values(k, d) + self.n_worst * d

    def __call__(self, rows: Rows) -> Findings:
        totals, scores = self.density.e_step(rows, scores=self.n_worst > 0)
        if not self.n_worst:
            return Findings(totals, None)
        low = np.flatnonzero(scores < self.cutoff)
        found = rows[low]
        worst = Worst(self.n_worst, scores[low], found.values, found.explicit_weights())
        return Findings(totals, worst.cut())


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
class Sums:
    """The total of `measure(label, rows)`, a few floats, over all classes and blocks."""

    measure: Callable[[Hashable, Rows], Sequence[float]]
    size: int

    def map(self, groups: Groups, position: tuple[int, int]) -> FloatArray:
        return self.merge([np.array(self.measure(*group)) for group in groups.items()])

    def merge(self, results: Sequence[FloatArray]) -> FloatArray:
        return sum(results, np.zeros(self.size))
