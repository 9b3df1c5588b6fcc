"""Cores, files and memory: python -m benchmarks.scaling [section ...]

`capped` needs Linux, 17 GB of temporary disk and the right to make a memory control group, so it
runs only when it is named.
"""

import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, SubprocessCluster, wait

import daskgmm
from benchmarks.data import benchmark_data
from benchmarks.harness import (
    PRIVATE,
    chosen,
    fair_process,
    fixed_start,
    header,
    medians,
    per_pass,
    row,
    run_sections,
    seconds,
    textbook,
    timed,
)
from daskgmm._em.e_step import EStep
from daskgmm._engine.scan import tree
from daskgmm._types import Rows

PART = 500_000  # rows a file: 32 MB
ROWS, MEANS = benchmark_data(PART, 8, 8)
START = fixed_start(MEANS)
STREAMING = START | {"cache_size": 0}


def local_cluster(n_workers, **options):
    return Client(n_workers=n_workers, threads_per_worker=1, **PRIVATE, **options)


@contextmanager
def parquet(n_parts, rows=PART):
    rng = np.random.default_rng(1)
    with tempfile.TemporaryDirectory() as folder:
        for part in range(n_parts):
            table = pd.DataFrame(
                ROWS[:rows] + 0.1 * rng.standard_normal((rows, 8)), columns=[*"abcdefgh"]
            )
            table["label"] = table.a > 0
            table.to_parquet(f"{folder}/{part:04}.parquet", use_dictionary=False)
        yield folder


def features(folder):
    return dd.read_parquet(folder, columns=[*"abcdefgh"])


def under(measure, **settings):
    def configured():
        with dask.config.set(settings):
            return measure()

    return configured


def speed_up(name, *measures, runs=5):
    one, two = medians(*measures, runs=runs)
    row(name, f"{one * 1e3:.0f}", f"{two * 1e3:.0f}", f"{one / two:.2f}")


def cores():
    """ms a cached pass over 16,000,000 × 8 rows, k=8"""
    header("On", "One", "Two", "Speed-up")
    X = np.tile(ROWS, (32, 1))
    for name, chunks in ("threads", PART), ("threads, one partition of 1 GB", -1):
        measure = per_pass(textbook, da.from_array(X, chunks=(chunks, 8), name=False), START, 6)
        speed_up(name, *(under(measure, num_workers=n) for n in (1, 2)))


def workers():
    """the same on one and two worker processes, which share the cores with their scheduler"""

    def measure(n_workers, n_blocks):
        rows = 32 * PART
        lazy = da.random.default_rng(0).normal(size=(rows, 8), chunks=(rows // n_blocks, 8))
        with local_cluster(n_workers):  # one at a time: an idle cluster takes its share of a core
            wait(held := lazy.persist())
            return per_pass(textbook, held, START, 6)()

    header("Partitions", "One", "Two", "Speed-up")
    for n_blocks in 32, 8:
        measures = (partial(measure, n_workers, n_blocks) for n_workers in (1, 2))
        speed_up(f"{n_blocks} of {1024 // n_blocks} MB", *measures, runs=3)


def streaming():
    """ns a row over 8,000,000 × 8 rows of Parquet, k=8, on all cores"""
    with parquet(16) as folder:
        table = features(folder)
        read = timed(table.map_partitions(lambda part: len(part), meta=(None, int)).compute)
        passes = (per_pass(textbook, table, start, 6) for start in (START, STREAMING))
        times = np.array(medians(read, *passes, runs=9)) / (16 * PART) * 1e9
    header("Bare read", "Cached pass", "Streaming pass", "Streaming / sum")
    row(*(f"{each:.1f}" for each in times), f"{times[2] / times[:2].sum():.2f}")


def partitions():
    """ms a partition and scan, for 10,000 partitions of 20 rows on threads"""
    table = pd.DataFrame(ROWS[:200_000], columns=[*"abcdefgh"])
    header("Input", "Cached", "Streaming")
    inputs = da.from_array(table.to_numpy(), chunks=(20, 8)), dd.from_pandas(table, 10_000)
    for name, data in zip(("array", "frame"), inputs, strict=True):
        times = medians(*(per_pass(textbook, data, s, 2) for s in (START, STREAMING)))
        row(name, *(f"{each / 10:.2f}" for each in times))


def scheduler():
    """what a partition costs the scheduler, and the driver, in a pass over 400 small files"""

    def spent():
        scheduler = client.run_on_scheduler(
            lambda dask_scheduler: (dask_scheduler.n_tasks, time.process_time())
        )
        return np.array([*scheduler, time.process_time()])

    def cost(job):
        before = spent()
        job()
        return (spent() - before) / n_parts

    def show(name, figures):
        row(name, f"{figures[0]:.2f}", *(f"{each * 1e3:.2f}" for each in figures[1:]))

    n_parts = 400
    header("Pass", "Tasks", "Scheduler's CPU, ms", "Driver's CPU, ms")
    with (
        parquet(n_parts, rows=100) as folder,
        SubprocessCluster(n_workers=2, threads_per_worker=1, **PRIVATE) as cluster,
        Client(cluster) as client,  # its scheduler has a process, and so a clock, of its own
    ):
        table = features(folder)

        def fit(start, max_iter):
            return lambda: textbook(max_iter=max_iter, **start).fit(table)

        def one_pass(start, passes=2):
            return (cost(fit(start, 1 + passes)) - cost(fit(start, 1))) / passes

        textbook(max_iter=1, **START).fit(table.partitions[:8])  # loads the kernels
        show("survey, and planning", cost(fit(STREAMING, 0)))
        show("streaming", one_pass(STREAMING))
        with patch.object(tree, "_MOST_READS", 1):  # as with a thread for every few partitions
            show("streaming, a task for each", one_pass(STREAMING))
        show("the survey and the pass that caches", cost(fit(START, 1)))
        show("cached", one_pass(START, 40))


def cost_model():
    """a streaming pass on a cluster: its parts, and their sum beside a measured pass"""
    model = textbook(max_iter=1, **START).fit(ROWS)
    question, n_parts = EStep(model._density()), 16
    with parquet(n_parts) as folder, local_cluster(1) as one, local_cluster(2) as two:
        table = features(folder)
        alone = table.map_partitions(lambda part: len(part), meta=(None, int))
        read = under(timed(alone.compute), scheduler="synchronous")
        measures = []
        for client, rows in (two, da.from_array(ROWS[:40], (20, 8))), (one, table), (two, table):
            with dask.config.set(scheduler=client):
                measures.append(under(per_pass(textbook, rows, STREAMING, 3), scheduler=client))
        kernel = timed(lambda: question(Rows(ROWS)))
        kernel, read, fixed, *measured = medians(kernel, read, *measures)
    read /= n_parts
    header("Kernel, ns a row", "Read, ns a row", "Fixed, ms", "Result, bytes")
    parts = kernel / PART * 1e9, read / PART * 1e9, fixed * 1e3
    row(*(f"{each:.1f}" for each in parts), len(pickle.dumps(question(Rows(ROWS)))))
    print()
    header("Workers", "Model, s", "Measured, s")
    for workers, actual in enumerate(measured, 1):
        row(workers, f"{fixed + n_parts * (kernel + read) / workers:.2f}", f"{actual:.2f}")


def classes():
    """seconds to fit a classifier to 200,000 × 4 rows of 1,000 classes"""
    rng = np.random.default_rng(0)
    labels = rng.integers(1000, size=200_000)
    values = rng.normal(0, 10, (1000, 4))[labels] + rng.normal(size=(len(labels), 4))
    table, model = pd.DataFrame(values, columns=[*"abcd"]).assign(y=labels), daskgmm.GMMClassifier()
    fits = (timed(partial(model.fit, dd.from_pandas(table, n), "y")) for n in (4, 400))
    few, many = medians(*fits, runs=3)
    header("4 partitions", "400 partitions", "Ratio")
    row(f"{few:.1f}", f"{many:.1f}", f"{many / few:.2f}")


def in_child(job, *arguments, group=None):
    """The words that a function here prints, in a new process with the usual allocator."""
    program = f"import benchmarks.scaling as here; here.{job.__name__}(*{arguments!r})"
    plain = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    child = subprocess.Popen(
        [sys.executable, "-c", program],
        env=plain,
        stdout=subprocess.PIPE,
        preexec_fn=group and (lambda: (group / "cgroup.procs").write_text(str(os.getpid()))),
    )
    if child.wait():
        raise RuntimeError(f"{job.__name__}{arguments} ended with status {child.returncode}")
    return child.stdout.read().decode().split()


def stream_once(folder):
    daskgmm.GaussianMixture(2).fit(ROWS[:99])  # loads the kernels
    model = daskgmm.GaussianMixture(8, cache_size=0, random_state=0)
    elapsed = seconds(lambda: model.fit(features(folder)))
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    print(elapsed, int(status["VmHWM"].split()[0]) / 1024, model.n_passes_)


def growth():
    """a default fit with cache_size=0, at ten times the rows"""
    header("Rows", "Seconds", "Peak MB", "Passes")
    for n_parts in 6, 60:
        with parquet(n_parts) as folder:
            elapsed, peak, n_passes = in_child(stream_once, folder)
        row(f"{n_parts * PART:,}", f"{float(elapsed):.1f}", f"{float(peak):.0f}", n_passes)


OPTIONS = {"columns": [*"abcdefgh"], "random_state": 0}
CAPPED = {
    "mixture": daskgmm.GaussianMixture(8, **OPTIONS),
    "clusterer": daskgmm.GMMClusterer(**OPTIONS),
    "classifier": daskgmm.GMMClassifier(**OPTIONS),
    "detector": daskgmm.GMMOutlierDetector(**OPTIONS),
    "splitter": daskgmm.GMMFeatureSplitter(columns=[*"ab"], random_state=0),
    "groups": daskgmm.PerGroup(daskgmm.GaussianMixture(4, **OPTIONS), "label"),
}


def fit_and_write(name, folder, on_cluster):
    client = on_cluster and local_cluster(2, memory_limit="800MB")
    table, started = dd.read_parquet(folder), time.perf_counter()
    model = CAPPED[name].fit(table, "label" if name == "classifier" else None)
    fitted = time.perf_counter()
    with tempfile.TemporaryDirectory() as target:
        model.transform(table, append=True).to_parquet(target, use_dictionary=False)
        assert len(dd.read_parquet(target)) == len(table)
    print(model.n_passes_, f"{fitted - started:.0f} {time.perf_counter() - fitted:.0f}")
    if client:
        client.close()


def in_group(group, *arguments):
    """The figures of `fit_and_write`, and the most memory that all its processes held at once."""
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(in_child, fit_and_write, *arguments, group=group)
        while not job.done():
            held = re.search(r"^(rss|anon) (\d+)", (group / "memory.stat").read_text(), re.M)[2]
            peak = max(peak, int(held))
            time.sleep(0.05)
    figures = [f"failed: {job.exception()}", "", ""] if job.exception() else job.result()
    return *figures, f"{peak / 1e9:.2f}"


def capped():
    """default settings on 8 GB of Parquet, with all processes together capped at 2 GB

    `--estimators=mixture,groups` and `--on=threads` narrow it. The peak leaves out cached files.
    """
    version_1 = Path("/sys/fs/cgroup/memory")
    if version_1.exists():  # below this process's own group, whose limits then still hold
        own = re.search(r":memory:/(.*)", Path("/proc/self/cgroup").read_text())[1]
    group = (version_1 / own if version_1.exists() else version_1.parent) / "daskgmm-benchmark"
    header("Estimator", "On", "Passes", "Fit, s", "Transform and write, s", "Peak, GB")
    with parquet(250) as folder:
        group.mkdir()
        try:
            limit = "memory.limit_in_bytes" if version_1.exists() else "memory.max"
            (group / limit).write_text(str(2 * 10**9))
            for name in chosen("estimators", CAPPED):
                for on in chosen("on", ["threads", "workers"]):
                    row(name, on, *in_group(group, name, folder, on == "workers"))
        finally:
            while (group / "cgroup.procs").read_text():  # a cluster's helpers outlive it briefly
                time.sleep(0.1)
            group.rmdir()


if __name__ == "__main__":
    fair_process()
    run_sections(
        [
            cores,
            workers,
            streaming,
            partitions,
            scheduler,
            cost_model,
            classes,
            growth,
            *[capped] * ("capped" in sys.argv),
        ]
    )
