"""Proves that two inputs have their rows in the same order, from the tasks that make them.

Equal lengths prove nothing: X and y from one frame may come through two runs of a shuffle. So we
follow each input's rows back to their source, and note every step that is not known to keep their
order. Two inputs pair only if they have passed through the very same such steps.

Operations on Dask arrays are trusted, because they define the order of their result as NumPy does.
So are persisted data and the user's own functions.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import pandas as pd
from dask.base import tokenize
from dask.task_spec import Alias, DataNode, Task, TaskRef
from dask.utils import apply, methodcaller

from daskgmm._engine.graphs import Graph
from daskgmm._engine.input.kinds import is_lazy_array
from daskgmm._types import Data

# Functions from these modules belong to steps of a Dask frame.
_FRAME_MODULES = ("dask.dataframe", "distributed", "pandas")
# These belong to the rechunking of an array.
_RECHUNKING = ("rechunk_transfer", "rechunk_unpack", "p2p_barrier")
# These keep the order, and are called by steps that build their tasks themselves.
_ORDER_KEEPING = (
    *("values", "to_records", "_meta_from_dask_array", "_partition_from_array", "check_meta"),
    *("split_evenly", "boundary_slice", "_overlap_chunk", "cumulative_wrapper"),
    *("cumsum", "cumprod", "cummin", "cummax", "copy", "reshape"),
)
_CONCATENATING = ("concat", "_concat")
# These draw rows from each partition with a seed of its own.
_DRAWING = ("sample", "pd_split")

_SORTED = (
    "{name} cannot be paired with the rows of X: dd.from_pandas sorts a table by its index, and "
    "may have moved the rows of only one of them. Take both from the same Dask frame, or make "
    "{name} a column of X and pass the column's name. Or pass sort=False to from_pandas, after "
    "reset_index(drop=True) if you then convert the frame to an array."
)
_REORDERED = (
    "{name} cannot be paired with the rows of X: a step upstream, such as a sort, shuffle, merge, "
    "groupby, melt or random split, may give each its own order. Fix the order first, with frame = "
    "frame.persist() or by writing it to Parquet, and take both from the result. Or make {name} a "
    "column of X and pass the column's name."
)


@dataclass(frozen=True)
class Lineage:
    """What has happened to the order of an input's rows. For values in memory, nothing has."""

    steps: frozenset[str] = frozenset()  # the task names of steps that may move rows
    draws: frozenset[str] = frozenset()  # a token of each partition's seeded draw
    n_source_partitions: int = 0
    resizings: frozenset[str] = frozenset()  # the task names of steps that repartition by size
    reads_parquet: bool = False
    # Tokens of the indexes that identify the source's rows, and of those that may have been sorted.
    indexes: frozenset[str] = frozenset()
    sorted_indexes: frozenset[str] = frozenset()

    @classmethod
    def of(cls, collection: Data, graph: Graph, keys: list[Hashable]) -> Lineage:
        """The lineage of a collection whose blocks are these keys of the graph."""
        if is_lazy_array(collection):
            return _Tracer().trace(graph, keys)
        from daskgmm._engine.input import expressions

        facts = expressions.unknown_steps(collection), expressions.sorted_sources(collection)
        return _Tracer(*facts).trace(graph, keys)

    @classmethod
    def in_memory(cls, data: Data) -> Lineage:
        is_identified = has_row_ids(data) and data.index.is_monotonic_increasing
        return cls(indexes=frozenset([_index_token(data.index)] if is_identified else []))

    def has_partitions_of(self, other: Lineage) -> bool:
        """Whether equally many partitions of the two can be expected to hold the same rows."""
        own, others = ((each.n_source_partitions, each.resizings) for each in (self, other))
        return own == others

    def conflict(self, other: Lineage, name: str) -> str | None:
        """Why the rows of the two may differ in order, and the cure. None if they cannot."""
        are_drawn_alike = self.draws == other.draws and (
            not self.draws or self.has_partitions_of(other)
        )
        if self.steps != other.steps or not are_drawn_alike:
            return _REORDERED.format(name=name)
        if not (self.sorted_indexes <= other.indexes and other.sorted_indexes <= self.indexes):
            return _SORTED.format(name=name)
        return None


def has_row_ids(data: Data) -> bool:
    """Whether data in memory has an index that tells its rows apart, and is not just positions."""
    is_pandas = isinstance(data, pd.Series | pd.DataFrame)
    return is_pandas and not isinstance(data.index, pd.RangeIndex) and data.index.is_unique


def _index_token(index: pd.Index) -> str:
    return tokenize(pd.util.hash_pandas_object(index).to_numpy())


@dataclass(frozen=True, eq=False)
class _Scope:
    """A graph, or the inside of a fused task with the places that its inputs come from."""

    nodes: Mapping[Hashable, Any]
    inputs: Mapping[Hashable, _Place] = field(default_factory=dict)

    def find(self, key: Hashable) -> _Place:
        return self.inputs.get(key) or _Place(self, key)


@dataclass(frozen=True)
class _Place:
    """One node of a graph."""

    scope: _Scope
    key: Hashable

    @property
    def node(self) -> Any:
        return self.scope.nodes.get(self.key)  # A future is not in the graph.

    @property
    def name(self) -> str:
        return str(self.key[0] if isinstance(self.key, tuple) else self.key)

    @property
    def partition(self) -> Any:
        return self.key[1] if isinstance(self.key, tuple) and len(self.key) > 1 else 0

    @property
    def inputs(self) -> list[_Place]:
        """In the order of the task's arguments."""
        return [self.scope.find(key) for key in _references(self.node)]

    def unfused(self) -> _Place:
        """The last task inside this one, if it is fused."""
        if not (isinstance(self.node, Task) and self.node.has_subgraph()):
            return self
        nodes, last, keys, *arguments = self.node.args
        pairs = zip(keys, arguments, strict=True)
        inputs = {key: self.scope.find(own) for key, given in pairs for own in _references(given)}
        return _Place(_Scope(nodes, inputs), last).unfused()


def _references(node: Any) -> Iterator[Hashable]:
    if isinstance(node, Alias):
        yield node.target
    elif isinstance(node, TaskRef):
        yield node.key
    elif isinstance(node, Task):
        for argument in *node.args, *node.kwargs.values():
            yield from _references(argument)


def _function(task: Task) -> Any:
    """What the task calls, without Dask's wrappers."""
    function = task.kwargs.get("_func", task.args[0] if task.func is apply else task.func)
    while isinstance(function, partial):
        function = function.func
    return function


def _function_name(function: Any) -> str:
    is_method = isinstance(function, methodcaller)
    return function.method if is_method else getattr(function, "__name__", "")


def _is_frame_step(task: Task) -> bool:
    """Whether Dask chose the task's function for a frame, and neither the user nor an array did."""
    function = _function(task)
    module = getattr(function, "__module__", None) or ""
    if "_func" in task.kwargs:  # This is `map_partitions`, which Dask's `melt` uses too.
        return isinstance(function, methodcaller) or module.startswith("dask.dataframe")
    is_of_frames = isinstance(function, methodcaller) or module.startswith(_FRAME_MODULES)
    return is_of_frames and _function_name(function) not in _RECHUNKING


@dataclass
class _Tracer:
    """Walks from a collection's blocks to their sources. A frame's plan adds to what tasks tell."""

    unknown_steps: set[str] = field(default_factory=set)
    sorted_sources: Mapping[str, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._steps: set[str] = set()
        self._draws: set[str] = set()
        self._resizings: set[str] = set()
        self._sources: dict[str, set[Any]] = defaultdict(set)  # the partitions of each
        self._indexes: dict[str, dict[Any, pd.Index]] = defaultdict(dict)  # of from_pandas
        self._lookups: list[_Place] = []
        self._is_reduced: dict[_Place, bool] = {}

    def trace(self, graph: Graph, keys: list[Hashable]) -> Lineage:
        self._walk(list(map(_Scope(graph).find, keys)))
        indexes, moved = self._identify_rows()
        n_partitions = max(map(len, self._sources.values()), default=0)
        reads_parquet = any("parquet" in name for name in self._sources)
        # A lookup table orders the rows that match several of its own, so its steps count too.
        while lookups := self._lookups:
            self._lookups = []
            self._walk([place for place in lookups if not self._comes_from_a_reduction(place)])
        steps, draws, resizings = map(frozenset, (self._steps, self._draws, self._resizings))
        return Lineage(steps, draws, n_partitions, resizings, reads_parquet, indexes, moved)

    def _walk(self, waiting: list[_Place]) -> None:
        seen = set()
        while waiting:
            if (place := waiting.pop()) not in seen:
                seen.add(place)
                waiting += self._visit(place.unfused())

    def _visit(self, place: _Place) -> list[_Place]:
        """Note what this node does to the rows, and return the inputs that they come from."""
        node, inputs = place.node, place.inputs
        if not inputs or _is_ready_data(place):
            self._sources[place.name].add(place.partition)
            if isinstance(node, DataNode) and place.name.startswith("frompandas-"):
                self._indexes[place.name][place.partition] = node.value.index
            return []
        if place.name.startswith("repartitionsize-"):
            self._resizings.add(place.name)
        is_frame_step = isinstance(node, Task) and _is_frame_step(node)
        if is_frame_step and _function_name(_function(node)) in _DRAWING:
            settings = _function_name(_function(node)), node.args[1:], node.kwargs
            self._draws.add(tokenize(place.partition, settings))
            return inputs[:1]
        if place.name not in self.unknown_steps:
            found = self._frame_inputs(place) if is_frame_step else self._other_inputs(place)
            if found:
                return found
        self._steps.add(place.name)
        return []

    @cached_property
    def _known_functions(self) -> frozenset[Any]:
        from daskgmm._engine.input.expressions import order_keeping_functions

        return order_keeping_functions()

    def _frame_inputs(self, place: _Place) -> list[_Place]:
        """The inputs whose order a step of a frame keeps. There are none if it may move rows."""
        function, inputs = _function(place.node), place.inputs
        name = _function_name(function)
        if name in _CONCATENATING:  # Partitions of several frames may be interleaved.
            return inputs if len({each.name for each in inputs}) == 1 else []
        if name == "_combined_parts":  # It has the ends of its neighbours around its own rows.
            return list(map(place.scope.find, _references(place.node.args[1])))
        if name == "loc":  # A mask keeps the order, but a list of labels sets its own.
            return inputs[:1] if len(inputs) == 2 else []
        if name == "merge_chunk":
            rows, table = inputs
            is_lookup = place.node.kwargs.get("how") in ("left", "inner", "leftsemi")
            if not is_lookup or rows.partition != place.partition or table.partition:
                return []
            self._lookups.append(table)
            return [rows]
        return inputs[:1] if name in _ORDER_KEEPING or function in self._known_functions else []

    def _other_inputs(self, place: _Place) -> list[_Place]:
        """The inputs that hold rows. A mean that is subtracted from them, say, holds none."""
        first, *others = place.inputs
        function = _function(place.node) if isinstance(place.node, Task) else None
        if not others or _function_name(function) == "getitem":
            return [first]
        others = [each for each in others if not self._comes_from_a_reduction(each)]
        is_arithmetic = getattr(function, "__module__", None) == "_operator"
        if is_arithmetic and others and self._comes_from_a_reduction(first):
            return others
        return [first, *others]

    def _comes_from_a_reduction(self, place: _Place) -> bool:
        path = []
        while place not in self._is_reduced:
            path.append(place)
            own = place.unfused()
            if "-tree-" in own.name or not (inputs := own.inputs):
                self._is_reduced[place] = "-tree-" in own.name
            else:
                place = inputs[0]
        self._is_reduced |= dict.fromkeys(path, self._is_reduced[place])
        return self._is_reduced[place]

    def _identify_rows(self) -> tuple[frozenset[str], frozenset[str]]:
        """Tokens of the indexes from `from_pandas`, and of those by which it may have sorted.

        An array keeps no record of the sort, so any ascending index that is no range is suspect.
        """
        indexes, moved = set(), set()
        for name, parts in self._indexes.items():
            first, *rest = (parts[partition] for partition in sorted(parts))
            is_range = isinstance(first, pd.RangeIndex)
            index = first.append(rest)
            is_sorted = self.sorted_sources.get(
                name, index.is_monotonic_increasing and not is_range
            )
            if is_sorted or (not is_range and index.is_monotonic_increasing):
                indexes.add(token := _index_token(index))
                moved.update([token] if is_sorted else [])
        return frozenset(indexes), frozenset(moved)


def _is_ready_data(place: _Place) -> bool:
    """Whether the node is a persisted partition, or a Parquet read whose partitions we fixed."""
    if not isinstance(place.node, Alias):
        return False
    is_selection = place.name.startswith(("stackpartition-", "partitions-", "repartition-split-"))
    is_data = not isinstance(place.inputs[0].node, Task | Alias)
    return place.name.startswith("daskgmm_parquet-") or (is_data and not is_selection)
