"""How kernels are compiled: without the GIL, for one signature, on first use, cached on disk."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache, wraps
from typing import Any, get_type_hints

from numba import njit, types

from daskgmm._kernels.compiled.cache import compile_cached

# Kernels allocate nothing, so they need no reference counts.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# One signature serves C, Fortran, strided and read-only input.
ANY_MATRIX = types.Array(types.float64, 2, "A", readonly=True)
ANY_SINGLES = types.Array(types.float32, 2, "A", readonly=True)
ANY_MATRICES = types.Array(types.float64, 3, "A", readonly=True)
ANY_VECTOR = types.Array(types.float64, 1, "A", readonly=True)


def given(ndim: int, dtype: Any = types.float64) -> Any:
    """A contiguous array that a kernel only reads."""
    return types.Array(dtype, ndim, "C", readonly=True)


def written(ndim: int, dtype: Any = types.float64) -> Any:
    """A contiguous array that a kernel writes to."""
    return types.Array(dtype, ndim, "C")


def grouped(group: type, singles: Collection[str] = ()) -> Any:
    """A named tuple whose fields are `Annotated` with their exact Numba types.

    The arrays named in `singles` are float32 instead.
    """
    hints = get_type_hints(group, include_extras=True)
    fields = {name: hint.__metadata__[0] for name, hint in hints.items()}
    fields |= {name: fields[name].copy(dtype=types.float32) for name in singles}
    return types.BaseTuple.from_types(list(fields.values()), group)


def block(function: Callable[..., Any]) -> Any:
    """Compile a building block, which only kernels call."""
    return njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a building block whose vectors must stay in registers."""
    return njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def kernel(*signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile an entry point. It stays a plain function, so that pickling keeps its disk cache."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @cache
        def compiled() -> Any:
            return compile_cached(function, signature, _OPTIONS)

        @wraps(function)
        def call(*arguments: Any) -> Any:
            return compiled()(*arguments)

        return call

    return decorate
