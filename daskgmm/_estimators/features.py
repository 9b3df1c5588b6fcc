"""Which features are categories and which are amounts, by the parameters and by the survey."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from daskgmm._encoding.encoding import Encoding
from daskgmm._encoding.levels import Levels
from daskgmm._engine.errors import plain_errors
from daskgmm._engine.input.schema import Schema, is_categorical
from daskgmm._engine.scan.table import Table
from daskgmm._summaries.encodings import find_encoding, right_skewed
from daskgmm._summaries.survey import SAMPLE_ROWS, Census
from daskgmm._types import FLOAT, Data

FROM_DTYPE = "from_dtype"


@dataclass(frozen=True)
class Declared:
    """By index among the features."""

    categorical: Sequence[int]
    logs: Sequence[int] | None  # None leaves the choice to the survey

    @classmethod
    def of(cls, X: Data, schema: Schema, categorical_features: Any, log_features: Any) -> Declared:
        """A column of a categorical type needs no listing."""
        categorical = set()
        if categorical_features is not None:
            categorical = {
                i for i, dtype in enumerate(schema.dtypes_in(X)) if is_categorical(dtype)
            }
            if not _is_word(categorical_features, FROM_DTYPE):
                categorical.update(schema.indices(categorical_features, "categorical_features"))
        if _is_word(log_features, "auto"):
            return cls(sorted(categorical), None)
        logs = [] if log_features is None else schema.indices(log_features, "log_features")
        if both := [schema.features[i] for i in logs if i in categorical]:
            raise ValueError(
                f"Column {both[0]!r} is categorical, and in log_features too. Choose one: a "
                "category has no logarithm."
            )
        return cls(sorted(categorical), logs)

    @classmethod
    def as_in(cls, encoding: Encoding) -> Declared:
        return cls(list(encoding.categories), list(encoding.amounts))

    @property
    def is_plain(self) -> bool:
        return not self.categorical and self.logs == []

    def continuing(self, encoding: Encoding) -> Declared:
        """Those of a fitted model, if these do not contradict them."""
        fitted = Declared.as_in(encoding)
        if not set(self.categorical) <= set(fitted.categorical) or self.logs not in (
            None,
            fitted.logs,
        ):
            raise ValueError(
                "A warm start keeps the fitted categorical_features and log_features. Set "
                "warm_start=False to fit others."
            )
        return fitted

    def encoding(self, table: Table, found: Mapping[Hashable, Census]) -> Encoding:
        """For a table that has had its first scan, and that scan's census of each class."""
        if self.is_plain:
            return table.encoding
        names, logs = table.encoding.names, self.logs
        whole = Census.join(list(found.values()), SAMPLE_ROWS)
        if logs is None:
            numeric = np.setdiff1d(np.flatnonzero(whole.columns.low >= 0), self.categorical)
            logs = right_skewed(whole.reservoir.values, whole.reservoir.weights, numeric.tolist())
        with plain_errors():
            return find_encoding(names, whole, table.levels, logs)


def fitted_dtypes(dtypes: Sequence[Any], encoding: Encoding) -> tuple[Any, ...]:
    """The types that results for each feature get. Objects and decimals count as floats."""
    dtypes = [each.subtype if isinstance(each, pd.SparseDtype) else each for each in dtypes]
    numeric = (dtype if dtype.kind in "biuf" else FLOAT for dtype in dtypes)
    return tuple(
        _level_dtype(dtype, encoding.categories[i]) if i in encoding.categories else as_number
        for i, (dtype, as_number) in enumerate(zip(dtypes, numeric, strict=True))
    )


def _level_dtype(dtype: Any, levels: Levels) -> Any:
    """Partitions may have other categories than the table says."""
    if not is_categorical(dtype):
        return levels.labels.dtype if dtype == np.dtype(object) else dtype
    listed = pd.Index(levels.labels).isin(getattr(dtype, "categories", ()))
    if listed.all():
        return dtype
    known = dtype.categories.tolist() if listed.any() else []
    ordered = bool(known and dtype.ordered)
    return pd.CategoricalDtype([*known, *levels.labels[~listed].tolist()], ordered)


def _is_word(value: Any, word: str) -> bool:
    return isinstance(value, str) and value == word
