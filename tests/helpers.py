import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd

from benchmarks.data import blobs

TYPES = ("full", "tied", "diag", "spherical")


def frame(seed=0, **options):
    X, labels = blobs(seed, **options)
    return pd.DataFrame(X, columns=list("abcdefgh")[: X.shape[1]]), labels


def textbook(X, k, covariance_type, **options):
    """Parameters under which daskgmm and scikit-learn must take the same steps."""
    d = X.shape[1]
    precisions = {
        "full": np.array([np.eye(d)] * k),
        "tied": np.eye(d),
        "diag": np.ones((k, d)),
        "spherical": np.ones(k),
    }
    return {
        "n_components": k,
        "covariance_type": covariance_type,
        "weights_init": np.full(k, 1 / k),
        "means_init": np.nan_to_num(np.asarray(X)[:k]),
        "precisions_init": precisions[covariance_type],
        "reg_covar": 1e-6,
        "tol": 1e-4,
        "max_iter": 200,
    } | options


def matrices(model):
    """(k, d, d) covariances, whatever their type."""
    (k, d), covariances = model.means_.shape, model.covariances_
    if model.covariance_type in ("full", "tied"):
        return np.broadcast_to(covariances, (k, d, d))
    return covariances.reshape(k, -1, 1) * np.eye(d)


def assert_same_fit(one, other, tolerance=1e-9):
    for name in "weights_", "means_", "covariances_":
        mine, theirs = getattr(one, name), getattr(other, name)
        np.testing.assert_allclose(mine, theirs, rtol=tolerance, atol=tolerance, err_msg=name)


def write_parts(table, folder, n_parts=6):
    """Parquet files whose index restarts in each, read back with Dask."""
    folder.mkdir(exist_ok=True)
    for part, rows in enumerate(np.array_split(np.arange(len(table)), n_parts)):
        table.iloc[rows].reset_index(drop=True).to_parquet(folder / f"{part:02}.parquet")
    return dd.read_parquet(folder)


def counted(table, n_parts=6):
    """A Dask frame, and the list of (partition, columns) that it has been asked to read."""
    reads, parts = [], np.array_split(np.arange(len(table)), n_parts)

    def read(part, columns=None):
        reads.append((part, columns))
        rows = table.iloc[parts[part]]
        return rows if columns is None else rows[columns]

    read.__qualname__ = read.__name__ = f"read_{np.random.default_rng().integers(2**62)}"
    return dd.from_map(read, range(n_parts), meta=table.iloc[:0]), reads


def chunked(X, rows=500):
    return da.from_array(X, chunks=(rows, *X.shape[1:]))


def with_holes(X, share, seed=0):
    return np.where(np.random.default_rng(seed).random(X.shape) < share, np.nan, X)
