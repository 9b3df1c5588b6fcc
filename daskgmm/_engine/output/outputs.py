"""Row-by-row results in the container that the input asks for, lazy where the input is."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from daskgmm._engine.errors import plain_errors
from daskgmm._engine.input import foreign
from daskgmm._engine.input.blocks import Decoder
from daskgmm._engine.input.kinds import is_foreign, is_frame, is_grid, is_lazy, is_lazy_frame
from daskgmm._engine.input.schema import Schema, as_floats
from daskgmm._engine.input.source import slices, take
from daskgmm._engine.output.lazy import map_column, map_table
from daskgmm._engine.threads import own_threads
from daskgmm._types import FLOAT, BoolArray, Data, InputError, Mapper, Rows

# A piece has at most this many values, so that it stays in the processor's cache.
_LARGEST_PIECE = 2**20
_NULLABLE = {"f": "Float64", "i": "Int64", "u": "UInt64", "b": "boolean"}
_MASKED = {"f": pd.arrays.FloatingArray, "i": pd.arrays.IntegerArray, "b": pd.arrays.BooleanArray}


@dataclass(frozen=True)
class Classes:
    """The type of a column of class labels, which `compute` gives as positions."""

    values: np.ndarray
    dtype: Any  # in a frame


@dataclass(frozen=True)
class Output:
    """Named result columns, and the function that computes them."""

    columns: Mapping[Any, Any]  # name -> dtype or Classes
    compute: Callable[[Rows], Sequence[np.ndarray]]  # 1-D and 2-D arrays: the columns in order
    width: int = 1  # the floats for each row in `compute`'s temporary arrays
    # For `transform`: the results that take the place of the user's column at each position.
    replaces: Mapping[int, Sequence[Hashable]] = field(default_factory=dict)


def predict(X: Data, decoder: Decoder, output: Output, skipped: float | None = np.nan) -> Data:
    """One column: a Series for a Dask frame, a DataArray for a grid, else a 1-D array.

    In an array, a row that was skipped for its missing values gets the value `skipped`.
    """
    ((name, kind),) = output.columns.items()
    if is_lazy_frame(X) or is_grid(X):
        return _map_frame(X, _Apply(decoder, output))[name]
    dtype = kind.values.dtype if isinstance(kind, Classes) else kind
    return _map_array(X, _Apply(decoder, output, skipped), "vector", dtype)


def predict_matrix(X: Data, decoder: Decoder, output: Output) -> Data:
    """Columns of floats: a frame for a Dask frame, a DataArray for a grid, else a 2-D array."""
    apply = _Apply(decoder, output)
    if is_grid(X):
        from daskgmm._engine.input.cells import Cells

        cells = Cells(X, decoder.schema.features)
        own = apply.array if cells.is_lazy else partial(_map_array, apply=apply)
        function = partial(own, method="matrix")
        return cells.map_matrix(function, list(output.columns), FLOAT)
    return _map_frame(X, apply) if is_lazy_frame(X) else _map_array(X, apply, "matrix")


def transform(X: Data, decoder: Decoder, output: Output, append: bool) -> Data:
    """The results as a table of X's kind: alone, after X's columns, or in the features' places."""
    own, layout = decoder.schema.columns, _layout(decoder.schema, output, append)
    if not (is_frame(X) or is_grid(X)):
        return _map_array(X, _Apply(decoder, output, layout=layout), "matrix")
    stay = [own[each.position] for each in layout or () if isinstance(each, _Own)]
    if clashes := [name for name in stay if name in output.columns]:
        cure = "Rename them" if output.replaces else "Set `prefix` to give the results other names"
        raise ValueError(f"X already has the column(s) {clashes}. {cure}.")
    if is_foreign(X):
        results = _map_frame(X, _Apply(decoder, output))
        return foreign.with_results(X, results, column_names(decoder.schema, output, append))
    if is_grid(X):
        from daskgmm._engine.input.cells import as_dataset

        results = _map_frame(X, _Apply(decoder, output))
        columns = [
            X[own[each.position]] if isinstance(each, _Own) else results[each]
            for each in layout or output.columns
        ]
        return as_dataset(X, column_names(decoder.schema, output, append), columns)
    return _map_frame(X, _Apply(decoder, output, layout=layout))


def column_names(schema: Schema, output: Output, append: bool) -> list[Hashable]:
    layout = _layout(schema, output, append) or list(output.columns)
    return [schema.label(each.position) if isinstance(each, _Own) else each for each in layout]


def _layout(schema: Schema, output: Output, append: bool) -> list[Hashable] | None:
    """The user's columns and the results in their order, or None for the results alone."""
    own = [_Own(position) for position in range(len(schema.columns))]
    if not output.replaces:
        return [*own, *output.columns] if append else None
    layout: list[Hashable] = []
    for column in own:
        if append or column.position not in output.replaces:
            layout.append(column)
        layout += output.replaces.get(column.position, ())
    return layout


@dataclass(frozen=True)
class _Own:
    """One of the user's columns."""

    position: int


@dataclass(frozen=True)
class _Apply:
    """Computes an output for one block."""

    decoder: Decoder
    output: Output
    skipped: float | None = np.nan
    layout: list[Hashable] | None = None

    @property
    def n_columns(self) -> int:
        return len(self.output.columns if self.layout is None else self.layout)

    def slices(self, block: Any, mapper: Mapper) -> list[slice]:
        results = max(self.output.width, len(self.output.columns))
        width = len(self.decoder.schema.positions) + results
        return slices(block, width, _LARGEST_PIECE, shared=mapper is not map)

    def array(
        self, block: Any, method: str, dtype: Any = FLOAT, mapper: Mapper = map
    ) -> np.ndarray:
        """The "vector" or the "matrix", into which each piece of the block writes its rows."""
        function = self._matrix if method == "matrix" else self._vector
        if len(cuts := self.slices(block, mapper)) == 1:
            return function(block)
        out = np.empty((len(block), self.n_columns) if method == "matrix" else len(block), dtype)

        def write(cut: slice, piece: Any) -> None:
            out[cut] = function(piece)

        list(mapper(write, cuts, [take(block, cut) for cut in cuts]))
        return out

    def _vector(self, block: Any) -> np.ndarray:
        (values,), kept = self._compute(block)
        (kind,) = self.output.columns.values()
        if kept is not None and self.skipped is None:
            raise InputError(
                "A row with missing values has no class to put in an array. Use `transform`, which "
                'marks such rows, or missing="marginalize", which classifies them.'
            )
        return _spread(
            kind.values[values] if isinstance(kind, Classes) else values, kept, self.skipped
        )

    def _matrix(self, block: Any) -> np.ndarray:
        parts, kept = self._compute(block)
        alone = len(parts) == 1 and parts[0].ndim == 2
        results = _spread(np.asarray(parts[0] if alone else np.column_stack(parts), float), kept)
        if self.layout is None or self.layout == list(self.output.columns):
            return results
        return np.hstack([as_floats(block, range(block.shape[1])), results])[:, self._order(block)]

    def frame(self, block: pd.DataFrame, mapper: Mapper = map) -> pd.DataFrame:
        arrays, kept = self._columns(block, mapper)
        nullable = self.decoder.missing == "skip"
        columns = {
            name: _frame_column(values, kind, kept, nullable)
            for (name, kind), values in zip(self.output.columns.items(), arrays, strict=True)
        }
        results = pd.DataFrame(columns, copy=False)
        if self.layout is not None:  # We join by position, since the index may repeat.
            results = pd.concat([block.reset_index(drop=True), results], axis=1)
            if (order := self._order(block)) != list(range(results.shape[1])):
                results = results.iloc[:, order]  # this copies
        results.index = block.index
        return results

    def _compute(self, block: Any) -> tuple[Sequence[np.ndarray], BoolArray | None]:
        rows, kept = self.decoder.rows(block)
        return self.output.compute(rows), kept

    def _columns(self, block: Any, mapper: Mapper) -> tuple[Any, BoolArray | None]:
        """Each result as a 1-D array, since threads can join arrays in parallel but not frames."""

        def compute(piece: Any) -> tuple[list[np.ndarray], BoolArray | None]:
            parts, kept = self._compute(piece)
            return [one for part in parts for one in (part.T if part.ndim == 2 else [part])], kept

        if len(cuts := self.slices(block, mapper)) == 1:
            return compute(block)
        pieces = [take(block, cut) for cut in cuts]
        arrays, kept = zip(*mapper(compute, pieces), strict=True)
        joined = list(mapper(np.concatenate, zip(*arrays, strict=True)))
        if all(each is None for each in kept):
            return joined, None
        masks = (
            np.ones(len(p), bool) if k is None else k for p, k in zip(pieces, kept, strict=True)
        )
        return joined, np.concatenate(list(masks))

    def _order(self, block: Any) -> list[int]:
        """The layout, as positions among the block's columns followed by the results."""
        after = {name: block.shape[1] + i for i, name in enumerate(self.output.columns)}
        return [c.position if isinstance(c, _Own) else after[c] for c in self.layout or ()]


def _spread(values: np.ndarray, kept: BoolArray | None, fill: Any = np.nan) -> np.ndarray:
    """Put skipped rows back in their places."""
    if kept is None:
        return values
    out = np.full((len(kept), *values.shape[1:]), fill, values.dtype)
    out[kept] = values
    return out


def _frame_column(values: np.ndarray, kind: Any, kept: BoolArray | None, nullable: bool) -> Any:
    if isinstance(kind, Classes):
        dtype = kind.dtype
        if nullable and isinstance(dtype, np.dtype):
            dtype = _NULLABLE.get(dtype.kind, dtype)
        classes = pd.Series(kind.values).astype(dtype).array
        return pd.Series(classes.take(_spread(values, kept, -1), allow_fill=True), dtype=dtype)
    if not nullable and isinstance(kind, np.dtype):
        return values
    values = _spread(values.astype(float), kept)
    absent = np.isnan(values)
    return _MASKED[kind.kind](np.where(absent, 0, values).astype(kind.type), absent)


def _map_frame(X: Data, apply: _Apply) -> Data:
    if is_grid(X):
        from daskgmm._engine.input.cells import Cells

        cells = Cells(X, apply.decoder.schema.features)
        return cells.map_frame(apply.frame if cells.is_lazy else partial(_map_frame, apply=apply))
    if not is_lazy(X):
        with plain_errors(), own_threads() as mapper:
            return apply.frame(foreign.to_pandas(X, apply.decoder.schema.features), mapper)
    if apply.layout is None and not apply.decoder.schema.in_order:
        from daskgmm._engine.input.expressions import narrowed

        X = narrowed(X, apply.decoder.schema.features)
    return map_table(X, apply.frame, apply.n_columns, large=apply.decoder.large)


def _map_array(X: Data, apply: _Apply, method: str, dtype: Any = FLOAT) -> Data:
    function = partial(apply.array, method=method, dtype=dtype)
    if not is_lazy(X):
        with plain_errors(), own_threads() as mapper:
            return function(foreign.to_pandas(X, apply.decoder.schema.features), mapper=mapper)
    if method == "matrix":
        return map_table(X, function, apply.n_columns, large=apply.decoder.large)
    return map_column(X, function, dtype, large=apply.decoder.large)
