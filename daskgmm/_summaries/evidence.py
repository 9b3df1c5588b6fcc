"""How much evidence weighted or repeated rows hold.

A row of weight 500 says no more about a cluster's shape than a row of weight 1. So what depends on
the number of rows counts effective distinct rows. Equal rows have been merged by then, so a weight
of 2 still equals the row twice.
"""

from __future__ import annotations

import numpy as np

from daskgmm._summaries.heaps import HEAP_SHARE
from daskgmm._summaries.sample import SOME_ROWS, Sample

# A row counts as at most this many, where it is not repeated by chance. Small whole weights then
# act as repeated rows do in every formula, and large ones cannot pass noise off as evidence.
MOST_REPEATS = 3.0


def chance_repeats(sample: Sample) -> float:
    """How often a typical row would occur by chance, if the columns were independent.

    It is 1 if any column is continuous, and large in a table of a few flags or ratings.
    """
    some, n_rows = sample.thin(SOME_ROWS, np.random.default_rng(0)), sample.counts.sum()
    shares, others = some.weights / some.weight, float(n_rows)
    for column in some.values.T:
        levels, places = np.unique(column, return_inverse=True)
        if len(levels) == len(column) and some.values.shape[1] > 1:
            return 1.0
        others *= (np.bincount(places, shares) ** 2).sum()
        if others < HEAP_SHARE:
            break
    return 1 + others


def weight_of_a_row(sample: Sample) -> float:
    """How many of the sample's counts are worth one independent row, by Kish's Σw² / Σw."""
    counts = sample.counts
    if counts.max() <= 1:
        return 1.0
    # The few heaviest rows are heaps, and say nothing of the weights.
    typical = np.minimum(counts, np.quantile(counts, 1 - HEAP_SHARE, method="lower"))
    kish = typical @ typical / typical.sum()
    return max(float(kish / chance_repeats(sample)), 1.0) if kish > 1 else 1.0
