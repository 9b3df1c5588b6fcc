"""An xarray Dataset or DataArray, seen as a table that has a row for each cell."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from pandas.api import types as pdtypes

from daskgmm._types import Data


def is_xarray(data: Data) -> bool:
    """Whoever has such an object has imported xarray, so this need not."""
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(data, xarray.Dataset | xarray.DataArray)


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
        """Text and numbers are names. Dates are not: a model should serve for the next year."""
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
            return pd.DataFrame(np.empty((0, len(names)), self.data.dtype), columns=names)
        return pd.DataFrame({name: pd.Series(dtype=self.data[name].dtype) for name in names})
