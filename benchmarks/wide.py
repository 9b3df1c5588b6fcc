"""Many columns or components, with default settings: python -m benchmarks.wide [section ...]"""

import multiprocessing
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import sklearn.mixture
from sklearn.metrics import adjusted_rand_score

from benchmarks.data import benchmark_data, blobs
from benchmarks.harness import fair_process, header, medians, row, run_sections, seconds, timed
from daskgmm import (
    BayesianGaussianMixture,
    GaussianMixture,
    GaussianMixtureSearch,
    GMMFeatureSplitter,
    GMMOutlierDetector,
)

TIMED_COLUMNS = 4  # of the loop over scikit-learn: one of each shape


def estimators():
    """seconds on 50,000 × 80 rows from five components: the median of three seeds"""
    X, held_out = np.split(benchmark_data(60_000, 80, 5, 4)[0], [50_000])
    header("Estimator", "Seconds", "Passes", "Held-out score")
    for model in GaussianMixtureSearch(), BayesianGaussianMixture(10), GMMOutlierDetector():
        fits = (partial(model.set_params(random_state=seed).fit, X) for seed in range(3))
        took = np.median([seconds(fit) for fit in fits])
        score = model.score_samples(held_out).mean()
        row(type(model).__name__, f"{took:.1f}", model.n_passes_, f"{score:.3f}")


def skewed_columns(n, d):
    """Log-normal, gamma, Pareto and two-humped columns in turn, of varied skew."""
    rng = np.random.default_rng(0)
    shapes = [
        lambda skew: rng.lognormal(0, skew, n),
        lambda skew: rng.gamma(1.5 / skew, size=n),
        lambda skew: rng.pareto(4 / skew, n),
        lambda skew: rng.lognormal(2.0 * (rng.random(n) < 0.3), skew / 2),
    ]
    return np.column_stack([shapes[i % 4](rng.uniform(0.5, 1.2)) for i in range(d)])


def splitter():
    """a Bayesian mixture of 10 components for each of 40 skewed columns of 100,000 rows"""
    X, held_out = np.split(skewed_columns(120_000, 40), [100_000])
    ours = GMMFeatureSplitter(mixture=BayesianGaussianMixture(10), random_state=0)
    (fast,) = medians(timed(partial(ours.fit, X)), runs=3)
    slow, leads = 0.0, []
    for i, mixture in enumerate(list(ours.gmms_.values())[:TIMED_COLUMNS]):
        theirs = sklearn.mixture.BayesianGaussianMixture(n_components=10, random_state=0)
        slow += seconds(partial(theirs.fit, X[:, [i]])) * X.shape[1] / TIMED_COLUMNS
        leads.append(mixture.score(held_out[:, [i]]) - theirs.score(held_out[:, [i]]))
    header("Loop over scikit-learn, s", "daskgmm, s", "Times faster", "Held-out lead", "Passes")
    row(
        f"{slow:.0f}", f"{fast:.2f}", f"{slow / fast:.0f}", f"{np.mean(leads):+.3f}", ours.n_passes_
    )


def peak_of_fit(n, d, k):
    """Seconds, passes, and the most bytes that a fit allocates at once."""
    X = blobs(0, (n // k,) * k, np.random.default_rng(1).normal(size=(k, d)))[0]
    model = GaussianMixture(k, random_state=0).fit(X[:1000, :40])  # loads the kernels
    tracemalloc.start()
    return seconds(partial(model.fit, X)), model.n_passes_, tracemalloc.get_traced_memory()[1]


def memory():
    """MB that a fit with k=4 allocates at its peak, in a process of its own"""
    header("Rows × columns", "The rows", "The covariances", "Peak", "Seconds", "Passes")
    for n, d in (20_000, 500), (20_000, 2000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            took, passes, peak = pool.submit(peak_of_fit, n, d, 4).result()
        sizes = (f"{size / 1e6:,.0f}" for size in (8 * n * d, 8 * 4 * d * d, peak))
        row(f"{n:,} × {d:,}", *sizes, f"{took:.1f}", passes)


def components():
    """1,000,000 × 32 rows from 10,000 clusters, with diagonal covariances"""
    k = 10_000
    X, labels = blobs(0, (100,) * k, 3 * np.random.default_rng(1).normal(size=(k, 32)))
    model = GaussianMixture(k, covariance_type="diag", random_state=0)
    took = seconds(partial(model.fit, X))
    agreement = adjusted_rand_score(labels[::10], model.predict(X[::10]))
    header("Seconds", "Passes", "Adjusted Rand index")
    row(f"{took:.0f}", model.n_passes_, f"{agreement:.3f}")


if __name__ == "__main__":
    fair_process()
    GaussianMixture(2).fit(blobs()[0])  # compiles
    run_sections([estimators, splitter, memory, components])
