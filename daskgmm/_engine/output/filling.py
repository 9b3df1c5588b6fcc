"""Writes imputed values into the user's own table, and changes no other cell."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from daskgmm._engine.errors import plain_errors
from daskgmm._engine.input import foreign
from daskgmm._engine.input.blocks import Decoder
from daskgmm._engine.input.grid import decoded_dtype
from daskgmm._engine.input.kinds import example, is_foreign, is_frame, is_grid, is_lazy
from daskgmm._engine.input.schema import is_categorical
from daskgmm._engine.input.source import slices, take
from daskgmm._engine.output.lazy import map_numbered
from daskgmm._engine.threads import own_threads
from daskgmm._types import FLOAT, Data, FloatArray, InputError, Rows

# Takes a block's encoded rows and numbers that identify the block, and returns the filled features.
# A category is given as its level's position.
Fill = Callable[[Rows, Sequence[int]], np.ndarray]


def fill_missing(X: Data, decoder: Decoder, fill: Fill) -> Data:
    """X, with its features' missing cells taken from `fill`."""
    if is_foreign(X):
        features = foreign.to_pandas(X, decoder.schema.features)
        filled = fill_missing(features, replace(decoder, schema=decoder.schema.narrowed()), fill)
        return foreign.with_results(X, filled.loc[:, features.isna().any()], X.columns)
    if is_grid(X):
        return _fill_grid(X, decoder, fill)
    if not is_frame(X) and X.dtype.kind in "biu" and np.ma.isMaskedArray(example(X)):
        X = X.astype(float)
    function = partial(_fill_block, decoder, fill)
    if is_lazy(X) or len(cuts := slices(X, len(decoder.schema.positions))) == 1:
        return map_numbered(X, function, None if is_frame(X) else X.dtype)
    with plain_errors(), own_threads() as mapper:
        places = [(index,) for index in range(len(cuts))]
        pieces = list(mapper(function, [take(X, cut) for cut in cuts], places))
    return pd.concat(pieces) if is_frame(X) else np.concatenate(pieces)


def _fill_grid(X: Data, decoder: Decoder, fill: Fill) -> Data:
    import xarray as xr

    from daskgmm._engine.input.cells import Cells

    if X.is_dataset:
        names, decoder = decoder.schema.features, replace(decoder, schema=decoder.schema.narrowed())
        dims = max((X[name].dims for name in names), key=len)
    else:
        names, dims = X.columns, X.data.dims[:-1]
    places = {
        f"place {dim}": xr.DataArray(np.arange(X.data.sizes[dim]), dims=[dim]) for dim in dims
    }
    cells, function = Cells(X, names, places), partial(_fill_cells, decoder, fill, len(names))
    if not X.is_dataset:
        filled = cells.map_matrix(function, names, decoded_dtype(X.data)).data
        if X.data.chunks:
            filled = filled.rechunk(X.data.chunks)
        return X.data.copy(deep=False, data=filled)
    result = X.data.copy()
    for name, column in cells.map_frame(function).items():
        if decoded_dtype(own := X[name]).kind not in "biu":  # These cannot be missing.
            result[name] = column.variable.transpose(..., *own.dims)
            result[name].attrs, result[name].encoding = own.attrs, own.encoding
    return result


def _fill_cells(decoder: Decoder, fill: Fill, width: int, cells: pd.DataFrame) -> pd.DataFrame:
    """The last columns hold each cell's position. The first cell's identifies the chunk."""
    place = cells.iloc[:1, width:].to_numpy().ravel().tolist()
    return _fill_block(decoder, fill, cells.iloc[:, :width], place)


def _fill_block(decoder: Decoder, fill: Fill, block: Any, place: Sequence[int]) -> Any:
    rows, _ = decoder.features(block)
    place = [int(number) for number in place]
    filled, encoding = fill(decoder.encoder.encode(rows), place), decoder.encoder.encoding
    is_array = not isinstance(block, pd.DataFrame)
    result: Any = np.array(np.ma.getdata(block)) if is_array else block.copy()
    for i, position in enumerate(decoder.schema.positions):
        missing, levels = np.isnan(rows.values[:, i]), encoding and encoding.categories.get(i)
        new = levels.labels[filled[missing, i].astype(np.int64)] if levels else filled[missing, i]
        if is_array:
            result[missing, position] = new
            continue
        column = block.iloc[:, position]
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biu":
            continue  # Its values cannot be missing.
        if levels:
            cells = _able_to_hold(column, levels.labels)
        else:
            cells = _as_floats(column, rows.values[:, i], decoder.schema.features[i])
        if missing.any():
            cells.iloc[missing] = pd.Series(new).astype(cells.dtype).array
        result.isetitem(position, cells)
    return result


def _able_to_hold(column: pd.Series, labels: np.ndarray) -> pd.Series:
    """A copy of a categorical column's cells, of a type that has room for these levels."""
    if is_categorical(column.dtype):
        cells = column if hasattr(column, "cat") else column.astype(object).astype("category")
        lacking = labels[~pd.Index(labels).isin(cells.cat.categories)].tolist()
        return (cells.cat.add_categories(lacking) if lacking else cells).copy()
    lacks_type = labels.dtype == object and column.dtype.kind == "f"  # All its values are missing.
    return column.astype(object if lacks_type else column.dtype).copy()


def _as_floats(column: pd.Series, values: FloatArray, name: Hashable) -> pd.Series:
    dtype = column.dtype
    if dtype.kind in "iu" and (abs(values) >= 2**53).any():
        raise InputError(
            f"Column {name!r} holds integers that floats cannot hold exactly, so filling it would "
            "change them. Convert it first: to int64 if no value is missing, else to float64."
        )
    if dtype.kind != "f":
        dtype = FLOAT if isinstance(dtype, np.dtype) else "Float64"
    return pd.Series(pd.array(values, dtype=dtype), column.index, copy=True)
