"""Fits under a distributed Client: the same model, little traffic, faults, and no leftovers."""

import contextlib
import io
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dask.utils import key_split
from distributed import Client, Event, LocalCluster, Nanny, SchedulerPlugin, futures_of, wait
from sklearn.base import clone

import daskgmm
from daskgmm import GaussianMixture
from daskgmm._em import preparing
from daskgmm._em.run import Run
from daskgmm._engine.threads import count_threads
from daskgmm._summaries.columns import Columns
from tests.helpers import assert_same_fit, chunked, frame, textbook, write_parts

TABLE, LABELS = frame(sds=3.0)
ROWS = TABLE.to_numpy()
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}  # None takes port 8787
IN_PROCESS = {**LOOPBACK, "processes": False, "protocol": "tcp"}  # starts at once
PATIENCE = 120  # seconds; only a test that fails waits this long


def slow_fit(data, **options):
    """Textbook EM, which takes many passes."""
    return GaussianMixture(accelerate=False, **textbook(ROWS, 3, "full", **options)).fit(data)


def fit_with_pause(data, action, at=3, **options):
    """Call `action` between two passes, when the fit prints that it has finished one."""
    called = []

    class Listener(io.StringIO):
        def write(self, text):
            if text.startswith(f"pass {at}:"):
                called.append(action())

    with contextlib.redirect_stdout(Listener()):
        model = slow_fit(data, verbose=2, verbose_interval=1, **options)
    assert called
    assert model.n_passes_ > at
    return model


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def held(client):
    """The keys that the scheduler knows or a worker holds."""
    known = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks))
    return set(known).union(*client.run(lambda dask_worker: list(dask_worker.data)).values())


def cached(client):
    """The bytes of cached blocks on each worker."""

    def measure(dask_worker):
        tasks = dask_worker.state.tasks
        return sum(tasks[key].nbytes for key in dask_worker.data if "daskgmm_block" in key[0])

    return client.run(measure)


def generated(n_blocks, n_rows):
    """Overlapping clusters that the workers make themselves."""

    def draw(block_id):
        rng = np.random.default_rng(block_id[0])
        return ROWS[rng.integers(len(ROWS), size=n_rows)] + rng.normal(size=(n_rows, 2))

    return da.map_blocks(draw, chunks=((n_rows,) * n_blocks, (2,)), meta=np.empty((0, 0)))


def logged(folder, on_read=lambda part, count: None):
    """Six blocks. Each read leaves a mark in the block's file, whichever process it is in."""

    def read(block, block_id):
        with (folder / str(block_id[0])).open("a") as file:
            file.write(".")
            count = file.tell()
        on_read(block_id[0], count)
        return block

    return chunked(ROWS, 400).map_blocks(read, meta=np.empty((0, 0)))


@pytest.fixture(scope="module")
def expected():
    with dask.config.set(scheduler="threads"):
        return slow_fit(chunked(ROWS, 400))


@pytest.mark.parametrize(
    "model",
    [
        daskgmm.GaussianMixture(3),
        daskgmm.BayesianGaussianMixture(n_components=3),
        daskgmm.GaussianMixtureSearch((1, 3, 5), covariance_type="diag"),
        daskgmm.GMMClassifier(2),
        daskgmm.GMMOutlierDetector(3),
        daskgmm.GMMFeatureSplitter(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_same_bits_as_threads(client, tmp_path, model):
    table = write_parts(TABLE.assign(kind=LABELS), tmp_path)
    model.set_params(columns=["a", "b"], random_state=0)
    with dask.config.set(scheduler="threads"):
        local = model.fit(table, "kind").transform(table).compute()
    remote = model.fit(table, "kind").transform(table).compute()
    pd.testing.assert_frame_equal(remote, local, check_exact=True)


@pytest.mark.parametrize(
    "model",
    [
        daskgmm.GaussianMixture(3, n_init=3),
        daskgmm.BayesianGaussianMixture(n_components=5, n_init=2),
        daskgmm.GMMClassifier(mixture=daskgmm.GaussianMixtureSearch((1, 2, 3))),
        daskgmm.GMMOutlierDetector(mixture=daskgmm.GaussianMixture(3, n_init=3)),
        daskgmm.GMMFeatureSplitter(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_long_work_on_the_sample_goes_to_the_workers(client, monkeypatch, model):
    table = dd.from_pandas(TABLE.assign(kind=LABELS), 4)
    model.set_params(columns=["a", "b"], random_state=0)
    here, prepare = [], Run.initialize
    monkeypatch.setattr(Run, "initialize", lambda run: here.append(run) or prepare(run))
    expected = model.fit(table, "kind").transform(TABLE)
    assert here
    here.clear()
    monkeypatch.setattr(preparing, "AMPLE_WORK", 0)
    found = model.fit(table, "kind").transform(TABLE)
    assert not here
    pd.testing.assert_frame_equal(found, expected, check_exact=True)


def test_outputs_are_lazy(client, tmp_path, expected):
    data = logged(tmp_path)
    methods = expected.predict, expected.predict_proba, expected.score_samples, expected.transform
    results = [method(data) for method in methods]
    assert not list(tmp_path.iterdir())
    for method, result in zip(methods, dask.compute(*results), strict=True):
        np.testing.assert_allclose(result, method(ROWS), rtol=1e-12)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "missing values"), (np.inf, "infinity")])
def test_bad_input_raises_what_it_does_on_threads(client, value, message):
    table = TABLE.copy()
    table.loc[1500, "b"] = value
    errors = []
    for scheduler in "threads", client:
        with dask.config.set(scheduler=scheduler), pytest.raises(ValueError, match=message) as info:
            slow_fit(dd.from_pandas(table, npartitions=4))
        errors.append((info.type, str(info.value), info.value.__suppress_context__))
    assert errors[1] == errors[0] == (ValueError, errors[0][1], True)


def test_progress_bar(client, capsys):
    model = slow_fit(chunked(ROWS), verbose=1)
    assert f"pass {model.n_passes_} " in capsys.readouterr().err


class Traffic(SchedulerPlugin):
    """For each graph, the number and size of its tasks; and the size of each fetched result."""

    name = "traffic"

    def start(self, scheduler):
        self.scheduler, self.graphs, self.results = scheduler, [], []
        self.known = set()

    def update_graph(self, scheduler, *, tasks, **_):
        new = [scheduler.tasks[key] for key in tasks if scheduler.tasks[key] not in self.known]
        self.known.update(new)
        self.graphs.append((len(new), len(cloudpickle.dumps([task.run_spec for task in new]))))

    def transition(self, key, start, finish, *_, **__):
        task = self.scheduler.tasks.get(key)
        if finish == "memory" and task.who_wants and "daskgmm_block" not in key[0]:
            self.results.append(task.nbytes)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("n_blocks", "cache_size"), [(3, "auto"), (3, 0), (20, "5MB")])
def test_rows_stay_on_their_workers(n_blocks, cache_size):
    data = generated(n_blocks, 1_000_000 // n_blocks)
    # Dask may move a block to a worker that is idle, which depends on timing.
    with (
        dask.config.set({"distributed.scheduler.work-stealing": False}),
        Client(n_workers=2, threads_per_worker=2, **IN_PROCESS) as client,
    ):
        client.register_plugin(Traffic())
        model = slow_fit(data, cache_size=cache_size, max_iter=4)
        traffic = client.cluster.scheduler.plugins["traffic"]
        moves = [move for w in client.cluster.workers.values() for move in w.transfer_incoming_log]
    moved = {key_split(key) for move in moves for key in move["keys"]}
    assert "daskgmm_scan" in moved
    assert moved <= {"daskgmm_scan", "daskgmm_merge"}
    assert sum(move["total"] for move in moves) < data.nbytes / 20

    survey, *moments = traffic.results
    assert len(moments) <= (model.n_passes_ - 1) * (4 if cache_size == "auto" else 1)  # a thread
    assert max(moments) < 5_000 < survey < 50_000  # the survey brings a sample of rows
    assert max(n_tasks for n_tasks, _ in traffic.graphs) <= 2 * n_blocks + 3
    assert max(size for _, size in traffic.graphs) < ROWS.nbytes + 5_000 + 500 * n_blocks


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("cache_size", "streamed"), [("auto", 0), (300_000, 159)])
def test_a_task_scans_many_cached_blocks_to_the_same_bits(cache_size, streamed):
    data = chunked(ROWS, len(ROWS) // 300)  # more blocks than one merge takes
    with Client(n_workers=2, threads_per_worker=2, **IN_PROCESS) as client:
        client.register_plugin(Traffic())
        model = slow_fit(data, cache_size=cache_size, max_iter=3)
        n_tasks, _ = client.cluster.scheduler.plugins["traffic"].graphs[-1]
    # Two merges and their root. Each of the two has a task for every thread, and eight reads one.
    assert streamed / 8 < n_tasks <= streamed / 8 + 2 + 3 + 2 * 4
    assert_same_fit(model, slow_fit(data, cache_size=0, max_iter=3), 0)


@pytest.mark.parametrize(("cache_size", "pinned"), [("auto", 6), (20_000, 2)])
def test_cached_blocks_are_read_at_most_twice(client, tmp_path, expected, cache_size, pinned):
    assert_same_fit(slow_fit(logged(tmp_path), cache_size=cache_size), expected, 0)
    assert sum(file.stat().st_size <= 2 for file in tmp_path.iterdir()) >= pinned


@pytest.mark.parametrize("ending", ["success", "error", "interrupt"])
def test_only_the_users_data_stays(client, tmp_path, ending):
    driver, resume = os.getpid(), Event(f"resume-{ending}")

    def stop(block, block_id):
        marks = tmp_path / str(block_id[0])
        with marks.open("a") as file:
            file.write(".")
        if block_id[0] == 5 and marks.stat().st_size == 3:  # the first blocks are cached by now
            if ending == "error":
                raise OSError("The disk is gone.")
            if ending == "interrupt":
                os.kill(driver, signal.SIGINT)
                resume.wait(PATIENCE)
        return block

    before, persisted = held(client), chunked(ROWS, 400).persist()
    wait(persisted)
    errors = {"error": OSError, "interrupt": KeyboardInterrupt}
    # `pytest.raises` keeps the traceback alive, as a notebook does.
    with pytest.raises(errors[ending]) if ending in errors else contextlib.nullcontext() as _kept:
        slow_fit(persisted.map_blocks(stop, meta=np.empty((0, 0))), cache_size=20_000)
    resume.set()
    own = {future.key for future in futures_of(persisted)}
    eventually(lambda: held(client) - before <= own)
    assert own <= held(client)
    np.testing.assert_array_equal(persisted.compute(), ROWS)


def test_fits_from_several_threads(client, expected):
    with ThreadPoolExecutor(3) as pool:
        for model in pool.map(slow_fit, [chunked(ROWS, 400)] * 3, timeout=PATIENCE):
            assert_same_fit(model, expected, 0)


def test_fits_inside_tasks_that_fill_every_thread(client, expected):
    workers = list(client.nthreads())

    def fit(own):
        Event(f"busy-{own}").set()
        assert all(Event(f"busy-{worker}").wait(PATIENCE) for worker in workers)
        return slow_fit(chunked(ROWS, 400))

    for future in [client.submit(fit, worker, workers=worker) for worker in workers]:
        assert_same_fit(future.result(PATIENCE), expected, 0)


def test_fits_inside_tasks_whose_frames_compute_to_be_optimised(client):
    def fit(seed):
        table = pd.DataFrame(ROWS).assign(time=np.random.default_rng(seed).random(len(ROWS)))
        table.columns = table.columns.astype(str)
        return GaussianMixture().fit(dd.from_pandas(table, 4).set_index("time")).means_[0]

    one = next(iter(client.nthreads()))
    for future in client.map(fit, range(3), workers=one):
        np.testing.assert_allclose(future.result(PATIENCE), ROWS.mean(axis=0))


def test_a_worker_without_daskgmm(client):
    def hide():
        sys.modules["hidden"], sys.modules["daskgmm"] = sys.modules.get("daskgmm"), None

    def restore():
        del sys.modules["daskgmm"]
        if module := sys.modules.pop("hidden"):
            sys.modules["daskgmm"] = module

    worker = min(client.nthreads())
    client.run(hide, workers=[worker])
    try:
        with pytest.raises(ModuleNotFoundError, match=f"on {worker}. Install daskgmm"):
            slow_fit(chunked(ROWS))
    finally:
        client.run(restore, workers=[worker])


def test_an_adaptive_cluster_without_daskgmm():
    hide = "import sys; sys.modules['daskgmm'] = None"
    with Client(n_workers=0, threads_per_worker=1, preload=[hide], **LOOPBACK) as client:
        client.cluster.adapt(maximum=1, interval="50ms", wait_count=1000)
        with pytest.raises(ModuleNotFoundError, match=r"on a new worker\. Install daskgmm"):
            slow_fit(chunked(ROWS))


def test_a_worker_without_daskgmm_that_joins_in_mid_fit():
    def swap():
        (first,) = client.nthreads()
        hide = "import sys; sys.modules['daskgmm'] = None"
        client.cluster.worker_spec["bare"] = {
            "cls": Nanny,
            "options": {"nthreads": 1, "host": "127.0.0.1", "preload": [hide]},
        }
        client.cluster.scale(2)
        client.wait_for_workers(2, PATIENCE)
        client.retire_workers([first])

    with (
        Client(n_workers=1, threads_per_worker=1, **IN_PROCESS) as client,
        pytest.raises(ModuleNotFoundError, match=r"just joined\. Install daskgmm"),
    ):
        fit_with_pause(chunked(ROWS, 400), swap, cache_size=0)


def test_one_large_partition_uses_its_workers_threads(monkeypatch):
    both, seen, describe = threading.Barrier(2, timeout=PATIENCE), set(), Columns.of

    def meet(rows):
        seen.add(threading.get_ident())
        both.wait()
        return describe(rows)

    data, model = generated(1, 2_200_000), GaussianMixture(random_state=0)
    with dask.config.set(scheduler="sync"):
        expected = clone(model).fit(data)
    monkeypatch.setattr(Columns, "of", meet)
    with Client(n_workers=1, threads_per_worker=2, **IN_PROCESS):
        assert_same_fit(model.fit(data), expected, 0)
    assert len(seen) == 2


def test_a_fit_inside_a_task_keeps_to_its_thread(client):
    assert client.submit(count_threads).result(PATIENCE) == 1


@pytest.mark.parametrize("method", ["p2p", "tasks"])
def test_a_shuffle_stays_with_the_scheduler(client, method):
    table = dd.from_pandas(TABLE.assign(key=LABELS), 8).shuffle("key", shuffle_method=method)
    model = GaussianMixture(columns=["a", "b"], cache_size=0).fit(table)
    np.testing.assert_allclose(model.means_[0], ROWS.mean(axis=0))


def test_a_zarr_store(client, tmp_path):
    grid = xr.Dataset({name: (("y", "x"), TABLE[name].to_numpy().reshape(40, -1)) for name in "ab"})
    grid.chunk(y=2).to_zarr(tmp_path, mode="w", consolidated=False)
    store = xr.open_zarr(tmp_path, consolidated=False)
    model = GaussianMixture(3, columns=["a", "b"], random_state=0)
    with dask.config.set(scheduler="threads"):
        local = model.fit(store).transform(store).compute()
    xr.testing.assert_identical(model.fit(store).transform(store).compute(), local)


def test_a_worker_killed_in_a_scan(cluster_client, tmp_path, expected):
    def die(part, count):
        if (part, count) == (5, 4):  # the other five blocks are cached
            os.kill(os.getpid(), signal.SIGKILL)

    before = set(cluster_client.nthreads())
    with cluster_client.as_current():  # with a Client in Dask's config, no worker can restart
        assert_same_fit(slow_fit(logged(tmp_path, die), cache_size=45_000), expected, 0)
    cluster_client.wait_for_workers(2, PATIENCE)
    assert len(before - set(cluster_client.nthreads())) == 1


def test_a_worker_that_joins_takes_over(expected):
    def swap():
        (first,) = client.nthreads()
        client.cluster.scale(2)
        client.wait_for_workers(2, PATIENCE)
        assert first in client.retire_workers([first])

    with Client(n_workers=1, threads_per_worker=2, **IN_PROCESS) as client:
        assert_same_fit(fit_with_pause(chunked(ROWS, 400), swap), expected, 0)


def test_adaptive_scaling_from_no_workers(expected):
    with (
        LocalCluster(n_workers=0, threads_per_worker=1, **IN_PROCESS) as cluster,
        Client(cluster) as client,
    ):
        cluster.adapt(maximum=3, interval="50ms", target_duration="10ms", wait_count=1)
        assert_same_fit(slow_fit(chunked(ROWS, 400)), expected, 0)
        eventually(lambda: not client.nthreads())  # a leftover block would keep its worker


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_automatic_cache_respects_the_workers_limit():
    limit, sizes = 10**9, []
    with Client(n_workers=1, threads_per_worker=1, memory_limit=limit, **LOOPBACK) as client:
        data = generated(32, 500_000)
        fit_with_pause(data, lambda: sizes.extend(cached(client).values()), at=2, max_iter=2)
    assert 0 < sizes[0] < limit / 4 < data.nbytes
