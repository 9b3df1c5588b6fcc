"""The saved-model file: a zip of `model.json` and raw arrays. docs/saving.md gives the format."""

from __future__ import annotations

import errno
import io
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from daskgmm._storage.format import VERSION, NewerFormatError, Record
from daskgmm._storage.migrations import OldReader
from daskgmm._storage.values import Reader, encode

Model = TypeVar("Model")

_FORMAT, _HEADER = "daskgmm", "model.json"


def pack(record: Record) -> io.BytesIO:
    arrays: list[bytes] = []
    header = {"format": _FORMAT, "version": VERSION, "model": encode(record, arrays)}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header, indent=1, allow_nan=False))
        for index, data in enumerate(arrays):
            archive.writestr(zipfile.ZipInfo(f"arrays/{index}"), data)
    return content


def unpack(file: BinaryIO, build: Callable[[Record], Model]) -> Model:
    archive = zipfile.ZipFile(file)
    header = json.loads(_member(archive, _HEADER))
    if header["format"] != _FORMAT or header["version"] < 1:
        raise ValueError("it has another format")
    if header["version"] > VERSION:
        raise NewerFormatError(
            f"has format version {header['version']}, newer than this daskgmm's {VERSION}"
        )
    reader = Reader if header["version"] == VERSION else OldReader
    return build(reader(lambda index: _member(archive, f"arrays/{index}")).decode(header["model"]))


def write(content: io.BytesIO, path: Any, storage_options: Mapping[str, Any]) -> None:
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


def read(path: Any, storage_options: Mapping[str, Any], build: Callable[[Record], Model]) -> Model:
    filesystem, location = fsspec.url_to_fs(path, **storage_options)
    # A remote file is fetched whole first, so that a failing transport cannot pass for damage.
    local = isinstance(filesystem, LocalFileSystem)
    with Path(location).open("rb") if local else io.BytesIO(filesystem.cat_file(location)) as file:
        try:
            return unpack(file, build)
        except NewerFormatError as error:
            raise ValueError(f"{path} {error}. Upgrade daskgmm to open it.") from None
        except Exception as error:  # Damage can cause nearly any error.
            if _is_the_machines_fault(error):
                raise
            raise ValueError(
                f"{path} is not a whole daskgmm model: it is truncated, damaged or another kind of "
                f"file ({type(error).__name__}: {error})."
            ) from error


def _is_the_machines_fault(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno != errno.EINVAL  # A damaged index causes an invalid seek.
    return isinstance(error, MemoryError)


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:  # It might unpack to any size.
        raise ValueError(f"{name} is compressed")
    return archive.read(name)
