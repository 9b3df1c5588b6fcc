"""What the benchmarks share: a fair process, interleaved timing, and tables."""

import os
import statistics
import sys
import time
import warnings

import numpy as np

from daskgmm import GaussianMixture

# glibc's default allocator slows scikit-learn up to twofold, and a forced BLAS kernel slows NumPy.
_WANTED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}
_UNWANTED = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
PRIVATE = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}  # for a local cluster


def fair_process(**more):
    """Start this program again, unless its environment already gives scikit-learn its best."""
    environment = {k: v for k, v in os.environ.items() if k not in _UNWANTED} | _WANTED | more
    if environment != dict(os.environ):
        os.execve(sys.executable, sys.orig_argv, environment)
    warnings.simplefilter("ignore")  # fits of a fixed length do not converge


def run_sections(sections):
    """Run those that the command line names, or all."""
    known = {section.__name__: section for section in sections}
    names = [word for word in sys.argv[1:] if not word.startswith("-")]
    if unknown := set(names) - set(known):
        sys.exit(f"Unknown section {sorted(unknown)}; choose from {list(known)}.")
    for name in names or known:
        print(f"\n{name}: {known[name].__doc__}\n", flush=True)
        known[name]()


def chosen(option, known):
    """The values that `--option=a,b` names, or all."""
    for word in sys.argv[1:]:
        if word.startswith(f"--{option}="):
            return [name for name in known if name in word.partition("=")[2].split(",")]
    return list(known)


def seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def medians(*measures, runs=5):
    """Each measure's median. They take turns, so that a slow spell hits all alike."""
    results = []
    for _ in range(runs):
        results.append([])
        for measure in measures:
            time.sleep(0.2)  # BLAS threads spin for a while after their work
            results[-1].append(measure())
    return [statistics.median(column) for column in zip(*results, strict=True)]


def timed(job):
    return lambda: seconds(job)


def fixed_start(means, covariance_type="full"):
    """Parameters for textbook EM that never stops early."""
    k, d = means.shape
    unit = {"full": [np.eye(d)] * k, "tied": np.eye(d), "diag": np.ones((k, d))}
    return {
        "n_components": k,
        "covariance_type": covariance_type,
        "weights_init": np.full(k, 1 / k),
        "means_init": means,
        "precisions_init": np.array(unit.get(covariance_type, np.ones(k))),
        "reg_covar": 1e-6,
        "tol": 0,
    }


def textbook(**options):
    return GaussianMixture(accelerate=False, verbose=0, **options)


def per_pass(make, X, start, passes):
    """A measure of one EM pass: what `passes` more iterations add to a fit."""

    def measure():
        short, long = (
            seconds(lambda n=n: make(max_iter=n, **start).fit(X)) for n in (1, 1 + passes)
        )
        return (long - short) / passes

    make(max_iter=1, **start).fit(X)  # compiles, and warms the allocator
    return measure


def header(*names):
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
