"""Selects columns of a Dask frame, and keeps its partitions."""

from __future__ import annotations

from collections.abc import Hashable

import pandas as pd
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._expr import Blockwise, Projection

from daskgmm._types import Data


def select(frame: Data, columns: list[Hashable]) -> Data:
    return new_collection(_LateProjection(frame.expr, columns))


class _LateProjection(Blockwise):
    """`frame[columns]`, hidden until Dask has tuned the graph.

    A projection that tuning can see merges Parquet partitions behind `npartitions`' back. This
    one still reads only its columns.
    """

    _parameters = ["frame", "wanted"]  # noqa: RUF012

    @property
    def _meta(self) -> pd.DataFrame:
        return self.frame._meta[self.wanted]

    @property
    def _projection_columns(self) -> list[Hashable]:
        """All, or the user's other branches would be merged and no longer pair with this one."""
        return self.frame.columns

    def _lower(self) -> Projection:
        return Projection(self.frame, self.wanted)
