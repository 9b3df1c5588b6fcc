"""Tables with categories and amounts, and their densities by SciPy."""

import numpy as np
import pandas as pd
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

PLANS = np.array(["basic", "pro", "team"], object)


def choose(rng, proba):
    """A position for each row of probabilities."""
    return (proba.cumsum(axis=1)[:, :-1] < rng.random((len(proba), 1))).sum(axis=1)


def customers(n=3000, seed=0):
    """Three segments. `spend` is correlated with `age`, and 0 for 60%, 30% and 5% of them."""
    rng = np.random.default_rng(seed)
    labels, shared = rng.integers(3, size=n), rng.normal(size=n)
    logs = 4 + labels + 0.5 * shared + 0.4 * rng.normal(size=n)
    table = {
        "plan": pd.Categorical(PLANS[choose(rng, (0.1 + 0.7 * np.eye(3))[labels])]),
        "age": 20 + 15.0 * labels + 2 * shared,
        "spend": np.where(rng.random(n) < np.array([0.6, 0.3, 0.05])[labels], 0, np.exp(logs)),
        "region": pd.Categorical(rng.choice([10, 20, 30, 40], n)),
        "score": rng.normal(6.0 * (labels == 1)),
    }
    return pd.DataFrame(table), labels


def blobs(n, seed=0):
    """Three unit clusters, 6 sd apart."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=n)
    return pd.DataFrame(rng.normal(6 * np.eye(3)[labels, 1:]), columns=["a", "b"]), labels


def covariance_matrices(model):
    k, d = model.means_.shape
    if hasattr(model, "loadings_"):
        return model.loadings_ @ model.loadings_.mT + model.uniquenesses_[:, :, None] * np.eye(d)
    if model.covariance_type in ("diag", "spherical") or model.covariance_type.endswith("I"):
        return model.covariances_.reshape(k, -1, 1) * np.eye(d)
    return np.broadcast_to(model.covariances_, (k, d, d))


def log_joint(model, table):
    """(n, k), from the public attributes, one row at a time."""
    names = [name for name in model.feature_names_in_ if name not in model.categories_]
    joint, covariances = (
        np.tile(np.log(model.weights_), (len(table), 1)),
        covariance_matrices(model),
    )
    for own, (_, row) in zip(joint, table.iterrows(), strict=True):
        x = row[names].astype(float)
        for name, levels in model.categories_.items():
            if pd.notna(row[name]):
                own += np.log(model.category_proba_[name][:, list(levels).index(row[name])])
        for name, zeros in model.zero_proba_.items():
            if x[name] == 0:
                own, x[name] = np.add(own, np.log(zeros), out=own), np.nan
            elif x[name] > 0:
                own += np.log((1 - zeros) / x[name])
                x[name] = np.log(x[name])
        if (has := x.notna().to_numpy()).any():
            pairs = zip(model.means_[:, has], covariances[:, has][:, :, has], strict=True)
            own += [multivariate_normal(*pair).logpdf(x[has]) for pair in pairs]
    return joint


def log_density(model, table):
    return logsumexp(log_joint(model, table), axis=1)


def punched(table, share=0.15, seed=0):
    return table.mask(np.random.default_rng(seed).random(table.shape) < share)
