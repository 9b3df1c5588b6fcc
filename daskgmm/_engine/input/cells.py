"""Turns each chunk of a grid into a frame of its cells, and frames of results back into chunks.

This module imports xarray, so import it only once there is a grid.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from daskgmm._engine.graphs import Opaque
from daskgmm._engine.input.grid import Grid, decoded
from daskgmm._types import Data

Shape = tuple[int, ...]

_RESULTS = "result"  # the last dimension of a matrix of results


class Cells:
    """Some columns of a grid. The one with most dimensions defines the cells. Others repeat."""

    def __init__(
        self, grid: Grid, names: Sequence[Hashable], beside: Mapping[str, Data] | None = None
    ) -> None:
        """`beside` has further columns: DataArrays, or arrays with the shape of the cells."""
        self._grid, self._names = grid, list(names)
        if grid.is_dataset:
            parts = [([name], grid[name].variable) for name in names]
            # A question may read no variable at all, and is then asked of every cell.
            parts = parts or [([name], grid[name].variable) for name in _widest(grid)]
            self._dims = max((variable.dims for _, variable in parts), key=len)
            for (name,), variable in parts:
                self._check_dims(f"Variable {name!r}", variable, "Leave one out with `columns=`.")
        else:
            parts = [(self._names, grid[self._names].data.variable)]
            self._dims = grid.data.dims[:-1]
        self.beside = {name: self._aligned(name, given) for name, given in (beside or {}).items()}
        parts += [([self.key(name)], variable) for name, variable in self.beside.items()]

        chunks: dict[Hashable, Shape] = {}
        for _, variable in parts:
            chunks = dict(variable.chunksizes) | chunks
        self.is_lazy = bool(chunks)
        self._variables = []
        for _, variable in parts:
            variable = decoded(variable.to_base_variable()).transpose(
                *self._dims, ..., missing_dims="ignore"
            )
            if chunks and variable.chunks is None:
                variable = variable.copy(data=variable.to_numpy())  # Dask has no categorical array.
                variable = variable.chunk({dim: chunks.get(dim, -1) for dim in variable.dims})
            self._variables.append(variable)
        self._columns = [columns for columns, _ in parts]

    @staticmethod
    def key(name: str) -> Hashable:
        """The column for values that go beside the features, one of which may well be "y"."""
        return f"daskgmm {name}"

    def frames(self) -> Data:
        """A pandas frame, or a Dask array whose blocks are such frames."""
        return self._apply(_as_it_is)

    def map_frame(self, function: Callable[[Any], pd.DataFrame]) -> dict[Hashable, xr.DataArray]:
        """Each column that a function of frames returns, as a DataArray."""
        arrays = self._apply(partial(_to_arrays, function))
        if self.is_lazy:
            example = self._grid.example(self._names)
            arrays = {
                name: arrays.map_blocks(
                    operator.itemgetter(name), meta=np.empty((0,) * arrays.ndim, empty.dtype)
                )
                for name, empty in _to_arrays(function, example, (0,)).items()
            }
        coords = _coords(self._grid, self._dims)
        return {
            name: xr.DataArray(array, coords, self._dims, name) for name, array in arrays.items()
        }

    def map_matrix(
        self, function: Callable[[Any], Any], names: Sequence[Hashable], dtype: Any
    ) -> xr.DataArray:
        """The columns that a function of frames returns, along a new last dimension."""
        array = self._apply(partial(_to_matrix, function, dtype), dtype, len(names))
        result = xr.DataArray(array, _coords(self._grid, self._dims), (*self._dims, _RESULTS))
        result.name = None  # xarray would name it after Dask's tasks.
        return result.assign_coords({_RESULTS: list(names)})

    def _apply(
        self, function: Callable[..., Any], dtype: Any = object, width: int | None = None
    ) -> Any:
        """`function(frame, shape)` for each chunk. Chunks of the features' dimension are joined."""
        present = [[dim in each.dims for dim in self._dims] for each in self._variables]
        on_chunk = partial(_on_chunk, function, self._columns, present)
        if not self.is_lazy:
            return on_chunk(*(variable.to_numpy() for variable in self._variables))
        axes = {dim: axis for axis, dim in enumerate(self._dims)}
        features, results = len(axes), len(axes) + 1
        new_axes = {} if width is None else {results: width}
        arguments = []
        for variable in self._variables:
            arguments += [variable.data, [axes.get(dim, features) for dim in variable.dims]]
        out = [*axes.values(), *new_axes]
        meta = np.empty((0,) * len(out), dtype)
        return da.blockwise(
            Opaque(on_chunk), out, *arguments, new_axes=new_axes, concatenate=True, meta=meta
        )

    def _aligned(self, name: str, given: Data) -> xr.Variable:
        if not isinstance(given, xr.DataArray):
            shape = tuple(self._grid.data.sizes[dim] for dim in self._dims)
            if np.shape(given) != shape:
                raise ValueError(
                    f"{name} has the shape {np.shape(given)}, but the cells of X have {shape}. "
                    "Pass a DataArray, or the name of a variable or coordinate."
                )
            return xr.DataArray(given, dims=self._dims).variable
        self._check_dims(name, given.variable, "Select from it, or reduce it.")
        try:
            xr.align(self._grid.data, given, join="exact", copy=False)
        except ValueError as error:
            raise ValueError(
                f"{name} does not line up with X: {error}. Give it X's coordinates, as with "
                "reindex_like(X)."
            ) from None
        return given.variable

    def _check_dims(self, subject: str, variable: xr.Variable, cure: str) -> None:
        if not set(variable.dims) <= set(self._dims):
            raise ValueError(
                f"{subject} has the dimensions {variable.dims}, but the cells of X have "
                f"{self._dims}. {cure}"
            )


def as_dataset(grid: Grid, names: Sequence[Hashable], columns: Sequence[Data]) -> xr.Dataset:
    """The columns share their coordinates, so none is compared, which would load it."""
    variables = {name: column.variable for name, column in zip(names, columns, strict=True)}
    dims = {dim for variable in variables.values() for dim in variable.dims}
    return xr.Dataset(variables, _coords(grid, dims), grid.data.attrs)


def _widest(grid: Grid) -> list[Hashable]:
    return [max(grid.columns, key=lambda name: grid[name].ndim)]


def _coords(grid: Grid, dims: Collection[Hashable]) -> xr.Coordinates:
    coords = grid.data.coords.to_dataset()
    return coords.drop_dims([dim for dim in coords.dims if dim not in dims]).coords


def _on_chunk(
    function: Callable[[pd.DataFrame, Shape], Any],
    columns: Sequence[list[Hashable]],
    present: Sequence[list[bool]],
    *blocks: np.ndarray,
) -> Any:
    """Each block holds some columns, and has those of the cells' dimensions that are present."""
    shape = blocks[[all(own) for own in present].index(True)].shape[: len(present[0])]
    parts = []
    for names, own, block in zip(columns, present, blocks, strict=True):
        sizes = [size if has else 1 for size, has in zip(shape, own, strict=True)]
        block = np.broadcast_to(np.reshape(block, (*sizes, len(names))), (*shape, len(names)))
        rows = block.reshape(math.prod(shape), len(names))
        parts.append(pd.DataFrame(rows, columns=names, copy=False))
    return function(pd.concat(parts, axis=1), shape)


def _as_it_is(frame: pd.DataFrame, shape: Shape) -> pd.DataFrame:
    return frame


def _to_matrix(function: Callable[..., Any], dtype: Any, frame: pd.DataFrame, shape: Shape) -> Any:
    matrix = np.asarray(function(frame), dtype)
    return matrix.reshape(*shape, matrix.shape[1])


def _to_arrays(
    function: Callable[[Any], pd.DataFrame], frame: pd.DataFrame, shape: Shape
) -> dict[Hashable, np.ndarray]:
    return {name: _to_numpy(column).reshape(shape) for name, column in function(frame).items()}


def _to_numpy(column: pd.Series) -> np.ndarray:
    """Missing results are NaN, as in xarray. The type must not depend on whether there are any."""
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        return column.to_numpy()
    if isinstance(dtype, pd.CategoricalDtype):
        dtype = dtype.categories.dtype
    return column.to_numpy(float if dtype.kind in "biuf" else object, na_value=np.nan)
