"""Projects rows onto one direction, which gives the key for sorting a sample."""

from __future__ import annotations

import numpy as np

from daskgmm._types import FloatArray

_PIECE_VALUES = 2**16  # are handled at a time, so that their copy stays in the processor's cache
_LEAST_PIECE_ROWS = 512  # with fewer, the work for each column would outweigh that for its values


def project(values: FloatArray, origin: FloatArray, slopes: FloatArray, out: FloatArray) -> None:
    """Write Σᵢ slopeᵢ (xᵢ - originᵢ) to `out`. The term of a missing value is √(i + 2).

    Equal rows must get the same bits, which a matrix product does not promise.
    """
    if_missing = np.sqrt(np.arange(len(slopes)) + 2)[:, None]
    size = max(_PIECE_VALUES // max(len(slopes), 1), _LEAST_PIECE_ROWS)
    for start in range(0, len(values), size):
        rows = slice(start, start + size)
        terms = np.subtract(values[rows].T, origin[:, None], order="C")
        terms *= slopes[:, None]
        np.copyto(terms, if_missing, where=np.isnan(terms))
        totals = out[rows]
        totals[:] = 0.0
        for term in terms:
            totals += term
