"""Makes Numba's disk cache safe against upgrades, different processors and corrupt files.

Numba looks only at an entry point's own file, numbers its files without a lock, and runs whatever
it finds in them. So a kernel's files are named after all that its machine code depends on, and
are used only while they match a checksum.
"""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import resources
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite.binding
import numba


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]


def _features() -> str:
    """The processor's extensions that Numba may use, such as "+avx2,-avx512f"."""
    if numba.config.CPU_FEATURES is not None:
        return numba.config.CPU_FEATURES
    try:
        features = llvmlite.binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on this platform
        return ""
    return features if numba.config.ENABLE_AVX else features.replace("+avx", "-avx")


FEATURES = _features()
_PROCESSOR = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
_COMPILER = numba.__version__, int(numba.config.OPT), sys.version
_TARGET = repr((_PROCESSOR, FEATURES, _COMPILER)).encode()

# Read on import: a process that outlives an upgrade still holds the old code.
# The folder above holds constants that are compiled into the kernels.
_FOLDERS = map(resources.files, (__package__, __package__.rpartition(".")[0]))
_FILES = [file for folder in _FOLDERS for file in sorted(folder.iterdir(), key=str)]
_SOURCES = _digest(file.read_bytes() for file in _FILES if file.name.endswith(".py"))


def compile_cached(function: Callable[..., Any], signature: Any, options: dict[str, Any]) -> Any:
    """Load the machine code of `function`, or compile it and try to keep it."""
    # Numba names the files after the function, so each signature gets a copy of its own.
    function = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    function.__qualname__ = (
        f"{function.__name__}-{_SOURCES}-{_digest([_TARGET, repr(signature).encode()])}"
    )
    try:
        compiled = numba.njit(cache=True, **options)(function)
        files = _Files(Path(compiled.stats.cache_path), function)
        files.discard_unsound()
    except (RuntimeError, OSError):  # no cache folder is writable
        return numba.njit([signature], **options)(function)
    _load_without_compiler(compiled)
    with suppress(OSError):  # a full disk fails only once the code is ready
        compiled.compile(signature)
        if compiled.stats.cache_misses:
            files.seal()
    if not compiled.signatures:  # the files could not be read
        return numba.njit([signature], **options)(function)
    compiled.disable_compile()
    return compiled


def is_kept(compiled: Any) -> bool:
    """Whether another process will find the machine code of a result of `compile_cached`."""
    folder = compiled.stats.cache_path
    return folder is not None and _Files(Path(folder), compiled.py_func).are_sound()


def _load_without_compiler(compiled: Any) -> None:
    """Before it opens a file, Numba sets up all that it can compile, which takes 0.3 s.

    Code that allocates nothing needs none of that, and a compile sets it up anyway. The names are
    private: without them, a start is only slower.
    """
    with suppress(AttributeError):
        compiled._cache.load_overload = compiled._cache._load_overload


class _Files:
    """One kernel's files in a cache folder."""

    def __init__(self, folder: Path, function: Callable[..., Any]):
        module = Path(function.__code__.co_filename).stem
        self.folder = folder
        self.any_release = f"{module}.{function.__name__}-"
        self.own = f"{module}.{function.__qualname__}"
        self.checksum = folder / f"{self.own}.sum"

    def seal(self) -> None:
        self.checksum.write_bytes(self._sum())

    def are_sound(self) -> bool:
        return self.checksum.exists() and self.checksum.read_bytes() == self._sum()

    def discard_unsound(self) -> None:
        """Remove the files of other releases, and this one's unless they are as they were left."""
        for file in self.folder.glob(f"{self.any_release}*"):
            if _SOURCES not in file.name:
                file.unlink(missing_ok=True)
        if not self.are_sound():
            for file in self._code():
                file.unlink(missing_ok=True)

    def _code(self) -> list[Path]:
        return sorted(self.folder.glob(f"{self.own}-*.nb[ic]"))

    def _sum(self) -> bytes:
        return _digest(file.read_bytes() for file in self._code()).encode()
