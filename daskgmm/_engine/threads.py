"""How many of this process's threads a call may use."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import dask
from dask.local import get_sync
from dask.system import CPU_COUNT
from joblib.parallel import get_active_backend
from threadpoolctl import ThreadpoolController


@dataclass(frozen=True)
class ThreadMap:
    """`map` on a pool. A copy that is sent to a worker has no pool, and is the plain one."""

    pool: Executor | None

    def __call__(self, function: Callable[..., Any], *items: Iterable[Any]) -> Iterable[Any]:
        return map(function, *items) if self.pool is None else self.pool.map(function, *items)

    def __reduce__(self) -> tuple[type[ThreadMap], tuple[None]]:
        return ThreadMap, (None,)


def count_threads() -> int:
    """For rows that the driver holds itself. A driver that is one of many jobs takes its share."""
    scheduler = dask.config.get("scheduler", None)
    if scheduler in ("sync", "synchronous", "single-threaded", get_sync):
        return 1
    if chosen := dask.config.get("num_workers", None):
        return chosen
    if _running_worker() is not None:
        return 1
    if get_active_backend()[0].nesting_level:  # joblib tells its processes their share
        return min(int(os.environ.get("NUMBA_NUM_THREADS", 1)), CPU_COUNT)
    return CPU_COUNT


@contextmanager
def own_threads() -> Iterator[Callable[..., Iterable[Any]]]:
    """A parallel `map` for rows in memory. It costs nothing unless it is called."""
    with ExitStack() as stack:
        pool = cache(lambda: stack.enter_context(ThreadPoolExecutor(count_threads(), "daskgmm")))
        yield lambda function, *items: pool().map(function, *items)


def threads_for_task(wanted: int) -> int:
    """As many as wanted, if the worker that runs this task has them."""
    worker = _running_worker()
    return wanted if worker is None else min(wanted, worker.state.nthreads)


def _running_worker() -> Any:
    """The worker whose task this thread runs, if any. `distributed` is slow to import."""
    if (distributed := sys.modules.get("distributed")) is None:
        return None
    try:
        return distributed.get_worker()
    except ValueError:
        return None


_blas_lock = threading.Lock()
_blas_controller = cache(ThreadpoolController)


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Keep BLAS's spinning threads off our cores.

    The limit is process-wide, and only the thread that set it can lift it. So of fits that
    overlap, the first alone sets it.
    """
    with ExitStack() as stack:
        if _blas_lock.acquire(blocking=False):
            stack.callback(_blas_lock.release)
            stack.enter_context(_blas_controller().limit(limits=1, user_api="blas"))
        yield
