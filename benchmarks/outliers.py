"""The default detector beside IsolationForest: python -m benchmarks.outliers FOLDER

Each Parquet file in the folder is one data set, with a 0 or 1 in its column `outlier`.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

from benchmarks.harness import header, row
from daskgmm import GMMOutlierDetector

SEEDS = range(5)


def ranking(make, sets, seed):
    return np.mean([roc_auc_score(y, -make(seed).fit(X).score_samples(X)) for X, y in sets])


def false_alarms(make, fitted, new):
    return np.mean([make(seed).fit(fitted).predict(new) < 0 for seed in SEEDS])


def halves(normal):
    shuffled = normal.sample(frac=1, random_state=0)
    return shuffled[::2], shuffled[1::2]


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # some sets have constant columns
    tables = [pd.read_parquet(file) for file in sorted(Path(sys.argv[1]).glob("*.parquet"))]
    sets = [(table.drop(columns="outlier"), table["outlier"]) for table in tables]
    detectors = {
        "IsolationForest": lambda seed: IsolationForest(contamination=0.01, random_state=seed),
        "GMMOutlierDetector": lambda seed: GMMOutlierDetector(random_state=seed),
    }
    header("Detector", "Mean ROC AUC", "Worst of five seeds", "New rows flagged: median", "Most")
    for name, make in detectors.items():
        areas = [ranking(make, sets, seed) for seed in SEEDS]
        rates = [false_alarms(make, *halves(X[y == 0])) for X, y in sets]
        figures = f"{np.mean(areas):.3f}", f"{min(areas):.3f}"
        row(name, *figures, f"{np.median(rates):.1%}", f"{max(rates):.1%}")
    print()
    sizes = 60, 200, 500, 1000, 5000
    header("Fitted rows, of 10 normal columns", *sizes)
    noise = np.random.default_rng(0).normal(size=(30_000, 10))
    for name, make in detectors.items():
        row(name, *(f"{false_alarms(make, noise[:n], noise[-20_000:]):.1%}" for n in sizes))
