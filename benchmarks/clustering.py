"""The clusterer beside HDBSCAN: python -m benchmarks.clustering [SECTION ...]

`quality` needs `--data=FOLDER`, once for each group of data sets. Each Parquet file in a folder is
one set. Its columns whose names begin with `label` are reference labellings, in which -1 is no
label, and a method gets its best adjusted Rand index among them. With `--standardise=FOLDER` in
place of `--data`, the peers get that folder's columns standardised.

`fast_hdbscan` and `lumbermark` are compared too, if they are installed.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import scale

from benchmarks.harness import fair_process, header, row, run_sections, seconds
from daskgmm import GMMClusterer

OPTIONS = [
    word.split("=", 1) for word in sys.argv if word.startswith(("--data=", "--standardise="))
]
FOLDERS = {Path(folder): option == "--standardise" for option, folder in OPTIONS}


def ours(n_clusters="auto"):
    return GMMClusterer(n_clusters, missing="marginalize", random_state=0, verbose=0)


def hdbscan_settings(n_rows):
    """They serve the labelled sets better than HDBSCAN's defaults do."""
    return {"min_cluster_size": max(10, n_rows // 100), "min_samples": 10}


def methods():
    """By name, whether each is told k, and a function from the rows and k to an estimator."""
    found = {
        "GMMClusterer": (False, lambda n, k: ours()),
        "HDBSCAN": (False, lambda n, k: HDBSCAN(copy=True, **hdbscan_settings(n))),
        "GMMClusterer(k)": (True, lambda n, k: ours(k)),
        "KMeans(k)": (True, lambda n, k: KMeans(k, n_init=5, random_state=0)),
    }
    if find_spec("lumbermark"):
        found["Lumbermark(k)"] = True, lambda n, k: import_module("lumbermark").Lumbermark(k)
    return found


def agreement(truth, found):
    """On labelled rows. Each row that was called noise counts as a cluster of its own."""
    found = np.where(found < 0, found.max() + 1 + np.arange(len(found)), found)
    return adjusted_rand_score(truth[truth >= 0], found[truth >= 0])


def best_agreement(file, standardise, is_told_k, make):
    table = pd.read_parquet(file)
    names = [name for name in table if name.startswith("label")]
    X, truths = table.drop(columns=names), [table[name].to_numpy() for name in names]
    if not isinstance(make(len(X), 2), GMMClusterer):
        X = pd.get_dummies(X, dtype=float)
        X = X.fillna(X.median()).to_numpy(float)
        X = scale(X) if standardise else X
    counts = [len(set(truth) - {-1}) if is_told_k else None for truth in truths]
    found = {k: make(len(X), k).fit_predict(X) for k in set(counts)}
    return max(agreement(truth, found[k]) for truth, k in zip(truths, counts, strict=True))


def quality():
    """The mean adjusted Rand index on labelled sets. A method with (k) is told the true count."""
    header("Method", *(folder.name for folder in FOLDERS))
    for name, method in methods().items():
        groups = (
            [best_agreement(file, standardise, *method) for file in folder.glob("*.parquet")]
            for folder, standardise in FOLDERS.items()
        )
        row(name, *(f"{np.mean(each):.3f}" for each in groups))


def speed():
    """Fit and label 200,000 rows of 8 columns in memory, without being told the count."""
    n = 200_000
    rng = np.random.default_rng(0)
    truth = rng.integers(8, size=n)
    X = rng.normal(3 * rng.normal(size=(8, 8))[truth])
    bent = X + 0.1 * np.roll(X, 1, axis=1) ** 2 + 0.1 * rng.standard_t(4, X.shape)
    models = {"GMMClusterer": ours()}
    if find_spec("fast_hdbscan"):
        models["fast_hdbscan"] = import_module("fast_hdbscan").HDBSCAN(**hdbscan_settings(n))
    header("Clusters", "Method", "Seconds", "Times ours", "Found, of 8", "Adjusted Rand index")
    for model in models.values():
        model.fit(bent[:20_000])  # This compiles.
    for shape, rows in ("Gaussian", X), ("bent and skewed", bent):
        times = []
        for name, model in models.items():
            times.append(seconds(lambda model=model, rows=rows: model.fit(rows)))
            figures = model.labels_.max() + 1, f"{agreement(truth, model.labels_):.3f}"
            row(shape, name, f"{times[-1]:.2f}", f"{times[-1] / times[0]:.1f}", *figures)


def one_cloud():
    """The clusters that are found in one cloud. Each figure is the most among three draws."""
    clouds = {
        "uniform": lambda rng, shape: rng.random(shape),
        "normal": lambda rng, shape: rng.normal(size=shape),
        "lognormal": lambda rng, shape: rng.lognormal(size=shape),
        "Student's t": lambda rng, shape: rng.standard_t(3, shape),
        "Poisson": lambda rng, shape: rng.poisson(2, shape),
    }
    shapes = (400, 2), (400, 24), (5000, 5), (1_000_000, 2)
    header("Cloud", *(f"{n:,} × {d}" for n, d in shapes))
    for name, draw in clouds.items():
        draws = (
            [draw(np.random.default_rng(seed), shape) for seed in range(3)] for shape in shapes
        )
        row(name, *(max(ours().fit(X).n_clusters_ for X in each) for each in draws))


if __name__ == "__main__":
    fair_process()
    run_sections([*([quality] if FOLDERS else []), speed, one_cloud])
