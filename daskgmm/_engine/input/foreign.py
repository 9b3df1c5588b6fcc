"""Polars, Arrow and other tables that narwhals knows.

They stay as they are, in a narwhals frame. Only the columns that a call reads become pandas
columns, and only its results are converted back.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from daskgmm._engine.input.kinds import is_foreign, is_lazy
from daskgmm._types import FLOAT, BoolArray, Data

# A column gets its pandas type from this many rows, unless it holds floats.
_EXAMPLE_ROWS = 1000
_FLOATS = {nw.Float64: FLOAT, nw.Float32: np.dtype(np.float32)}


def wrap(data: Data) -> Data:
    """A foreign table or column in narwhals' wrapper, and anything else as it is."""
    if isinstance(data, np.ndarray | pd.DataFrame | pd.Series) or is_lazy(data):
        return data
    wrapped = nw.from_native(data, pass_through=True, allow_series=True)
    is_arrow_source = hasattr(type(data), "to_table") or hasattr(type(data), "read_next_batch")
    if isinstance(wrapped, nw.LazyFrame) or is_arrow_source:
        raise TypeError(
            f"A {type(data).__name__} cannot be scanned in blocks. Read its files with Dask, as in "
            "dask.dataframe.read_parquet(path), or load it, as with collect() or to_table()."
        )
    if wrapped is data and hasattr(type(data), "column_names"):  # an Arrow record batch
        return nw.from_arrow(data, backend="pyarrow")
    return wrapped


def to_pandas(data: Data, columns: Sequence[Hashable] | None = None) -> Data:
    """A wrapped column, or these columns of a wrapped table, in pandas. Other data is kept."""
    if isinstance(data, nw.Series):
        if data.null_count() and (data.dtype.is_integer() or data.dtype == nw.Boolean):
            filler = False if data.dtype == nw.Boolean else 0  # This keeps the column's type.
            return with_missing(data.fill_null(filler).to_pandas(), data.is_null().to_numpy())
        column = data.to_pandas()
        if data.null_count():  # The nulls of an Arrow dictionary have become a level.
            column = column.mask(data.is_null().to_numpy())
        if data.dtype == nw.Date:  # pandas and Dask read dates as Python objects.
            return pd.to_datetime(column).dt.date
        if (zone := getattr(data.dtype, "time_zone", None)) and column.dt.tz is None:
            return column.dt.tz_localize("UTC").dt.tz_convert(zone)  # Arrow dropped the zone.
        return column.astype("category") if data.dtype == nw.Categorical else column
    if not is_foreign(data):
        return data
    names = data.columns if columns is None else columns
    cells = {name: _cells(data.get_column(name)) for name in names}
    return pd.DataFrame(cells, pd.RangeIndex(len(data)), copy=False)


def pandas_dtypes(data: Data, columns: Sequence[Hashable]) -> list[Any]:
    """The types that these columns of a wrapped table have in pandas."""
    example, schema = data.head(_EXAMPLE_ROWS), data.schema
    return [
        _FLOATS[kind]
        if (kind := type(schema[name])) in _FLOATS
        else _cells(example.get_column(name)).dtype
        for name in columns
    ]


def _cells(column: nw.Series[Any]) -> Data:
    """Plain numbers skip the detour through a pandas series, which is most of a small call."""
    if column.dtype in (nw.Int128, nw.UInt128):  # NumPy has no such type.
        column = column.cast(nw.Float64)
    if column.dtype.is_float() or (column.dtype.is_integer() and not column.null_count()):
        return column.to_numpy()
    return to_pandas(column)


def with_missing(values: pd.Series, missing: BoolArray) -> pd.Series:
    """The values, without those that are marked. Integers and booleans keep their kind."""
    if not missing.any():
        return values
    return (values.convert_dtypes() if values.dtype.kind in "iub" else values).mask(missing)


def _ordered(column: nw.Series[Any], dtype: Any) -> nw.Series[Any]:
    """Polars' Enum is an ordered category in pandas, and Arrow does not bring it back."""
    is_enum = getattr(dtype, "ordered", False) and dtype.categories.inferred_type == "string"
    if is_enum and column.implementation.is_polars():
        return column.cast(nw.Enum(dtype.categories.tolist()))
    return column


def with_results(X: Data, results: pd.DataFrame, names: Sequence[Hashable]) -> Data:
    """A table of the kind that X wraps, with these columns: the results, and otherwise X's own."""
    if len(results.columns):
        results = results.rename(columns=str).reset_index(drop=True)
        new = nw.from_arrow(results, backend=X.implementation)
        X = X.with_columns(*(_ordered(own, results[own.name].dtype) for own in new.iter_columns()))
    return X[[str(name) for name in names]].to_native()
