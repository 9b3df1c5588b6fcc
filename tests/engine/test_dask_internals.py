"""What the engine assumes of Dask beyond its public interface.

If a test here fails, Dask has changed: mend the module of `daskgmm._engine` that it uses.
"""

import io
import pickle
import re
from operator import call, neg
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.task_spec import Task, TaskRef

from daskgmm._engine import graphs
from daskgmm._engine.input import expressions
from daskgmm._engine.input.kinds import example
from daskgmm._engine.input.order import Order
from tests.helpers import counted, write_parts

TABLE = pd.DataFrame({"a": np.arange(40) % 7, "b": np.arange(40.0), "c": 1.0})


def order(collection):
    graph = {}
    return Order.of(collection, graph, graphs.add_blocks(collection, graph, optimize=True))


def test_private_modules_are_imported_in_two_files():
    private = re.compile(
        r"^\s*(from|import) (dask|distributed)\b\S*(\._|\.dask_expr)", re.MULTILINE
    )
    files = Path(graphs.__file__).parents[1].rglob("*.py")
    importers = {file.stem for file in files if private.search(file.read_text("utf-8"))}
    assert importers == {"graphs", "expressions"}


def test_tuples_become_tasks_and_are_culled():
    graph = graphs.convert_legacy_graph({"x": 1, "y": (neg, "x"), "z": 2})
    assert isinstance(graph["y"], Task)
    assert graphs.cull(graph, ["y"]).keys() == {"x", "y"}


def test_a_sealed_graph_opens_without_daskgmm_and_computes_the_same():
    source = {"x": Task("x", dict, a=1)}
    task = Task("y", example, TaskRef("x"))
    (fused,) = graphs.absorb([task], source, lambda key: True)
    assert not fused.dependencies
    graph = graphs.sealed({"z": Task("z", call, graphs.postponed(fused))})

    class Foreign(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("daskgmm")
            return super().find_class(module, name)

    assert dask.get(Foreign(io.BytesIO(pickle.dumps(graph))).load(), "z") == {"a": 1}


def test_a_collection_has_an_empty_example():
    assert example(dd.from_pandas(TABLE)).equals(TABLE[:0])


def test_tuning_is_switched_off_by_its_setting(tmp_path):
    column = write_parts(TABLE, tmp_path, 8)[["a"]] + 1
    assert column.optimize().npartitions < 8
    with graphs.untuned():
        assert column.optimize().npartitions == 8


def test_a_late_projection_reads_its_columns_and_keeps_partitions(tmp_path):
    assert expressions.select(write_parts(TABLE, tmp_path, 8), ["a"]).optimize().npartitions == 8
    rows, reads = counted(TABLE, 1)
    expressions.select(rows, ["b"]).compute()
    assert reads == [(0, ["b"])]


def test_the_inputs_of_a_planned_step():
    rows = dd.from_pandas(TABLE, npartitions=2)
    joined = rows[["a"]].map_partitions(lambda frame, series: frame, rows.b)
    assert [each.ndim for each in expressions.planned_inputs(joined)] == [2, 1]


@pytest.mark.parametrize("sort", [True, False])
def test_a_sort_by_from_pandas_shows(sort):
    rows = dd.from_pandas(TABLE[::-1], npartitions=2, sort=sort)
    for collection in (
        rows + 1,
        rows.values,
        rows[["c", "a"]].values,
        rows.values.to_dask_dataframe(),
    ):
        assert bool(order(collection).sorted_by_index) is sort


def test_a_lookup_table_does_not_count_as_a_source_of_the_order():
    kept, moved = (dd.from_pandas(rows, npartitions=1) for rows in (TABLE, TABLE[::-1]))
    assert expressions.was_sorted(kept.merge(moved, on="a", how="left")) is False
    assert expressions.was_sorted(kept.merge(moved, on="a", how="right")) is True
    assert expressions.was_sorted(counted(TABLE)[0]) is None


def test_a_sort_shows_in_an_array_after_its_frame_was_counted():
    rows = dd.from_pandas(TABLE[::-1], npartitions=3)
    assert len(rows) == len(TABLE)
    assert order(rows[["b", "a"]].values).sorted_by_index
    assert order(rows.b.values).sorted_by_index


def test_a_partition_keeps_its_number_when_it_is_selected():
    def number(part, place):
        return part.assign(number=place[0])

    rows = dd.from_pandas(TABLE, npartitions=4)
    numbered = expressions.map_numbered(rows, number, number(TABLE[:0], (0,)))
    expected = TABLE.assign(number=np.arange(40) // 10)
    assert numbered.divisions == rows.divisions
    assert numbered.compute().equals(expected)
    assert numbered.partitions[[1, 3]].compute().equals(expected[expected.number % 2 == 1])
    assert rows.assign(number=numbered.number).compute().equals(expected)


def test_what_decides_whether_a_task_may_be_fused_or_moved():
    task = Task("x", dict, _data_producer=True)
    assert (task.data_producer, task.block_fusion, task.is_coro) == (True, False, False)
    assert not task.kwargs


def test_every_reordering_shows_in_its_tasks(tmp_path):
    rows, small = write_parts(TABLE, tmp_path, 4), dd.from_pandas(TABLE[["a"]], npartitions=2)
    assert order(rows.merge(TABLE[["a"]], on="a") + 1).repeatable.keys() == set()
    assert order(rows.shuffle("a", shuffle_method="disk")).racing
    with dask.config.set({"dataframe.shuffle.method": "p2p"}):
        assert order(rows.shuffle("a")).racing
        assert order(rows.merge(small, on="a", broadcast=False)).racing
    for kind, moved in {
        "taskshuffle": rows.shuffle("a", shuffle_method="tasks"),
        "broadcastjoin": rows.merge(small, on="a", broadcast=True),
        "blockwisemerge": small.repartition(npartitions=1).merge(rows, on="a"),
        "sample": rows.sample(frac=1),
        "pd_split": rows.random_split([0.5, 0.5])[0],
    }.items():
        assert {kind, "parquet"} <= order(moved + 1).repeatable.keys()
