"""A model's values as JSON and raw arrays.

Reading builds values of a few fixed kinds, and runs nothing that the file names.
"""

from __future__ import annotations

import datetime
import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from daskgmm._storage.format import Record, check, needed_fields

_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_TEXTS: dict[str, tuple[type, Any]] = {  # values that their text restores; subclasses first
    "timedelta": (datetime.timedelta, pd.Timedelta),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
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
    if isinstance(value, Record):
        content = {"parameters": named(value.parameters), "fields": named(value.fields)}
        return {"estimator": {"class": value.name, "needs": needed_fields(value)} | content}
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
    if isinstance(value, tuple):
        return {"tuple": each(value)}
    if isinstance(value, set | frozenset):
        return {"set": each(sorted(value, key=repr))}
    if isinstance(value, dict):
        return {"dict": [each(pair) for pair in value.items()]}
    if pd.api.types.is_list_like(value):
        return {"list": each(value)}
    if isinstance(value, pd.CategoricalDtype):
        categories = value.categories
        return {"categorical": each([categories.tolist(), categories.dtype, value.ordered])}
    if isinstance(value, np.dtype | pd.api.extensions.ExtensionDtype):
        return {"dtype": _dtype_name(value)}
    if isinstance(value, np.random.RandomState):
        return {"random_state": encode(value.get_state(legacy=False), arrays)}
    if isinstance(value, pd.Interval):
        return {"interval": each([value.left, value.right, value.closed])}
    if isinstance(value, datetime.datetime):
        return {"timestamp": [value.isoformat(), _zone_name(value.tzinfo)]}
    if isinstance(value, pd.Period):
        return {"period": [str(value), value.freqstr]}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    for kind, (text_type, _) in _TEXTS.items():
        if isinstance(value, text_type):
            return {kind: str(value)}
    raise TypeError(f"Cannot save {value!r}: use text or numbers for column names and labels.")


def _dtype_name(dtype: Any) -> str:
    """A name that pandas reads back as the same type."""
    if isinstance(dtype, pd.StringDtype) and dtype.na_value is pd.NA:
        return f"string[{dtype.storage}]"
    if isinstance(dtype, pd.DatetimeTZDtype):
        dtype = pd.DatetimeTZDtype(dtype.unit, _zone_name(dtype.tz) or "UTC")
    name = "utf8[pyarrow]" if str(dtype) == "string[pyarrow]" else str(dtype)
    try:
        pd.api.types.pandas_dtype(name)
    except (TypeError, NotImplementedError):  # such as Arrow's dictionary: the values still return
        return "object"
    return name


def _zone_name(zone: object) -> str | None:
    """The name that every platform knows a time zone by, if it has one."""
    found = re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?(.*)'\)", name := str(zone))  # dateutil's
    try:
        return str(pd.Timestamp(0, tz=found[1] if found else name).tz)
    except (KeyError, ValueError):
        return None


class Reader:
    """The inverse of `encode`. `fetch` gives the bytes of the array with an index."""

    def __init__(self, fetch: Callable[[int], bytes]) -> None:
        self._fetch = fetch
        self._used: set[int] = set()

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        return self.build(kind, content)

    def build(self, kind: str, content: Any) -> Any:
        if kind == "estimator":
            return check(self.record(content), content.get("needs", ()))
        if kind == "array":
            return self._array(content)
        if kind in _TEXTS:
            return _TEXTS[kind][1](content)
        return (_SEQUENCES | _BUILDERS)[kind](self.decode(content))

    def record(self, content: Mapping[str, Any]) -> Record:
        parameters, fields = self.named(content["parameters"]), self.named(content["fields"])
        return Record(content["class"], parameters, fields)

    def named(self, content: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.decode(item) for name, item in content.items()}

    def _array(self, content: Mapping[str, Any]) -> np.ndarray:
        dtype, index, shape = np.dtype(content["dtype"]), content["index"], content["shape"]
        if not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError(f"the shape of array {index} does not fit its header")
        data = b"" if index in self._used else self._fetch(index)
        if dtype.kind not in "biufMm" or len(data) != dtype.itemsize * math.prod(shape):
            raise ValueError(f"array {index} does not fit its header")
        self._used.add(index)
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
    "timestamp": lambda parts: _timestamp(*parts),
    "random_state": lambda state: _random_state(state),
}


def _timestamp(text: str, zone: str | None) -> pd.Timestamp:
    """A zone without a name leaves the offset that the text has."""
    name = _zone_name(zone)
    return pd.Timestamp(text).tz_convert(name) if name else pd.Timestamp(text)


def _random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_BIT_GENERATORS[state["bit_generator"]]())
    generator.set_state(state)
    return generator
