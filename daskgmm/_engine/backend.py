"""Where tasks run: on the active Dask scheduler, with what a fit needs of it."""

from __future__ import annotations

import importlib
import threading
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import dask
import dask.multiprocessing
import dask.threaded
from dask._task_spec import cull
from dask.base import get_scheduler
from dask.local import get_sync
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task
from threadpoolctl import ThreadpoolController

from daskgmm._engine.memory import free_memory

Graph = dict[Hashable, Any]

# Of free memory. The rest is for partitions in flight, which take a few times their size to read.
_CACHE_SHARE = 0.25


def unique_name(kind: str) -> str:
    """A new task name. Dask groups its timings by the part before the dash."""
    return f"daskgmm_{kind}-{uuid.uuid4().hex}"


class Local:
    """Threads, processes or no concurrency at all. Cached blocks live in this process."""

    def __init__(self, get: Callable[..., Any], n_threads: int) -> None:
        self.get = get
        self.n_threads = n_threads  # that share one copy of a block
        self.pinned: dict[Hashable, Any] = {}

    def run(self, graph: Graph, keys: list[Hashable]) -> Any:
        return self.get(cull(graph, keys), keys)

    def cache_budget(self) -> int:
        return int(_CACHE_SHARE * free_memory())

    def pin(self, graph: Graph, keys: list[Hashable]) -> None:
        self.pinned.update(zip(keys, self.run(graph, keys), strict=True))

    def handle(self, key: Hashable) -> Any:
        """What stands for a pinned block among a task's arguments."""
        return DataNode(None, self.pinned[key])

    def release(self) -> None:
        self.pinned.clear()


class Cluster(Local):
    """A distributed Client. Cached blocks are futures, so a lost one is computed again."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self._check_installed()
        # One task a block: the scheduler would spread its pieces, and copy it to every worker.
        super().__init__(client.get, 1)

    def _workers(self) -> Iterable[Mapping[str, Any]]:
        return self.client.scheduler_info(n_workers=-1)["workers"].values()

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
            raise ModuleNotFoundError(
                f"daskgmm cannot be imported on {', '.join(lacking[:5])}. Install daskgmm, in the "
                "version that runs here, on the scheduler and on every worker."
            )

    def cache_budget(self) -> int:
        workers = list(self._workers())
        free = (
            (worker["memory_limit"] or free_memory() / len(workers)) - worker["metrics"]["memory"]
            for worker in workers
        )
        return int(_CACHE_SHARE * sum(max(room, 0) for room in free))

    def pin(self, graph: Graph, keys: list[Hashable]) -> None:
        # Never wait here: inside a task, that could take the last free thread.
        futures = self.client.get(cull(graph, keys), keys, sync=False)
        self.pinned.update(zip(keys, futures, strict=True))

    def handle(self, key: Hashable) -> Any:
        return self.pinned[key]

    def release(self) -> None:
        for future in self.pinned.values():
            future.release()
        super().release()


def n_threads() -> int:
    """How many threads the driver may use for rows that it holds itself."""
    scheduler = dask.config.get("scheduler", None)
    if scheduler in ("sync", "synchronous", "single-threaded", get_sync):
        return 1
    return dask.config.get("num_workers", None) or CPU_COUNT


@contextmanager
def open_backend(lazy: bool) -> Iterator[tuple[Local, Callable[..., Iterable[Any]]]]:
    """The backend and a parallel `map` for the driver. Nothing of either outlives the block.

    Rows in this process's memory are never sent elsewhere, whatever scheduler is active.
    """
    with ExitStack() as stack:

        def own(pool: Executor) -> Executor:
            stack.callback(pool.shutdown, cancel_futures=True)
            return pool

        stack.enter_context(_single_threaded_blas())
        width = n_threads()
        threads = own(ThreadPoolExecutor(width, thread_name_prefix="daskgmm"))
        get = (get_scheduler() if lazy else None) or dask.threaded.get
        backend: Local
        if hasattr(client := getattr(get, "__self__", None), "scheduler_info"):
            backend = Cluster(client)
        elif lazy and dask.config.get("pool", None):
            backend = Local(get, 1)
        elif get is dask.threaded.get:
            backend = Local(partial(get, pool=threads) if width > 1 else get_sync, width)
        elif get is dask.multiprocessing.get:  # left alone, it starts processes for each scan
            processes = own(ProcessPoolExecutor(width, dask.multiprocessing.get_context()))
            backend = Local(partial(get, pool=processes, chunksize=1), 1)
        else:
            backend = Local(get, 1)
        stack.callback(backend.release)
        yield backend, threads.map if width > 1 else map


_blas_lock = threading.Lock()
_blas_controller = cache(ThreadpoolController)


@contextmanager
def _single_threaded_blas() -> Iterator[None]:
    """Keep BLAS's spinning threads off our cores.

    The limit is process-wide, and only the thread that set it can lift it. So of fits that
    overlap, the first alone sets it.
    """
    with ExitStack() as stack:
        if _blas_lock.acquire(blocking=False):
            stack.callback(_blas_lock.release)
            stack.enter_context(_blas_controller().limit(limits=1, user_api="blas"))
        yield
