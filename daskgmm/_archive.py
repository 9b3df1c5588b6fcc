"""The saved-model file: a zip of `model.json` and raw arrays. docs/saving.md gives the format."""

from __future__ import annotations

import io
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from sklearn.base import BaseEstimator

from daskgmm._codec import Reader, encode

FORMAT, VERSION = "daskgmm", 2
_HEADER = "model.json"


def write(estimator: BaseEstimator, path: Any, storage_options: Mapping[str, Any]) -> None:
    arrays: list[bytes] = []
    header = {"format": FORMAT, "version": VERSION, "model": encode(estimator, arrays)}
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
                reader = Reader(lambda index: _member(archive, f"arrays/{index}"), classes)
                model = reader.decode(header["model"])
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
