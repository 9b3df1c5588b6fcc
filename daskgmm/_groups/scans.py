"""What a fit asks of all blocks: which groups there are, some of their rows, and their sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from daskgmm._encoding.encoding import Encoding
from daskgmm._encoding.keys import MISSING_KEY, GroupTally
from daskgmm._engine.input.keyed import KeyedRows
from daskgmm._groups.e_step import EStep
from daskgmm._groups.mixtures import GroupStatistics, Mixtures
from daskgmm._groups.rows import GroupedRows
from daskgmm._types import NO_CLASS, FloatArray, InputError, IntArray

# The floats that a scan should expect a result with rows or groups to take.
_LARGE_RESULT = 2**18


@dataclass(frozen=True)
class CountGroups:
    """A scan that ends as soon as it has seen more groups than the memory holds."""

    most: int
    size: int = _LARGE_RESULT

    def map(self, blocks: Any, position: tuple[int, int, int]) -> GroupTally:
        return self._checked(blocks[NO_CLASS].tally)

    def merge(self, results: Sequence[GroupTally]) -> GroupTally:
        return self._checked(GroupTally.join(results))

    def _checked(self, tally: GroupTally) -> GroupTally:
        check_count(len(tally.keys), self.most, InputError)
        return tally


def check_count(n_groups: int, most: int, error: type[Exception] = ValueError) -> None:
    if n_groups > most:
        raise error(
            f"There are too many groups for the memory: `by` makes at least {n_groups:,}, and the "
            f"free memory holds the models of {most:,}. Group by coarser keys, or use fewer "
            'components, fewer features or covariance_type="diag".'
        )


@dataclass(frozen=True)
class Thinning:
    """Keeps each row of the listed groups with that group's probability."""

    keys: IntArray
    rates: FloatArray
    keeps_others: bool
    seed: int

    def __call__(self, rows: KeyedRows, *place: int) -> KeyedRows:
        """The place, such as a block's index, gives these rows their own random numbers."""
        kept = rows.keys != MISSING_KEY
        if len(self.keys):
            rates = np.append(self.rates, self.keeps_others)[_positions(self.keys, rows.keys)]
            kept &= np.random.default_rng([self.seed, *place]).random(len(rows)) < rates
        return rows if kept.all() else rows[kept]


@dataclass(frozen=True)
class Gather:
    """A scan that brings rows to the driver."""

    thinning: Thinning
    size: int = _LARGE_RESULT

    def map(self, blocks: Any, position: tuple[int, int, int]) -> list[KeyedRows]:
        return [self.thinning(rows, *position[:2]) for rows in blocks.values()]

    def merge(self, results: Sequence[list[KeyedRows]]) -> list[KeyedRows]:
        return [rows for result in results for rows in result]


@dataclass(frozen=True)
class SumStatistics:
    """The E-step of some groups, over all their rows."""

    keys: IntArray
    mixtures: Mixtures
    e_step: EStep
    encoding: Encoding
    row_weight: float

    @property
    def size(self) -> int:
        return self.mixtures.covariances.size + self.mixtures.proba.size

    def map(self, blocks: Any, position: tuple[int, int, int]) -> GroupStatistics:
        if not blocks:
            return GroupStatistics.zeros(self.mixtures)
        rows = rows_of(blocks[NO_CLASS], self.keys, self.encoding, self.row_weight)
        return self.e_step.statistics(rows, self.mixtures)

    def merge(self, results: Sequence[GroupStatistics]) -> GroupStatistics:
        return GroupStatistics.total(results)


def rows_of(rows: KeyedRows, keys: IntArray, encoding: Encoding, row_weight: float) -> GroupedRows:
    """The rows that have these keys, with weights that count as rows."""
    groups = _positions(keys, rows.keys)
    if not (listed := groups >= 0).all():
        rows, groups = rows[listed], groups[listed]
    if row_weight != 1:
        rows = replace(rows, weights=rows.explicit_weights() / row_weight)
    return GroupedRows.of(rows, groups, len(keys), encoding)


def _positions(listed: IntArray, keys: IntArray) -> IntArray:
    """Where each key is listed, or -1."""
    return pd.Index(listed).get_indexer(keys)
