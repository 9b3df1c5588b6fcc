"""The range of each numeric feature, which synthetic rows keep to.

A table of ranges is (4, features): the low end, the high end, and for each end a 1 if many rows are
heaped on it. A log-scaled feature has the range of its values above 0. A category has zeros.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from daskgmm._encoding.encoding import Encoding
from daskgmm._summaries.columns import Columns
from daskgmm._summaries.heaps import HEAP_SHARE
from daskgmm._summaries.sample import SOME_ROWS
from daskgmm._types import FloatArray


def find_ranges(samples: Sequence[FloatArray], columns: Columns, encoding: Encoding) -> FloatArray:
    """From samples of a model's rows, and the exact statistics of its columns."""
    d, stride = encoding.n_numeric, sum(map(len, samples)) // SOME_ROWS + 1
    some = np.concatenate([each[::stride, :d] for each in samples])
    ends = np.array([columns.low[:d], columns.high[:d]])
    on_ends = np.array([(some == end).sum(axis=0) for end in ends])
    heaped = on_ends > max(HEAP_SHARE * len(some), 1)
    for side, i in zip(*np.nonzero(heaped), strict=True):
        # The lowest of a few evenly used levels is common too, but is no heap.
        gaps = abs(some[:, i] - ends[side, i])
        next_level = np.fmin.reduce(gaps[gaps > 0], initial=np.inf)
        heaped[side, i] = on_ends[side, i] > 2 * (gaps == next_level).sum()
    ends = np.where(on_ends > 1, ends, _rounded_inward(ends, some))
    logged = [encoding.number_column[feature] for feature in encoding.log_scaled]
    inward = 1 + np.array([[1e-14], [-1e-14]])  # so that rounding in `exp` cannot widen the range
    ends[:, logged] = np.exp(ends[:, logged]) * inward
    ranges = np.zeros((4, len(encoding.names)))
    ranges[:, encoding.numeric] = np.vstack([ends, heaped])
    return np.where(np.isfinite(ranges), ranges, 0.0)


def _rounded_inward(ends: FloatArray, some: FloatArray) -> FloatArray:
    """The ends, rounded so that a saved model holds no one row's value.

    Each moves by less than its distance from the nearest other value in the sample.
    """
    gaps = abs(some - ends[:, None])
    gaps = np.fmin.reduce(np.where(gaps > 0, gaps, np.nan), axis=1, initial=np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        unit = 10 ** np.floor(np.log10(gaps))
        steps = ends / unit
        rounded = np.array([np.ceil(steps[0] - 1e-9), np.floor(steps[1] + 1e-9)]) * unit
    return np.where(np.isfinite(rounded), rounded.clip(*ends), ends)


def widened(ranges: FloatArray, later: FloatArray) -> FloatArray:
    """The ranges of a stream, after a batch that has the `later` ones."""
    known = np.tile((later[:2] != 0).any(axis=0), (2, 1))
    beyond = np.array([later[0] < ranges[0], later[1] > ranges[1]]) & known
    return np.where(np.tile(beyond, (2, 1)), later, ranges)


def ranges_hold(ranges: FloatArray, mean: FloatArray, encoding: Encoding) -> bool:
    """Whether a mixture with this overall mean of the numeric columns can have these ranges."""
    plain = [i for i in encoding.numeric if i not in encoding.log_scaled]
    (low, high), mean = ranges[:2, plain], mean[[encoding.number_column[i] for i in plain]]
    return bool((abs(mean - (low + high) / 2) <= (high - low) / 2 + 1e-9 * abs(mean)).all())


def within_range(
    values: FloatArray, ends: FloatArray, step: float, is_log_scaled: bool
) -> FloatArray:
    """One feature's draws, with those beyond an end mirrored back, so that none pile up on it.

    If the fitted rows were heaped on that end, the draws join the heap instead. `step` is that of
    the grid which the draws will be rounded to, since an end's level also covers half a step.
    """
    low, high, low_is_heap, high_is_heap = ends
    if is_log_scaled:
        if not 0 < low <= high:
            return values
        logs = np.log(np.where(values > 0, values, low))
        mirrored = np.exp(within_range(logs, np.r_[np.log(ends[:2]), ends[2:]], 0.0, False))
        return np.where(values > 0, mirrored.clip(low, high), 0.0)
    values = values.clip(low if low_is_heap else -np.inf, high if high_is_heap else np.inf)
    start, end = low - step / 2, high + step / 2
    if period := 2 * (end - start):  # a far draw is mirrored at both ends in turn
        for edge, inward in (start, 1), (end, -1):
            beyond = np.flatnonzero((edge - values) * inward > 0)
            excess = abs(values[beyond] - edge) % period
            values[beyond] = edge + inward * np.minimum(excess, period - excess)
    return values.clip(low, high)
