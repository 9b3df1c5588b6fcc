"""One mixture for each of many groups: python -m benchmarks.groups [SECTION ...] [--scale=SHARE]

`--scale=0.1` runs `parquet` with a tenth of the groups and rows.
"""

import multiprocessing
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import sklearn.mixture
from distributed import Client

from benchmarks.harness import (
    PRIVATE,
    fair_process,
    header,
    medians,
    row,
    run_sections,
    seconds,
    timed,
)
from daskgmm import GaussianMixture, PerGroup

FEATURES = ["a", "b", "c"]
SCALE = next((float(word[8:]) for word in sys.argv if word.startswith("--scale=")), 1.0)
LOOPED = 1000  # scikit-learn fits so many of the groups, and its time is scaled up


def readings(keys, n_groups, seed):
    """Each group has two clusters of its own in three columns. The seed draws only the rows."""
    truth, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    means = truth.normal(0, 10, (n_groups, 1, 3)) + truth.normal(0, 2, (n_groups, 2, 3))
    sds = truth.lognormal(0, 0.3, (n_groups, 2, 3))
    clusters = (rng.random(len(keys)) < truth.uniform(0.3, 0.7, n_groups)[keys]).astype(int)
    values = rng.normal(means[keys, clusters], sds[keys, clusters])
    return pd.DataFrame(values, columns=FEATURES).assign(sensor=keys)


def per_sensor(pooling):
    return PerGroup(GaussianMixture(2, random_state=0, verbose=0), "sensor", pooling=pooling)


def loop():
    """10,000 groups of 100 × 3 rows, k=2, beside a loop over scikit-learn."""
    keys = np.random.default_rng(0).permutation(np.arange(10_000).repeat(100))
    fitted, new = (readings(keys, 10_000, seed) for seed in (0, 1))
    some, new = (table[table["sensor"] < LOOPED] for table in (fitted, new))
    models = {}

    def in_a_loop():
        for key, rows in some.groupby("sensor")[FEATURES]:
            models[key] = sklearn.mixture.GaussianMixture(2, random_state=0).fit(rows.to_numpy())

    ours = [per_sensor(pooling).fit(fitted) for pooling in (0, "auto")]  # this compiles
    jobs = [in_a_loop, *(lambda model=model: model.fit(fitted) for model in ours)]
    theirs, *times = medians(*map(timed, jobs), runs=3)
    theirs *= 10_000 / LOOPED
    score = np.mean([models[k].score(r.to_numpy()) for k, r in new.groupby("sensor")[FEATURES]])
    header("", "Seconds", "Times as fast", "Held-out log density")
    row("a loop over scikit-learn", f"{theirs:.1f}", 1, f"{score:.3f}")
    for model, own in zip(ours, times, strict=True):
        name = f"`PerGroup(pooling={model.pooling!r})`"
        row(name, f"{own:.2f}", f"{theirs / own:.0f}", f"{model.score(new):.3f}")


def parquet():
    """100,000 groups and 50 million rows, in random order. One group holds a tenth of the rows."""
    n_groups, n_files = round(100_000 * SCALE), max(round(50 * SCALE), 1)
    header("Scheduler", "Fit, s", "Passes", "Score all rows, s", "Log density", "Peak memory, GB")
    with tempfile.TemporaryDirectory() as folder:
        for index in range(n_files):
            rng = np.random.default_rng(index)
            keys = rng.integers(n_groups, size=10**6) * (rng.random(10**6) > 0.1)
            readings(keys, n_groups, index).to_parquet(Path(folder) / f"{index}.parquet")
        for scheduler in "threads", "two workers":
            # A new process for each, so that its peak is its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                row(scheduler, *pool.submit(fit_and_score, folder, scheduler).result())


def fit_and_score(folder, scheduler):
    """The peak is the sum over this process and its workers."""
    peak = [0]

    def watch():
        while True:
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            peak[0] = max(peak[0], sum(each.memory_info().rss for each in processes))
            time.sleep(0.1)

    threads = scheduler == "threads"
    with nullcontext() if threads else Client(n_workers=2, threads_per_worker=1, **PRIVATE):
        threading.Thread(target=watch, daemon=True).start()
        table, model, scores = dd.read_parquet(folder), per_sensor("auto"), []
        fitting = seconds(lambda: model.fit(table))
        scoring = seconds(lambda: scores.append(model.score_samples(table).mean().compute()))
        figures = f"{fitting:.1f}", model.n_passes_, f"{scoring:.1f}", f"{scores[0]:.4f}"
        return *figures, f"{peak[0] / 1e9:.2f}"


if __name__ == "__main__":
    if "parquet" not in sys.argv[1:] or "loop" in sys.argv[1:]:
        fair_process()
    run_sections([loop, parquet])
