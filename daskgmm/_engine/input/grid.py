"""An xarray Dataset or DataArray, seen as a table that has a row for each cell."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types as pdtypes

from daskgmm._types import Data


def is_xarray(data: Data) -> bool:
    """Whether this is xarray data. If so, xarray is already imported, so we never import it."""
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(data, xarray.Dataset | xarray.DataArray)


def fill_values(variable: Data) -> list[Any]:
    """What marks a missing cell in a variable that was opened without decoding."""
    marks = (variable.attrs.get(name, []) for name in ("_FillValue", "missing_value"))
    found = [mark for own in marks for mark in np.ravel(own) if not pd.isna(mark)]
    return found if variable.dtype.kind in "iuf" else []


def decoded_dtype(variable: Data) -> Any:
    """The variable's type once its fill values are NaN."""
    return np.promote_types(variable.dtype, "f4") if fill_values(variable) else variable.dtype


def decoded(variable: Data) -> Data:
    """The variable with NaN in place of its fill values."""
    if not (marks := fill_values(variable)):
        return variable
    found = variable.astype(decoded_dtype(variable))
    for mark in np.array(marks).astype(variable.dtype):
        found = found.where(variable != mark)
    return found


@dataclass(frozen=True)
class Grid:
    """Its columns are a Dataset's variables, or the places along a DataArray's last dimension."""

    data: Data

    def __post_init__(self) -> None:
        if not self.is_dataset and self.data.ndim < 2:
            raise ValueError(
                "A DataArray needs a dimension of cells, and a last one of features. For one "
                'feature, pass X.to_dataset(name="x").'
            )

    @property
    def is_dataset(self) -> bool:
        return hasattr(type(self.data), "data_vars")

    @property
    def is_chunked(self) -> bool:
        return self.data.__dask_graph__() is not None

    @property
    def named(self) -> bool:
        """Whether the columns have names. Dates are none, so that a model also fits next year."""
        if self.is_dataset:
            return True
        index = self.data.indexes.get(self.data.dims[-1])
        if index is None:
            return False
        return pdtypes.is_string_dtype(index) or pdtypes.is_numeric_dtype(index)

    @cached_property
    def columns(self) -> list[Hashable]:
        if self.is_dataset:
            return list(self.data.data_vars)
        if self.named:
            return self.data.indexes[self.data.dims[-1]].tolist()
        return list(range(self.data.shape[-1]))

    def __getitem__(self, names: Hashable | list[Hashable]) -> Data:
        """One column as a DataArray, or a list of them as a grid."""
        several = isinstance(names, list)
        if self.is_dataset:
            found = self.data[names]
        elif names == self.columns:
            found = self.data
        else:
            place = self.columns.index
            places = list(map(place, names)) if isinstance(names, list) else place(names)
            found = self.data.isel({self.data.dims[-1]: places}, drop=True)
        return Grid(found) if several else found

    def example(self, names: Sequence[Hashable]) -> pd.DataFrame:
        """These columns, with no rows."""
        if not self.is_dataset:
            return pd.DataFrame(np.empty((0, len(names)), decoded_dtype(self.data)), columns=names)
        return pd.DataFrame(
            {name: pd.Series(dtype=decoded_dtype(self.data[name])) for name in names}
        )
