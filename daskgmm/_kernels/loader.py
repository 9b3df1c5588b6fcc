"""Imports the compiled kernels on first use, so that small work never waits for Numba."""

from __future__ import annotations

from functools import cache
from typing import Any

# Up to this many values, NumPy takes under a millisecond, which would never repay a compilation.
SMALL_WORK = 2**17


@cache
def compiled() -> Any:
    """The module of entry points. Threads that ask for it together wait for a single import."""
    from daskgmm._kernels.compiled import entry_points

    return entry_points
