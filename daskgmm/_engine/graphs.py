"""The task graphs of Dask collections. Private names of Dask's core are imported here."""

from __future__ import annotations

import pickle
import uuid
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from inspect import isfunction
from operator import call, is_
from typing import Any

import cloudpickle
from dask._task_spec import convert_legacy_graph
from dask._task_spec import cull as cull
from dask.base import get_scheduler
from dask.delayed import Delayed
from dask.highlevelgraph import Layer
from dask.task_spec import DataNode, GraphNode, Task, TaskRef

from daskgmm._engine.errors import plain_errors
from daskgmm._engine.input.kinds import is_lazy, is_lazy_array
from daskgmm._types import Data

Graph = dict[Hashable, Any]

# The bytes that one graph may carry of a value. From 10 MB on, Dask warns that a graph is slow.
_LARGEST_PART = 8_000_000


def unique_name(kind: str) -> str:
    """A new task name. Dask groups its timings by the part before the dash."""
    return f"daskgmm_{kind}-{uuid.uuid4().hex}"


class Opaque:
    """Wraps a function so that Dask names it without hashing the model that it holds."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.__name__ = "daskgmm"
        self.token = unique_name("output")

    def __dask_tokenize__(self) -> str:
        return self.token

    def __call__(self, *blocks: Any) -> Any:
        with plain_errors():
            return self.function(*blocks)


def held_once(key: Hashable, value: Any) -> Graph:
    """A graph in which one key holds a value that many tasks need, such as a large model.

    A value that is too large for a graph goes to a cluster ahead of it, in parts. These are tasks,
    because scattered data would be lost with its worker.
    """
    client = client_of(get_scheduler())
    if client is None or len(pickled := cloudpickle.dumps(value)) <= _LARGEST_PART:
        return {key: DataNode(key, value)}
    parts = [
        client.submit(bytes, pickled[start : start + _LARGEST_PART], pure=False)
        for start in range(0, len(pickled), _LARGEST_PART)
    ]
    return {key: Task(key, _unpickled, *parts)}


def client_of(get: Any) -> Any:
    """The distributed Client that a scheduler's function belongs to, or None."""
    client = getattr(get, "__self__", None)
    return client if hasattr(client, "scheduler_info") else None


def _unpickled(*parts: bytes) -> Any:
    return pickle.loads(b"".join(parts))


def add_blocks(collection: Data, graph: Graph, optimize: bool = False) -> list[Hashable]:
    """Add a collection's tasks to the graph, and return its blocks' keys in order."""
    handles = collection.to_delayed(optimize_graph=optimize)
    if is_lazy_array(collection):
        handles = handles.ravel().tolist()
    graph.update(convert_legacy_graph(dict(handles[0].dask)))
    return [handle.key for handle in handles]


def layers(data: Data) -> list[Layer]:
    """The layers behind a collection, sources first. Only layers carry Dask's annotations."""
    if not is_lazy(data):
        return []
    parts = [data]
    if not is_lazy_array(data):  # A frame has layers only if it was made from delayed objects.
        operands = (operand for step in data.expr.walk() for operand in step.operands)
        parts = [operand for operand in operands if isinstance(operand, Delayed)]
    return [layer for part in parts for layer in getattr(part.dask, "layers", {}).values()]


def absorb(tasks: list[Task], graph: Graph, may_absorb: Callable[[Hashable], bool]) -> list[Task]:
    """Fuse each task with all steps upstream of it, if it shares nothing but sources with others.

    A step that several tasks need, such as a shuffle or a mean, stays with the scheduler, and so do
    the steps after it.
    """
    n_users: Counter[Hashable] = Counter()
    reached = []
    for task in tasks:
        own, waiting = set(), list(task.dependencies)
        while waiting:
            if (key := waiting.pop()) in graph and key not in own:  # a future is not in the graph
                own.add(key)
                n_users[key] += 1
                if n_users[key] == 1:
                    waiting += graph[key].dependencies
        reached.append(own)

    def is_movable(key: Hashable) -> bool:
        node = graph[key]
        return n_users[key] == 1 and may_absorb(key) and not (node.block_fusion or node.is_coro)

    def fused(task: Task, upstream: set[Hashable]) -> Task:
        moved = {key for key in upstream if is_movable(key)}
        if any(graph[key].dependencies for key in upstream - moved):
            return task
        return Task.fuse(task, *(graph[key].substitute({}, key=key) for key in moved), key=task.key)

    return list(map(fused, tasks, reached))


def postponed(task: Task) -> Task:
    """An argument that arrives as a function, which runs this task only when it is called."""
    keys = list(task.dependencies)
    return Task(None, _bind, {task.key: task}, keys, *map(TaskRef, keys))


def _bind(hidden: Graph, keys: list[Hashable], *values: Any) -> Callable[[], Any]:
    (task,) = hidden.values()
    return partial(task, dict(zip(keys, values, strict=True)))


def sealed(graph: Graph) -> Graph:
    """The same tasks, with this package's objects pickled separately and unpickled as they run.

    A worker that lacks daskgmm then fails the task. Otherwise it could not read the scheduler's
    message, and would silently drop out of the cluster.
    """
    packed: dict[int, Task] = {}  # by identity, so that a model is pickled once

    def seal(part: Any) -> Any:
        if type(part) is Task:
            parts = (part.func, *part.args)
            if all(map(is_, new := list(map(seal, parts)), parts)):
                return part
            return Task(part.key, call, *new, _data_producer=part.data_producer, **part.kwargs)
        if type(part) is dict and isinstance(next(iter(part.values()), None), GraphNode):
            inner = {key: seal(node) for key, node in part.items()}  # fused or postponed tasks
            return part if all(map(is_, inner.values(), part.values())) else inner
        value = part.value if isinstance(part, DataNode) else part
        owner = value if isfunction(value) else type(value)
        if not str(owner.__module__).startswith("daskgmm."):
            return part
        if id(value) not in packed:
            packed[id(value)] = Task(None, pickle.loads, cloudpickle.dumps(value))
        if isinstance(part, DataNode):  # Other tasks may refer to its key.
            return packed[id(value)].substitute({}, key=part.key)
        return packed[id(value)]

    return {key: seal(node) if type(node) is Task else node for key, node in graph.items()}
