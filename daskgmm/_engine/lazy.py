"""Makes Dask collections from functions of blocks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from daskgmm._engine import foreign
from daskgmm._engine.backend import unique_name
from daskgmm._engine.errors import plain_errors
from daskgmm._engine.grid import is_xarray
from daskgmm._engine.kinds import (
    example,
    is_foreign,
    is_frame,
    is_lazy,
    is_lazy_array,
    is_lazy_frame,
)
from daskgmm._types import FLOAT, INTEGER, Data


def map_table(X: Data, function: Callable[[Any], Any], width: int, dtype: Any = FLOAT) -> Data:
    """Apply a function from blocks to blocks of the same rows. Arrays get `width` columns."""
    if is_lazy_frame(X):
        meta = function(example(X))
        return X.map_partitions(Opaque(function), meta=meta, enforce_metadata=False)
    if is_lazy_array(X):
        chunks = X.chunks[0], (width,)
        return X.map_blocks(Opaque(function), chunks=chunks, meta=np.empty((0, 0), dtype))
    with plain_errors():
        return function(X)


def map_column(X: Data, function: Callable[[Any], Any], dtype: Any) -> Data:
    """Apply a function from a Dask array's blocks to one value a row."""
    return X.map_blocks(Opaque(function), drop_axis=1, meta=np.empty(0, dtype))


def as_frame(result: Data, names: Sequence[Hashable], library: str = "pandas") -> Data:
    """A result as a "pandas" or "polars" frame, or as a Dask frame if it is lazy."""
    if is_xarray(result):  # it has names, and a frame would lose its shape
        return result
    if is_lazy(result):
        return result if is_frame(result) else result.to_dask_dataframe(columns=list(names))
    if is_foreign(table := foreign.wrap(result)):
        return table.to_polars() if library == "polars" else foreign.to_pandas(table)
    if not is_frame(result):
        result = pd.DataFrame(result, columns=names, copy=False)
    return nw.from_native(result).to_polars() if library == "polars" else result


def generate(
    draw: Callable[[int, int], tuple[np.ndarray, np.ndarray]], n: int, d: int, chunks: Any
) -> tuple[Data, Data]:
    """Lazy rows and their labels, from `draw(index, n_rows)` for each chunk."""
    import dask.array as da

    if isinstance(chunks, int) and chunks < 1 and chunks != -1:
        raise ValueError(f"chunks must be a number of rows of at least 1, not {chunks}.")
    chunks = (chunks[0] if isinstance(chunks, tuple) and len(chunks) == 2 else chunks, -1)
    sizes = da.core.normalize_chunks(chunks, (n, d), dtype=float)[0]
    name = unique_name("sample")
    graph = {(name, i, 0): (_draw_joined, draw, i, size) for i, size in enumerate(sizes)}
    both = da.Array(graph, name, (sizes, (d + 1,)), meta=np.empty((0, 0)))
    return both[:, :d], both[:, d].astype(INTEGER)


def _draw_joined(draw: Callable[..., Any], index: int, n_rows: int) -> np.ndarray:
    return np.column_stack(draw(index, n_rows))


class Opaque:
    """A function that Dask names without hashing the model in it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.__name__ = "daskgmm"
        self.token = unique_name("output")

    def __dask_tokenize__(self) -> str:
        return self.token

    def __call__(self, *blocks: Any) -> Any:
        with plain_errors():
            return self.function(*blocks)
