"""Dask's settings reach our tasks, and faults of the source or the cluster are named."""

import os
from functools import partial

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from dask.utils import key_split
from distributed import Client, LocalCluster, SchedulerPlugin

from daskgmm import GaussianMixture
from tests.engine.test_cluster import IN_PROCESS, ROWS, TABLE, fit_with_pause, slow_fit
from tests.helpers import assert_same_fit, chunked, write_parts


class Recorder(SchedulerPlugin):
    """Notes where each of our tasks ran, and with which resources."""

    def __init__(self, scheduler):
        self.scheduler, self.runs = scheduler, []

    def transition(self, key, start, finish, *_, **__):
        if finish == "processing" and key_split(key).startswith("daskgmm"):
            task = self.scheduler.tasks[key]
            self.runs.append((task.processing_on.name, task.resource_restrictions))


@pytest.fixture
def near():
    """A client of two workers in this process."""
    with LocalCluster(n_workers=2, **IN_PROCESS) as cluster, Client(cluster) as client:
        yield client


def fail_once(block, marker):
    if not marker.exists():
        marker.touch()
        raise ConnectionError("the first read fails")
    return block


@pytest.mark.parametrize("kind", ["array", "frame"])
def test_retries_outlast_a_failed_read(near, tmp_path, kind):
    def flaky(marker, **annotations):
        read = partial(fail_once, marker=tmp_path / marker)
        with dask.annotate(**annotations):
            array = chunked(ROWS).map_blocks(read, meta=ROWS[:0])
            parts = [dask.delayed(read)(TABLE[i : i + 500]) for i in range(0, len(ROWS), 500)]
        return array + 0 if kind == "array" else dd.from_delayed(parts, meta=TABLE[:0])

    with pytest.raises(ConnectionError):
        slow_fit(flaky("plain"))
    assert_same_fit(slow_fit(flaky("retried", retries=2)), slow_fit(ROWS))


@pytest.mark.parametrize("scope", ["input", "fit"])
def test_each_partition_has_retries_of_its_own(near, tmp_path, scope):
    def read(block, block_id):
        return fail_once(block, tmp_path / str(block_id))

    with dask.annotate(**{"retries": 1} if scope == "input" else {}):
        X = chunked(ROWS, 60).map_blocks(read, meta=ROWS[:0])
    with dask.annotate(**{"retries": 1} if scope == "fit" else {}):
        np.testing.assert_allclose(GaussianMixture().fit(X).means_[0], ROWS.mean(axis=0))


def test_partitions_on_different_workers_are_scanned_there(near):
    recorder, parts = Recorder(near.cluster.scheduler), []
    near.cluster.scheduler.add_plugin(recorder)
    for number, rows in enumerate(np.split(ROWS, 8)):
        with dask.annotate(workers=[number % 2]):
            parts.append(da.from_delayed(dask.delayed(np.copy)(rows), rows.shape, float))
    assert_same_fit(GaussianMixture().fit(da.concatenate(parts)), GaussianMixture().fit(ROWS))
    assert {worker for worker, _ in recorder.runs} == {0, 1}


@pytest.mark.parametrize("annotation", [{"workers": [1]}, {"resources": {"licence": 1}}])
def test_our_tasks_run_where_the_input_must(near, annotation):
    near.sync(near.cluster.workers[1].set_resources, licence=1)
    recorder = Recorder(near.cluster.scheduler)
    near.cluster.scheduler.add_plugin(recorder)
    with dask.annotate(**annotation):
        X = chunked(ROWS).map_blocks(np.copy)
    assert_same_fit(slow_fit(X), slow_fit(ROWS))
    assert len(recorder.runs) > 10
    assert all(run == (1, annotation.get("resources")) for run in recorder.runs)


def set_scale():
    os.environ["SCALE_OF_THE_ROWS"] = "3"


def test_processes_run_the_initializer():
    X = da.map_blocks(
        lambda block: block * int(os.environ["SCALE_OF_THE_ROWS"]), chunked(ROWS), meta=ROWS[:0]
    )
    settings = {"scheduler": "processes", "multiprocessing.initializer": set_scale}
    with dask.config.set(settings, num_workers=1):
        model = GaussianMixture().fit(X)
    np.testing.assert_allclose(model.means_[0], 3 * ROWS.mean(axis=0))


@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
@pytest.mark.parametrize("columns", [None, ["b"]])
def test_a_file_that_lacks_a_feature(request, tmp_path, scheduler, columns):
    if scheduler == "cluster":
        request.getfixturevalue("near")
    write_parts(TABLE, tmp_path)
    TABLE[["a"]].to_parquet(tmp_path / "03.parquet")
    for weights in None, np.ones(len(TABLE)):
        with pytest.raises(ValueError, match=r"A file or partition of X lacks a column.*'b'"):
            GaussianMixture(columns=columns).fit(dd.read_parquet(tmp_path), sample_weight=weights)


def test_a_file_that_vanishes(tmp_path):
    rows = write_parts(TABLE, tmp_path)
    with pytest.raises(FileNotFoundError, match=r"is gone.*03\.parquet"):
        fit_with_pause(rows, (tmp_path / "03.parquet").unlink, cache_size=0)


def test_a_cluster_that_restarts(near):
    with pytest.raises(RuntimeError, match="cluster was restarted"):
        fit_with_pause(chunked(ROWS), partial(near.restart, wait_for_workers=False))
