"""The plans of Dask frames. The private names of `dask.dataframe` are imported here alone.

That package is slow to import, so import this module only once there is a frame.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import pandas as pd
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._expr import Blockwise, PartitionsFiltered, Projection
from dask.dataframe.dask_expr._merge import Merge
from dask.dataframe.dask_expr.io.io import FromPandas
from dask.task_spec import DataNode, Task, TaskRef

from daskgmm._types import Data


def planned_inputs(frame: Data) -> list[Data]:
    """The collections that a frame's last step takes, once Dask has optimised the whole."""
    return [new_collection(step) for step in frame.optimize(fuse=False).expr.dependencies()]


def was_sorted(frame: Data) -> bool | None:
    """Whether `from_pandas` has moved a frame's rows. None if its plan has other sources alone."""
    waiting, seen, sources = [frame.expr], set(), []
    while waiting:
        step = waiting.pop()
        if step._name in seen:
            continue
        seen.add(step._name)
        if isinstance(step, FromPandas):
            sources.append(step)
        is_lookup = isinstance(step, Merge) and step.how != "right" and step.right.npartitions == 1
        waiting += [step.left] if is_lookup else step.dependencies()
    return any(map(_sorts, sources)) if sources else None


def come_from_a_sorted_frame(parts: Mapping[str, Data]) -> bool:
    """Whether `from_pandas` has moved the rows of any of these partitions, given by task name.

    An array keeps the tasks of its frame and no plan, so this can tell only while the frame exists.
    """
    steps = [reference() for reference in FromPandas._instances.valuerefs()]
    return any(
        name in _names(step, part) for step in filter(_sorts, steps) for name, part in parts.items()
    )


def _sorts(step: object) -> bool:
    if not isinstance(step, FromPandas):
        return False
    return step.sort and not step.operand("frame").index.is_monotonic_increasing


def _names(step: FromPandas, part: Data) -> Iterator[str]:
    """The task names that the step has for all its columns, and for those of this partition."""
    yield step._name
    columns = [part.name] if part.ndim == 1 else part.columns.tolist()
    for lengths in None, step.operand("_pd_length_stats"):  # `len(frame)` fills these in
        changes = {"columns": columns, "_series": part.ndim == 1, "_pd_length_stats": lengths}
        yield step.substitute_parameters(changes)._name


def select(frame: Data, columns: list[Hashable]) -> Data:
    """`frame[columns]`, with the frame's own partitions."""
    return new_collection(_LateProjection(frame.expr, columns))


class _LateProjection(Blockwise):
    """`frame[columns]`, hidden until Dask has tuned the graph.

    A projection that tuning can see merges Parquet partitions behind `npartitions`' back. This
    one still reads only its columns.
    """

    _parameters = ["frame", "wanted"]  # noqa: RUF012

    @property
    def _meta(self) -> pd.DataFrame:
        return self.frame._meta[self.wanted]

    @property
    def _projection_columns(self) -> list[Hashable]:
        """All, or the user's other branches would be merged and no longer pair with this one."""
        return self.frame.columns

    def _lower(self) -> Projection:
        return Projection(self.frame, self.wanted)


def map_numbered(frame: Data, function: Callable[..., Any], meta: pd.DataFrame) -> Data:
    """`function(partition, (number,))`. Unlike `partition_info`, `.partitions` keeps a number."""
    return new_collection(_MapNumbered(frame.expr, _Numbers(frame.npartitions), function, meta))


class _Numbers(PartitionsFiltered):
    """Dask selects from these as it does from the partitions."""

    _parameters = ["length", "_partitions"]  # noqa: RUF012
    _defaults = {"_partitions": None}  # noqa: RUF012
    _meta = 0  # as a scalar it does not keep the result from lining up with the frame

    def _divisions(self) -> tuple[None, ...]:
        return (None,) * (self.length + 1)

    def _filtered_task(self, name: Any, index: int) -> Any:
        return DataNode(name, (index,))


class _MapNumbered(Blockwise):
    _parameters = ["frame", "numbers", "function", "meta"]  # noqa: RUF012

    @property
    def _meta(self) -> pd.DataFrame:
        return self.meta

    def _divisions(self) -> Any:
        return self.frame.divisions

    def _task(self, name: Any, index: int) -> Task:
        rows, number = (TaskRef((each._name, index)) for each in (self.frame, self.numbers))
        return Task(name, self.function, rows, number)
