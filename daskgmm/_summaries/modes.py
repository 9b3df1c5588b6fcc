"""How wide a column's modes are. Its local scale is that of all of them, laid side by side."""

from __future__ import annotations

import numpy as np

from daskgmm._types import FloatArray

_WINDOWS, _LEAST_WINDOW = 200, 8  # rows: the width of fewer is too much a matter of chance
_LONG_WINDOW = 4  # times as many, for valleys that are shallow
# A window lies in a mode if it exceeds the median width by less than so many of its own sds, and
# between modes if by more than so many.
_PEAK, _VALLEY = 1.4, 7.0
_SEVERAL = 0.6  # a larger share is one mode, whose tails have gaps by chance
_FEW_LEVELS = 20  # are no modes, but a flag or a count


def mode_shares(values: FloatArray) -> FloatArray:
    """(d,): the share of each column's values that a typical value's mode holds."""
    return np.array([_mode_share(column[~np.isnan(column)]) for column in values.T])


def _mode_share(column: FloatArray) -> float:
    levels, counts = np.unique(column, return_counts=True)
    if len(levels) <= _FEW_LEVELS:
        return 1.0
    # Rounded values are spread over their step, and a spike counts as a common value does.
    ranks = np.cumsum(np.minimum(counts, np.sort(counts)[len(counts) * 9 // 10]))
    window = max(ranks[-1] // _WINDOWS, _LEAST_WINDOW)
    edges = np.interp(np.arange(ranks[0], ranks[-1], window), ranks, levels)
    share = min(_share(edges, window), _share(edges[::_LONG_WINDOW], window * _LONG_WINDOW))
    return share if share < _SEVERAL else 1.0


def _share(edges: FloatArray, window: int) -> float:
    widths = edges[1:] - edges[:-1]
    if len(widths) < 3 or not (typical := np.sort(widths)[len(widths) // 2]):
        return 1.0
    excess = (widths / typical - 1) * window**0.5
    sizes = np.bincount(np.cumsum(excess > _VALLEY)[excess < _PEAK])
    return float(sizes @ sizes / sizes.sum() ** 2)
