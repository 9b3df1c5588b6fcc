"""The start for a column that is to be split: the best ways to cut it into k intervals.

In one column, dynamic programming finds those outright (Fisher, 1958). So this start needs no
search and no random numbers.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import ndtr, rel_entr

from daskgmm._components.prior import borrowed_share
from daskgmm._em.effort import Effort
from daskgmm._em.m_step import MStep
from daskgmm._em.spec import Start
from daskgmm._em.trials import LONG_TRIAL_STEPS, likeliest
from daskgmm._model.mixture import Mixture
from daskgmm._starts.kmeans import membership
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import LAST_DIGITS, ROUNDING, FloatArray, IntArray

# Cuts fall between bins, and EM then moves them. There are so many bins times √k, since the work
# grows with their square.
_BINS = 56
MOST_INTERVALS = 32  # the work grows with k² in all, so more clusters get the usual search


@dataclass
class Intervals(Start):
    k: int
    summary: DataSummary  # of one column
    fewest_rows: float  # an interval with fewer is used only if there is no other way
    seeks_far_rows = True

    def initialize(self, m_step: MStep) -> Mixture:
        summary, model, k = self.summary, m_step.model, self.k
        batch = summary.batch(len(summary.sample), np.random.default_rng(0))
        batch = batch[batch.values[:, 0].argsort(kind="stable")]
        starts, self.n_rows = self._bin_starts(batch), len(summary.sample)

        def mixture_from(cluster_of_bin: tuple[int, ...]) -> Mixture:
            labels = np.repeat(cluster_of_bin, np.diff(starts, append=len(batch)))
            return MStep(model).update_from(batch.values, membership(labels, k, batch.weights, 1))

        proposals = [partial(mixture_from, each) for each in self._partitions(batch, starts)]
        if len(proposals) == 1:
            return proposals[0]()
        return likeliest(Effort.of(model, k, summary), batch, proposals, LONG_TRIAL_STEPS).mixture

    def _bin_starts(self, batch: Sample) -> IntArray:
        if len(batch) <= (n_bins := round(_BINS * self.k**0.5)):
            return np.arange(len(batch))
        # Where one value has most of the weight, those bins alone may be fewer than k.
        spaced = np.arange(self.k) * len(batch) // self.k
        return np.union1d(batch.bin_starts(n_bins, self.summary.types.scale[0]), spaced)

    def _partitions(self, batch: Sample, starts: IntArray) -> list[tuple[int, ...]]:
        """Different ways to give each bin a cluster.

        They are the likeliest intervals under three models: with one variance for all clusters,
        with a variance for each, and with a weight for each besides. A fourth way puts a narrow
        cluster inside a wide one.
        """
        k, bins = self.k, np.arange(len(starts))
        if k == 1:
            return [(0,) * len(bins)]
        weights, means, variances = _interval_moments(batch, starts)
        rows = weights / self.summary.row_weight
        sds = np.sqrt(np.maximum(variances, self._least_variances(rows, means)))
        is_tiny, is_backward = rows < self.fewest_rows, bins[:, None] > bins
        # The costs have no units, so that the same ones tie in any units.
        shares, scale = weights / batch.weight, self.summary.types.scale[0]
        by_row = variances / scale**2, np.log(sds / scale), np.log(sds / scale / shares)
        costs = [
            np.where(is_backward, np.inf, each + is_tiny * k * np.ptp(each))
            for each in shares * np.array(by_row)
        ]
        found = [np.searchsorted(_cheapest_cuts(each, k), bins, "right") for each in costs]

        cuts = _cheapest_cuts(costs[-1], k - 1)
        wide = [0, *cuts], np.array([*cuts, len(bins)]) - 1
        x = batch.values[:, 0]
        edges = np.r_[-np.inf, (x[starts[1:] - 1] + x[starts[1:]]) / 2, np.inf]
        below = ndtr((edges[:, None] - means[wide]) / sds[wide]) @ weights[wide]
        excess = _excess(weights, below[1:] - below[:-1, None], batch.weight)
        excess *= ~(is_tiny | is_backward) / batch.weight
        first, last = divmod(_first_lowest(-excess.ravel()), len(bins))
        found.append(np.searchsorted(cuts, bins, "right"))
        found[-1][first : last + 1] = k - 1
        return [each for each in dict.fromkeys(map(tuple, found)) if len(set(each)) == k]

    def _least_variances(self, rows: FloatArray, means: FloatArray) -> FloatArray:
        """About the prior's lower bound, for intervals with these rows and means."""
        types = self.summary.types
        resolution = types.resolution_at(means.reshape(-1, 1)) * np.ones((means.size, 1))
        borrowed = (borrowed_share(rows) + LAST_DIGITS) * (types.scale[0] / self.k) ** 2
        return np.maximum(resolution.reshape(means.shape) ** 2, borrowed)


def _interval_moments(batch: Sample, starts: IntArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The weight, mean and variance of the rows from bin i to bin j, for each i ≤ j."""
    x, lowest = batch.values[:, 0], batch.values[starts, 0]
    above = x - lowest.repeat(np.diff(starts, append=len(x)))
    sizes, sums, squares = (np.add.reduceat(batch.weights * above**p, starts) for p in range(3))
    # Each interval's sums are about its own lowest value, so that no digits cancel.
    gaps = lowest - lowest[:, None]
    terms = sizes, sums + sizes * gaps, squares + (2 * sums + sizes * gaps) * gaps
    weights, first, second = np.triu(np.broadcast_arrays(*terms)).cumsum(axis=2)
    weights = np.maximum(weights, sizes)  # this changes only those with i > j, which are unused
    return weights, lowest[:, None] + first / weights, second / weights - (first / weights) ** 2


def _excess(found: FloatArray, expected: FloatArray, total: float) -> FloatArray:
    """The binomial log-likelihood ratio of intervals that hold more weight than expected, or 0."""
    expected = expected.clip(LAST_DIGITS * total, (1 - LAST_DIGITS) * total)
    outside = rel_entr((total - found).clip(min=0), total - expected)
    return np.where(found > expected, rel_entr(found, expected) + outside, 0)


def _cheapest_cuts(costs: FloatArray, k: int) -> list[int]:
    """The first bin of each interval but the lowest. `costs[i, j]` is that of bins i to j."""
    best, choices = costs[0], []  # for each j, the least cost of the bins up to it
    for _ in range(k - 1):
        totals = best[:-1, None] + costs[1:]
        choices.append(_first_lowest(totals) + 1)
        best = totals.min(axis=0)
    cuts = [len(costs)]
    for first_bins in reversed(choices):
        cuts.insert(0, first_bins[cuts[0] - 1])
    return cuts[:-1]


def _first_lowest(costs: FloatArray) -> IntArray:
    """Like `argmin` along the first axis, but rounding errors break no tie."""
    return (costs <= costs.min(axis=0) + ROUNDING).argmax(axis=0)
