"""What unlabelled rows add to a few labelled ones: python -m benchmarks.few_labels [SECTION ...]"""

import time
import warnings
from functools import partial

import dask.array as da
import numpy as np
from sklearn import datasets
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import LabelSpreading

from benchmarks.data import blobs
from benchmarks.harness import header, row, run_sections, seconds
from daskgmm import GMMClassifier

SETS = {
    "Wine": datasets.load_wine,
    "Breast cancer": datasets.load_breast_cancer,
    "Iris": datasets.load_iris,
}
METHODS = {
    "`semi_supervised=True`": lambda X, y: GMMClassifier(semi_supervised=True).fit(X, y),
    "The labelled rows alone": lambda X, y: GMMClassifier().fit(X[y >= 0], y[y >= 0]),
    "`LabelSpreading`, on 7 neighbours of standardised rows": lambda X, y: make_pipeline(
        StandardScaler(), LabelSpreading(kernel="knn")
    ).fit(X, y),
}


def hidden(y, n_each, seed):
    """The labels, with -1 for all but a few of each class."""
    rng, few = np.random.default_rng(seed), np.full(len(y), -1)
    for label in np.unique(y):
        few[rng.choice(np.flatnonzero(y == label), n_each, replace=False)] = label
    return few


def accuracy():
    """On the unlabelled rows, with five labels a class: the mean of 100 draws."""
    header("Method", *SETS, "Mean")
    for name, fit in METHODS.items():
        means = []
        for X, y in (load(return_X_y=True) for load in SETS.values()):
            draws = [hidden(y, 5, seed) for seed in range(100)]
            means.append(np.mean([(fit(X, few).predict(X) == y)[few < 0].mean() for few in draws]))
        row(name, *(f"{mean:.3f}" for mean in [*means, np.mean(means)]))


def many_rows():
    """Ten million rows of 8 columns in 4 classes. The first partition holds the 100 labels."""
    centres = 3 * np.eye(4, 8)
    X, y = blobs(sizes=(4_000_000, 3_000_000, 2_000_000, 1_000_000), centres=centres)
    header("Labels", "Accuracy", "Passes", "Seconds")
    for name, n, rows in ("100, alone", 100, 100), ("100", 100, len(y)), ("All", len(y), len(y)):
        few = np.where(np.arange(rows) < n, y[:rows], -1)
        lazy = da.from_array(X[:rows], (250_000, -1)), da.from_array(few, 250_000)
        start = time.perf_counter()
        model = GMMClassifier(semi_supervised=True, random_state=0, verbose=0).fit(*lazy)
        spent = time.perf_counter() - start
        row(
            name,
            f"{model.score(X[-(10**6) :], y[-(10**6) :]):.4f}",
            model.n_passes_,
            f"{spent:.1f}",
        )


def many_classes():
    """Seconds for 20,000 rows of 4 columns, with five labels a class."""
    header("Classes", "Accuracy", "Seconds")
    for n_classes in 10, 10, 100, 1000:  # the first fit compiles
        centres = np.random.default_rng(0).normal(0, 12, (n_classes, 4))
        X, y = blobs(sizes=(20_000 // n_classes,) * n_classes, centres=centres)
        model, few = GMMClassifier(semi_supervised=True, random_state=0, verbose=0), hidden(y, 5, 0)
        spent = seconds(partial(model.fit, X, few))
        row(n_classes, f"{model.score(X, y):.3f}", f"{spent:.2f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # five rows are a thin class
    run_sections([accuracy, many_rows, many_classes])
