"""Reads the columns that say which group a row belongs to. This runs in tasks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskgmm._encoding.keys import GroupTally, recognized_keys, row_keys
from daskgmm._encoding.levels import Factorized, Levels
from daskgmm._engine.input.blocks import Block, Decoder, Digest, aligned, checked_weights
from daskgmm._engine.input.schema import Schema
from daskgmm._types import BoolArray, IntArray, Rows


@dataclass(frozen=True, kw_only=True)
class KeyedRows(Rows):
    """A model's rows, with the key of each one's group."""

    keys: IntArray  # (n,)

    def __getitem__(self, rows: Any) -> KeyedRows:
        own = super().__getitem__(rows)
        return KeyedRows(own.values, own.weights, own.has_missing, keys=self.keys[rows])

    @classmethod
    def empty(cls, width: int) -> KeyedRows:
        return cls(np.empty((0, width)), keys=np.empty(0, np.int64))

    @classmethod
    def join(cls, parts: Sequence[KeyedRows]) -> KeyedRows:
        return cls(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.explicit_weights() for part in parts]),
            any(part.has_missing for part in parts),
            keys=np.concatenate([part.keys for part in parts]),
        )


@dataclass(frozen=True, kw_only=True)
class KeyedDecoder(Decoder):
    """Gives `KeyedRows`. Its own schema has all that is read: the features and the keys."""

    features_decoder: Decoder
    by: Schema
    fitted: Sequence[Levels] = ()  # of each column of `by`, unless these are the rows of the fit
    # What a scan gets in the place of a block's rows. It may hold a large model.
    reduce: Callable[[KeyedRows], Rows] | None = None

    @classmethod
    def of(cls, decoder: Decoder, by: Schema, fitted: Sequence[Levels] = ()) -> KeyedDecoder:
        positions = tuple(sorted({*decoder.schema.positions, *by.positions}))
        read = Schema(by.columns, positions, by.named)
        own: dict[str, Any] = {"features_decoder": decoder, "by": by, "fitted": fitted}
        return cls(read, decoder.missing, encoder=decoder.encoder, **own)

    @property
    def large(self) -> bool:
        return bool(self.fitted)

    def rows(self, block: Any) -> tuple[KeyedRows, BoolArray | None]:
        rows, kept = self.features_decoder.rows(block)
        columns = _key_columns(self.by, block)
        if self.fitted:
            keys = recognized_keys(columns, self.fitted, self.by.labels())
        else:
            keys = row_keys(columns)
        keys = keys if kept is None else keys[kept]
        return KeyedRows(rows.values, None, rows.has_missing, keys=keys), kept

    def __call__(self, block: Any, weights: Any = None, labels: Any = None) -> Block:
        block, weights = _with_weight(block, weights)
        rows, kept = self.rows(block)
        if weights is not None:
            rows = replace(rows, weights=weights if kept is None else weights[kept])
        if not len(rows):
            return Block({}, Digest({}))
        return Block({None: self.reduce(rows) if self.reduce else rows}, Digest({}))


@dataclass(frozen=True, kw_only=True)
class TalliedRows(Rows):
    """All that a count of the groups keeps of a block. It has no values, so it is never cut."""

    tally: GroupTally


class TallyDecoder(Decoder):
    """Reads only the keys, which are its schema's features."""

    def __call__(self, block: Any, weights: Any = None, labels: Any = None) -> Block:
        block, weights = _with_weight(block, weights)
        tally = GroupTally.of(_key_columns(self.schema, block), weights)
        return Block({None: TalliedRows(np.empty((0, 0)), tally=tally)}, Digest({}))


def _key_columns(by: Schema, block: Any) -> list[Factorized]:
    return [Factorized.of(by.column(block, i), name) for i, name in enumerate(by.labels())]


def _with_weight(block: Any, weights: Any) -> tuple[Any, Any]:
    """The rows whose weight is above 0, and those weights."""
    if weights is None:
        return block, None
    weights = checked_weights(aligned(block, weights, "sample_weight"))
    return (block, weights) if weights.all() else (block[weights > 0], weights[weights > 0])
