"""Looks at the first rows of a table, to find its text columns and to complete an error."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types as pdtypes

from daskgmm._encoding.levels import Factorized
from daskgmm._encoding.text import why_not_a_category
from daskgmm._engine.errors import listed_problems
from daskgmm._engine.input import foreign
from daskgmm._engine.input.encoder import Encoder
from daskgmm._engine.input.grid import Grid
from daskgmm._engine.input.kinds import is_foreign, is_grid, is_lazy, is_lazy_array
from daskgmm._engine.input.schema import Schema, is_text, numbers, type_problem
from daskgmm._types import Data, InputError

_INSPECTED_ROWS = 100_000
_INSPECTED_GRID_SIDE = 40


def text_features(X: Data, schema: Schema, dtypes: tuple[Any, ...]) -> list[int]:
    """The features that hold text. A column of Python objects is judged by its first rows."""
    found = [i for i, dtype in enumerate(dtypes) if is_text(dtype)]
    if objects := [i for i, dtype in enumerate(dtypes) if pdtypes.is_object_dtype(dtype)]:
        own = schema.only(objects)
        rows = first_rows(X, own)
        found += [i for at, i in enumerate(objects) if _holds_text(own.column(rows, at))]
    return sorted(found)


def _holds_text(column: Any) -> bool:
    return pdtypes.infer_dtype(column[~pd.isna(column)]) == "string"


def first_rows(X: Data, schema: Schema) -> Any:
    """A block from the start of X that has the features. Of lazy input, it reads one partition."""
    if is_grid(X):
        from daskgmm._engine.input.cells import Cells

        data = X[schema.features].data
        dims = data.dims if X.is_dataset else data.dims[:-1]
        corner = data.isel(dict.fromkeys(dims, slice(_INSPECTED_GRID_SIDE))).compute()
        return Cells(Grid(corner), schema.features if X.named else Grid(corner).columns).frames()
    if is_foreign(X):
        return foreign.to_pandas(X.head(_INSPECTED_ROWS), schema.features)
    if is_lazy_array(X):
        X = X.blocks[0].compute()
    elif is_lazy(X):
        X = X[schema.features].optimize(fuse=False).partitions[0].compute()
    return X.iloc[:_INSPECTED_ROWS] if isinstance(X, pd.DataFrame) else X[:_INSPECTED_ROWS]


def with_other_problems(
    message: str, block: Any, schema: Schema, encoder: Encoder, missing: str
) -> str:
    """An error's message, followed by what is wrong with the columns that it does not name."""
    others = [
        problem
        for name, problem in _problems(block, schema, encoder, missing)
        if f" {name!r}" not in message.partition(". ")[0]
    ]
    return listed_problems([message, *others])


def _problems(
    block: Any, schema: Schema, encoder: Encoder, missing: str
) -> Iterator[tuple[Hashable, str]]:
    categorical = {place: feature for feature, place in encoder.categorical_places().items()}
    for place, name in enumerate(schema.features):
        column = pd.Series(schema.column(block, place), copy=False).iloc[:_INSPECTED_ROWS]
        try:
            if place not in categorical:
                problem = type_problem(name, column.dtype) or _infinity(name, column)
            elif encoder.encoding is None:
                levels = Factorized.of(column, name).tally(None)
                problem = why_not_a_category(name, levels, categorical[place] not in encoder.text)
            else:
                problem = None
        except InputError as error:
            problem = error.args[0]
        if problem is None and missing == "raise" and column.isna().any():
            problem = (
                f'Column {name!r} has missing values (NaN). Pass missing="skip" or '
                'missing="marginalize".'
            )
        if problem:
            yield name, problem


def _infinity(name: Hashable, column: pd.Series) -> str | None:
    if np.isinf(numbers(name, column)).any():
        return f"Column {name!r} holds infinity. Drop those rows, or replace the values with NaN."
    return None
