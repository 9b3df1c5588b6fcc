"""Which columns of the user's data are the features, and how they become floats."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types as pdtypes
from scipy import sparse
from sklearn.utils import check_array

from daskgmm._encoding.text import AS_CATEGORY, AS_NUMBERS
from daskgmm._engine.input import foreign
from daskgmm._engine.input.grid import Grid, is_xarray
from daskgmm._engine.input.kinds import (
    example,
    is_foreign,
    is_frame,
    is_grid,
    is_lazy_array,
    is_series,
)
from daskgmm._engine.warning import warn
from daskgmm._types import Data, FloatArray, InputError

# What pandas and Dask call an unnamed index in a file. Other readers take it for a column.
_STORED_INDEX = re.compile(r"__null_dask_index__|__index_level_\d+__")


def as_table(X: Data) -> Data:
    """X as a frame, a grid, or a 2-D array of numbers whose chunks span all columns."""
    if isinstance(X, pd.DataFrame) or _is_plain_array(X):
        return X
    X = Grid(X) if is_xarray(X) else foreign.wrap(_from_records(X))
    if is_frame(X) or is_grid(X):
        return X
    if sparse.issparse(example(X)):
        raise TypeError("Sparse input is not supported: pass dense data, such as X.toarray().")
    if is_series(X):
        raise ValueError(
            "Expected 2D data, got a Series: pass X.to_frame(), or for one row X.to_frame().T."
        )
    if isinstance(X, np.ndarray) and X.dtype.names:
        raise TypeError("X is a structured array: pass pandas.DataFrame(X).")
    if not is_lazy_array(X):
        if np.ma.isMaskedArray(X):
            X = np.ma.filled(X.astype(object if X.dtype.kind in "OU" else float), np.nan)
        if _holds_text(X):
            X = np.array(X, object)
        if _is_plain_array(X):
            return X
        X = check_array(X, ensure_all_finite=False, ensure_min_samples=0)
    if X.ndim != 2:
        raise ValueError(f"Expected a 2D array, got {X.ndim}D: for one feature, pass X[:, None].")
    if X.dtype.kind == "U":
        X = X.astype(object)
    if X.dtype.kind not in "biufO":
        raise TypeError(f"X has dtype {X.dtype}: convert it to real numbers.")
    if np.isnan(X.shape[1]):
        raise ValueError("X has an unknown number of columns: call X.compute_chunk_sizes().")
    return X.rechunk({1: -1}) if is_lazy_array(X) and X.numblocks[1] > 1 else X


def _is_plain_array(X: Data) -> bool:
    return type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind in "biufO" and X.shape[1] > 0


def _from_records(X: Data) -> Data:
    """A dict of one row, a dict of columns or a list of dicts as a frame. Other data is kept."""
    if isinstance(X, Mapping) and not sparse.issparse(X):
        return pd.DataFrame(dict(X) if any(map(pdtypes.is_list_like, X.values())) else [dict(X)])
    if isinstance(X, list | tuple) and X and all(isinstance(row, Mapping) for row in X):
        return pd.DataFrame(list(map(dict, X)))
    return X


def _holds_text(X: Data) -> bool:
    """Whether X holds any text, in which case NumPy would turn its numbers into text too."""
    return isinstance(X, np.ndarray | list | tuple) and np.asarray(X).dtype.kind == "U"


@dataclass(frozen=True)
class Schema:
    """The columns that a fit saw, and which of them are its features."""

    columns: tuple[Hashable, ...]  # positions, for an array
    positions: tuple[int, ...]
    named: bool
    # A fit records these so that sampled rows look like real ones: each feature's type, the
    # decimal grid of its values, and the levels of numeric features that are flags.
    dtypes: tuple[Any, ...] | None = field(default=None, compare=False)
    grids: FloatArray | None = field(default=None, compare=False)
    ranges: FloatArray | None = field(default=None, kw_only=True, compare=False)
    flags: FloatArray | None = field(default=None, compare=False)

    @classmethod
    def of(cls, X: Data, chosen: Any, reserved: Sequence[Hashable] = ()) -> Schema:
        """The `chosen` columns of X, or all. `reserved` ones hold labels or weights."""
        columns = columns_of(X)
        if chosen is None:
            wanted = [name for name in columns if name not in reserved]
            wanted = [name for name in wanted if not _STORED_INDEX.fullmatch(str(name))]
        else:
            wanted = _as_names(chosen, "columns")
            known = set(columns)
            if isinstance(chosen, set | frozenset):  # A set has no order of its own.
                wanted.sort(key=lambda name: columns.index(name) if name in known else -1)
            wanted = [name for name in _by_name(wanted, columns) if name not in reserved]
            if len(set(wanted)) < len(wanted):
                raise ValueError(f"`columns` has duplicates, {_repeated(wanted)}: name each once.")
        if not wanted:
            raise ValueError("X has 0 feature(s): at least one column of numbers is required.")
        if is_frame(X) and any(name is pd.NA or name != name for name in wanted):
            raise ValueError(
                "A column of X has a missing value (NaN) for its name, so it could not be found "
                "again. Rename it, or leave it out with `columns=`."
            )
        return cls(columns, locate(columns, wanted), is_frame(X))

    @property
    def features(self) -> list[Hashable]:
        return [self.columns[position] for position in self.positions]

    def label(self, position: int) -> Hashable:
        """A column's name, or for an array x0, x1 and so on, as in scikit-learn."""
        return self.columns[position] if self.named else f"x{position}"

    def labels(self) -> list[Hashable]:
        return [self.label(position) for position in self.positions]

    def renamed(self, names: Sequence[Hashable]) -> Schema:
        """The schema under new names, which are for all columns or for just the features."""
        if len(names) == len(self.columns) and not (self.named and list(names) == self.features):
            return Schema(tuple(names), self.positions, True)
        return Schema.plain(len(names), names)

    @classmethod
    def plain(cls, d: int, names: Iterable[Hashable] | None = None) -> Schema:
        return cls(tuple(range(d) if names is None else names), tuple(range(d)), names is not None)

    def find(self, X: Data, owner: str) -> Schema:
        """`match`, with scikit-learn's warning if only one side has names."""
        found = self.match(X, owner)
        if self._has_text_names and not found.named:
            warn(f"X does not have valid feature names, but {owner} was fitted with feature names")
        if found._has_text_names and not self.named:
            warn(f"X has feature names, but {owner} was fitted without feature names")
        return found

    def find_others(self, X: Data, owner: str, index: int) -> Schema:
        """`find` for all features but one, which X may have or lack."""
        by_name = self.named and is_frame(X)
        if not by_name and len(columns_of(X)) in (len(self.columns), len(self.positions)):
            return self.find(X, owner)._without(index)
        return self._without(index).find(X, owner)

    def _without(self, index: int) -> Schema:
        return self.only([i for i in range(len(self.positions)) if i != index])

    def only(self, features: Iterable[int]) -> Schema:
        return Schema(self.columns, tuple(self.positions[i] for i in features), self.named)

    def indices(self, given: Any, parameter: str) -> list[int]:
        """The features that a parameter names: as `columns` does, or by a mask."""
        wanted = _as_names(given, parameter)
        if wanted and all(isinstance(each, bool | np.bool_) for each in wanted):
            if len(wanted) != len(self.columns):
                raise ValueError(f"A mask in {parameter} needs {len(self.columns)} values.")
            wanted = list(compress(self.columns, wanted))
        wanted, places = _by_name(wanted, self.columns), {c: i for i, c in enumerate(self.features)}
        if absent := [name for name in wanted if name not in places]:
            raise ValueError(
                f"{parameter} names {_listed(absent)}, but the features are "
                f"{_listed(self.features)}. Check the spelling, and list it in `columns` too."
            )
        return sorted({places[name] for name in wanted})

    @property
    def _has_text_names(self) -> bool:
        return self.named and all(isinstance(name, str) for name in self.features)

    def match(self, X: Data, owner: str) -> Schema:
        """Where these features are in X: by name between frames, else by position."""
        columns = columns_of(X)
        if self.named and is_frame(X):
            return Schema(columns, locate(columns, self.features), True)
        shuffled = list(self.positions) != sorted(self.positions)
        if self.named and shuffled and len(columns) == len(self.positions):
            raise ValueError(
                "An array's columns could be in the order of the fitted frame or of `columns`, "
                f"{self.features}: pass a frame with names."
            )
        if len(columns) == len(self.columns):
            return Schema(columns, self.positions, is_frame(X))
        if len(columns) == len(self.positions):
            return Schema(columns, tuple(range(len(columns))), is_frame(X))
        raise ValueError(
            f"X has {len(columns)} features, but {owner} is expecting {len(self.positions)} "
            "features as input. Pass the columns that it was fitted on."
        )

    @property
    def in_order(self) -> bool:
        return self.positions == tuple(range(len(self.columns)))

    def narrowed(self) -> Schema:
        """The schema of a frame that holds just the features."""
        return Schema.plain(len(self.positions), self.features)

    def dtypes_in(self, X: Data) -> tuple[Any, ...]:
        """Each feature's type, as pandas has it."""
        if is_grid(X):
            dtypes = X.example(self.features).dtypes.tolist()
        elif is_foreign(X):
            dtypes = foreign.pandas_dtypes(X, self.features)
        elif is_frame(X):
            dtypes = list(map(X.dtypes.tolist().__getitem__, self.positions))
        else:
            dtypes = [X.dtype] * len(self.positions)
        return tuple(dtypes)

    @np.errstate(invalid="ignore")  # Converting a signalling NaN would warn.
    def values(self, block: Any, compact: bool = False) -> FloatArray:
        """The features of a block, with NaN for missing values. A view, where that can be.

        With `compact`, features that are all float32 stay so.
        """
        if not isinstance(block, pd.DataFrame):
            block = block if self.in_order else block[:, list(self.positions)]
            if block.dtype == object or np.ma.isMaskedArray(block):
                return as_floats(block, self.features)
            return np.asarray(block, dtype=_float_type([block.dtype], compact))
        names = self.features
        if block.columns.tolist() != names:
            block = block.iloc[:, list(locate(block.columns.tolist(), names))]
        dtypes = block.dtypes.tolist()
        if all(isinstance(t, np.dtype) and t.kind in "biuf" for t in dtypes):
            return block.to_numpy(dtype=_float_type(dtypes, compact))
        values = np.empty(block.shape, order="F")
        for position, (name, column) in enumerate(block.items()):
            values[:, position] = numbers(name, column)
        return values

    def column(self, block: Any, feature: int) -> Any:
        """One feature of a block, as it is."""
        if isinstance(block, pd.DataFrame):
            return block[self.features[feature]]
        column = block[:, self.positions[feature]]
        if np.ma.isMaskedArray(column):
            return foreign.with_missing(pd.Series(column.data), np.ma.getmaskarray(column))
        return column


_CURES = {
    "M": "Turn dates into numbers, such as (column - start).dt.total_seconds()",
    "m": "Turn durations into numbers with .dt.total_seconds()",
}


def type_problem(name: Hashable, dtype: Any) -> str | None:
    """Why a column of this type holds no real numbers. For text and objects, the values decide."""
    if dtype.kind in "biuf" or pdtypes.is_object_dtype(dtype) or is_text(dtype) or _is_null(dtype):
        return None
    if pdtypes.is_numeric_dtype(dtype) and dtype.kind != "c":  # such as Arrow's decimals
        return None
    return (
        f"Column {name!r} has type {dtype}, which is not numeric. "
        f"{_CURES.get(dtype.kind, AS_CATEGORY)}, or leave it out with `columns=`."
    )


def as_floats(block: np.ndarray, names: Sequence[Hashable]) -> FloatArray:
    """An array that may hold objects, <NA> or a mask."""
    block = np.where(pd.isna(block) | np.ma.getmask(block), np.nan, block)
    try:
        return block.astype(float)
    except ValueError:
        return np.transpose([numbers(n, pd.Series(c)) for n, c in zip(names, block.T, strict=True)])


def numbers(name: Hashable, column: pd.Series) -> FloatArray:
    if column.dtype.kind not in "biuf":
        if column.isna().all():
            return np.full(len(column), np.nan)
        kind = pdtypes.infer_dtype(column)
        if kind not in ("floating", "integer", "mixed-integer-float", "decimal", "boolean"):
            raise InputError(_text_message(name, column))
    return column.to_numpy(dtype=float, na_value=np.nan)


def locate(columns: Sequence[Hashable], wanted: Sequence[Hashable]) -> tuple[int, ...]:
    places = {name: position for position, name in enumerate(columns)}
    if absent := [name for name in wanted if name not in places]:
        raise ValueError(
            f"X is missing the column(s) {_listed(absent)}; it has {_listed(columns)}. "
            "Check the spelling, or add them."
        )
    if len(places) < len(columns) and (twice := [n for n in _repeated(columns) if n in wanted]):
        raise ValueError(f"X has duplicate column names, {twice}: rename or drop the repeats.")
    return tuple(places[name] for name in wanted)


def _float_type(dtypes: Sequence[np.dtype], compact: bool) -> type:
    return np.float32 if compact and all(dtype == np.float32 for dtype in dtypes) else np.float64


def columns_of(X: Data) -> tuple[Any, ...]:
    if isinstance(X, pd.DataFrame):  # To iterate over an index of text takes several times as long.
        return tuple(X.columns.tolist())
    return tuple(X.columns if is_frame(X) or is_grid(X) else range(X.shape[1]))


def _text_message(name: Hashable, column: pd.Series) -> str:
    values = column.dropna().head(100_000).astype(object)
    if pdtypes.is_list_like(values.iloc[0]):
        return (
            f"Column {name!r} holds lists or other nested values, such as {values.iloc[0]!r}. Give "
            "each of their numbers a column of its own, or leave it out with `columns=`."
        )
    unreadable = values[pd.to_numeric(values.astype(str), errors="coerce").isna()]
    shown = (unreadable if len(unreadable) else values).iloc[0]
    return (
        f"Column {name!r} holds text or other objects, such as {shown!r}. {AS_NUMBERS}. "
        f"{AS_CATEGORY}. Or leave it out with `columns=`."
    )


def is_text(dtype: Any) -> bool:
    return isinstance(dtype, pd.StringDtype) or dtype.kind in "UT"


def is_categorical(dtype: Any) -> bool:
    is_dictionary = isinstance(dtype, pd.ArrowDtype) and str(dtype).startswith("dictionary")
    return is_dictionary or isinstance(dtype, pd.CategoricalDtype)


def _as_names(given: Any, parameter: str) -> list[Any]:
    names = list(given) if pdtypes.is_list_like(given) else [given]
    if unusable := [name for name in names if not pdtypes.is_hashable(name)]:
        raise TypeError(
            f"`{parameter}` holds {unusable[0]!r}, which cannot be a column's name. Pass a flat "
            "list of names or positions."
        )
    return names


def _by_name(wanted: Sequence[Any], columns: Sequence[Hashable]) -> list[Any]:
    """The wanted columns' names. Whole numbers that are not names are taken as positions."""
    if not set(columns).issuperset(wanted) and all(_is_position(c, len(columns)) for c in wanted):
        return [columns[position] for position in wanted]
    return list(wanted)


def _is_null(dtype: Any) -> bool:
    return str(dtype) == "null[pyarrow]"


def _is_position(value: object, width: int) -> bool:
    return isinstance(value, Integral) and type(value) is not bool and -width <= int(value) < width


def _repeated(names: Sequence[Hashable]) -> list[Hashable]:
    index = pd.Index(names, tupleize_cols=False)
    return index[index.duplicated()].unique().tolist()


def _listed(names: Sequence[Hashable]) -> str:
    return ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")


def each_column(names: Sequence[Hashable]) -> str:
    """The subject of a sentence about one column or several. Its verb is always singular."""
    return ("Column " if len(names) == 1 else "Each of the columns ") + _listed(names)
