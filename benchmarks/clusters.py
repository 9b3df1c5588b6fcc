"""Seeded tables whose clusters are known, each of a kind that misleads a start or a prior."""

import numpy as np
import pandas as pd
from scipy.stats import ortho_group

from benchmarks.data import Case, blobs, latent_classes


def questionnaire(seed, n=3000, n_items=6):
    """Means of five-point items. A third of the people tick one box throughout a scale."""
    rng = np.random.default_rng(seed)
    profiles = np.array([[1.8, 2.0, 3.9, 3.6], [3.0, 3.1, 2.8, 2.8], [4.2, 4.1, 1.8, 1.9]])
    labels = rng.integers(3, size=n)
    traits = rng.normal(profiles[labels], 0.5)[..., None]
    varies = rng.random(traits.shape) > 1 / 3
    answers = np.rint(traits + varies * rng.normal(0, 0.5, (n, 4, n_items))).clip(1, 5)
    return Case(answers.mean(axis=2), labels, 3)


def detection_limit(seed, n=4000, d=6, k=4):
    """Markers that read exactly 0 whenever they are below the instrument's limit."""
    rng = np.random.default_rng(seed)
    X, labels = blobs(seed, (n // k,) * k, 3.5 * (rng.random((k, d)) < 0.5) + 2.5 * np.eye(k, d))
    return Case(X.clip(min=0), labels, k)


def skewed_count(seed, n=2000, d=4, k=3):
    """Clusters beside an unrelated count that is mostly 0, with a long tail."""
    X, labels = blobs(seed, (n // k,) * k, 3.2 * np.eye(k, d))
    counts = np.random.default_rng(seed + 1).negative_binomial(0.6, 0.4, len(X))
    return Case(np.c_[X, counts], labels, k)


def telling_count(seed, n=2000):
    """The opposite: only a count tells the clusters apart."""
    X, labels = blobs(seed, (n * 2 // 3, n // 3), np.zeros((2, 2)))
    counts = np.random.default_rng(seed + 1).poisson(np.where(labels, 14, 0.6))
    return Case(np.c_[X, counts], labels, 2)


def fill_value(seed):
    """A tenth of the rows hold -999 for unknown, and are a cluster of their own."""
    X, labels = blobs(seed, (900, 900, 200), [[0, 0], [7, 0], [3, 0]])
    X[labels == 2, 0] = -999
    return Case(X, labels, 3)


def survey(seed, n=2400, d=12):
    """Survey weights that average several hundred, and differ a hundredfold."""
    X, labels = blobs(seed, (n // 3,) * 3, 3.8 * np.eye(3, d))
    weights = 300 * np.random.default_rng(seed + 1).lognormal(0, 1.1, n)
    return Case(X, labels, 3, sample_weight=weights)


def weak_items(seed, n=4000, d=600, k=4):
    """Hundreds of yes/no items, of which each says very little."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(k, size=n)
    proba = (rng.uniform(0.3, 0.7, d) + rng.normal(0, 0.085, (k, d))).clip(0.03, 0.97)
    items = pd.DataFrame(rng.random((n, d)) < proba[labels]).add_prefix("item")
    return Case(items, labels, k, options={"categorical_features": list(items)})


def classes(seed):
    codes, labels = latent_classes(seed, 3000, 10, 6, 5, sharpness=2)
    return Case(codes, labels, 5, options={"categorical_features": list(range(10))})


def numbers_and_levels(seed):
    """Numbers part two pairs of clusters, and categories the clusters of each pair."""
    codes, classes = latent_classes(seed, 2000, 6, 4, 2, sharpness=3)
    X, halves = blobs(seed + 1, (1000, 1000), [[0, 0, 0], [5, 0, 0]])
    options = {"categorical_features": list(range(3, 9))}
    return Case(np.c_[X, codes], 2 * halves + classes, 4, options=options)


def dense_clump(seed):
    return Case(*blobs(seed, (5000, 110), [[0, 0], [1.0, -1.1]], [[1], [0.08]]), 2)


def on_a_line(seed, k=16):
    """Many clusters along one column, beside ten columns of noise."""
    return Case(*blobs(seed, (300,) * k, 8 * np.arange(k)[:, None] * np.eye(1, 11)), k)


def close_and_wide(seed, d=50):
    centres = 4.5 * np.eye(4, d) @ ortho_group.rvs(d, random_state=seed)
    return Case(*blobs(seed, (300,) * 4, centres), 4)


def stretched_alike(seed, k=5, d=30):
    rng = np.random.default_rng(seed + 1)
    X, labels = blobs(seed, (400,) * k, rng.normal(size=(k, d)))
    return Case(X + rng.normal(size=(len(X), 3)) @ rng.normal(size=(3, d)), labels, k)


def few_loud_columns(seed, d=60):
    """Three columns hold the clusters, and vary more than the many others."""
    return Case(*blobs(seed, (150,) * 4, 4 * np.eye(4, d)), 4, "diag")


def few_rows(seed):
    centres = np.random.default_rng(seed + 1).normal(0, 1.6, (4, 10))
    return Case(*blobs(seed, (18,) * 4, centres), 4)


def concentric(seed):
    return Case(*blobs(seed, (700,) * 3, [[0, 0, 0], [0, 0, 0], [30, 0, 0]], [[0.3], [4], [4]]), 3)


def overlapping(seed, k=6):
    rng = np.random.default_rng(seed + 1)
    sizes = (rng.dirichlet(np.full(k, 3)) * 1500).astype(int) + 20
    return Case(*blobs(seed, sizes, rng.uniform(-8, 8, (k, 3)), rng.uniform(0.5, 2, (k, 3))), k)


def in_noise(seed):
    X, labels = blobs(seed, (300,) * 3, sds=0.7)
    scattered = np.random.default_rng(seed + 1).uniform(-15, 25, (2000, 2))
    return Case(np.r_[X, scattered], np.r_[labels, [-1] * 2000], 3, options={"noise": True})


MISLEADING = {
    make.__name__.replace("_", " "): make
    for make in (
        *(questionnaire, detection_limit, skewed_count, telling_count, fill_value, survey),
        *(weak_items, classes, numbers_and_levels, dense_clump, on_a_line, close_and_wide),
        *(stretched_alike, few_loud_columns, few_rows, concentric, overlapping, in_noise),
    )
}
