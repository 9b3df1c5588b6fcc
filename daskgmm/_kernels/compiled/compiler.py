"""How kernels are compiled: without the GIL, for one signature, on first use, cached on disk."""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Annotated, Any, get_origin, get_type_hints

from numba import njit, types
from numba.extending import overload

from daskgmm._kernels.compiled.cache import compile_cached
from daskgmm._kernels.compiled.linking import BlockCompiler, KernelCompiler, by_plain_types

# Kernels allocate nothing, so they need no reference counts.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_OPTIONS |= {"no_rewrites": True, "pipeline_class": KernelCompiler}
_BLOCK_OPTIONS = _OPTIONS | {"no_cpython_wrapper": True, "pipeline_class": BlockCompiler}

# For each kernel that has been defined, a function that loads or compiles it.
LOADERS: list[Callable[[], Any]] = []

# One signature serves C, Fortran, strided and read-only input.
ANY_MATRIX = types.Array(types.float64, 2, "A", readonly=True)
ANY_SINGLES = types.Array(types.float32, 2, "A", readonly=True)
ANY_VECTOR = types.Array(types.float64, 1, "A", readonly=True)


def given(ndim: int, dtype: Any = types.float64) -> Any:
    """A contiguous array that a kernel only reads."""
    return types.Array(dtype, ndim, "C", readonly=True)


def written(ndim: int, dtype: Any = types.float64) -> Any:
    """A contiguous array that a kernel writes to."""
    return types.Array(dtype, ndim, "C")


def grouped(group: type, singles: Collection[str] = ()) -> Any:
    """A named tuple whose fields are `Annotated` with their exact Numba types, or are such tuples.

    The arrays named in `singles` are float32 instead.
    """
    fields = {}
    for name, hint in get_type_hints(group, include_extras=True).items():
        fields[name] = hint.__metadata__[0] if get_origin(hint) is Annotated else grouped(hint)
    fields |= {name: fields[name].copy(dtype=types.float32) for name in singles}
    return types.BaseTuple.from_types(list(fields.values()), group)


def block(function: Callable[..., Any]) -> Any:
    """Compile a building block, which only kernels call."""
    return by_plain_types(njit(**_BLOCK_OPTIONS)(function))


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a building block whose vectors must stay in registers."""
    return by_plain_types(njit(forceinline=True, **_BLOCK_OPTIONS)(function))


def method(name: str) -> Callable[..., Any]:
    """A building block that runs the method `name` of the named tuple that is its first argument.

    The choice is made while compiling, so a kernel holds the code of only one kind of component.
    """

    def call(*arguments: Any) -> Any:
        raise TypeError(f"Only kernels can call {name}.")

    @overload(call, strict=False, jit_options=_BLOCK_OPTIONS)
    def choose(*kinds: Any) -> Any:
        return getattr(kinds[0].instance_class, name)

    return call


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A compilation makes so many objects that collecting garbage would take a tenth of its time.

    If two threads compile at once, the one that paused the collector is the one that resumes it.
    """
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def kernel(*signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile an entry point. It stays a plain function, so that pickling keeps its disk cache."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @cache
        def compiled() -> Any:
            with _collector_paused():
                return compile_cached(function, signature, _OPTIONS)

        LOADERS.append(compiled)

        @wraps(function)
        def call(*arguments: Any) -> Any:
            return compiled()(*arguments)

        return call

    return decorate
