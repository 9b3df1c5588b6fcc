"""Makes Dask collections from functions of blocks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from dask.delayed import Delayed

from daskgmm._engine.errors import plain_errors
from daskgmm._engine.graphs import Opaque, held_once, unique_name
from daskgmm._engine.input import foreign
from daskgmm._engine.input.grid import is_xarray
from daskgmm._engine.input.kinds import (
    example,
    is_foreign,
    is_frame,
    is_lazy,
    is_lazy_array,
    is_lazy_frame,
)
from daskgmm._types import FLOAT, INTEGER, Data

Draw = Callable[[int, int], tuple[Any, Any]]  # takes a chunk's index and size

_LABELS = "daskgmm labels"


def map_table(
    X: Data, function: Callable[[Any], Any], width: int, dtype: Any = FLOAT, large: bool = False
) -> Data:
    """Apply a function from blocks to blocks of the same rows. Arrays get `width` columns."""
    if is_lazy_frame(X):
        from daskgmm._engine.input.expressions import shared

        meta = function(example(X))
        return shared(X).map_partitions(
            *_for_dask(function, large), meta=meta, enforce_metadata=False
        )
    if is_lazy_array(X):
        chunks = X.chunks[0], (width,)
        return X.map_blocks(
            *_for_dask(function, large), chunks=chunks, meta=np.empty((0, 0), dtype)
        )
    with plain_errors():
        return function(X)


def map_numbered(X: Data, function: Callable[[Any, Sequence[int]], Any], dtype: Any) -> Data:
    """Apply `function(block, numbers)`, which keeps the shape. The numbers identify the block."""
    if is_lazy_frame(X):
        from daskgmm._engine.input.expressions import map_numbered

        return map_numbered(X, Opaque(function), function(example(X), (0,)))
    if is_lazy_array(X):
        return X.map_blocks(_WithBlockId(function), meta=np.empty((0, 0), dtype))
    with plain_errors():
        return function(X, (0,))


def array_as_frame(X: Data) -> Data:
    """An array as a pandas or Dask frame whose columns are its positions. Other data is kept."""
    if isinstance(X, np.ndarray):
        return pd.DataFrame(X, dtype=X.dtype, copy=False)
    if not is_lazy_array(X):
        return X
    from daskgmm._engine.input.expressions import keeping_objects

    return keeping_objects(X.to_dask_dataframe(columns=list(range(X.shape[1]))))


def map_column(X: Data, function: Callable[[Any], Any], dtype: Any, large: bool = False) -> Data:
    """Apply a function from a Dask array's blocks to one value a row."""
    return X.map_blocks(*_for_dask(function, large), drop_axis=1, meta=np.empty(0, dtype))


def _for_dask(function: Callable[[Any], Any], large: bool) -> tuple[Any, ...]:
    """What Dask is to map. A large function is a node of its own, so it is sent only once."""
    if not large:
        return (Opaque(function),)
    key = unique_name("model")
    return Opaque(_apply_to), Delayed(key, held_once(key, function))


def _apply_to(block: Any, function: Callable[[Any], Any]) -> Any:
    return function(block)


def as_frame(result: Data, names: Sequence[Hashable], library: str = "pandas") -> Data:
    """A result as a "pandas" or "polars" frame, or as a Dask frame if it is lazy."""
    if is_xarray(result):  # It has names already, and a frame would lose its shape.
        return result
    if is_lazy(result):
        return result if is_frame(result) else result.to_dask_dataframe(columns=list(names))
    if is_foreign(table := foreign.wrap(result)):
        return table.to_polars() if library == "polars" else foreign.to_pandas(table)
    if not is_frame(result):
        result = pd.DataFrame(result, columns=names, copy=False)
    return nw.from_native(result).to_polars() if library == "polars" else result


def generate(draw: Draw, n: int, d: int, chunks: Any) -> tuple[Data, Data]:
    """Lazy rows and their labels, from `draw(index, n_rows)` for each chunk."""
    import dask.array as da

    sizes, name = _chunk_sizes(n, d, chunks), unique_name("sample")
    graph = {(name, i, 0): (_draw_joined, draw, i, size) for i, size in enumerate(sizes)}
    both = da.Array(graph, name, (sizes, (d + 1,)), meta=_draw_joined(draw, 0, 0))
    return both[:, :d], both[:, d].astype(INTEGER)


def generate_frame(draw: Draw, n: int, d: int, chunks: Any) -> tuple[Data, Data]:
    """The same for a frame and a series. Their index numbers the rows."""
    import dask.dataframe as dd

    from daskgmm._engine.input.expressions import keeping_objects

    sizes = [size for size in _chunk_sizes(n, d, chunks) if size]
    starts = np.cumsum([0, *sizes[:-1]]).tolist()
    rows, labels = draw(0, 0)
    function = Opaque(partial(_draw_frame, draw))
    both = dd.from_map(
        function,
        range(len(sizes)),
        sizes,
        starts,
        meta=function(0, 0, 0),
        divisions=(*starts, n - 1),
        enforce_metadata=False,
    )
    both = keeping_objects(both)
    return both[rows.columns.tolist()], both[_LABELS].rename(labels.name)


def look_up(positions: Data, values: np.ndarray) -> Data:
    """`values[positions]`, for a Dask or NumPy array of positions."""
    if is_lazy(positions):
        return positions.map_blocks(Opaque(values.take), meta=values[:0])
    return values[positions]


def _chunk_sizes(n: int, d: int, chunks: Any) -> tuple[int, ...]:
    import dask.array as da

    if isinstance(chunks, int) and chunks < 1 and chunks != -1:
        raise ValueError(f"chunks must be a number of rows of at least 1, not {chunks}.")
    chunks = (chunks[0] if isinstance(chunks, tuple) and len(chunks) == 2 else chunks, -1)
    return da.core.normalize_chunks(chunks, (n, d), dtype=float)[0]


def _draw_joined(draw: Draw, index: int, n_rows: int) -> np.ndarray:
    return np.column_stack(draw(index, n_rows))


def _draw_frame(draw: Draw, index: int, n_rows: int, start: int) -> pd.DataFrame:
    rows, labels = draw(index, n_rows)
    both = pd.concat([rows, labels.rename(_LABELS)], axis=1)
    return both.set_axis(pd.RangeIndex(start, start + n_rows))


class _WithBlockId(Opaque):
    def __call__(self, *blocks: Any, block_id: Sequence[int] = ()) -> Any:
        return super().__call__(*blocks, block_id)
