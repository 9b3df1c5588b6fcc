"""Cuts labels and weights into the blocks of X, each value beside its own row."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from dask.task_spec import DataNode, Task, TaskRef

from daskgmm._engine.graphs import Graph, add_blocks, layers, unique_name
from daskgmm._engine.input.blocks import NOT_ALIGNED
from daskgmm._engine.input.kinds import example, is_frame, is_lazy, is_lazy_array, is_series
from daskgmm._engine.input.lineage import Lineage, has_row_ids
from daskgmm._types import Data, InputError


def in_memory(X: Data, given: Data, name: str) -> Data:
    """Values for rows that are in memory. They pair by position, as in scikit-learn."""
    if is_lazy(given):
        graph: Graph = {}
        plan = given if is_lazy_array(given) else given.optimize(fuse=False)
        lineage = Lineage.of(plan, graph, add_blocks(plan, graph))
        given = given.compute()
        proven = has_row_ids(X) and is_series(given) and X.index.equals(given.index)
        if not proven and (conflict := lineage.conflict(Lineage.in_memory(X), name)):
            raise ValueError(conflict)
    _check_length(name, len(X), len(given))
    return given.array if is_series(given) else given


class Pairing:
    """The blocks of a Dask collection, in one graph with the values that go beside them."""

    def __init__(self, X: Data, columns: list[Hashable], values: dict[str, Data], run: Any) -> None:
        """Of a frame, only the `columns` are needed. `run(graph, keys)` computes tasks."""
        self.n_passes = 0  # spent on counting rows
        self._X, self._values, self._run = X, values, run
        self._lengths = _known_lengths(X)
        self._conflicts: dict[str, str] = {}
        for rows, planned in self._plans(columns):
            self._adopt(rows, planned)
            if not self._conflicts:
                return
        for name, conflict in self._conflicts.items():
            if not self._has_named_index(name):
                raise ValueError(conflict)

    def parts(self, name: str) -> list[Any]:
        """For each block, a task's argument that holds its values."""
        given = self._values[name]
        if not is_lazy(given):
            return self._cut_parts(given, name)
        if conflict := self._conflicts.get(name):
            pairs = zip(self.keys, self._own_keys[name], strict=True)
            return [Task(None, _matched, conflict, *map(TaskRef, pair)) for pair in pairs]
        return self._lazy_parts(given, name)

    def _plans(self, columns: list[Hashable]) -> Iterator[tuple[Data, dict[str, Data]]]:
        """Ways to compute X and the Dask series among the values, the cheapest first."""
        series = {name: v for name, v in self._values.items() if is_lazy(v) and is_series(v)}
        if is_lazy_array(self._X) and not series:
            yield self._X, {}
            return
        from daskgmm._engine.input import expressions

        if is_frame(self._X):
            for rows, *own in expressions.joint_plans(self._X, columns, list(series.values())):
                rows = rows if self._values else expressions.fused(rows)
                yield rows, dict(zip(series, own, strict=True))
            return
        # The plan of an array is fixed, so the series must read their files as it does.
        graph: Graph = {}
        rows = Lineage.of(self._X, graph, add_blocks(self._X, graph))
        for n in *([rows.n_source_partitions] if rows.reads_parquet else []), None:
            yield self._X, {name: expressions.planned_like(v, n) for name, v in series.items()}

    def _adopt(self, rows: Data, planned: dict[str, Data]) -> None:
        """Build the graph of one plan, and find the values that it cannot be shown to pair."""
        self.graph: Graph = {}
        # Fusing an array's tasks would repeat those that others share, and lose annotations.
        fuse = is_lazy_array(rows) and not self._values
        fuse = fuse and not any(layer.annotations for layer in layers(rows))
        self.keys = add_blocks(rows, self.graph, optimize=fuse)
        if not self._values:
            return
        lazy = {name: v for name, v in (self._values | planned).items() if is_lazy(v)}
        self._own_keys = {name: add_blocks(v, self.graph) for name, v in lazy.items()}
        self._lineage = Lineage.of(rows, self.graph, self.keys)
        self._own = {
            name: Lineage.of(v, self.graph, self._own_keys[name]) for name, v in lazy.items()
        }
        self._conflicts = {}
        for name, given in self._values.items():
            if is_frame(self._X) and has_row_ids(given):
                continue  # Each task compares the indexes.
            own = self._own.get(name) or Lineage.in_memory(self._in_order_of_X(given))
            if conflict := self._lineage.conflict(own, name):
                self._conflicts[name] = conflict

    def _has_named_index(self, name: str) -> bool:
        """Whether an index such as `set_index` makes may still prove that the rows match."""
        given = self._values[name]
        if not (is_frame(self._X) and is_lazy(given) and is_series(given)):
            return False
        names = list(example(self._X).index.names)
        is_named = None not in names and names == list(example(given).index.names)
        return is_named and len(self._own_keys[name]) == len(self.keys)

    def _in_order_of_X(self, given: Data) -> Data:
        return given.sort_index() if self._lineage.sorted_indexes and has_row_ids(given) else given

    def _lazy_parts(self, given: Data, name: str) -> list[Any]:
        keys, lengths = self._own_keys[name], _known_lengths(given)
        parts = [TaskRef(key) for key in keys]
        if lengths and self._lengths:
            are_alike = lengths == self._lengths
        else:
            are_alike = self._lineage.has_partitions_of(self._own[name])
        if are_alike and len(keys) == len(self.keys):
            return parts
        wanted, lengths = self._block_lengths(), lengths or self._count_rows(keys)
        _check_length(name, sum(wanted), sum(lengths))
        return _recut(parts, lengths, wanted)

    def _cut_parts(self, given: Data, name: str) -> list[Any]:
        lengths = self._block_lengths()
        _check_length(name, sum(lengths), len(given))
        if is_series(given):  # The default index says nothing about the rows, so it is dropped.
            given = self._in_order_of_X(given)
            is_default = given.index.equals(pd.RangeIndex(len(given)))
            is_proof = has_row_ids(given) and self._lineage.conflict(Lineage(), name)
            given = given.array if is_default and not is_proof else given.iloc
        ends = np.cumsum(lengths)
        return [DataNode(None, given[end - n : end]) for end, n in zip(ends, lengths, strict=True)]

    def _block_lengths(self) -> list[int]:
        if self._lengths is None:
            self._lengths, self.n_passes = self._count_rows(self.keys), 1
        return self._lengths

    def _count_rows(self, keys: list[Hashable]) -> list[int]:
        name = unique_name("count")
        tasks: Graph = {(name, i): Task((name, i), len, TaskRef(key)) for i, key in enumerate(keys)}
        return list(self._run(self.graph | tasks, list(tasks)))


def _matched(conflict: str, rows: pd.DataFrame, values: pd.Series) -> pd.Series:
    """The values, if their index proves that they belong to these rows."""
    if not (rows.index.is_unique and rows.index.equals(values.index)):
        raise InputError(conflict)
    return values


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
