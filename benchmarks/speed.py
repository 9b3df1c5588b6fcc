"""Speed beside scikit-learn: python -m benchmarks.speed [--avx2] [section ...]"""

import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import sklearn.mixture
from sklearn.cluster import KMeans

from benchmarks.data import benchmark_data, image_patches
from benchmarks.harness import (
    fair_process,
    fixed_start,
    header,
    medians,
    per_pass,
    row,
    run_sections,
    textbook,
    timed,
)

SHAPES = [
    ("full", 2, 4, 1_000_000),
    ("full", 8, 8, 400_000),
    ("full", 32, 16, 50_000),
    ("full", 128, 16, 20_000),
    ("tied", 32, 16, 50_000),
    ("diag", 64, 64, 100_000),
    ("spherical", 64, 64, 100_000),
]
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+sse4.2"}


def useful_operations(covariance_type, d, k):
    """Per row and pass: the triangles' multiply-adds, centring and sums. No exp, no padding."""
    triangles = 2 * d * (d + 1)
    by_type = {"full": k * (triangles + 6 * d), "tied": triangles + 7 * k * d, "diag": 9 * k * d}
    return by_type.get(covariance_type, 8 * k * d)


def passes():
    """ns a row and EM pass, from the same start, on all cores"""
    square = np.random.default_rng(0).random((2000, 2000))
    header("Covariance", "d", "k", "Rows", "scikit-learn", "daskgmm", "Times faster", "Of DGEMM")
    for covariance_type, d, k, n in SHAPES:
        X, means = benchmark_data(n, d, k)
        start = fixed_start(means, covariance_type)
        theirs, ours, product = medians(
            per_pass(sklearn.mixture.GaussianMixture, X, start, 2),
            per_pass(textbook, X, start, 20),
            timed(lambda: square @ square),
        )
        dgemm = 2 * len(square) ** 3 / product
        share = useful_operations(covariance_type, d, k) * n / ours / dgemm
        times = (f"{each / n * 1e9:,.1f}" for each in (theirs, ours))
        row(
            covariance_type,
            d,
            k,
            f"{n:,}",
            *times,
            f"{theirs / ours:.1f}",
            f"{share:.0%} of {dgemm / 1e9:.0f} GFLOP/s",
        )


def components():
    """ns a row with a mixture fitted to 110,000 image patches of d=64, on all cores"""
    X = image_patches(110_000)
    few = X[:10_000]  # scikit-learn holds several (n, k) matrices
    header("Covariance", "k", "Work", "scikit-learn", "daskgmm", "Times faster")
    for covariance_type, k in ("diag", 1024), ("full", 64):
        centres = KMeans(k, init="random", max_iter=5, n_init=1, random_state=0).fit(few)
        start = fixed_start(centres.cluster_centers_, covariance_type) | {"reg_covar": 0.01}
        ours = textbook(max_iter=10, **start).fit(X)
        theirs = ours.to_sklearn()
        start |= {
            f"{name}_init": getattr(ours, f"{name}_") for name in ("weights", "means", "precisions")
        }
        jobs = {
            "EM pass": (
                per_pass(sklearn.mixture.GaussianMixture, few, start, 2),
                per_pass(textbook, X, start, 10),
            ),
            "predict": (timed(partial(theirs.predict, few)), timed(partial(ours.predict, X))),
        }
        for work, measures in jobs.items():
            slow, fast = np.array(medians(*measures, runs=3)) / [len(few), len(X)] * 1e9
            row(covariance_type, k, work, f"{slow:,.0f}", f"{fast:,.0f}", f"{slow / fast:.0f}")


def scoring():
    """ns a row at d=8, k=8"""
    X, means = benchmark_data(1_000_000, 8, 8)
    ours = textbook(max_iter=3, **fixed_start(means)).fit(X)
    header("Method", "Rows a call", "scikit-learn", "daskgmm", "Times faster")
    for method in "predict_proba", "score_samples":
        for batches in [X], np.split(X[:1000], 1000):
            calls = [getattr(model, method) for model in (ours.to_sklearn(), ours)]
            jobs = (timed(lambda call=call, b=batches: list(map(call, b))) for call in calls)
            slow, fast = np.array(medians(*jobs)) / sum(map(len, batches)) * 1e9
            row(
                method, f"{len(batches[0]):,}", f"{slow:,.0f}", f"{fast:,.0f}", f"{slow / fast:.1f}"
            )


def missing():
    """a pass with missing="marginalize", as a multiple of a pass over complete rows"""
    header("d", "k", "Cells missing", "Patterns", "Cost")
    for d, n, share in (8, 1_000_000, 0), (8, 1_000_000, 0.1), (40, 50_000, 0.3):
        X, means = benchmark_data(n, d, 8)
        absent = np.random.default_rng(1).random(X.shape) < share
        start = fixed_start(means)
        whole, incomplete = medians(
            per_pass(textbook, X, start, 10),
            per_pass(textbook, np.where(absent, np.nan, X), start | {"missing": "marginalize"}, 5),
        )
        patterns = len(np.unique(absent @ 2 ** np.arange(d)))
        row(d, 8, f"{share:.0%}", f"{patterns:,}", f"{incomplete / whole:.1f}")


def startup():
    """seconds for a new process with no compiled kernel, from its start to its end"""
    rows = "import numpy as np; X = np.random.default_rng(0).normal(size=(2000, 6)); X[::2] += 4\n"
    programs = {
        "scikit-learn: fit 2,000 rows": "import sklearn.mixture as m; m.GaussianMixture(3).fit(X)",
        "daskgmm: the same, and save": "import daskgmm as m; m.GaussianMixture(3).fit(X).save('m')",
        "daskgmm: load, and predict a row": "import daskgmm as m; m.load('m').predict_proba(X[:1])",
    }

    def run(program):
        with tempfile.TemporaryDirectory() as cache:
            # An installed package has its bytecode, so a clone must be allowed to keep its own.
            environment = os.environ | {"NUMBA_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
            command = [sys.executable, "-c", rows + program]
            subprocess.run(command, env=environment, cwd=folder, check=True)

    with tempfile.TemporaryDirectory() as folder:
        found = medians(*(timed(lambda own=own: run(own)) for own in programs.values()))
    header("Program", "Seconds", "Ratio")
    for name, took in zip(programs, found, strict=True):
        row(name, f"{took:.2f}", f"{took / found[0]:.2f}")


if __name__ == "__main__":
    fair_process(**AVX2 if "--avx2" in sys.argv else {})
    run_sections([passes, components, scoring, missing, startup])
