"""GMMClassifier beside its peers: python -m benchmarks.classifier [SECTION ...] [--tables=FOLDER]

The folder holds Parquet or CSV files, each with its classes in a column named "label". Without one,
scikit-learn's own small data sets are used.
"""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold

from benchmarks.harness import fair_process, header, medians, row, run_sections, seconds, timed
from daskgmm import GMMClassifier

OURS = partial(GMMClassifier, missing="marginalize", random_state=0, verbose=0)
FOREST = partial(RandomForestClassifier, random_state=0)
BOOSTING = partial(HistGradientBoostingClassifier, random_state=0)
NAMES = "GMMClassifier", "RandomForestClassifier", "HistGradientBoostingClassifier"
READERS = {".parquet": pd.read_parquet, ".csv": pd.read_csv}


def labelled_tables():
    """Each table's name, features and labels."""
    folders = [word.partition("=")[2] for word in sys.argv if word.startswith("--tables=")]
    if not folders:
        for name in "iris", "wine", "breast_cancer", "digits":
            yield name, *getattr(datasets, f"load_{name}")(return_X_y=True, as_frame=True)
    for path in sorted(path for folder in folders for path in Path(folder).iterdir()):
        if path.suffix in READERS:
            table = READERS[path.suffix](path)
            yield path.stem, table.drop(columns="label"), table["label"]


def contestants(X):
    """Ours takes the table as it is. The peers get one-hot levels, and medians for gaps."""
    numbers = as_numbers(X)
    return (OURS, X), (FOREST, numbers), (BOOSTING, numbers)


def as_numbers(X):
    numbers = pd.get_dummies(X, dtype=float)
    return pd.DataFrame(numbers.fillna(numbers.median()).to_numpy(float))


def cross_validated(make, X, y):
    """The accuracy, the log-loss and the seconds of a fit, over three folds."""
    codes, classes = pd.factorize(y, sort=True)
    proba, spent = np.zeros((len(y), len(classes))), 0.0
    for fitted, rest in StratifiedKFold(3, shuffle=True, random_state=0).split(X, codes):
        model, start = make(), time.perf_counter()
        model.fit(X.iloc[fitted], codes[fitted])
        spent += time.perf_counter() - start
        proba[np.ix_(rest, model.classes_)] = model.predict_proba(X.iloc[rest])
    return (proba.argmax(axis=1) == codes).mean(), log_loss(codes, proba), spent / 3


def tables():
    """Accuracy / log-loss / seconds of a fit, in three-fold cross-validation"""
    header("Table", *NAMES)
    found = []
    for name, X, y in labelled_tables():
        found.append([cross_validated(make, own, y) for make, own in contestants(X)])
        row(name, *("{:.3f} / {:.3f} / {:.2f}".format(*each) for each in found[-1]))
    row("Mean", *("{:.3f} / {:.3f} / {:.2f}".format(*each) for each in np.mean(found, axis=0)))


def small_batches():
    """Milliseconds to predict 1,000 rows"""
    header("Table", *NAMES, "The peers' encoding")
    for name, X, y in labelled_tables():
        rows = np.random.default_rng(0).integers(len(y), size=1000)
        jobs = [partial(make().fit(own, y).predict, own.iloc[rows]) for make, own in contestants(X)]
        row(name, *map(least_milliseconds, [*jobs, partial(as_numbers, X.iloc[rows])]))


def least_milliseconds(job):
    return f"{1000 * min(seconds(job) for _ in range(9)):.2f}"


def beside_qda():
    """Milliseconds to predict 1,000 rows, by default and with the model that QDA has"""
    header("Columns", "Classes", "Input", "Default", "Ours as QDA", "QuadraticDiscriminantAnalysis")
    for d, n_classes in (6, 12), (20, 2):
        X, y = datasets.make_classification(
            1000, d, n_informative=6, n_redundant=0, n_classes=n_classes, random_state=0
        )
        for name, own in ("NumPy", X), ("pandas", pd.DataFrame(X).add_prefix("x")):
            models = OURS(), OURS(1, calibrate=False), QuadraticDiscriminantAnalysis()
            jobs = [partial(model.fit(own, y).predict, own) for model in models]
            row(d, n_classes, name, *map(least_milliseconds, jobs))


def rules():
    """Accuracy where two or three of 30 columns decide the class, from 2,000 rows"""
    header("Rule", *NAMES)
    X = np.random.default_rng(0).normal(size=(7000, 30))
    a, b, c = X.T[:3]
    for name, y in {
        "XOR": (a > 0) ^ (b > 0),
        "ring": abs(np.hypot(a, b) - 1.2) < 0.45,
        "tree": np.where(a > 0, b > 0.3, c < -0.2),
    }.items():
        models = (make().fit(X[:2000], y[:2000]) for make in (OURS, FOREST, BOOSTING))
        row(name, *(f"{model.score(X[2000:], y[2000:]):.3f}" for model in models))


def many_rows():
    """1,000,000 × 20 from make_classification, with four clusters in each of two classes"""
    X, y = datasets.make_classification(
        1_100_000, 20, n_informative=10, n_clusters_per_class=4, random_state=0
    )
    (X, new), (y, truth) = np.split(X, [10**6]), np.split(y, [10**6])
    models = OURS(missing="raise").fit(X[:100_000], y[:100_000]), BOOSTING()
    fits = medians(*(timed(partial(model.fit, X, y)) for model in models), runs=3)
    predictions = medians(*(timed(partial(model.predict_proba, X)) for model in models), runs=3)
    header("Model", "Accuracy", "Log-loss", "Seconds to fit", "Seconds for `predict_proba`")
    for model, fit, prediction in zip(models, fits, predictions, strict=True):
        figures = (
            model.score(new, truth),
            log_loss(truth, model.predict_proba(new)),
            fit,
            prediction,
        )
        row(type(model).__name__, *(f"{figure:.3f}" for figure in figures))


if __name__ == "__main__":
    fair_process()
    run_sections([tables, small_batches, beside_qda, rules, many_rows])
