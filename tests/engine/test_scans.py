"""Reads, the cache, progress, and what a failed fit leaves behind."""

import copy
import gc
import math
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
from dask.system import CPU_COUNT
from dask.task_spec import Task
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.metrics import accuracy_score
from threadpoolctl import threadpool_info

from benchmarks.data import blobs
from daskgmm import GaussianMixture, GMMClassifier
from daskgmm._engine.input.blocks import Block
from daskgmm._engine.scan.backend import Worker
from daskgmm._engine.scan.memory import free_in_cgroups
from daskgmm._engine.scan.tree import Leaf, _bundles
from daskgmm._engine.threads import count_threads
from daskgmm._summaries.columns import Columns
from tests.helpers import assert_same_fit, chunked, counted, frame, textbook, write_parts

TABLE, LABELS = frame()


def slow_fit(data, **options):
    return GaussianMixture(accelerate=False, **textbook(TABLE, 3, "full"), **options).fit(data)


@pytest.mark.parametrize(("cache_size", "pinned"), [("auto", 6), ("1MB", 6), (20_000, 2), (0, 0)])
def test_cached_blocks_are_read_twice(cache_size, pinned):
    table, reads = counted(TABLE.assign(other=1.0))
    model = slow_fit(table, columns=["a", "b"], cache_size=cache_size)
    assert model.n_passes_ > 3
    assert len(reads) == 2 * pinned + model.n_passes_ * (6 - pinned)
    assert all(columns == ["a", "b"] for _, columns in reads)
    assert_same_fit(model, slow_fit(TABLE))


def test_labels_from_the_same_frame_cost_no_read():
    table, reads = counted(TABLE.assign(kind=LABELS))
    GMMClassifier().fit(table[["a", "b"]], table.kind)
    assert len(reads) == 12


@pytest.mark.parametrize("cache_size", ["auto", 0])
def test_rows_that_change_between_scans(cache_size):
    def jitter(block):
        return block + np.random.default_rng().normal(size=block.shape)

    with pytest.raises(ValueError, match="changed between two passes"):
        slow_fit(chunked(TABLE.to_numpy()).map_blocks(jitter), cache_size=cache_size)


def test_rows_that_only_change_places():
    shuffled = chunked(TABLE.to_numpy()).map_blocks(
        lambda b: np.random.default_rng().permutation(b)
    )
    assert_same_fit(slow_fit(shuffled, cache_size=0), slow_fit(TABLE))


def live_blocks():
    gc.collect()
    return {id(each): each for each in gc.get_objects() if type(each) is Block}


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_stopped_fit_leaves_nothing(error):
    earlier = live_blocks()  # that other tests in this process hold
    model = GaussianMixture(3, random_state=0, cache_size=20_000, verbose=1).fit(TABLE)
    before, threads, calls = dict(vars(model)), set(threading.enumerate()), []

    def fail_later(block):
        calls.append(None)
        if len(calls) > data.npartitions + 2:  # in the second pass, when some blocks are cached
            raise error
        return block

    data = chunked(TABLE.to_numpy() * 2).map_blocks(fail_later, meta=np.empty((0, 0)))
    with pytest.raises(error):
        model.fit(data)
    assert vars(model).keys() == before.keys()
    assert all(vars(model)[name] is value for name, value in before.items())
    assert set(threading.enumerate()) <= threads
    assert live_blocks().keys() <= earlier.keys()


def test_fits_from_several_threads_restore_blas():
    def widths():
        return {each["filepath"]: each["num_threads"] for each in threadpool_info()}

    before = widths()
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(slow_fit, [chunked(TABLE.to_numpy())] * 4))
    assert_same_fit(models[0], models[3], 0)
    assert widths() == before


@pytest.mark.parametrize(
    "chunks", [50_000, -1, (299_000, *[10] * 100)], ids=["even", "one", "skewed"]
)
def test_threads_do_not_change_a_sampled_fit(chunks):
    data = da.from_array(blobs(sizes=(100_000,) * 3, sds=3.0)[0], chunks=(chunks, 2))
    fits = []
    for n_threads in 1, 2, 5:
        with dask.config.set(num_workers=n_threads):
            fits.append(GaussianMixture(3, random_state=0).fit(data))
    assert_same_fit(fits[0], fits[1], 0)
    assert_same_fit(fits[0], fits[2], 0)
    np.testing.assert_allclose(fits[0].means_, [[0, 0], [4, 12], [11, 1]], atol=0.05)


def test_thousands_of_partitions():
    data = chunked(TABLE.to_numpy(), 1)
    expected = GaussianMixture(3, random_state=0).fit(TABLE)
    assert_same_fit(GaussianMixture(3, random_state=0).fit(data), expected)


@given(
    places=st.lists(st.integers(0, 3), min_size=1, max_size=40),
    n_threads=st.integers(1, 4),
    room=st.integers(1, 50),
)
def test_bundles_keep_to_one_worker_and_its_room(places, n_threads, room):
    leaves = [Leaf(i, Task(i, list), 1, n_bytes=1) for i in range(len(places))]
    holders = {i: Worker(str(at), n_threads, room) if at else None for i, at in enumerate(places)}
    bundles = [[leaf.index for leaf in bundle] for bundle in _bundles(leaves, holders, 8)]
    assert sorted(i for bundle in bundles for i in bundle) == list(range(len(places)))
    for bundle in bundles:
        (place,) = {places[i] for i in bundle}
        assert len(bundle) <= (math.ceil(room / n_threads) if place else 1)
    for place in set(places):
        n_tasks = sum(places[bundle[0]] == place for bundle in bundles)
        assert n_tasks >= min(n_threads, places.count(place))


def count_tasks(job):
    """The number of tasks in each graph that a job runs."""
    counts = []

    def get(graph, keys):
        counts.append(len(graph))
        return dask.get(graph, keys)

    with dask.config.set(scheduler=get, num_workers=4):
        job()
    return counts


def test_a_task_reads_several_files(tmp_path):
    table, models = write_parts(TABLE.assign(w=2.0), tmp_path, 200), []
    model = GaussianMixture(3, random_state=0, cache_size=0)
    counts = count_tasks(lambda: models.append(clone(model).fit(table[["a", "b"]], None, table.w)))
    assert len(counts) > 1
    assert max(counts) <= 200 / 4
    assert_same_fit(models[0], model.fit(table.persist(), sample_weight="w"), 0)


def test_a_task_holds_one_partition_at_a_time():
    alive, most = weakref.WeakValueDictionary(), []

    def read(block, block_id):
        alive[block_id] = block = block.copy()
        most.append(len(alive))
        return block

    data = chunked(TABLE.to_numpy(), 50).map_blocks(read, meta=np.empty((0, 0)))
    with dask.config.set(num_workers=1):
        slow_fit(data, cache_size=0)
    assert max(most) == 1


def test_a_step_that_partitions_share_runs_once_a_scan():
    table, reads = counted(TABLE, 20)
    with dask.config.set(num_workers=1):
        model = GaussianMixture(cache_size=0).fit(table - table.mean())
    assert len(reads) == 20 * model.n_passes_
    np.testing.assert_allclose(model.means_, 0, atol=1e-12)


@pytest.mark.parametrize("n_parts", [1, 7, 40, 300])
def test_small_partitions_of_many_classes_are_scanned_together(n_parts, monkeypatch):
    rng = np.random.default_rng(0)
    labels = np.minimum(rng.integers(40, size=len(TABLE)), 30)
    table = TABLE.assign(kind=labels.astype(str), w=rng.integers(3, size=len(TABLE)))
    table.loc[::17, "a"] = np.nan
    calls, describe = [], Columns.of
    monkeypatch.setattr(Columns, "of", lambda rows: calls.append(None) or describe(rows))
    model = GMMClassifier(missing="skip", random_state=0)
    model.fit(dd.from_pandas(table, n_parts), "kind", "w")
    assert len(calls) <= 3 * 31
    for label, rows in table.dropna().groupby("kind"):
        mean = np.average(rows[["a", "b"]], axis=0, weights=rows.w)
        np.testing.assert_allclose(model.gmms_[label].means_[0], mean)
    known = table.dropna()
    expected = accuracy_score(known.kind, model.predict(known), sample_weight=known.w)
    assert model.score(dd.from_pandas(table, n_parts), "kind", "w") == pytest.approx(expected)
    with dask.config.set(scheduler="sync"):
        again = clone(model).fit(dd.from_pandas(table, n_parts), "kind", "w")
    assert_same_fit(again.gmms_["30"], model.gmms_["30"], 0)


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_jobs_of_joblib_share_the_cores(backend):
    assert count_threads() == CPU_COUNT
    shares = joblib.Parallel(2, backend)(joblib.delayed(count_threads)() for _ in range(2))
    assert sum(shares) <= max(CPU_COUNT, 2)


def test_progress(capsys):
    slow_fit(TABLE)
    assert capsys.readouterr() == ("", "")
    model = slow_fit(TABLE, verbose=2, verbose_interval=2)
    printed = capsys.readouterr()
    assert f"pass {model.n_passes_} " in printed.err
    assert f"log-likelihood {model.lower_bound_:.6f}" in printed.err
    assert printed.out.count("\n") == model.n_passes_ // 2


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": 3000,
                "job/memory.high": 2000,
                "job/memory.current": 1500,
                "job/memory.stat": "anon 600\nactive_file 500\ninactive_file 400",
                "job/step/memory.max": "max",
            },
        ),
        (
            "4:memory:/job/step",
            {
                "memory/job/memory.limit_in_bytes": 2000,
                "memory/job/memory.usage_in_bytes": 1500,
                "memory/job/memory.stat": "total_active_file 500\ntotal_inactive_file 400",
            },
        ),
    ],
)
def test_a_control_group_counts_all_its_processes_and_no_files(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": f"1:cpu:/\n{membership}"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(free_in_cgroups(tmp_path)) == [1400]


def test_the_cache_does_not_keep_wide_partitions_alive():
    alive, most = weakref.WeakValueDictionary(), []

    def read(number):
        alive[len(most)] = values = np.tile(TABLE.to_numpy(), 10)
        most.append(len(alive))
        return pd.DataFrame(values, copy=False)

    data = dd.from_delayed(list(map(dask.delayed(read), range(8))), meta=read(0)[:0].copy())
    with dask.config.set(num_workers=1):
        slow_fit(data, columns=[0, 1])
    assert len(most) == 1 + 2 * 8
    assert max(most) <= 2


def test_blas_stays_limited_until_the_last_call_ends():
    script = """
import threading
import numpy
from threadpoolctl import threadpool_info
from daskgmm._engine.threads import single_threaded_blas
widths = lambda: {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}
before, entered, may_leave = widths(), threading.Event(), threading.Event()
def later():
    with single_threaded_blas():
        entered.set()
        may_leave.wait()
thread = threading.Thread(target=later, daemon=True)
with single_threaded_blas():
    thread.start()
    entered.wait()
assert widths() == {1}
may_leave.set()
thread.join()
assert widths() == before and threading.active_count() == 1
"""
    settings = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", script], check=True, env=settings)


def test_calls_from_several_threads_leave_the_configuration_alone():
    model = GaussianMixture(2, random_state=0).fit(TABLE.assign(flag=pd.Categorical(LABELS)))
    before = copy.deepcopy(dask.config.config)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: model.sample(100, chunks=50, as_frame=True), range(24)))
    assert dask.config.config == before
