"""Seeded data for the benchmarks and the tests."""

from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_sample_images


def benchmark_data(n, d, k, separation=1.0, seed=0):
    """Rows of k equal, mildly correlated components, and their means.

    The components overlap at separation 1 and barely touch at 4.
    """
    rng = np.random.default_rng(seed)
    means = separation * (8 / d) ** 0.5 * rng.standard_normal((k, d))
    component = rng.integers(0, k, n)
    rows = rng.standard_normal((n, d))
    for j, mean in enumerate(means):
        mixing = np.identity(d) + 0.3 / d**0.5 * rng.standard_normal((d, d))
        own = np.flatnonzero(component == j)
        rows[own] = mean + rows[own] @ mixing
    return rows, means


def dithered(X):
    """With noise that undoes rounding to whole numbers, so that no fit gains by a spike."""
    return np.asarray(X, float) + np.random.default_rng(1).uniform(-0.5, 0.5, np.shape(X))


def image_patches(n, side=8, colour=False):
    """Dithered squares from random places in scikit-learn's two photographs."""
    rng, images = np.random.default_rng(0), np.array(load_sample_images().images)
    squares = sliding_window_view(images if colour else images.mean(axis=3), (side, side), (1, 2))
    chosen = squares[tuple(rng.integers(size, size=n) for size in squares.shape[:3])]
    return dithered(chosen.reshape(n, -1))


def blobs(seed=0, sizes=(800, 800, 800), centres=((0, 0), (11, 1), (4, 12)), sds=1.0):
    """Shuffled normal clusters, and each row's cluster. `sds` broadcasts against `centres`."""
    rng = np.random.default_rng(seed)
    centres = np.array(centres, float)
    sds = sds * np.ones_like(centres)
    labels = rng.permutation(np.concatenate([[j] * size for j, size in enumerate(sizes)]))
    return rng.normal(centres[labels], sds[labels]), labels


def scattered_centres(seed, k, d, gap=8.0):
    """k random points, no two of them nearer than `gap`."""
    rng, centres = np.random.default_rng(seed), np.empty((0, d))
    while len(centres) < k:
        point = rng.random(d) * 1.6 * gap * k ** (1 / d)
        if (((centres - point) ** 2).sum(axis=1) >= gap**2).all():
            centres = np.vstack([centres, point])
    return centres


@dataclass
class Case:
    X: np.ndarray
    labels: np.ndarray  # -1 is in no cluster
    k: int
    covariance_type: str = "full"
    options: dict = field(default_factory=dict)  # further parameters of the estimator
    sample_weight: np.ndarray | None = None

    def solved_by(self, model):
        """Whether each cluster has a component of its own, which holds 97% of its rows."""
        found = model.predict(self.X)
        votes = [np.bincount(found[self.labels == j]) for j in range(self.labels.max() + 1)]
        own = len({vote.argmax() for vote in votes}) == len(votes)
        return own and all(vote.max() >= 0.97 * vote.sum() for vote in votes)


def _changed(change, k=3):
    def make(seed):
        X, labels = blobs(seed)
        return Case(change(X), labels, k)

    return make


def _sentinel(seed):
    X, labels = blobs(seed)
    return Case(np.vstack([X, [1e9, 1e9]]), np.append(labels, -1), 4)


def _flag(seed):
    X, labels = blobs(seed, (1200, 1200), [[0], [6]])
    flag = np.random.default_rng(seed + 1).random(len(X)) < 0.5
    return Case(np.column_stack([X, flag]), labels, 2)


def _integers(seed):
    X, labels = blobs(seed, (1200, 1200), [[0], [9]], 1.5)
    return Case(X.round(), labels, 2)


def _tilted(seed):
    X, labels = blobs(seed, centres=[[0, -8], [0, 0], [0, 8]], sds=[40, 1])
    return Case(X @ [[0.8, 0.6], [-0.6, 0.8]], labels, 3)


def _wide(seed):
    centres = np.random.default_rng(seed + 1).standard_normal((3, 1000))
    return Case(*blobs(seed, (200,) * 3, centres), 3, "diag")


def _many(k, d):
    def make(seed):
        shares = 30 ** np.linspace(0, 1, k)
        sizes = (6000 * shares / shares.sum()).astype(int)
        return Case(*blobs(seed, sizes, scattered_centres(seed + 1, k, d)), k)

    return make


HARD_CASES = {
    "three clear clusters": _changed(lambda X: X),
    "small units": _changed(lambda X: X / 1e5),
    "timestamps": _changed(lambda X: X + 1.7e9),
    "mixed scales": lambda seed: Case(
        *blobs(seed, centres=[[0, 0], [0, 0.01], [0, 0.02]], sds=[1e6, 1e-3]), 3
    ),
    "a far cluster": lambda seed: Case(*blobs(seed, centres=[[0, 0], [10, 0], [1e8, 1e8]]), 3),
    "a narrow cluster": lambda seed: Case(*blobs(seed, sds=[[1], [1], [1e-4]]), 3),
    "a sentinel value": _sentinel,
    "a constant column": _changed(lambda X: np.insert(X, 1, 3.0, axis=1)),
    "a total of two columns": _changed(lambda X: 1e6 * X @ [[1, 0, 1], [0, 1, 1]]),
    "an unrelated flag": _flag,
    "integers": _integers,
    "tilted clusters": _tilted,
    "a rare cluster": lambda seed: Case(*blobs(seed, (10_000, 10_000, 20)), 3),
    "1,000 columns": _wide,
    "50 clusters in 2 columns": _many(50, 2),
    "30 clusters in 10 columns": _many(30, 10),
}


def latent_classes(seed, n_rows=200_000, n_columns=10, n_levels=6, k=8, sharpness=1.0):
    """Integer codes, and each row's class. Sharper classes put more on their likeliest levels."""
    rng = np.random.default_rng(seed)
    proba = rng.dirichlet(np.full(n_levels, 1 / sharpness), (n_columns, k))
    labels = rng.choice(k, n_rows, p=rng.dirichlet(np.full(k, 10)))
    bounds = (own.cumsum(axis=1)[labels, :-1] for own in proba)
    return np.column_stack([(own < rng.random((n_rows, 1))).sum(axis=1) for own in bounds]), labels
