"""The saved-model file: a zip of `model.json` and raw arrays. docs/saving.md gives the format.

Reading builds values of a few fixed kinds, and runs nothing that the file names.
"""

from __future__ import annotations

import datetime
import io
import json
import math
import os
import shutil
import uuid
import zipfile
from collections.abc import Mapping, Set
from dataclasses import fields
from decimal import Decimal
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import pandas as pd
from fsspec.implementations.local import LocalFileSystem
from sklearn.base import BaseEstimator

from daskgmm._engine.schema import Schema
from daskgmm._fit.floor import Floor

FORMAT, VERSION = "daskgmm", 1
_HEADER = "model.json"
_RECORDS: dict[str, Any] = {"schema": Schema, "floor": Floor}
_SEQUENCES = {"list": list, "tuple": tuple}
_TEXTS: dict[str, tuple[type, Any]] = {  # values that their text restores; subclasses first
    "timedelta": (datetime.timedelta, pd.Timedelta),
    "date": (datetime.date, datetime.date.fromisoformat),
    "decimal": (Decimal, Decimal),
}


def write(estimator: BaseEstimator, path: Any, storage_options: Mapping[str, Any]) -> None:
    arrays: list[bytes] = []
    header = {"format": FORMAT, "version": VERSION, "model": _encode(estimator, arrays)}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header, indent=1, allow_nan=False))
        for index, data in enumerate(arrays):
            archive.writestr(zipfile.ZipInfo(f"arrays/{index}"), data)
    filesystem, location = fsspec.url_to_fs(path, **storage_options)
    if isinstance(filesystem, LocalFileSystem):
        _replace(Path(location).resolve(), content.getvalue())
    else:
        filesystem.pipe_file(location, content.getvalue())


def _replace(path: Path, content: bytes) -> None:
    """Write beside the file and rename, so that a failure leaves the earlier one whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Any, storage_options: Mapping[str, Any], classes: Mapping[str, Any]) -> Any:
    filesystem, location = fsspec.url_to_fs(path, **storage_options)
    with filesystem.open(location, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            header = json.loads(_member(archive, _HEADER))
            if header["format"] != FORMAT or header["version"] < 1:
                raise ValueError("it has another format")
            if header["version"] <= VERSION:
                model = _Reader(archive, classes).decode(header["model"])
                model._check_state()
                return model
        except MemoryError:
            raise
        except Exception as error:  # damage can surface as nearly any error
            raise ValueError(
                f"{path} is not a whole daskgmm model: it is truncated, damaged or another kind of "
                f"file ({type(error).__name__}: {error})."
            ) from error
    raise ValueError(
        f"{path} has format version {header['version']}, newer than this daskgmm's {VERSION}. "
        "Upgrade daskgmm to open it."
    )


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:  # it could unpack to any size
        raise ValueError(f"{name} is compressed")
    return archive.read(name)


def _encode(value: Any, arrays: list[bytes]) -> Any:
    """JSON's own scalars stand for themselves. Everything else is {kind: content}."""

    def each(values: Any) -> list[Any]:
        return [_encode(item, arrays) for item in values]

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


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, classes: Mapping[str, Any]) -> None:
        self.archive = archive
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
        data = b"" if index in self.used else _member(self.archive, f"arrays/{index}")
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
