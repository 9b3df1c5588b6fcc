"""Turns what went wrong in a task into an error that names the cause and the cure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager

from daskgmm._types import InputError

_ABSENT_COLUMNS = ("] not in index", "are in the [columns]")  # how pandas' messages end


def listed_problems(problems: Sequence[str]) -> str:
    """One message for all the columns that need attention."""
    if len(problems) == 1:
        return problems[0]
    return "\n- ".join(["Several columns need attention:", *problems])


def not_installed(where: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"daskgmm cannot be imported on {where}. Install daskgmm, in the version that runs here, "
        "on the scheduler and on every worker."
    )


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise what a task found as a ValueError of the caller's, without the worker's traceback."""
    try:
        yield
    except InputError as error:
        raise ValueError(error.args[0]) from None


@contextmanager
def scan_errors() -> Iterator[None]:
    """`plain_errors`, and the faults of the source and of the cluster."""
    try:
        with plain_errors():
            yield
    except KeyError as error:
        if not str(error).rstrip("'\"").endswith(_ABSENT_COLUMNS):
            raise
        raise ValueError(
            f"A file or partition of X lacks a column that is needed: {error.args[0]}. Dask takes "
            "the columns from the first file. Leave out the files that lack it, or the column "
            "with `columns=`."
        ) from error
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"A file that X reads is gone: {error}. It was moved or deleted after Dask listed it, "
            "or a worker cannot see it. Open the data again, from storage that all workers share."
        ) from error
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "daskgmm":
            raise
        raise not_installed("a worker that has just joined") from error
    except CancelledError as error:
        raise RuntimeError(
            "The cluster was restarted, or it lost or cancelled the tasks of this call. Call "
            "again once it is up, and first persist again whatever X had persisted."
        ) from error
