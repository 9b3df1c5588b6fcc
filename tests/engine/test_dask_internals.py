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
from daskgmm._engine.input.lineage import Lineage
from tests.helpers import counted, write_parts

TABLE = pd.DataFrame({"a": np.arange(40) % 7, "b": np.arange(40.0), "c": 1.0})


def lineage(collection):
    graph = {}
    plan = collection.optimize(fuse=False) if hasattr(collection, "expr") else collection
    return Lineage.of(plan, graph, graphs.add_blocks(plan, graph))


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


@pytest.mark.parametrize("n_files", [5, 16])
def test_a_fixed_read_has_the_partitions_of_a_fused_one(tmp_path, n_files):
    files = write_parts(TABLE.assign(d=1, e=2), tmp_path, n_files)
    rows = files[["a", "b"]] + 1
    assert rows.optimize().npartitions < n_files
    for plan in expressions.joint_plans(rows, ["b"], [files.c]):
        lengths = [list(map(len, dask.compute(*each.to_delayed(False)))) for each in plan]
        assert lengths == 2 * [list(map(len, dask.compute(*rows.to_delayed())))]


def test_only_the_needed_columns_are_read(tmp_path):
    rows, reads = counted(TABLE, 1)
    expressions.narrowed(rows, ["b"]).compute()
    assert reads == [(0, ["b"])]
    files = write_parts(TABLE, tmp_path, 4)
    assert expressions.narrowed(files[files.a > 1], ["b"]).columns.tolist() == ["b"]
    TABLE[["b"]].to_parquet(tmp_path / "03.parquet")  # Reading another column would now fail.
    (planned,) = next(expressions.joint_plans(files, ["b"], []))
    assert len(planned.compute()) == 70


def test_every_listed_step_exists():
    assert dd.from_pandas(TABLE).loc  # Dask imports its steps for `loc` only now.
    kinds, names = [expressions.Expr], set()
    while kinds:
        kinds += (kind := kinds.pop()).__subclasses__()
        names.add(kind.__name__)
    listed = expressions._ROW_BY_ROW | expressions._IN_ORDER | expressions._SAME_SET
    assert listed | expressions._EXACT_REDUCTIONS <= names


@pytest.mark.parametrize("sort", [True, False])
def test_a_sort_by_from_pandas_shows(sort):
    rows = dd.from_pandas(TABLE.sample(frac=1, random_state=0), npartitions=2, sort=sort)
    for collection in (
        rows + 1,
        rows.values,
        rows[["c", "a"]].values,
        rows.values.to_dask_dataframe(),
    ):
        assert bool(lineage(collection).sorted_indexes) is sort


def test_a_lookup_table_does_not_count_as_a_source_of_the_order():
    kept, moved = (dd.from_pandas(rows, npartitions=1) for rows in (TABLE, TABLE[::-1]))
    assert lineage(kept.merge(moved, on="a", how="left")).conflict(Lineage(), "y") is None
    assert lineage(kept.merge(moved, on="a", how="right")).conflict(Lineage(), "y")


def test_a_partition_keeps_its_number_when_it_is_selected():
    def number(part, place):
        return part.assign(number=next(iter(place)))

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
    for kept in rows.merge(TABLE[["a"]], on="a"), rows.ffill(), rows.cumsum(), rows.mean() - rows:
        for collection in kept, kept.values:
            assert lineage(collection).conflict(Lineage(), "y") is None
    with dask.config.set({"dataframe.shuffle.method": "p2p"}):
        assert lineage(rows.shuffle("a").values).steps
        assert lineage(rows.merge(small, on="a", broadcast=False).values).steps
    for moved in (
        rows.shuffle("a", shuffle_method="disk"),
        rows.shuffle("a", shuffle_method="tasks"),
        rows.merge(small, on="a", broadcast=True),
        small.repartition(npartitions=1).merge(rows, on="a"),
        rows.melt("a", "b")[["a"]],
        rows.sort_values("b"),
        rows.nlargest(5, "b"),
    ):
        assert lineage((moved + 1).values).steps
    for drawn in rows.sample(frac=1), rows.random_split([0.5, 0.5])[0]:
        assert len(lineage(drawn.values).draws) == 4
