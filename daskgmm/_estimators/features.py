"""Which features are categories and which are log-scaled, from the parameters and the data."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from daskgmm._encoding.encoding import Encoding
from daskgmm._encoding.levels import Levels
from daskgmm._encoding.text import why_not_a_category
from daskgmm._engine.errors import listed_problems, plain_errors
from daskgmm._engine.input.encoder import Encoder
from daskgmm._engine.input.inspection import text_features
from daskgmm._engine.input.schema import Schema, is_categorical
from daskgmm._engine.scan.table import Table
from daskgmm._engine.warning import warn
from daskgmm._summaries.encodings import find_encoding, right_skewed
from daskgmm._summaries.survey import SAMPLE_ROWS, Census
from daskgmm._types import FLOAT, Data

_AUTO = "auto"
_FROM_DTYPE = "from_dtype"


@dataclass(frozen=True)
class Declared:
    """The categorical and the log-scaled features, as indices among all features."""

    categorical: Sequence[int]
    logs: Sequence[int] | None  # None leaves the choice to the survey
    text: Sequence[int] = ()  # those that are categorical only because they hold text
    fitted: Mapping[int, Levels] = field(default_factory=dict)  # by a model that is continued

    @classmethod
    def of(cls, X: Data, schema: Schema, categorical_features: Any, log_features: Any) -> Declared:
        """A column of a categorical type is categorical, whether or not it is listed."""
        categorical, text = set(), []
        if categorical_features is not None:
            dtypes = schema.dtypes_in(X)
            categorical = {i for i, dtype in enumerate(dtypes) if is_categorical(dtype)}
            if _is_word(categorical_features, _AUTO):
                text = text_features(X, schema, dtypes)
            elif not _is_word(categorical_features, _FROM_DTYPE):
                categorical.update(schema.indices(categorical_features, "categorical_features"))
        if _is_word(log_features, _AUTO):
            return cls(sorted({*categorical, *text}), None, text)
        logs = [] if log_features is None else schema.indices(log_features, "log_features")
        if both := [schema.features[i] for i in logs if i in categorical]:
            raise ValueError(
                f"Column {both[0]!r} is categorical, and in log_features too. Choose one: a "
                "category has no logarithm."
            )
        text = [i for i in text if i not in logs]
        return cls(sorted({*categorical, *text}), logs, text)

    @classmethod
    def as_in(cls, encoding: Encoding) -> Declared:
        return cls(list(encoding.categories), list(encoding.log_scaled), (), encoding.categories)

    @property
    def is_plain(self) -> bool:
        return not self.categorical and self.logs == []

    @property
    def encoder(self) -> Encoder:
        """How the first scan reads the features."""
        return Encoder(self.categorical, text=self.text, fitted=self.fitted)

    def continuing(self, encoding: Encoding) -> Declared:
        """The declarations of a fitted model, which the parameters must not contradict."""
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
        """The encoding of a table after its first scan, which `found` each class's census."""
        if self.is_plain:
            return table.encoding
        names, logs = table.encoding.names, self.logs
        self._check_levels(names, table.levels)
        whole = Census.join(list(found.values()), SAMPLE_ROWS)
        if logs is None:
            numeric = np.setdiff1d(np.flatnonzero(whole.columns.low >= 0), self.categorical)
            logs = right_skewed(whole.reservoir.values, whole.reservoir.weights, numeric.tolist())
        with plain_errors():
            return find_encoding(names, whole, table.levels, logs)

    def _check_levels(self, names: Sequence[Hashable], tallies: Mapping[int, Levels]) -> None:
        new = {i: levels for i, levels in tallies.items() if i not in self.fitted}
        problems = [why_not_a_category(names[i], new[i], i not in self.text) for i in new]
        if any(problems):
            raise ValueError(listed_problems(list(filter(None, problems))))
        for i, levels in new.items():
            if variants := levels.case_variants:
                warn(
                    f"Column {names[i]!r} has levels that differ only by case: "
                    f"{', '.join(map(str, variants[:10]))}. They are fitted as separate levels. If "
                    "they mean the same, convert the column with .str.lower()."
                )


def inherited_categories(own: Any, template: Any) -> Any:
    """The `categorical_features` of an estimator with a template, whose own choice comes first."""
    if _is_word(own, _FROM_DTYPE):  # It names no columns, so those of the template hold.
        return own if _is_word(template, _AUTO) else template
    return template if _is_word(own, _AUTO) else own


def fitted_dtypes(dtypes: Sequence[Any], encoding: Encoding) -> tuple[Any, ...]:
    """The types that results for each feature get. Objects and decimals count as floats."""
    dtypes = [each.subtype if isinstance(each, pd.SparseDtype) else each for each in dtypes]
    numeric = (dtype if dtype.kind in "biuf" else FLOAT for dtype in dtypes)
    return tuple(
        _level_dtype(dtype, encoding.categories[i]) if i in encoding.categories else as_number
        for i, (dtype, as_number) in enumerate(zip(dtypes, numeric, strict=True))
    )


def _level_dtype(dtype: Any, levels: Levels) -> Any:
    """A type that holds all the levels: partitions may have more than the table's type lists."""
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
