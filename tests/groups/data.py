import numpy as np
import pandas as pd

FEATURES = ["a", "b"]


def sensors(sizes, seed=0, apart=0.0, rows_seed=None, shares=None):
    """Two clusters in each group, whose centres have a standard deviation of `apart`."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(0, apart, (len(sizes), 2))
    shares = np.full(len(sizes), 0.4) if shares is None else np.asarray(shares)
    rng = np.random.default_rng([seed, rows_seed or 0])
    keys = rng.permutation(np.arange(len(sizes)).repeat(sizes))
    upper = rng.random(len(keys)) < shares[keys]
    values = rng.normal(size=(len(keys), 2)) @ [[1, 0.5], [0, 0.8]] + np.outer(upper, [8, 3])
    return pd.DataFrame(values + centres[keys], columns=FEATURES).assign(key=keys)


def mixed(sizes, seed=0):
    """With a category, a log-scaled column that is often 0, and missing values."""
    rng, table = np.random.default_rng(seed), sensors(sizes, seed, apart=1)
    n = len(table)
    table["paid"] = np.exp(rng.normal(table["key"] % 3, 0.5)) * (rng.random(n) < 0.8)
    table["kind"] = np.where(
        (table["a"] > 4) ^ (rng.random(n) < 0.2), "x", rng.choice(["y", "z"], n)
    )
    for name in "b", "paid", "kind":
        table[name] = table[name].mask(rng.random(n) < 0.1)
    return table


MIXED = {"log_features": ["paid"], "missing": "marginalize", "random_state": 0}
