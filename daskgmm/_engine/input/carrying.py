"""Lets a scan see any columns of X, as they are, beside the model's rows."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from daskgmm._engine.input.blocks import Block, Column, Decoder, Digest, aligned, checked_weights
from daskgmm._engine.input.kinds import is_grid
from daskgmm._engine.input.schema import Schema
from daskgmm._types import Data, RowsWithColumns


@dataclass(frozen=True, kw_only=True)
class Carrier(Decoder):
    """Decodes the features, and keeps other columns beside them. Its schema lists both."""

    model: Decoder
    carried: Schema

    @classmethod
    def of(cls, model: Decoder, carried: Schema) -> Carrier:
        positions = tuple(sorted({*model.schema.positions, *carried.positions}))
        read = replace(carried, positions=positions)
        return cls(read, model.missing, model=model, carried=carried)

    def __call__(self, block: Any, weights: Any = None, labels: Any = None) -> Block:
        if weights is not None:
            weights = checked_weights(aligned(block, weights, "sample_weight"))
            block, weights = block[weights > 0], weights[weights > 0]
        rows, kept = self.model.rows(block)
        places = range(len(self.carried.positions))
        columns = [self.carried.column(block, i) for i in places]
        columns = [c if isinstance(c, pd.Series) else pd.Series(c, copy=False) for c in columns]
        if kept is not None:
            columns = [column.iloc[kept] for column in columns]
            weights = None if weights is None else weights[kept]
        found = RowsWithColumns(rows.values, weights, rows.has_missing, columns)
        return Block({None: found} if len(found) else {}, Digest({}))


def chosen_columns(X: Data, chosen: Any, features: Schema, weights: Data) -> Schema:
    """The `chosen` columns, or else all but the weights and variables on other dimensions."""
    if chosen is not None:
        return Schema.of(X, chosen)
    others: list[Hashable] = [weights.name] if isinstance(weights, Column) else []
    if is_grid(X) and X.is_dataset:
        dims = {dim for name in features.features for dim in X[name].dims}
        others += [name for name in X.columns if not dims.issuperset(X[name].dims)]
    return Schema.of(X, None, others)
