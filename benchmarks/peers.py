"""One EM pass beside the peers that are installed: python -m benchmarks.peers

It writes output/peers.md and output/peers.png. Each peer runs in a process of its own, so that no
idle thread pool or JVM slows another, and times daskgmm in turns with itself.
"""

import importlib.util
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.data import benchmark_data
from benchmarks.harness import fair_process, fixed_start, medians, per_pass, seconds, textbook
from benchmarks.speed import SHAPES as ALL_SHAPES

SHAPES = [shape for shape in ALL_SHAPES if shape[0] in ("full", "diag")]
PASSES = 2


def marginal(fit, passes=PASSES):
    """A measure of one pass. `fit(n)` returns how many iterations it made."""

    def measure():
        made = []
        short, long = (seconds(lambda n=n: made.append(fit(n))) for n in (1, 1 + passes))
        return (long - short) / (made[1] - made[0])

    measure()  # compiles and warms up
    return measure


def scikit_learn(X, means, covariance_type):
    from sklearn.mixture import GaussianMixture

    return per_pass(GaussianMixture, X, fixed_start(means, covariance_type), PASSES)


def spark(X, means, covariance_type):
    """Local mode on all cores, on a cached frame. Only full covariances, and no given start."""
    if covariance_type != "full":
        return None
    import pandas as pd
    from pyspark.ml.clustering import GaussianMixture
    from pyspark.ml.feature import VectorAssembler
    from pyspark.sql import SparkSession

    settings = {
        "spark.driver.memory": "6g",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.execution.arrow.pyspark.enabled": "true",
    }
    session = SparkSession.builder.master("local[*]").config(map=settings).getOrCreate()
    session.sparkContext.setLogLevel("ERROR")
    session.catalog.clearCache()
    table = session.createDataFrame(pd.DataFrame(X).add_prefix("x"))
    table = VectorAssembler(inputCols=table.columns, outputCol="features").transform(table)
    table = table.select("features").repartition(session.sparkContext.defaultParallelism).cache()
    table.count()
    return marginal(
        lambda n: GaussianMixture(k=len(means), maxIter=n, tol=0, seed=0).fit(table).summary.numIter
    )


def pomegranate(X, means, covariance_type):
    """In float32, its default, without its checks of each batch."""
    import torch
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel

    rows, d = torch.tensor(X, dtype=torch.float32), X.shape[1]
    unit = torch.eye(d) if covariance_type == "full" else torch.ones(d)

    def fit(n):
        starts = torch.tensor(means, dtype=torch.float32)
        parts = [Normal(m, unit.clone(), covariance_type, check_data=False) for m in starts]
        GeneralMixtureModel(parts, max_iter=n, tol=-math.inf, check_data=False).fit(rows)
        return n

    return marginal(fit)


def gmmx(X, means, covariance_type):
    """In float32, its only precision, with compiling left out."""
    if covariance_type == "full" and X.shape[1] >= 128:
        return None  # with JAX 0.10 on two cores, its fit never returns
    import jax
    from gmmx import EMFitter, GaussianMixtureModelJax

    (k, d), rows = means.shape, jax.numpy.asarray(X, "float32")
    unit = np.array([np.eye(d)] * k) if covariance_type == "full" else np.ones((k, d))
    parameters = (jax.numpy.asarray(each, "float32") for each in (means, unit, np.full(k, 1 / k)))
    start = GaussianMixtureModelJax.from_squeezed(*parameters, covariance_type=covariance_type)
    return marginal(lambda n: int(EMFitter(max_iter=n, tol=-1.0).fit(rows, start).n_iter))


def onedal(X, means, covariance_type):
    """Intel's compiled library, in float64, on all cores."""
    import daal4py

    (k, d), dense = means.shape, covariance_type == "full"
    start = np.full((1, k), 1 / k), means, [np.eye(d) if dense else np.ones((1, d))] * k
    storage = "full" if dense else "diagonal"

    def fit(n):
        em = daal4py.em_gmm(k, maxIterations=n, accuracyThreshold=0.0, covarianceStorage=storage)
        return int(em.compute(X, *start).nIterations[0, 0])

    return marginal(fit, passes=10)


PEERS = {
    "scikit-learn": ("sklearn", scikit_learn),
    "oneDAL": ("daal4py", onedal),
    "Spark MLlib": ("pyspark", spark),
    "pomegranate": ("pomegranate", pomegranate),
    "gmmx": ("gmmx", gmmx),
}


def time_peer(name):
    """For each shape, the peer's and our ns a row, or None if it has no such model."""
    for covariance_type, d, k, n in SHAPES:
        X, means = benchmark_data(n, d, k)
        theirs = PEERS[name][1](X, means, covariance_type)
        ours = per_pass(textbook, X, fixed_start(means, covariance_type), 20)
        yield theirs and [each / n * 1e9 for each in medians(theirs, ours)]


def report(times, folder):
    import matplotlib.pyplot as plt

    shapes = [f"{covariance_type}, d={d}, k={k}" for covariance_type, d, k, _ in SHAPES]
    lines = [["One EM pass", *times], ["---"] * (1 + len(times))]
    for shape, *pairs in zip(shapes, *times.values(), strict=True):
        lines.append(
            [shape, *(f"{p[0]:,.0f} ({p[0] / p[1]:.1f}×)" if p else "none" for p in pairs)]
        )
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    (folder / "peers.md").write_text(table, encoding="utf-8")
    print(f"ns a row, and how many times faster daskgmm is\n\n{table}")

    plt.style.use("tableau-colorblind10")
    figure, ax = plt.subplots(figsize=(9, 4), layout="constrained")
    width = 0.8 / len(times)
    for index, (name, pairs) in enumerate(times.items()):
        ratios = np.array([pair[0] / pair[1] if pair else np.nan for pair in pairs])
        places = np.arange(len(shapes)) + (index + 0.5) * width - 0.4
        bars = ax.bar(places, ratios - 1, width, bottom=1, label=name)
        ax.bar_label(bars, [f"{ratio:.1f}" for ratio in ratios], fontsize=8)
    ax.set(yscale="log", ylabel="times as long as daskgmm", title="One EM pass")
    ax.set_xticks(range(len(shapes)), shapes)
    ax.yaxis.set_major_formatter("{x:g}")
    figure.legend(frameon=False, ncols=len(times), loc="outside lower center")
    plt.savefig(folder / "peers.png", dpi=100)


def main():
    times = {}
    for name, (module, _) in PEERS.items():
        if importlib.util.find_spec(module):
            command = [sys.executable, "-m", "benchmarks.peers", name]
            printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
            times[name] = json.loads(printed.splitlines()[-1])
    Path("output").mkdir(exist_ok=True)
    report(times, Path("output"))


if __name__ == "__main__":
    fair_process()
    if len(sys.argv) > 1:
        print(json.dumps(list(time_peer(sys.argv[1]))))
    else:
        main()
