"""What kind of container the user passed.

Dask's collections are slow to import, so we look at a collection's empty example. Modules that
need `dask.array` or `dask.dataframe` import them only once they have lazy input.
"""

from __future__ import annotations

import narwhals as nw
import pandas as pd

from daskgmm._engine.input.grid import Grid
from daskgmm._types import Data


def is_lazy(X: Data) -> bool:
    return hasattr(type(X), "__dask_graph__") and hasattr(X, "_meta")


def is_chunked(X: Data) -> bool:
    """Whether Dask computes the rows of X."""
    return X.is_chunked if is_grid(X) else is_lazy(X)


def example(X: Data) -> Data:
    """What one block of X is like."""
    return X._meta if is_lazy(X) else X


def is_foreign(X: Data) -> bool:
    """Whether X is a Polars or Arrow table, as `foreign.wrap` returns it."""
    return isinstance(X, nw.DataFrame)


def is_grid(X: Data) -> bool:
    return isinstance(X, Grid)


def is_frame(X: Data) -> bool:
    """Whether the columns of X have names."""
    if is_grid(X):
        return X.named
    return isinstance(example(X), pd.DataFrame) or is_foreign(X)


def is_series(X: Data) -> bool:
    return isinstance(example(X), pd.Series | nw.Series)


def is_lazy_frame(X: Data) -> bool:
    return is_lazy(X) and is_frame(X)


def is_lazy_array(X: Data) -> bool:
    return is_lazy(X) and not isinstance(X._meta, pd.DataFrame | pd.Series | pd.Index)
