"""Reads a block's categories, and encodes its rows for a model. This runs in tasks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskgmm._encoding.encoding import Encoding, check_amounts
from daskgmm._encoding.levels import Factorized
from daskgmm._engine.input.schema import Schema
from daskgmm._types import FloatArray, Rows


@dataclass(frozen=True)
class Encoder:
    """Until the survey has found the encoding, a category stays its level's key."""

    categorical: Sequence[int] = ()  # among the features
    encoding: Encoding | None = None
    absent: int | None = None  # a feature that is not read, and so is a hole
    takes_negatives: bool = False  # among amounts

    @classmethod
    def of(cls, encoding: Encoding, **options: Any) -> Encoder:
        return cls(tuple(encoding.categories), encoding, **options)

    def numeric_part(self, schema: Schema) -> Schema:
        return schema.only(self._numeric_places(schema)) if self.categorical else schema

    def read(
        self, schema: Schema, block: Any, compact: bool = False
    ) -> tuple[FloatArray, dict[int, Factorized]]:
        """The features' values, and by feature each categorical column."""
        places = self._places()
        if not places:
            return schema.values(block, compact), {}
        values, columns = np.empty((len(block), len(schema.positions)), order="F"), {}
        if numeric := self._numeric_places(schema):
            values[:, numeric] = schema.only(numeric).values(block)
        for feature, place in places.items():
            name = schema.features[place]
            columns[feature] = Factorized.of(schema.column(block, place), name)
            values[:, place] = columns[feature].keys
            if self.encoding:
                self.encoding.categories[feature].check_kind(columns[feature].labels, name)
        return values, columns

    def encode(self, rows: Rows) -> Rows:
        if self.absent is not None:
            values = np.insert(rows.values, self.absent, np.nan, axis=1)
            rows = replace(rows, values=values, has_holes=True)
        if self.encoding is None:
            return rows
        for feature in () if self.takes_negatives else self.encoding.amounts:
            check_amounts(self.encoding.names[feature], rows.values[:, feature])
        return self.encoding.encode(rows)

    def _places(self) -> dict[int, int]:
        """For each categorical feature that is read, its place among those."""
        if self.absent is None:
            return {i: i for i in self.categorical}
        return {i: i if i < self.absent else i - 1 for i in self.categorical if i != self.absent}

    def _numeric_places(self, schema: Schema) -> list[int]:
        return sorted(set(range(len(schema.positions))) - set(self._places().values()))
