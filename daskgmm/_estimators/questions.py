"""Checks what a user asks of a fitted model, and gives the answer its names and its container."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from numbers import Integral, Real
from typing import Any

import pandas as pd

from daskgmm._encoding.encoding import Encoding
from daskgmm._engine.input.blocks import Decoder
from daskgmm._engine.input.schema import Schema
from daskgmm._engine.output import outputs
from daskgmm._engine.output.lazy import array_as_frame
from daskgmm._engine.output.outputs import Classes, Output
from daskgmm._questions.explaining import Explainer
from daskgmm._questions.predicting import Predictor
from daskgmm._types import FLOAT, Data


def explain(X: Data, decoder: Decoder, fitted: Schema, explainer: Explainer) -> Data:
    names = pd.Index((fitted if fitted.named else decoder.schema).labels(), tupleize_cols=False)
    columns: dict[Hashable, Any] = {"reason": Classes(names.to_numpy(), pd.CategoricalDtype(names))}
    for feature, name in enumerate(names):
        expected = levels_of(fitted, explainer.encoding, feature) or FLOAT
        columns |= {f"{name}_expected": expected, f"{name}_surprise": FLOAT}
    return _table(X, decoder, Output(columns, explainer))


def predict_column(X: Data, others: Decoder, fitted: Schema, predictor: Predictor) -> Data:
    name, columns = fitted.labels()[predictor.feature], dict[Hashable, Any]()
    suffixes = ["mean", "sd", *(f"q{quantile}" for quantile in predictor.quantiles)]
    if levels := levels_of(fitted, predictor.encoding, predictor.feature):
        if predictor.quantiles:
            raise ValueError(f"Column {name!r} is categorical, so it has no quantiles.")
        columns[name], suffixes = levels, [f"proba_{level}" for level in levels.values]
    columns |= {f"{name}_{suffix}": FLOAT for suffix in suffixes}
    return _table(X, others, Output(columns, predictor))


def levels_of(fitted: Schema, encoding: Encoding, feature: int) -> Classes | None:
    """A categorical feature's levels, with its fitted type."""
    if feature not in encoding.categories:
        return None
    labels = encoding.categories[feature].labels
    return Classes(labels, labels.dtype if fitted.dtypes is None else fitted.dtypes[feature])


def feature_index(
    fitted: Schema, column: Any, parameter: str, also: Sequence[Hashable] = ()
) -> int:
    """Which feature a user means by a name or, as in `columns`, by a position in the table."""
    if isinstance(column, Hashable) and not isinstance(column, bool):
        if column in fitted.labels():
            return fitted.labels().index(column)
        if isinstance(column, Integral) and not (fitted.named and column in fitted.columns):
            places = [p - len(fitted.columns) if int(column) < 0 else p for p in fitted.positions]
            if column in places:
                return places.index(int(column))
    raise ValueError(
        f"{parameter} names {column!r}, which is no feature of the model. Choose from "
        f"{[*fitted.labels()[:20], *also]}."
    )


def checked_quantiles(given: Any) -> Sequence[float]:
    quantiles = list(given) if pd.api.types.is_list_like(given) else [given]
    for quantile in quantiles:
        if not (isinstance(quantile, Real) and 0 < float(quantile) < 1):
            raise ValueError(
                f"quantiles must be numbers strictly between 0 and 1, such as 0.05 for 5%, not "
                f"{quantile!r}."
            )
    return list(dict.fromkeys(map(float, quantiles)))


def _table(X: Data, decoder: Decoder, output: Output) -> Data:
    """An array could hold neither the columns' names nor text, so it gets a frame."""
    return outputs.transform(array_as_frame(X), decoder, output, append=False)
