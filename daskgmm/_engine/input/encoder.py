"""Reads a block's categories, and encodes its rows for a model. This runs in tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from daskgmm._encoding.encoding import Encoding, check_not_negative
from daskgmm._encoding.levels import Factorized, Levels
from daskgmm._engine.input.schema import Schema
from daskgmm._types import FloatArray, Rows


@dataclass(frozen=True)
class Encoder:
    """Until the first scan has found the encoding, each level is represented by its key."""

    categorical: Sequence[int] = ()  # indices among the features
    encoding: Encoding | None = None
    absent: int | None = None  # a feature that is not read, and counts as missing
    takes_negatives: bool = False  # whether a log-scaled column may hold negative values
    text: Sequence[int] = ()  # the features that are categorical only because they hold text
    fitted: Mapping[int, Levels] = field(default_factory=dict)  # whose spelling new rows adopt

    @classmethod
    def of(cls, encoding: Encoding, **options: Any) -> Encoder:
        return cls(tuple(encoding.categories), encoding, fitted=encoding.categories, **options)

    def numeric_part(self, schema: Schema) -> Schema:
        return schema.only(self._numeric_places(schema)) if self.categorical else schema

    def read(
        self, schema: Schema, block: Any, compact: bool = False
    ) -> tuple[FloatArray, dict[int, Factorized]]:
        """The values of the features, and each categorical column by its feature's index."""
        places = self.categorical_places()
        if not places:
            return schema.values(block, compact), {}
        values, columns = np.empty((len(block), len(schema.positions)), order="F"), {}
        if numeric := self._numeric_places(schema):
            values[:, numeric] = schema.only(numeric).values(block)
        for feature, place in places.items():
            name = schema.features[place]
            columns[feature] = Factorized.of(
                schema.column(block, place), name, self.fitted.get(feature)
            )
            values[:, place] = columns[feature].keys
            if self.encoding:
                self.encoding.categories[feature].check_kind(columns[feature].labels, name)
        return values, columns

    def encode(self, rows: Rows) -> Rows:
        if self.absent is not None:
            values = np.insert(rows.values, self.absent, np.nan, axis=1)
            rows = replace(rows, values=values, has_missing=True)
        if self.encoding is None:
            return rows
        for feature in () if self.takes_negatives else self.encoding.log_scaled:
            check_not_negative(self.encoding.names[feature], rows.values[:, feature])
        return self.encoding.encode(rows)

    def categorical_places(self) -> dict[int, int]:
        """For each categorical feature that is read, its position among the features read."""
        if self.absent is None:
            return {i: i for i in self.categorical}
        return {i: i if i < self.absent else i - 1 for i in self.categorical if i != self.absent}

    def _numeric_places(self, schema: Schema) -> list[int]:
        return sorted(set(range(len(schema.positions))) - set(self.categorical_places().values()))
