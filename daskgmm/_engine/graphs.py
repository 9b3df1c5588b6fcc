"""The task graphs of Dask collections. The private names of Dask's core are imported here alone."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import dask
from dask._task_spec import convert_legacy_graph
from dask._task_spec import cull as cull
from dask.delayed import Delayed
from dask.highlevelgraph import Layer

from daskgmm._engine.kinds import is_lazy, is_lazy_array
from daskgmm._types import Data

Graph = dict[Hashable, Any]

_config_lock, _config = threading.Lock(), ExitStack()
_n_config_users = 0


def add_blocks(collection: Data, graph: Graph, optimize: bool) -> list[Hashable]:
    """Add a collection's tasks to the graph, and return its blocks' keys in order."""
    with untuned():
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
    if not is_lazy_array(data):  # a frame has layers only where it was made from delayed objects
        operands = (operand for step in data.expr.walk() for operand in step.operands)
        parts = [operand for operand in operands if isinstance(operand, Delayed)]
    return [layer for part in parts for layer in getattr(part.dask, "layers", {}).values()]


@contextmanager
def untuned() -> Iterator[None]:
    """Dask's tuning merges Parquet partitions: blocks would no longer pair, nor fit in memory.

    The setting is process-wide, so threads share it. They must not wait for each other: optimising
    may compute, and on a worker that needs a free thread.
    """
    global _n_config_users
    with _config_lock:
        if _n_config_users == 0:
            _config.enter_context(dask.config.set({"optimization.tune.active": False}))
        _n_config_users += 1
    try:
        yield
    finally:
        with _config_lock:
            _n_config_users -= 1
            if _n_config_users == 0:
                _config.close()
