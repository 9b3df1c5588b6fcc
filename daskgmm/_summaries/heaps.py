"""Heaps: values that far more rows repeat than their neighbours explain.

Examples are a sensor's zero, a clipped value and a default answer. A cluster on such a value could
shrink to zero variance, and so gain more likelihood than any real cluster. Its width therefore has
a lower bound: about the distance from the heap within which there are as many other rows.
"""

from __future__ import annotations

import numpy as np

from daskgmm._types import FloatArray

HEAP_SHARE = 0.01  # the least share of the rows in a heap; the prior takes fewer for a single row
_SIGNIFICANCE = 4.0  # a count is clearly larger than another if by this many standard errors
_NEAREST = 1 / 3  # the stretch is extrapolated from this part of it, so that it spans no valley
_ISOLATED = 2.0  # a heap so many scales from all other rows is a fill value, and may have a cluster
_FADING = 0.25  # the bound falls by this share of the distance between a cluster and the heap
# If so many heaps hold most of the rows, the column lists a catalogue's values, such as prices. A
# heap with few rows around it is then a group of its own, so it gets no more than the usual width.
_CATALOGUE = 4
# A cluster on a count's long tail gains likelihood too. It gains little once every cluster's sd is
# this many times the count's own, times the share of zeros.
_TAIL_WIDTH = 3.3
_SHORT_TAIL = 5.0  # no more is needed than brings the whole tail within so many sds


def heap_bound(
    levels: FloatArray, counts: FloatArray, sd: float, scale: float, is_count: bool
) -> tuple[FloatArray, FloatArray] | None:
    """The corners of a curve: where a cluster's mean lies, and the least sd that it may have there.

    `sd` is that of the column's bulk, and `scale` that of its distinct values. A column without
    heaps has no curve, and nor has a flag.
    """
    excess = counts - np.convolve(counts, [1, 0, 1])[1:-1]
    is_heap = (excess > _SIGNIFICANCE * np.sqrt(counts)) & (counts > HEAP_SHARE * counts.sum())
    if len(levels) < 3 or not is_heap.any():
        return None
    heaps = np.flatnonzero(is_heap)
    widths = np.array([_width(levels, counts, heap, scale) for heap in heaps.tolist()])
    widths = np.minimum(widths * np.sqrt(excess[heaps] / counts[heaps]), sd)
    if len(heaps) >= _CATALOGUE and counts[heaps].sum() > counts.sum() / 2:
        widths = np.minimum(widths, np.median(widths))
    starts, ends = levels[heaps], levels[heaps]
    if is_count and is_heap[0]:
        n = _first_mode(levels, counts)
        spread = np.sqrt(np.cov(levels[:n], aweights=counts[:n], bias=True))
        wanted = _TAIL_WIDTH * spread * counts[0] / counts[:n].sum()
        widths = np.append(widths, min(wanted, (levels[n - 1] - levels[0]) / _SHORT_TAIL))
        if counts[1:n].sum() > _SIGNIFICANCE**2:  # the zeros are the peak of a mode, and no more
            widths[0] = 0.0
        starts, ends = np.append(starts, levels[0]), np.append(ends, levels[n - 1])
    corners = np.unique(np.r_[starts - widths / _FADING, starts, ends, ends + widths / _FADING])
    distances = np.maximum(starts - corners[:, None], corners[:, None] - ends).clip(min=0)
    return (
        (corners, (widths - _FADING * distances).max(axis=1).clip(min=0)) if widths.any() else None
    )


def _width(levels: FloatArray, counts: FloatArray, heap: int, scale: float) -> float:
    """How far from a heap one must go to find as many other rows, or all others."""
    distances = abs(levels - levels[heap])
    order = np.argsort(distances, kind="stable")
    nearby, distances = np.cumsum(counts[order]) - counts[heap], distances[order]
    if distances[np.searchsorted(nearby, HEAP_SHARE * nearby[-1])] > _ISOLATED * scale:
        return 0.0
    return float(np.interp(_NEAREST * min(counts[heap], nearby[-1]), nearby, distances) / _NEAREST)


def _first_mode(levels: FloatArray, counts: FloatArray) -> int:
    """How many levels lie up to the first valley's floor. Beyond it is another cluster.

    Bins that double in width hold ever fewer rows of a tail, however thinly those are spread.
    """
    bins = np.log2((levels[1:] - levels[0]) / (levels[1] - levels[0]) + 1e-9).astype(int)
    totals = np.bincount(bins, counts[1:])
    rises = np.flatnonzero(
        totals - np.minimum.accumulate(totals) > _SIGNIFICANCE * np.sqrt(2 * totals)
    )
    if not len(rises):
        return len(levels)
    valley = totals[: rises[0]].argmin()
    if valley == 0:  # the lowest value stands alone, and has no tail
        return 1
    first, end = 1 + np.searchsorted(bins, [valley, valley + 1])
    return int(first + counts[first:end].argmin() + 1 if end > first else first)
