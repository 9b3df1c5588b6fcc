"""Default settings beside scikit-learn's: python -m benchmarks.defaults [section ...]"""

import itertools

import dask.array as da
import numpy as np
import sklearn.mixture
from sklearn.datasets import load_iris

from benchmarks.data import HARD_CASES, benchmark_data
from benchmarks.harness import fair_process, header, medians, row, run_sections, textbook, timed
from daskgmm import GaussianMixture, GaussianMixtureSearch

THEIRS = sklearn.mixture.GaussianMixture


def hard():
    """seeds of 20 in which every cluster gets its own component"""

    def solves(kind, case, seed):
        try:
            model = kind(case.k, covariance_type=case.covariance_type, random_state=seed)
            return case.solved_by(model.fit(case.X))
        except ValueError:
            return False

    header("Case", "scikit-learn", "daskgmm")
    for name, make in HARD_CASES.items():
        kinds = THEIRS, GaussianMixture
        row(name, *(sum(solves(kind, make(s), s) for s in range(20)) for kind in kinds))


def race(X, k, lazy=None):
    """Median seconds and the fitted models of both, over five seeds."""
    fitted = [], []

    def job(kind, data, models):
        return timed(lambda: models.append(kind(k, random_state=len(models)).fit(data)))

    ours = job(GaussianMixture, X if lazy is None else lazy, fitted[1])
    return *medians(job(THEIRS, X, fitted[0]), ours), *fitted


def fits():
    """whole fits at d=8, k=8: seconds, and nats a row short of the optimum (median; worst)"""
    header("Rows", "Separation", "scikit-learn", "Short", "daskgmm", "Short", "Passes", "Faster")
    for n, separation in (100_000, 4), (100_000, 1), (2_000_000, 4), (2_000_000, 1), (10**7, 1):
        X, means = benchmark_data(n, 8, 8, separation)
        best = textbook(n_components=8, means_init=means, tol=1e-9, max_iter=9999).fit(X).score(X)
        slow, fast, theirs, ours = race(X, 8, da.from_array(X, chunks=(100_000, 8)))
        their_gaps = [best - GaussianMixture.from_sklearn(model).score(X) for model in theirs]
        our_gaps = [best - model.score(X) for model in ours]
        short = [f"{np.median(gaps):.0e}; {max(gaps):.0e}" for gaps in (their_gaps, our_gaps)]
        most = max(model.n_passes_ for model in ours)
        times = f"{slow:.2f}", short[0], f"{fast:.2f}", short[1]
        row(f"{n:,}", separation, *times, most, f"{slow / fast:.1f}")


def search():
    """nine counts × four types on 200,000 × 8 rows from five components"""
    X, found = benchmark_data(200_000, 8, 5, 4)[0], {}

    def loop():
        grid = itertools.product(range(1, 10), ("full", "tied", "diag", "spherical"))
        models = (THEIRS(k, covariance_type=kind, random_state=0).fit(X) for k, kind in grid)
        found["theirs"] = min(model.bic(X) for model in models)

    def shared():
        found["ours"] = GaussianMixtureSearch(random_state=0).fit(X).results_.bic.min()

    slow, fast = medians(timed(loop), timed(shared))
    header("Loop over scikit-learn, s", "Its BIC", "daskgmm, s", "Its BIC", "Times faster")
    theirs, ours = (f"{found[name]:,.1f}" for name in ("theirs", "ours"))
    row(f"{slow:.1f}", theirs, f"{fast:.2f}", ours, f"{slow / fast:.1f}")


if __name__ == "__main__":
    fair_process()
    GaussianMixture(2).fit(load_iris().data)  # compiles
    run_sections([hard, search, fits])
