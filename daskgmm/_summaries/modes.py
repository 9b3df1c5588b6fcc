"""How wide a single mode of a column is, compared with the column's scale.

The sorted values are cut into windows of equally many rows. Narrow windows lie in a mode, and much
wider ones in a valley between two modes.
"""

from __future__ import annotations

import numpy as np

from daskgmm._summaries.column_types import FEW_LEVELS
from daskgmm._types import FloatArray

_PEAK = 1.4  # a window is in a mode if it exceeds the median width by fewer standard errors
_VALLEY = 7.0  # and in a valley if it exceeds it by more


def mode_shares(values: FloatArray) -> FloatArray:
    """(d,): the share of each column's values that a typical value's mode holds."""
    return np.array([_mode_share(column[~np.isnan(column)]) for column in values.T])


def _mode_share(column: FloatArray) -> float:
    levels, counts = np.unique(column, return_counts=True)
    if len(levels) <= FEW_LEVELS:  # the levels of a flag or a count are not modes
        return 1.0
    # Interpolating spreads rounded values over their step. A heap counts as any common value.
    ranks = np.cumsum(np.minimum(counts, np.sort(counts)[len(counts) * 9 // 10]))
    # Longer windows would span several modes, and the widths of shorter ones vary by chance.
    window = ranks[-1] ** 0.5 / 2
    widths = np.diff(np.interp(np.arange(ranks[0], ranks[-1], window), ranks, levels))
    if not (typical := np.sort(widths)[len(widths) // 2]):
        return 1.0
    excess = (widths / typical - 1) * window**0.5
    sizes = np.bincount(np.cumsum(excess > _VALLEY)[excess < _PEAK])
    return float(sizes @ sizes / sizes.sum() ** 2)
