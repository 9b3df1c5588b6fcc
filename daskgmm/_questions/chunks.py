"""Rows in chunks whose conditionals, k × d values a row, stay in the processor's cache."""

from __future__ import annotations

from daskgmm._kernels.vectors import WIDTH

_CHUNK_VALUES = 2**17  # more would leave the cache, and fewer would cost more calls


def chunks(n: int, k: int, d: int) -> list[slice]:
    """Each has an odd number of vectors, since a power of two would share cache sets."""
    size = WIDTH * (_CHUNK_VALUES // (k * d * WIDTH) // 2 * 2 + 1)
    return [slice(start, start + size) for start in range(0, n, size)]
