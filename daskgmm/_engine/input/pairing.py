"""Cuts labels and weights into the blocks of X, each value beside its own row."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from dask.task_spec import DataNode, Task, TaskRef

from daskgmm._engine.graphs import Graph, add_blocks, layers, untuned
from daskgmm._engine.input.blocks import NOT_ALIGNED, Column, aligned
from daskgmm._engine.input.kinds import example, is_frame, is_lazy, is_lazy_array, is_series
from daskgmm._engine.input.order import Order
from daskgmm._engine.scan.backend import Local, unique_name
from daskgmm._types import Data


def in_memory(X: Data, given: Data, name: str) -> Data:
    """Values for rows in memory. They pair by position, as in scikit-learn."""
    if is_lazy(given):
        graph: Graph = {}
        order = Order.of(given, graph, add_blocks(given, graph, optimize=False))
        given = given.compute()
        proven = _has_row_ids(X) and is_series(given) and X.index.equals(given.index)
        if not proven and (conflict := order.conflict(Order(), name)):
            raise ValueError(conflict)
    _check_length(name, len(X), len(given))
    return given.array if is_series(given) else given


def join_series(X: Data, values: dict[str, Data]) -> tuple[Data, dict[str, Column]]:
    """X with those Dask series as columns that can be: they are then read and planned with it."""
    series = {
        name: given
        for name, given in values.items()
        if is_lazy(given) and is_series(given) and given.npartitions == X.npartitions
    }
    if not series:
        return X, {}
    columns = {name: f"daskgmm {name}" for name in series}
    meta = example(X).assign(**{columns[name]: example(series[name]) for name in series})
    joined = X.map_partitions(
        _attach, *series.values(), to=columns, meta=meta, enforce_metadata=False
    )
    from daskgmm._engine.input.expressions import planned_inputs

    graph: Graph = {}
    with untuned():
        inputs = planned_inputs(joined)
    keys = [add_blocks(each, graph, optimize=False) for each in inputs]
    rows, *others = (Order.of(each, graph, own) for each, own in zip(inputs, keys, strict=True))
    if any(rows.conflict(other, name) for name, other in zip(series, others, strict=True)):
        return X, {}
    return joined, {name: Column(column) for name, column in columns.items()}


class Pairing:
    """The blocks of a Dask collection, in one graph with the values that go beside them."""

    def __init__(self, X: Data, values: dict[str, Data], backend: Local) -> None:
        self.n_passes = 0  # spent on counting rows
        self._X, self._values, self._backend = X, values, backend
        self._lengths = _known_lengths(X)
        # Unoptimised, frames read all their columns, but share each step that they have in common.
        if self._plan(optimize=True) and (conflict := self._plan(optimize=False)):
            raise ValueError(conflict)

    def parts(self, name: str) -> list[Any]:
        """For each block, a task's argument that holds its values."""
        given = self._values[name]
        return self._lazy_parts(given, name) if is_lazy(given) else self._cut_parts(given, name)

    def _plan(self, optimize: bool) -> str | None:
        """Build the graph, and say why its values may not pair with its rows."""
        self.graph: Graph = {}

        def add(data: Data) -> list[Hashable]:
            if not is_lazy_array(data):
                return add_blocks(data, self.graph, optimize)
            # Fusing an array's tasks would repeat those that others share, and lose annotations.
            annotated = any(layer.annotations for layer in layers(data))
            return add_blocks(data, self.graph, not self._values and not annotated)

        self.keys = add(self._X)
        self._own_keys = {name: add(v) for name, v in self._values.items() if is_lazy(v)}
        self._order = Order.of(self._X, self.graph, self.keys) if self._values else Order()
        for name, given in self._values.items():
            if is_frame(self._X) and _has_row_ids(given):
                continue  # each task compares the indexes
            own = Order.of(given, self.graph, self._own_keys[name]) if is_lazy(given) else Order()
            if conflict := self._order.conflict(own, name):
                return conflict
        return None

    def _lazy_parts(self, given: Data, name: str) -> list[Any]:
        keys, lengths = self._own_keys[name], _known_lengths(given)
        parts = [TaskRef(key) for key in keys]
        known_to_differ = lengths and self._lengths and lengths != self._lengths
        if len(keys) == len(self.keys) and not known_to_differ:
            return parts
        wanted, lengths = self._block_lengths(), lengths or self._count_rows(keys)
        _check_length(name, sum(wanted), sum(lengths))
        return _recut(parts, lengths, wanted)

    def _cut_parts(self, given: Data, name: str) -> list[Any]:
        lengths = self._block_lengths()
        _check_length(name, sum(lengths), len(given))
        if is_frame(self._X) and _has_row_ids(given) and self._order != Order():
            given = (given.sort_index() if self._order.sorted_by_index else given).iloc
        elif is_series(given):  # the default index says nothing about the rows
            given = given.array if given.index.equals(pd.RangeIndex(len(given))) else given.iloc
        ends = np.cumsum(lengths)
        return [DataNode(None, given[end - n : end]) for end, n in zip(ends, lengths, strict=True)]

    def _block_lengths(self) -> list[int]:
        if self._lengths is None:
            self._lengths, self.n_passes = self._count_rows(self.keys), 1
        return self._lengths

    def _count_rows(self, keys: list[Hashable]) -> list[int]:
        name = unique_name("count")
        tasks: Graph = {(name, i): Task((name, i), len, TaskRef(key)) for i, key in enumerate(keys)}
        return list(self._backend.run(self.graph | tasks, list(tasks)))


def _has_row_ids(data: Data) -> bool:
    """Whether data in memory has an index that tells its rows apart, and is not just positions."""
    is_pandas = isinstance(data, pd.Series | pd.DataFrame)
    return is_pandas and not isinstance(data.index, pd.RangeIndex) and data.index.is_unique


def _attach(frame: pd.DataFrame, *series: pd.Series, to: dict[str, str]) -> pd.DataFrame:
    pairs = zip(to, series, strict=True)
    return frame.assign(**{to[name]: aligned(frame, own, name).array for name, own in pairs})


def _known_lengths(X: Data) -> list[int] | None:
    known = is_lazy_array(X) and not np.isnan(X.chunks[0]).any()
    return list(X.chunks[0]) if known else None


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
    if isinstance(parts[0], pd.Series):
        return pd.concat(parts).iloc[start : start + length]
    return np.ma.concatenate(parts)[start : start + length]


def _check_length(name: str, n_rows: int, n_values: int) -> None:
    if n_rows != n_values:
        detail = f"inconsistent numbers of samples, {n_values} values for {n_rows} rows"
        raise ValueError(NOT_ALIGNED.format(name=name, detail=detail))
