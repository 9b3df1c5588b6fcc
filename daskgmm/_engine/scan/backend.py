"""Runs tasks and caches blocks on whichever Dask scheduler is active."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cloudpickle
import dask
import dask.multiprocessing
import dask.threaded
from dask.base import get_scheduler
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.local import get_sync
from dask.task_spec import DataNode, Task, TaskRef

from daskgmm._engine.errors import not_installed
from daskgmm._engine.graphs import Graph, client_of, cull, sealed, unique_name
from daskgmm._engine.scan.memory import free_memory
from daskgmm._engine.threads import ThreadMap, count_threads, single_threaded_blas
from daskgmm._types import Mapper

# The cache may take this share of the free memory. The rest is for the partitions that are being
# read, which takes a few times their size.
_CACHE_SHARE = 0.25
# The blocks that tasks are using may take this share of a worker's memory. They cannot be spilled.
_IN_USE_SHARE = 0.1
# These annotations name the workers that may run a task.
_PLACEMENT = ("workers", "allow_other_workers")


@dataclass(frozen=True)
class Worker:
    """A worker that holds cached blocks."""

    address: str
    n_threads: int
    room: float  # bytes of blocks that its threads may have in use at once


@dataclass(frozen=True)
class Layout:
    """The threads that will run a scan, and where the cached blocks are."""

    n_threads: int  # of all workers together
    # The worker that holds each block that a cluster caches, or None if it is not yet computed.
    holders: Mapping[Hashable, Worker | None] = field(default_factory=dict)
    # Dask counts retries by task, so partitions that may be retried must not share one.
    retries: bool = False


class Local:
    """Any scheduler on this machine. Cached blocks live in this process."""

    def __init__(self, get: Callable[..., Any], n_threads: int) -> None:
        self.get = get
        self.n_threads = n_threads  # the threads that share one copy of a block
        self.pinned: dict[Hashable, Any] = {}
        self._width = count_threads()

    def annotate(self, layers: list[Layer], graph: Graph, blocks: list[Hashable]) -> None:
        """Adopt the annotations of the input's layers. Only a cluster has a use for them."""

    def memory_per_thread(self) -> float | None:
        """The least memory that a thread of a cluster's worker has. None on this machine."""
        return None

    def is_annotated_as_ours(self, key: Hashable) -> bool:
        """Whether this task of the input would keep its annotations inside one of ours."""
        return True

    def run(self, graph: Graph, keys: list[Hashable]) -> Any:
        return self.get(self._prepared(graph, keys), keys)

    def _prepared(self, graph: Graph, keys: list[Hashable]) -> Any:
        return cull(graph, keys)

    def run_light(self, graph: Graph, root: Hashable) -> Any:
        """Run tasks that read no source, and whose results all fit in memory at once."""
        return self.run(graph, [root])[0]

    def elsewhere(
        self, function: Callable[[Any], Any], jobs: Sequence[Any], own_threads: int
    ) -> list[Any] | None:
        """Run the jobs on workers, or return None if this process would do as well."""
        return None

    def cache_budget(self) -> int:
        return int(_CACHE_SHARE * free_memory())

    def pin(self, graph: Graph, keys: list[Hashable]) -> None:
        self.pinned.update(zip(keys, self.run(graph, keys), strict=True))

    def cached(self, key: Hashable) -> Any:
        """What stands for a block among a task's arguments, or None if it is not cached."""
        return DataNode(None, self.pinned[key]) if key in self.pinned else None

    def layout(self, n_blocks: int) -> Layout:
        return Layout(self._width)

    def release(self) -> None:
        self.pinned.clear()


class Threads(Local):
    """Dask's default scheduler, on a thread pool that lasts as long as the call."""

    def __init__(self, pool: Executor, n_threads: int) -> None:
        get = partial(dask.threaded.get, pool=pool)
        super().__init__(get if n_threads > 1 else get_sync, n_threads)
        self.pool = pool

    def run_light(self, graph: Graph, root: Hashable) -> Any:
        """Run the tasks without Dask, whose 0.2 ms for each would double a small pass."""
        done: dict[Hashable, Any] = {}

        def call(task: Task) -> Any:
            return task({key: done[key] for key in task.dependencies})

        while root not in done:
            ready = [t for k, t in graph.items() if k not in done and t.dependencies <= done.keys()]
            mapper = self.pool.map if min(len(ready), self.n_threads) > 1 else map
            done |= dict(zip((task.key for task in ready), mapper(call, ready), strict=True))
        return done[root]


class Cluster(Local):
    """A distributed Client. Cached blocks are futures, so a lost one is computed again."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self._check_installed()
        # A block gets one task. Given several, the scheduler would copy it to every worker.
        super().__init__(client.get, 1)
        self._annotations: dict[Hashable, Any] = {}  # of the input's tasks, by key
        self._inherited: dict[str, Any] = {}  # by all other tasks
        self._known_workers: dict[str, Worker] = {}  # by address

    def annotate(self, layers: list[Layer], graph: Graph, blocks: list[Hashable]) -> None:
        """The input's tasks keep their annotations, and ours inherit those that were set last.

        They do not inherit a function of the input's keys, nor workers that differ by partition.
        """
        if annotated := [layer.annotations for layer in layers if layer.annotations]:
            self._annotations = {key: layer.annotations for layer in layers for key in layer}
            self._inherited = {k: v for k, v in annotated[-1].items() if not callable(v)}
            wanted = self._inherited.get("workers")
            if any(workers != wanted for workers in self._workers_named_for(graph, blocks)):
                self._inherited = {k: v for k, v in self._inherited.items() if k not in _PLACEMENT}

    def _workers_named_for(self, graph: Graph, blocks: list[Hashable]) -> Iterator[Any]:
        """The nearest `workers` annotations upstream of the blocks, and None for a path without."""
        waiting, seen = list(blocks), set()
        while waiting:
            if (key := waiting.pop()) in seen or key not in graph:
                continue
            seen.add(key)
            workers = (self._annotations.get(key) or {}).get("workers")
            if workers is None and graph[key].dependencies:
                waiting += graph[key].dependencies
            else:
                yield workers

    def memory_per_thread(self) -> float | None:
        def share(worker: dict[str, Any]) -> float:
            """Results of tasks can be spilled to disk, so they do not count as taken."""
            taken = worker["metrics"]["memory"] - worker["metrics"].get("managed_bytes", 0)
            return max(worker["memory_limit"] - max(taken, 0), 0) / worker["nthreads"]

        return min(map(share, self._workers().values()), default=None)

    def is_annotated_as_ours(self, key: Hashable) -> bool:
        return (self._annotations.get(key, self._inherited) or {}) == self._inherited

    def _prepared(self, graph: Graph, keys: list[Hashable]) -> Any:
        graph = sealed(cull(graph, keys))
        if not self._annotations:
            return graph
        groups: dict[int, tuple[Graph, Any]] = {}  # a layer for each set of annotations
        for key, task in graph.items():
            annotations = self._annotations.get(key, self._inherited)
            tasks, _ = groups.setdefault(id(annotations), ({}, annotations))
            tasks[key] = task
        layers = {unique_name("layer"): MaterializedLayer(*group) for group in groups.values()}
        return HighLevelGraph(layers, {name: set() for name in layers})

    def run_light(self, graph: Graph, root: Hashable) -> Any:
        """The last merge runs here, which saves a transfer and a round of the scheduler."""
        keys = list(graph[root].dependencies)
        return graph[root](dict(zip(keys, self.run(graph, keys), strict=True)))

    def elsewhere(
        self, function: Callable[[Any], Any], jobs: Sequence[Any], own_threads: int
    ) -> list[Any] | None:
        """The jobs are pickled together, since they share most of what they hold."""
        n_tasks = min(len(jobs), sum(self.client.nthreads().values()))
        if n_tasks < max(min(own_threads, self._width), 2):
            return None
        shared, name = (unique_name("jobs"), 0), unique_name("job")
        tasks: Graph = {
            (name, i): Task((name, i), _do_jobs, function, TaskRef(shared), slice(i, None, n_tasks))
            for i in range(n_tasks)
        }
        graph = tasks | {shared: Task(shared, bytes, cloudpickle.dumps(jobs))}
        with warnings.catch_warnings():  # Scattered jobs would be lost with their worker.
            warnings.filterwarnings("ignore", "Sending large graph")
            parts = self.run(graph, list(tasks))
        return [parts[i % n_tasks][i // n_tasks] for i in range(len(jobs))]

    def _workers(self) -> dict[str, dict[str, Any]]:
        workers = self.client.scheduler_info(n_workers=-1)["workers"]
        return {
            address: each | {"memory_limit": each["memory_limit"] or free_memory() / len(workers)}
            for address, each in workers.items()
        }

    def _check_installed(self) -> None:
        def importable() -> bool:  # It is nested, so that it is pickled by value.
            try:
                importlib.import_module("daskgmm")
            except ImportError:
                return False
            return True

        found = self.client.run(importable, on_error="ignore")
        if not found:  # An adaptive cluster starts its first worker only for a task.
            key = unique_name("check")
            found["a new worker"] = self.client.get({key: Task(key, importable)}, key)
        found["the scheduler"] = self.client.run_on_scheduler(importable)
        if lacking := [str(host) for host, installed in found.items() if not installed]:
            raise not_installed(", ".join(lacking[:5]))

    def cache_budget(self) -> int:
        free = (
            each["memory_limit"] - each["metrics"]["memory"] for each in self._workers().values()
        )
        return int(_CACHE_SHARE * sum(max(room, 0) for room in free))

    def pin(self, graph: Graph, keys: list[Hashable]) -> None:
        # Never wait here: inside a task, that could take the last free thread.
        futures = self.client.get(self._prepared(graph, keys), keys, sync=False)
        self.pinned.update(zip(keys, futures, strict=True))

    def cached(self, key: Hashable) -> Any:
        return self.pinned.get(key)

    def layout(self, n_blocks: int) -> Layout:
        addresses = self.client.who_has(list(self.pinned.values())) if self.pinned else {}
        # Listing the workers takes a tenth of a short pass, so we skip it if we know every holder.
        if sum(bool(at) and at[0] in self._known_workers for at in addresses.values()) < n_blocks:
            self._known_workers = {
                address: Worker(address, each["nthreads"], _IN_USE_SHARE * each["memory_limit"])
                for address, each in self._workers().items()
            }
        holders = {
            key: self._known_workers.get(at[0]) if at else None for key, at in addresses.items()
        }
        n_threads = sum(worker.n_threads for worker in self._known_workers.values())
        annotations = dask.get_annotations(), *self._annotations.values()
        retries = any(each and each.get("retries") for each in annotations)
        return Layout(max(n_threads, 1), dict.fromkeys(self.pinned) | holders, retries)

    def release(self) -> None:
        for future in self.pinned.values():
            future.release()
        super().release()


def _do_jobs(function: Callable[[Any], Any], pickled: bytes, own: slice) -> list[Any]:
    """Each task unpickles its own copy of the jobs, so it may change them."""
    with single_threaded_blas():
        return list(map(function, cloudpickle.loads(pickled)[own]))


@contextmanager
def open_backend(lazy: bool) -> Iterator[tuple[Local, Mapper]]:
    """The backend and a parallel `map` for the driver. Both are shut down at the end.

    Rows in this process's memory are never sent elsewhere, whatever scheduler is active.
    """
    with ExitStack() as stack:

        def own(pool: Executor) -> Executor:
            stack.callback(pool.shutdown, cancel_futures=True)
            return pool

        stack.enter_context(single_threaded_blas())
        width = count_threads()
        threads = own(ThreadPoolExecutor(width, thread_name_prefix="daskgmm"))
        get = (get_scheduler() if lazy else None) or dask.threaded.get
        backend: Local
        if (client := client_of(get)) is not None:
            backend = Cluster(client)
        elif lazy and dask.config.get("pool", None):
            backend = Local(get, 1)
        elif get is dask.threaded.get:
            backend = Threads(threads, width)
        elif get is dask.multiprocessing.get:  # Dask would start new processes for each scan.
            backend = Local(partial(_get_on_processes, own(_process_pool(width))), 1)
        else:
            backend = Local(get, 1)
        stack.callback(backend.release)
        yield backend, ThreadMap(threads) if width > 1 else map


def _process_pool(width: int) -> Executor:
    """Processes that start as Dask's own do, with the user's initializer."""
    return ProcessPoolExecutor(
        width,
        dask.multiprocessing.get_context(),
        dask.multiprocessing.initialize_worker_process,
        (dask.config.get("multiprocessing.initializer", None),),
    )


def _get_on_processes(pool: Executor, graph: Graph, keys: list[Hashable]) -> Any:
    with warnings.catch_warnings():  # Dask cannot know that our pool has run the initializer
        warnings.filterwarnings("ignore", "The ``initializer`` argument is ignored")
        return dask.multiprocessing.get(graph, keys, pool=pool, chunksize=1)
