"""A model's values as JSON and raw arrays.

Reading builds values of a few fixed kinds, and runs nothing that the file names.
"""

from __future__ import annotations

import datetime
import math
from collections.abc import Callable, Mapping, Set
from dataclasses import fields
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from daskgmm._engine.schema import Schema
from daskgmm._fit.floor import Floor

_RECORDS: dict[str, Any] = {"schema": Schema, "floor": Floor}
_SEQUENCES = {"list": list, "tuple": tuple}
_TEXTS: dict[str, tuple[type, Any]] = {  # values that their text restores; subclasses first
    "timedelta": (datetime.timedelta, pd.Timedelta),
    "date": (datetime.date, datetime.date.fromisoformat),
    "decimal": (Decimal, Decimal),
}


def encode(value: Any, arrays: list[bytes]) -> Any:
    """JSON's own scalars stand for themselves. Everything else is {kind: content}."""

    def each(values: Any) -> list[Any]:
        return [encode(item, arrays) for item in values]

    def named(values: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(values, each(values.values()), strict=True))

    if isinstance(value, np.generic) and value.dtype.kind in "biufUS":
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, BaseEstimator):
        parameters = value.get_params(deep=False)
        state = {name: item for name, item in vars(value).items() if name not in parameters}
        own = next(c for c in type(value).__mro__ if c.__module__.startswith("daskgmm."))
        content = {"class": own.__name__, "parameters": named(parameters), "state": named(state)}
        return {"estimator": content}
    if isinstance(value, pd.DataFrame):
        return {"frame": [each([name, column.tolist()]) for name, column in value.items()]}
    if isinstance(value, pd.Series):
        return {"series": each([value.tolist(), value.index.tolist()])}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufMm":
        little = value.dtype.newbyteorder("<")
        arrays.append(value.astype(little).tobytes())
        return {"array": {"index": len(arrays) - 1, "dtype": little.str, "shape": value.shape}}
    if isinstance(value, np.ndarray):
        return {"objects": each(value.tolist())}
    if isinstance(value, list | tuple | range | Set | pd.Index):
        return {"tuple" if isinstance(value, tuple) else "list": each(value)}
    if isinstance(value, dict):
        return {"dict": [each(pair) for pair in value.items()]}
    if isinstance(value, pd.CategoricalDtype):
        categories = value.categories
        return {"categorical": each([categories.tolist(), categories.dtype, value.ordered])}
    if isinstance(value, np.dtype | pd.api.extensions.ExtensionDtype):
        return {"dtype": _dtype_name(value)}
    if isinstance(value, np.random.RandomState):
        return {"random_state": each(value.get_state())}
    if isinstance(value, pd.Interval):
        return {"interval": each([value.left, value.right, value.closed])}
    if isinstance(value, datetime.datetime):
        zone = value.tzinfo and str(value.tzinfo)
        return {"timestamp": [value.isoformat(), zone]}
    if isinstance(value, pd.Period):
        return {"period": [str(value), value.freqstr]}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    for kind, record in _RECORDS.items():
        if isinstance(value, record):
            return {kind: named({f.name: getattr(value, f.name) for f in fields(record)})}
    for kind, (text_type, _) in _TEXTS.items():
        if isinstance(value, text_type):
            return {kind: str(value)}
    raise TypeError(f"Cannot save {value!r}: use text or numbers for column names and labels.")


def _dtype_name(dtype: Any) -> str:
    """A name that pandas reads back as the same type."""
    if isinstance(dtype, pd.StringDtype) and dtype.na_value is pd.NA:
        return f"string[{dtype.storage}]"
    name = "utf8[pyarrow]" if str(dtype) == "string[pyarrow]" else str(dtype)
    try:
        pd.api.types.pandas_dtype(name)
    except (TypeError, NotImplementedError):  # such as Arrow's dictionary: the values still return
        return "object"
    return name


class Reader:
    """The inverse of `encode`. `fetch` gives the bytes of the array with an index."""

    def __init__(self, fetch: Callable[[int], bytes], classes: Mapping[str, Any]) -> None:
        self.fetch = fetch
        self.classes = classes
        self.used: set[int] = set()

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "estimator":
            return self._estimator(content)
        if kind == "array":
            return self._array(content)
        if kind in _RECORDS:
            return _RECORDS[kind](**self._named(content))
        if kind in _TEXTS:
            return _TEXTS[kind][1](content)
        return (_SEQUENCES | _BUILDERS)[kind](self.decode(content))

    def _named(self, content: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.decode(item) for name, item in content.items()}

    def _estimator(self, content: Mapping[str, Any]) -> Any:
        estimator = self.classes[content["class"]](**self._named(content["parameters"]))
        for name, value in self._named(content["state"]).items():
            if name.startswith("__") or callable(getattr(type(estimator), name, None)):
                raise ValueError(f"{name} is no attribute of a fitted model")
            setattr(estimator, name, value)
        return estimator

    def _array(self, content: Mapping[str, Any]) -> np.ndarray:
        dtype, index, shape = np.dtype(content["dtype"]), content["index"], content["shape"]
        data = b"" if index in self.used else self.fetch(index)
        if dtype.kind not in "biufMm" or len(data) != dtype.itemsize * math.prod(shape):
            raise ValueError(f"array {index} does not fit its header")
        self.used.add(index)
        return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="))


_BUILDERS: dict[str, Any] = {
    "float": float,
    "bytes": bytes.fromhex,
    "dict": dict,
    "dtype": pd.api.types.pandas_dtype,
    "objects": lambda items: np.fromiter(items, object),
    "frame": lambda columns: pd.DataFrame(dict(columns)),
    "series": lambda parts: pd.Series(*parts),
    "categorical": lambda parts: pd.CategoricalDtype(pd.Index(parts[0], parts[1]), parts[2]),
    "interval": lambda parts: pd.Interval(*parts),
    "period": lambda parts: pd.Period(*parts),
    "timestamp": lambda parts: pd.Timestamp(parts[0], tz=parts[1]),
    "random_state": lambda state: _random_state(tuple(state)),
}


def _random_state(state: Any) -> np.random.RandomState:
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator
