"""From X, weights and labels in any form to one task for each block, which decodes it."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
import pandas as pd
from dask._task_spec import convert_legacy_graph
from dask.task_spec import DataNode, Task, TaskRef
from sklearn.exceptions import DataConversionWarning

from daskgmm._engine import foreign
from daskgmm._engine.backend import Graph, Local, unique_name
from daskgmm._engine.blocks import NOT_ALIGNED, Column, aligned
from daskgmm._engine.kinds import is_frame, is_lazy, is_lazy_array, is_series
from daskgmm._engine.schema import Schema, locate
from daskgmm._engine.warning import warn
from daskgmm._types import Data

_SMALLEST_PIECE, LARGEST_PIECE = 2**18, 2**22  # values
_config_lock, _config = threading.Lock(), ExitStack()
_config_users: list[None] = []


def count_pieces(n_values: int, total: int, d: int) -> int:
    """Into how many pieces to cut a block. It ignores the cores, so results do too."""
    size = max(min(max(total // 16, _SMALLEST_PIECE), LARGEST_PIECE), 2048 * d)
    pieces = -(-n_values // size)
    return max(pieces + pieces % 2 * (pieces > 1), 1)


def slices(X: Data, width: int) -> list[slice]:
    """Rows in memory, cut so that all cores have work."""
    n_pieces = count_pieces(len(X) * width, len(X) * width, width)
    return [slice(len(X) * i // n_pieces, len(X) * (i + 1) // n_pieces) for i in range(n_pieces)]


def take(X: Data, rows: slice) -> Data:
    return X.iloc[rows] if isinstance(X, pd.DataFrame | pd.Series) else X[rows]


def beside(X: Data, given: Data, name: str) -> Data:
    """Labels or weights as None, a `Column`, or something 1-D."""
    if given is None:
        return None
    if isinstance(given, str) or (is_frame(X) and np.isscalar(given) and given in X.columns):
        if not is_frame(X):
            raise ValueError(f"{name}={given!r} names a column, but X is an array: pass values.")
        locate(list(X.columns), [given])
        return Column(given)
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
    counting_passes: int = 0

    @classmethod
    def of(cls, X: Data, schema: Schema, weights: Data, labels: Data, backend: Local) -> Source:
        named = [given.name for given in (weights, labels) if isinstance(given, Column)]
        wanted = list(dict.fromkeys([*schema.features, *named]))
        X = foreign.to_pandas(X, wanted)
        dtype = None if labels is None else _label_dtype(X, labels)
        extras = {"sample_weight": weights, "y": labels}
        separate = {
            name: given
            for name, given in extras.items()
            if given is not None and not isinstance(given, Column)
        }
        if not is_lazy(X):
            for name, given in separate.items():
                extras[name] = _positional(given.compute() if is_lazy(given) else given)
                _check_length(name, len(X), len(extras[name]))
            blocks = [
                (take(X, rows), *(v[rows] if n in separate else v for n, v in extras.items()))
                for rows in slices(X, len(schema.positions))
            ]
            return cls(
                {}, [tuple(DataNode(None, part) for part in block) for block in blocks], dtype
            )

        if is_frame(X):
            X = X if wanted == X.columns.tolist() else X[wanted]
            # Joined, series of the same frame are read with it, and optimised like it.
            for name, given in list(separate.items()):
                if is_lazy(given) and is_series(given) and given.npartitions == X.npartitions:
                    X, extras[name] = _join(X, separate.pop(name), name)
        graph: Graph = {}
        keys = _keys(X, graph, fuse=not separate)
        columns: dict[str, Sequence[Any]] = {
            name: [DataNode(None, given)] * len(keys) for name, given in extras.items()
        }
        lengths, passes = _known_lengths(X), 0
        for name, given in separate.items():
            own = _keys(given, graph, fuse=False) if is_lazy(given) else []
            own_lengths = _known_lengths(given)
            if len(own) == len(keys) and (not lengths or not own_lengths or lengths == own_lengths):
                columns[name] = [TaskRef(key) for key in own]
                continue
            if not lengths:
                lengths, passes = _count_rows(graph, keys, backend), 1
            if own:
                own_lengths = own_lengths or _count_rows(graph, own, backend)
                _check_length(name, sum(lengths), sum(own_lengths))
                columns[name] = _recut([TaskRef(key) for key in own], own_lengths, lengths)
            else:
                _check_length(name, sum(lengths), len(given))
                # An index of its own means something, and Dask may have sorted X by it.
                indexed = isinstance(given, pd.Series) and not given.index.equals(
                    pd.RangeIndex(len(given))
                )
                values, stops = given.iloc if indexed else _positional(given), np.cumsum(lengths)
                parts = (values[stop - n : stop] for stop, n in zip(stops, lengths, strict=True))
                columns[name] = [DataNode(None, part) for part in parts]
        blocks = list(zip(map(TaskRef, keys), *columns.values(), strict=True))
        return cls(graph, blocks, dtype, passes)


def _label_dtype(X: Data, labels: Data) -> Any:
    """The labels' type. A categorical whose categories Dask does not know gets none."""
    labels = X[labels.name] if isinstance(labels, Column) else labels
    if isinstance(labels.dtype, pd.CategoricalDtype) and is_lazy(labels) and not labels.cat.known:
        return pd.CategoricalDtype(ordered=labels.dtype.ordered)
    text = isinstance(labels.dtype, np.dtype) and labels.dtype.kind in "US"
    return np.dtype(object) if text else labels.dtype


@contextmanager
def _untuned() -> Iterator[None]:
    """Dask's tuning merges Parquet partitions: blocks would no longer pair, nor fit in memory.

    The setting is process-wide, so threads share it. They must not wait for each other: optimising
    may compute, and on a worker that needs a free thread.
    """
    with _config_lock:
        if not _config_users:
            _config.enter_context(dask.config.set({"optimization.tune.active": False}))
        _config_users.append(None)
    try:
        yield
    finally:
        with _config_lock:
            _config_users.pop()
            if not _config_users:
                _config.close()


def _keys(collection: Data, graph: Graph, fuse: bool) -> list[Hashable]:
    """Add a collection's tasks to the graph, and return its blocks' keys in order."""
    with _untuned():
        if is_lazy_array(collection):
            handles = collection.to_delayed(optimize_graph=fuse).ravel().tolist()
        else:
            handles = collection.to_delayed()
        graph.update(convert_legacy_graph(dict(handles[0].dask)))
    return [handle.key for handle in handles]


def _join(X: Data, series: Data, name: str) -> tuple[Data, Column]:
    column = f"daskgmm {name}"
    meta = X._meta.assign(**{column: series._meta})
    joined = X.map_partitions(_attach, series, name, column, meta=meta, enforce_metadata=False)
    return joined, Column(column)


def _attach(frame: pd.DataFrame, series: pd.Series, name: str, column: str) -> pd.DataFrame:
    return frame.assign(**{column: aligned(frame, series, name).array})


def _known_lengths(X: Data) -> list[int] | None:
    known = is_lazy_array(X) and not np.isnan(X.chunks[0]).any()
    return list(X.chunks[0]) if known else None


def _count_rows(graph: Graph, keys: list[Hashable], backend: Local) -> list[int]:
    name = unique_name("count")
    tasks = [Task((name, index), len, TaskRef(key)) for index, key in enumerate(keys)]
    return list(backend.run(graph | {task.key: task for task in tasks}, [t.key for t in tasks]))


def _recut(parts: list[TaskRef], lengths: list[int], wanted: list[int]) -> list[Task]:
    """Tasks that cut a column's blocks to other lengths."""
    edges, tasks, start = np.r_[0, np.cumsum(lengths)], [], 0
    for length in wanted:
        first = min(int(np.searchsorted(edges, start, "right")) - 1, len(parts) - 1)
        last = max(int(np.searchsorted(edges, start + length)), first + 1)
        tasks.append(Task(None, _cut, int(start - edges[first]), length, *parts[first:last]))
        start += length
    return tasks


def _cut(start: int, length: int, *parts: Any) -> Any:
    join = pd.concat if isinstance(parts[0], pd.Series) else np.ma.concatenate
    return take(join(parts), slice(start, start + length))


def _positional(values: Data) -> Data:
    """Without an index: values in memory pair with rows by position, as in scikit-learn."""
    return values.array if isinstance(values, pd.Series) else values


def _check_length(name: str, n_rows: int, n_values: int) -> None:
    if n_rows != n_values:
        detail = f"inconsistent numbers of samples, {n_values} values for {n_rows} rows"
        raise ValueError(NOT_ALIGNED.format(name=name, detail=detail))
