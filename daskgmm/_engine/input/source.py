"""Cuts X, its weights and its labels into blocks, whatever form they come in."""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from dask.task_spec import DataNode, TaskRef
from sklearn.exceptions import DataConversionWarning

from daskgmm._engine.graphs import Graph, layers
from daskgmm._engine.input import foreign
from daskgmm._engine.input.blocks import LARGEST_PIECE, SMALLEST_PIECE, Column
from daskgmm._engine.input.kinds import is_frame, is_grid, is_lazy, is_lazy_frame, is_series
from daskgmm._engine.input.pairing import Pairing, in_memory
from daskgmm._engine.input.schema import Schema, locate
from daskgmm._engine.scan.backend import Local
from daskgmm._engine.warning import warn
from daskgmm._types import Data


def count_pieces(n_values: int, total: int, d: int, largest: int = LARGEST_PIECE) -> int:
    """Into how many pieces to cut a block. The cores play no part, so results do not vary."""
    size = max(min(max(total // 16, SMALLEST_PIECE), largest), 2048 * d)
    if n_values <= size:
        return 1
    return 2 * math.ceil(n_values / (2 * size))  # an even number, which cores share evenly


def slices(X: Data, width: int, largest: int = LARGEST_PIECE, shared: bool = True) -> list[slice]:
    """Slices of rows in memory. If threads share them, there are enough for all to have work."""
    n_values = len(X) * width
    n_pieces = count_pieces(n_values, n_values if shared else sys.maxsize, width, largest)
    return [slice(len(X) * i // n_pieces, len(X) * (i + 1) // n_pieces) for i in range(n_pieces)]


def take(X: Data, rows: slice) -> Data:
    if rows == slice(0, len(X)):  # Slicing a frame would take a good part of a small call.
        return X
    return X.iloc[rows] if isinstance(X, pd.DataFrame | pd.Series) else X[rows]


def beside(X: Data, given: Data, name: str) -> Data:
    """Labels or weights in one of three forms: None, a `Column` of X, or 1-D values."""
    if given is None:
        return None
    if is_grid(X) and isinstance(given, str) and given in X.data.coords:
        return X.data.coords[given]
    if isinstance(given, str) or (is_frame(X) and np.isscalar(given) and given in X.columns):
        if not is_frame(X):
            raise ValueError(f"{name}={given!r} names a column, but X is an array: pass values.")
        locate(list(X.columns), [given])
        return Column(given)
    if is_grid(X):  # Only the features tell which dimensions the values need.
        return given
    given = foreign.to_pandas(foreign.wrap(given))
    if isinstance(given, pd.Index | pd.api.extensions.ExtensionArray):
        given = pd.Series(given)
    elif not (is_lazy(given) or is_series(given) or is_frame(given) or np.ma.isMaskedArray(given)):
        values = np.asarray(given)
        # As text, a NaN among strings would become the class "nan".
        given = np.asarray(given, object) if values.dtype.kind == "U" else values
    if given.ndim == 2 and (len(given.columns) if is_frame(given) else given.shape[1]) == 1:
        message = f"A column-vector {name} was passed when a 1d array was expected."
        warn(message, DataConversionWarning)
        given = given.iloc[:, 0] if is_frame(given) else given[:, 0]
    if given.ndim != 1:
        raise ValueError(f"{name} should be a 1d array with one value a row, or a column's name.")
    return given


@dataclass(frozen=True)
class Source:
    """A graph, and for each block the arguments that decode it: rows, weights and labels."""

    graph: Graph
    blocks: list[tuple[Any, ...]]
    label_dtype: Any
    counting_passes: int = 0  # the passes that were spent on counting rows

    @classmethod
    def of(cls, X: Data, schema: Schema, weights: Data, labels: Data, backend: Local) -> Source:
        wanted: list[Hashable] = []
        if is_grid(X):
            X, weights, labels, dtype = _flatten(X, schema, weights, labels)
        else:
            weights, labels = _as_column(X, weights), _as_column(X, labels)
            named = [given.name for given in (weights, labels) if isinstance(given, Column)]
            wanted = list(dict.fromkeys([*schema.features, *named]))
            X = foreign.to_pandas(X, wanted)
            dtype = _label_dtype(X[labels.name] if isinstance(labels, Column) else labels)
        extras = {"sample_weight": weights, "y": labels}
        separate = {
            name: given
            for name, given in extras.items()
            if given is not None and not isinstance(given, Column)
        }
        if not is_lazy(X):
            values = {name: in_memory(X, given, name) for name, given in separate.items()}
            blocks = []
            for rows in slices(X, len(schema.positions)):
                own = extras | {name: given[rows] for name, given in values.items()}
                blocks.append(tuple(DataNode(None, v) for v in (take(X, rows), *own.values())))
            return cls({}, blocks, dtype)

        pairing = Pairing(X, wanted, separate, backend.run)
        own_layers = [layer for data in (weights, labels, X) for layer in layers(data)]
        backend.annotate(own_layers, pairing.graph, pairing.keys)
        columns = [
            pairing.parts(name) if name in separate else [DataNode(None, given)] * len(pairing.keys)
            for name, given in extras.items()
        ]
        blocks = list(zip(map(TaskRef, pairing.keys), *columns, strict=True))
        return cls(pairing.graph, blocks, dtype, pairing.n_passes)


def _as_column(X: Data, given: Data) -> Data:
    """A Dask series that is simply a column of X as a `Column`, which needs no pairing."""
    if not (is_lazy_frame(X) and is_lazy(given) and is_series(given)):
        return given
    from daskgmm._engine.input.expressions import is_column_of

    return Column(given.name) if is_column_of(given, X) else given


def _flatten(X: Data, schema: Schema, weights: Data, labels: Data) -> tuple[Data, ...]:
    """A grid as frames, with the `Column` of its weights, that of its labels, and their type."""
    from daskgmm._engine.input.cells import Cells

    extras = {"sample_weight": weights, "y": labels}
    values = {
        name: X[given.name] if isinstance(given, Column) else given
        for name, given in extras.items()
        if given is not None
    }
    cells = Cells(X, schema.features, values)
    weights, labels = (Column(cells.key(name)) if name in values else None for name in extras)
    return cells.frames(), weights, labels, _label_dtype(cells.beside.get("y"))


def _label_dtype(labels: Data) -> Any:
    """The labels' type. It lists no categories if Dask does not know them."""
    if labels is None:
        return None
    if isinstance(labels.dtype, pd.CategoricalDtype) and is_lazy(labels) and not labels.cat.known:
        return pd.CategoricalDtype(ordered=labels.dtype.ordered)
    text = isinstance(labels.dtype, np.dtype) and labels.dtype.kind in "US"
    return np.dtype(object) if text else labels.dtype
