"""The default detector beside its alternatives: python -m benchmarks.outliers [SECTION ...]

`ranking` and `real_alarms` need `--data=FOLDER`. Each Parquet file there is one data set, with a 0
or 1 in its column `outlier`.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from benchmarks.data import benchmark_data
from benchmarks.harness import header, row, run_sections, seconds
from daskgmm import GMMOutlierDetector

FOLDERS = [word.removeprefix("--data=") for word in sys.argv if word.startswith("--data=")]
ALARMS = {  # each is to flag 1%
    "IsolationForest": partial(IsolationForest, contamination=0.01, random_state=0),
    "GMMOutlierDetector": partial(GMMOutlierDetector, random_state=0, verbose=0),
    "with `novelty=True`": partial(GMMOutlierDetector, novelty=True, random_state=0, verbose=0),
}


class Neighbours:
    """Scores by the distance to the fifth nearest of the standardised rows."""

    def fit(self, X):
        self.sds = np.where(X.std(axis=0) > 0, X.std(axis=0), 1)
        self.index = NearestNeighbors(n_neighbors=5, n_jobs=-1).fit(X / self.sds)
        return self

    def score_samples(self, X):
        return -self.index.kneighbors(X / self.sds)[0][:, -1]


def real_sets():
    for file in sorted(Path(FOLDERS[0]).glob("*.parquet")):
        table = pd.read_parquet(file).sample(frac=1, random_state=0)
        yield table.drop(columns="outlier").to_numpy(float), table["outlier"].to_numpy(bool)


def half_of_the_ordinary(odd):
    return ~odd & (np.cumsum(~odd) % 2 == 0)


def ranking():
    """Mean ROC AUC, after a fit on all rows and on half of the ordinary ones."""
    header("Detector", "All rows", "Half of the ordinary rows")
    for name, make in ({"5 nearest neighbours": Neighbours} | ALARMS).items():
        areas = []
        for X, odd in real_sets():
            past = half_of_the_ordinary(odd)
            scores = make().fit(X).score_samples(X), make().fit(X[past]).score_samples(X[~past])
            areas.append([roc_auc_score(odd, -scores[0]), roc_auc_score(odd[~past], -scores[1])])
        row(name, *(f"{area:.3f}" for area in np.mean(areas, axis=0)))


def real_alarms():
    """New ordinary rows that are flagged at 1%, after a fit on as many others."""
    header("Detector", "Mean of the sets", "Most")
    for name, make in ALARMS.items():
        rates = []
        for X, odd in real_sets():
            past = half_of_the_ordinary(odd)
            rates.append((make().fit(X[past]).predict(X[~past & ~odd]) < 0).mean())
        row(name, f"{np.mean(rates):.1%}", f"{max(rates):.1%}")


def few_rows():
    """New rows that are flagged at 1%: the mean of five draws."""
    sizes = 60, 200, 1000, 5000
    draws = np.random.default_rng(0).normal(size=(5, 15_000, 10))
    header("Fitted rows, of 10 normal columns", *sizes)
    for name, make in ALARMS.items():
        flags = ([make().fit(X[:n]).predict(X[5000:]) < 0 for X in draws] for n in sizes)
        row(name, *(f"{np.mean(each):.1%}" for each in flags))


def weights():
    """New rows that are flagged at 5%, after 500 weighted ones: the range of ten draws."""
    kinds = {
        "None": lambda rng: None,
        "All 5": lambda rng: np.full(500, 5.0),
        "1 to 100": lambda rng: rng.integers(1, 101, 500),
        "Log-normal, about 500": lambda rng: 500 * rng.lognormal(size=500),
    }
    header("Weights", *kinds)
    for name, make in list(ALARMS.items())[1:]:
        cells = []
        for weigh in kinds.values():
            rates = []
            for rng in map(np.random.default_rng, range(10)):
                X = rng.normal(size=(5500, 8))
                model = make(contamination=0.05).fit(X[:500], sample_weight=weigh(rng))
                rates.append((model.predict(X[500:]) < 0).mean())
            cells.append(f"{min(rates):.1%} to {max(rates):.1%}")
        row(name, *cells)


def small_tables():
    """Seconds for a fit, which includes finding the cut."""
    rng = np.random.default_rng(0)
    levels = pd.DataFrame(rng.integers([3, 5, 8, 12, 20, 30, 50, 100], size=(10_000, 8)))
    tables = {
        "500 × 6": rng.normal(size=(500, 6)),
        "8,000 × 10": rng.normal(size=(8000, 10)),
        "10,000 × 8 categories": levels.astype("category"),
    }
    header("Detector", *tables)
    for name, make in ALARMS.items():
        jobs = [partial(make().fit, X) for X in tables.values()]
        for job in jobs:
            job()  # compiles
        row(name, *(f"{seconds(job):.2f}" for job in jobs))


def speed():
    """Seconds for a million rows of 8 columns. A fit includes finding the cut."""
    X, new = np.split(benchmark_data(2_000_000, 8, 8)[0], 2)
    header("Detector", "Fit", "Score")
    for name, make in ALARMS.items():
        model = make().fit(X[:5000])  # compiles
        jobs = partial(model.fit, X), partial(model.score_samples, new)
        row(name, *(f"{seconds(job):.2f}" for job in jobs))
    # Its cut needs the score of every fitted row, as ours does. All rows would take minutes.
    model, step = Neighbours(), 100
    index = seconds(partial(model.fit, X))
    scoring = step * seconds(partial(model.score_samples, new[::step]))
    row("5 nearest neighbours, from 1% of the queries", f"{index + scoring:.0f}", f"{scoring:.0f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # some sets have constant columns, or few rows
    on_real_sets = [ranking, real_alarms] if FOLDERS else []
    run_sections([*on_real_sets, few_rows, weights, small_tables, speed])
