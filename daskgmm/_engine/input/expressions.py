"""Reads and optimises the plans of Dask frames without changing which rows they give.

Dask plans every selection of columns anew. It fuses more Parquet files into a partition when fewer
columns are read, and `sample`, `random_split` and `melt` give other rows or another order on other
partitions. So `X[columns]` need not have the rows of `X`, and this module finds plans that do.

All private names of `dask.dataframe` are imported here. That package is slow to import, so import
this module only once there is a Dask frame.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd
from dask._expr import optimize_until
from dask.base import collections_to_expr, tokenize
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._expr import ArrowStringConversion, Expr, Pos, Projection
from dask.dataframe.dask_expr._reductions import ApplyConcatApply
from dask.dataframe.dask_expr.io.io import IO, FromGraph, FromMap, FromPandas, FusedIO
from dask.dataframe.dask_expr.io.parquet import ReadParquet

from daskgmm._types import Data

# The name of a step that reads Parquet files into partitions that we have fixed.
FIXED_READ = "daskgmm_parquet"


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The lists below name Dask's classes of steps. A step that is in none of them, such as one that a
# later Dask adds or renames, is assumed to move rows and to depend on the partitions.

# These steps keep the order of the rows, and give the same rows on any partitions.
_ROW_BY_ROW = _names("""
    Abs Add AddPrefix AddPrefixSeries AddSuffix AddSuffixSeries And Apply ArrowStringConversion
    AsType AsUnknown Assign AssignIndex Between CaseWhen CatBlockwise Categorize ClearDivisions Clip
    ColumnsSetter ConcatIndexed ConcatUnindexed Div Drop DropnaFrame DropnaSeries EQ EQFrame
    EQSeries EnforceRuntimeDivisions Eval Loc
    ExplodeFrame ExplodeSeries Fillna Filter FloorDiv FunctionMap
    FunctionMapIndex GE GEFrame GESeries GT GTFrame GTSeries GetDummies Index Invert IsNa Isin LE
    LEFrame LESeries LT LTFrame LTSeries Map Mask MethodOperator Mod Mul NE NEFrame NESeries Neg
    NotNull Or Pos Pow Projection PropertyMap PropertyMapIndex Query RenameAxis RenameFrame
    RenameSeries Replace ResetIndex Round SetDivisions SplitMap Sqrt Sub ToDatetime ToFrame
    ToFrameIndex ToNumeric ToSeriesIndex ToTimedelta ToTimestamp UFuncElemwise VarColumns Where XOr
    _DeepCopy _DelayedExpr Concat StackPartition Repartition RepartitionDivisions RepartitionFreq
    RepartitionToFewer RepartitionToMore
""")
# These also keep the order, but may see where the partitions begin.
_IN_ORDER = _names("""
    MapPartitions Partitions RepartitionSize CreateOverlappingPartitions CumulativeBlockwise
    CumulativeFinalize FillnaCheck SplitTake
""")
# These reduce a column to a number that does not depend on the partitions.
_EXACT_REDUCTIONS = _names("Count Len Max Mean Min Sum Var")
# These choose their partitions by measuring the data, so each plan has its own.
_MEASURING = _names("SetIndex SortValues")
# These give the same set of rows on any partitions, as reductions do.
_SAME_SET = _MEASURING | _names("""
    BFill CumMax CumMin CumProd CumSum Diff DropDuplicates FFill JoinRecursive Merge
    RearrangeByColumn Shift Shuffle
""")


def _kind(step: Expr) -> str:
    """The name of the step's class, if it is one of Dask's own."""
    return type(step).__name__ if type(step).__module__.startswith("dask.") else ""


def _is_row_by_row(step: Expr) -> bool:
    if _kind(step) == "Merge":  # A lookup in a small table moves no rows.
        return step.how in ("left", "inner") and step.right.npartitions == 1
    return isinstance(step, IO) or _kind(step) in _ROW_BY_ROW | _EXACT_REDUCTIONS


def _partitions_by_data(step: Expr) -> bool:
    by_size = _kind(step).startswith("Repartition") and "partition_size" in step._parameters
    return _kind(step) in _MEASURING or (by_size and step.operand("partition_size") is not None)


def _picks_by_partition(step: Expr) -> bool:
    """Whether the step may give other rows on other partitions, as a random split does."""
    is_same_set = _kind(step) in _SAME_SET or isinstance(step, ApplyConcatApply)
    return not (is_same_set or _is_row_by_row(step) or _kind(step) == "MapPartitions")


def order_keeping_functions() -> frozenset[Any]:
    """The functions that the tasks of order-keeping steps call. An array has only its tasks."""
    kinds, found = [Expr], set()
    while kinds:
        kinds += (kind := kinds.pop()).__subclasses__()
        if kind.__module__.startswith("dask.") and kind.__name__ in _ROW_BY_ROW | _IN_ORDER:
            function = getattr(kind, "operation", None)
            found.add(function.func if isinstance(function, partial) else function)
    return frozenset(filter(callable, found))


def unknown_steps(frame: Data) -> set[str]:
    """The names of those steps of an optimised plan that are not known to keep the order."""
    known = _ROW_BY_ROW | _IN_ORDER | {"BlockwiseMerge"}  # A merge is judged by its tasks.
    steps = frame.expr.walk()
    return {step._name for step in steps if step.dependencies() and _kind(step) not in known} - {
        step._name for step in frame.expr.find_operations(IO)
    }


def sorted_sources(frame: Data) -> dict[str, bool]:
    """For each `from_pandas` in a plan, by name, whether it has moved rows to sort the index."""
    return {
        step._name: step.sort and not step.operand("frame").index.is_monotonic_increasing
        for step in frame.expr.find_operations(FromPandas)
    }


def is_column_of(series: Data, frame: Data) -> bool:
    """Whether the series was taken as `frame[name]`."""
    return isinstance(series.expr, Projection) and series.expr.frame._name == frame.expr._name


def _allows_selections(frame: Data) -> bool:
    """Whether every selection of the frame's columns has its rows, in their order."""
    # Dask fails to optimise two selections of a categorized frame together.
    return all(_is_row_by_row(step) and _kind(step) != "Categorize" for step in frame.expr.walk())


def narrowed(frame: Data, columns: list[Hashable]) -> Data:
    """`frame[columns]` if that is sure to have the same rows in order, and otherwise the frame."""
    return frame[columns] if _allows_selections(frame) else frame


def shared(frame: Data) -> Data:
    """The frame, such that results mapped from it line up with other selections from it.

    Dask would run a shuffle again for `frame.y`, in another order, unless a step beside it is seen
    to need all columns. It judges a mapped function's needs by the columns that it returns.
    """
    if _allows_selections(frame):
        return frame
    return frame.map_partitions(_unchanged, meta=frame._meta, enforce_metadata=False)


def _unchanged(partition: pd.DataFrame) -> pd.DataFrame:
    return partition


def joint_plans(
    frame: Data, columns: list[Hashable], series: Sequence[Data]
) -> Iterator[list[Data]]:
    """Ways to compute these columns of `frame.compute()` and the series, the cheapest first.

    Each is a list of optimised collections. All read Parquet files into the partitions that the
    frame's own plan has. Whether the series then pair with the frame is for the caller to prove.
    """
    narrow = frame if columns == frame.columns.tolist() else frame[columns]
    if narrow is frame and not series:
        yield [frame.optimize(fuse=False)]
        return
    reads = _fused_reads(_tuned(frame))
    sizes = {files: counts[0] for files, counts in reads.items()}
    picking = list(filter(_picks_by_partition, frame.expr.walk()))
    can_replan = not picking or (
        all(len(set(counts)) == 1 for counts in reads.values())
        and not any(_partitions_by_data(below) for step in picking for below in step.walk())
    )

    def has_same_rows(plan: Expr) -> bool:
        return can_replan and (not picking or _fused_reads(plan).keys() >= sizes.keys())

    def fixed(plan: Expr) -> Expr:
        return _with_fixed_reads(plan, lambda read: sizes.get(_files(read)))

    def optimised(*collections: Data) -> list[Data] | None:
        try:
            plan = collections_to_expr(collections).simplify()
            found = fixed(plan).optimize(fuse=False).operands if has_same_rows(plan) else None
        except (KeyError, ValueError):  # Dask fails on two selections of a categorized frame.
            return None
        return found and list(map(new_collection, found))

    if together := optimised(narrow, *series):
        yield together

    apart = [new_collection(fixed(each.expr.simplify()).optimize(fuse=False)) for each in series]
    yield [*(optimised(narrow) or [frame.optimize(fuse=False)]), *apart]

    # Unoptimised plans read every column, but they share each step that they have in common.
    if has_same_rows(plan := collections_to_expr([narrow, *series])):
        yield list(map(new_collection, fixed(plan).lower_completely().operands))


def fused(frame: Data) -> Data:
    """An optimised frame in fewer tasks, in which `unknown_steps` can no longer see the steps."""
    return new_collection(frame.expr.fuse())


def planned_like(series: Data, n_partitions: int | None) -> Data:
    """An optimised series that reads its Parquet files into so many partitions, if given."""
    if n_partitions is None:
        return series.optimize(fuse=False)
    plan = _with_fixed_reads(series.expr.simplify(), lambda read: n_partitions)
    return new_collection(plan.optimize(fuse=False))


def _tuned(frame: Data) -> Expr:
    """The plan once Dask has chosen which files to fuse."""
    return optimize_until(frame.expr, "tuned-logical")


def _files(read: ReadParquet) -> str:
    """What is the same for two reads that differ only in their columns."""
    return tokenize(read.path, read.filters, list(read._partitions))


def _fused_reads(plan: Expr) -> dict[str, list[int]]:
    """For each set of Parquet files, into how many partitions each step reads it."""
    found: dict[str, list[int]] = {}
    for step in plan.walk():
        if isinstance(read := step._expr if isinstance(step, FusedIO) else step, ReadParquet):
            found.setdefault(_files(read), []).append(step.npartitions)
    return found


def _with_fixed_reads(plan: Expr, count: Callable[[ReadParquet], int | None]) -> Expr:
    """The plan with each Parquet read as ready tasks, which the optimiser cannot fuse again."""
    for read in list(plan.find_operations(ReadParquet)):
        n_partitions = min(count(read) or read.npartitions, read.npartitions)
        # Dask fuses files at the same boundaries as `repartition` does.
        ready = new_collection(read).repartition(npartitions=n_partitions).expr.lower_completely()
        parts = ready.__dask_graph__(), ready._meta, tuple(ready.divisions), ready.__dask_keys__()
        plan = plan.substitute(read, FromGraph(*parts, FIXED_READ, _determ_token=ready._name))
    return plan


def keeping_objects(frame: Data) -> Data:
    """A frame that Dask has just made, without the step that turns all objects into text."""
    is_converted = isinstance(frame.expr, ArrowStringConversion)
    return new_collection(frame.expr.frame) if is_converted else frame


def map_numbered(frame: Data, function: Callable[..., Any], meta: pd.DataFrame) -> Data:
    """Map `function(partition, numbers)`, whose first number belongs to that partition alone.

    Dask's `partition_info` would not do, since it starts again at 0 after `.partitions[...]`.
    """
    source = FromMap(pd.Series, [range(frame.npartitions)], [], {}, 0, False, None, "number")
    # A second source would make `assign` shuffle the result, unless it is behind a scalar step.
    numbers = Pos(source)
    mapped = frame.map_partitions(function, meta=meta, enforce_metadata=False).expr
    mapped = mapped.substitute_parameters({"align_dataframes": True, "nargs": 1})
    return new_collection(type(mapped)(*mapped.operands, numbers))
