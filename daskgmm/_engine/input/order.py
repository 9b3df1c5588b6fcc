"""Whether two inputs have their rows in one order, judged by the tasks that make them.

Dask plans each selection of columns by itself. So X and y from one frame may come through two runs
of a shuffle, or from Parquet files that were merged into other partitions, and equal lengths prove
nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dask.task_spec import DataNode, Task

from daskgmm._engine.graphs import Graph
from daskgmm._engine.input.kinds import is_lazy_array
from daskgmm._types import Data

# Names of tasks. The order of their rows depends on which input arrives first.
_RACING = ("diskshuffle", "p2pshuffle", "hashjoinp2p")
# Names of tasks. They give the same order whenever they get the same partitions.
_REGROUPING = ("taskshuffle", "simpleshuffle", "broadcastjoin")
# Names of functions. They draw from each partition with a seed of its own.
_DRAWING = ("sample", "pd_split")

_SORTED = (
    "{name} cannot be paired with the rows of X: dd.from_pandas has sorted one of them by its "
    "index, and not the other. Pass sort=False to from_pandas, or make {name} a column of X and "
    "pass the column's name."
)
_SHUFFLED = (
    "{name} cannot be paired with the rows of X: a step upstream, such as merge, groupby, shuffle, "
    "drop_duplicates, set_index, sort_values or a random split, may give each its own order. Fix "
    "the order first, with frame = frame.persist() or by writing it to Parquet, and take both "
    "from the result. Or make {name} a column of X and pass the column's name."
)


@dataclass(frozen=True)
class Order:
    """The steps that have moved an input's rows. Values in memory have been through none."""

    racing: frozenset[Hashable] = frozenset()  # keys, since only one run gives one order
    repeatable: Counter[str] = field(default_factory=Counter)  # tasks of each kind, and their reads
    sorted_by_index: bool | None = False  # None where it cannot be told

    @classmethod
    def of(cls, collection: Data, graph: Graph, keys: list[Hashable]) -> Order:
        """Of a collection whose blocks are these keys of the graph."""
        upstream = _upstream(graph, keys)
        steps = [(key, kind) for key in upstream for kind in _reorderings(graph[key])]
        steps += [(key, "reduction") for key in _reductions(graph, keys)]
        racing = frozenset(key for key, kind in steps if kind in _RACING)
        repeatable = Counter(kind for _, kind in steps if kind not in _RACING)
        before = _upstream(graph, (key for key, kind in steps if kind not in _RACING))
        if n_reads := sum(_reads_parquet(graph[key]) for key in before):
            repeatable["parquet"] = n_reads
        else:  # all plans have the same partitions, so steps within a partition agree
            repeatable = Counter({kind: n for kind, n in repeatable.items() if kind in _REGROUPING})
        return cls(racing, repeatable, _sorted_by_index(collection, graph, upstream))

    def conflict(self, other: Order, name: str) -> str | None:
        """Why the rows of the two may differ in order, and the cure. None if they cannot."""
        if self.racing != other.racing or self.repeatable != other.repeatable:
            return _SHUFFLED.format(name=name)
        if {self.sorted_by_index, other.sorted_by_index} == {True, False}:
            return _SORTED.format(name=name)
        return None


def _upstream(graph: Graph, keys: Iterable[Hashable]) -> set[Hashable]:
    found, waiting = set(), list(keys)
    while waiting:
        key = waiting.pop()
        if key in graph and key not in found:  # a future is not in the graph
            found.add(key)
            waiting += graph[key].dependencies
    return found


def _name(key: Hashable) -> str:
    return str(key[0] if isinstance(key, tuple) else key)


def _unfused(node: Any) -> Iterator[Any]:
    if isinstance(node, Task) and node.has_subgraph():
        for inner in node.args[0].values():
            yield from _unfused(inner)
    else:
        yield node


def _tasks(node: Any) -> list[Task]:
    """The tasks in a node. Persisted data is none, though it keeps the name of its last task."""
    return [each for each in _unfused(node) if isinstance(each, Task)]


def _reorderings(node: object) -> Iterator[str]:
    for task in _tasks(node):
        name, function = _name(task.key).split("-")[0], getattr(task.func, "__name__", "")
        if name in _RACING + _REGROUPING:
            yield name
        elif function in _DRAWING and task.func.__module__.startswith("dask."):
            yield function
        elif name == "blockwisemerge" and _lookup(task) is None:
            yield name


def _reductions(graph: Graph, keys: Iterable[Hashable]) -> set[Hashable]:
    """Those that the rows come out of, as of a groupby. A mean that is subtracted moves no rows."""
    found, seen, waiting = set(), set(), list(keys)
    while waiting:
        if (key := waiting.pop()) in seen or key not in graph:
            continue
        seen.add(key)
        tasks = _tasks(graph[key])
        if any("-tree-" in _name(task.key) for task in tasks):
            found.add(key)
        elif _reads_parquet(graph[key]):  # the rows come straight from the files
            return set()
        else:
            waiting += graph[key].dependencies - {_lookup(task) for task in tasks}
    return found


def _lookup(task: Task) -> Hashable | None:
    """The right side of a merge, if it may be a table of one partition, which moves no rows."""
    if _name(task.key).startswith("blockwisemerge-") and task.args[1].key[1] == 0:
        return task.args[1].key
    return None


def _reads_parquet(node: object) -> bool:
    return any("parquet" in _name(task.key) and not task.dependencies for task in _tasks(node))


def _sorted_by_index(collection: Data, graph: Graph, upstream: set[Hashable]) -> bool | None:
    lookups = {_lookup(task) for key in upstream for task in _tasks(graph[key])}
    parts = {
        _name(node.key): node.value
        for key in upstream - lookups
        for node in _unfused(graph[key])
        if isinstance(node, DataNode) and _name(node.key).startswith("frompandas-")
    }
    if is_lazy_array(collection) and not parts:
        return False
    from daskgmm._engine.input import expressions

    if not is_lazy_array(collection) and (found := expressions.was_sorted(collection)) is not None:
        return found
    if not parts:
        return False
    return True if expressions.come_from_a_sorted_frame(parts) else None
