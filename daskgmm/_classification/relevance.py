"""Finds the few coordinates that decide the class together, where the others are noise.

Among many others, k-means cells cannot follow a rule on two or three coordinates. And such a rule
may show in none of them alone, as XOR does not. So each coordinate is cut at its quartiles, and
G-tests ask what single coordinates and pairs of them tell of the class.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, ndtri, xlogy

from daskgmm._types import BoolArray, FloatArray, IntArray

_QUARTILES = ndtri([0.25, 0.5, 0.75])
_BINS = len(_QUARTILES) + 1
_FALSE_ALARM = 0.05  # the chance that any of a family of tests passes on pure noise
_MOST_RELEVANT = 8  # cells on more coordinates do no better than those on all
# More counts for the pairs, or more multiplications to get them, would slow a fit down.
_MOST_COUNTS = 2**20
_MOST_WORK = 2**28


def relevant_coordinates(ranks: FloatArray, classes: IntArray, rows: FloatArray) -> IntArray:
    """Of (d, n) normal quantiles, which are sorted by class and count as so many `rows`.

    There are none unless they are few, and some pair of them tells more than its two parts do.
    Models on all coordinates find any effects that only add up.
    """
    (d, n), none = ranks.shape, np.empty(0, np.int64)
    most, n_pairs = min(_MOST_RELEVANT, d // 2), (_BINS * d) ** 2
    if most < 2 or (classes[-1] + 1) * n_pairs > _MOST_COUNTS:
        return none
    used = slice(None, None, n * n_pairs // _MOST_WORK + 1)
    bins = np.searchsorted(_QUARTILES, ranks[:, None, used])
    in_bin = (bins == np.arange(_BINS)[:, None]).reshape(_BINS * d, -1) * np.sqrt(rows[used])
    by_class = np.split(in_bin, np.flatnonzero(np.diff(classes[used])) + 1, axis=1)
    singles = np.reshape(
        [np.einsum("bn,bn->b", own, own) for own in by_class], (-1, d, _BINS, 1, 1)
    )
    alone = _Fit.of(singles)
    effects = alone - _Fit.of(singles.sum(axis=2, keepdims=True))
    if (relevant := effects.is_significant()[:, 0]).sum() > most:
        return none
    pairs = np.reshape([own @ own.T for own in by_class], (-1, d, _BINS, d, _BINS))
    added = _Fit.of(pairs) - alone  # by each column's coordinate, to each row's
    relevant |= added.is_significant().any(axis=0)
    interacts = (
        (added - _Fit(effects.log_likelihood.T, effects.n_parameters.T)).is_significant().any()
    )
    return np.flatnonzero(relevant) if interacts and relevant.sum() <= most else none


class _Fit(NamedTuple):
    """Of the classes given their cells, or the difference between two such fits."""

    log_likelihood: FloatArray
    n_parameters: IntArray

    @classmethod
    def of(cls, counts: FloatArray) -> _Fit:
        """The counts are (classes, a, bins, b, bins), and the results are (a, b)."""
        totals = counts.sum(axis=0)
        terms = xlogy(counts, counts).sum(axis=0) - xlogy(totals, totals)
        return cls(terms.sum(axis=(1, 3)), (len(counts) - 1) * np.count_nonzero(totals, (1, 3)))

    def __sub__(self, other: _Fit) -> _Fit:
        return _Fit(*map(np.subtract, self, other))

    def is_significant(self) -> BoolArray:
        """With Bonferroni's correction."""
        freedoms, places = np.unique(self.n_parameters.clip(min=1), return_inverse=True)
        return 2 * self.log_likelihood > chdtri(freedoms, _FALSE_ALARM / places.size)[places]
