"""Where tasks run: on the active Dask scheduler, with what a fit needs of it."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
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
from daskgmm._engine.graphs import Graph, cull, sealed, unique_name
from daskgmm._engine.scan.memory import free_memory
from daskgmm._engine.threads import ThreadMap, count_threads, single_threaded_blas

# Of free memory. The rest is for partitions in flight, which take a few times their size to read.
_CACHE_SHARE = 0.25
# Of a worker's memory. Blocks that a task is using cannot be spilled.
_IN_USE_SHARE = 0.1


@dataclass(frozen=True)
class Home:
    """A worker that holds cached blocks."""

    address: str
    n_threads: int
    room: float  # bytes of blocks that its threads may have in use at once


@dataclass(frozen=True)
class Layout:
    """Who will run a scan."""

    n_threads: int  # in all
    # Of the blocks that a cluster caches. None for one that is still to be computed.
    homes: Mapping[Hashable, Home | None] = field(default_factory=dict)


class Local:
    """Any scheduler on this machine. Cached blocks live in this process."""

    def __init__(self, get: Callable[..., Any], n_threads: int) -> None:
        self.get = get
        self.n_threads = n_threads  # that share one copy of a block
        self.pinned: dict[Hashable, Any] = {}
        self._width = count_threads()

    def annotate(self, layers: list[Layer]) -> None:
        """Take up the annotations of the input's layers. Only a cluster has a use for them."""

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
        """Only a cluster has cores that the driver cannot use itself."""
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
    """Dask's default scheduler, on threads of our own."""

    def __init__(self, pool: Executor, n_threads: int) -> None:
        get = partial(dask.threaded.get, pool=pool)
        super().__init__(get if n_threads > 1 else get_sync, n_threads)
        self.pool = pool

    def run_light(self, graph: Graph, root: Hashable) -> Any:
        """Level by level. Dask's 0.2 ms a task would double a small pass."""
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
        # One task a block: the scheduler would spread its pieces, and copy it to every worker.
        super().__init__(client.get, 1)
        self._annotations: dict[Hashable, Any] = {}  # of the input's tasks, by key
        self._inherited: dict[str, Any] = {}  # by all other tasks
        self._homes: dict[str, Home] = {}  # by address

    def annotate(self, layers: list[Layer]) -> None:
        """The input's tasks keep theirs. Ours get the last, but no function of the input's keys."""
        if annotated := [layer.annotations for layer in layers if layer.annotations]:
            self._annotations = {key: layer.annotations for layer in layers for key in layer}
            self._inherited = {k: v for k, v in annotated[-1].items() if not callable(v)}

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
        """The jobs travel as one, since they share most of what they hold."""
        n_tasks = min(len(jobs), sum(self.client.nthreads().values()))
        if n_tasks < max(min(own_threads, self._width), 2):
            return None
        shared, name = (unique_name("jobs"), 0), unique_name("job")
        tasks: Graph = {
            (name, i): Task((name, i), _do_jobs, function, TaskRef(shared), slice(i, None, n_tasks))
            for i in range(n_tasks)
        }
        graph = tasks | {shared: Task(shared, bytes, cloudpickle.dumps(jobs))}
        with warnings.catch_warnings():  # scattered, they would not outlive a lost worker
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
        def importable() -> bool:  # nested, so that it travels by value
            try:
                importlib.import_module("daskgmm")
            except ImportError:
                return False
            return True

        found = self.client.run(importable, on_error="ignore")
        if not found:  # an adaptive cluster starts its first worker for a task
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
        holders = self.client.who_has(list(self.pinned.values())) if self.pinned else {}
        # Asking is a tenth of a short pass, and a scan of cached blocks goes where they are.
        if sum(bool(at) and at[0] in self._homes for at in holders.values()) < n_blocks:
            self._homes = {
                address: Home(address, each["nthreads"], _IN_USE_SHARE * each["memory_limit"])
                for address, each in self._workers().items()
            }
        homes = {key: self._homes.get(at[0]) if at else None for key, at in holders.items()}
        n_threads = sum(worker.n_threads for worker in self._homes.values())
        return Layout(max(n_threads, 1), dict.fromkeys(self.pinned) | homes)

    def release(self) -> None:
        for future in self.pinned.values():
            future.release()
        super().release()


def _do_jobs(function: Callable[[Any], Any], pickled: bytes, own: slice) -> list[Any]:
    """Each task opens its own copy, which it may change."""
    with single_threaded_blas():
        return list(map(function, cloudpickle.loads(pickled)[own]))


@contextmanager
def open_backend(lazy: bool) -> Iterator[tuple[Local, Callable[..., Iterable[Any]]]]:
    """The backend and a parallel `map` for the driver. Nothing of either outlives the block.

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
        if hasattr(client := getattr(get, "__self__", None), "scheduler_info"):
            backend = Cluster(client)
        elif lazy and dask.config.get("pool", None):
            backend = Local(get, 1)
        elif get is dask.threaded.get:
            backend = Threads(threads, width)
        elif get is dask.multiprocessing.get:  # left alone, it starts processes for each scan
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
