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

from daskgmm._types import Mapper


@dataclass(frozen=True)
class ThreadMap:
    """`map` on a pool. A copy that is sent to a worker has no pool, and is the plain one."""

    pool: Executor | None

    def __call__(self, function: Callable[..., Any], *items: Iterable[Any]) -> Iterable[Any]:
        return map(function, *items) if self.pool is None else self.pool.map(function, *items)

    def __reduce__(self) -> tuple[type[ThreadMap], tuple[None]]:
        return ThreadMap, (None,)


def count_threads() -> int:
    """The threads for work in this process. If it is one of several jobs, it takes its share."""
    scheduler = dask.config.get("scheduler", None)
    if scheduler in ("sync", "synchronous", "single-threaded", get_sync):
        return 1
    if chosen := dask.config.get("num_workers", None):
        return chosen
    if _running_worker() is not None:
        return 1
    if get_active_backend()[0].nesting_level:  # joblib sets this variable to a job's share.
        return min(int(os.environ.get("NUMBA_NUM_THREADS", 1)), CPU_COUNT)
    return CPU_COUNT


@contextmanager
def own_threads() -> Iterator[Mapper]:
    """A parallel `map` for rows in memory. It costs nothing unless it is called."""
    with ExitStack() as stack:

        @cache
        def pool() -> Executor:
            stack.enter_context(single_threaded_blas())
            return stack.enter_context(ThreadPoolExecutor(count_threads(), "daskgmm"))

        yield lambda function, *items: pool().map(function, *items)


def threads_for_task(wanted: int) -> int:
    """The wanted number of threads, or fewer if the worker that runs this task has fewer."""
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


class _BlasLimit:
    """Keeps BLAS to one thread for as long as any of our calls runs, in whichever thread.

    The limit is process-wide, but threadpoolctl lets only the thread that set it lift it. So if the
    first caller finishes before the others, it hands the limit to a thread that does nothing else.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_callers = 0
        self._handed_over = ExitStack()
        self._controller = cache(ThreadpoolController)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            own = self._set() if self._n_callers == 0 else None
            self._n_callers += 1
        try:
            yield
        finally:
            with self._lock:
                self._n_callers -= 1
                if own is not None:
                    own.close()
                if self._n_callers == 0:
                    self._handed_over.close()
                elif own is not None:
                    self._hand_over()

    def _set(self) -> ExitStack:
        limit = ExitStack()
        limit.enter_context(self._controller().limit(limits=1, user_api="blas"))
        return limit

    def _hand_over(self) -> None:
        keeper = self._handed_over.enter_context(ThreadPoolExecutor(1, "daskgmm"))
        limit = keeper.submit(self._set).result()
        self._handed_over.callback(lambda: keeper.submit(limit.close).result())


# BLAS's threads spin while they wait, which would take the cores from ours.
single_threaded_blas = _BlasLimit()
