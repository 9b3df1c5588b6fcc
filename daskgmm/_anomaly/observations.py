"""How many independent observations a table holds, whatever its weights.

A row of weight 500, or 500 copies of one row, is one draw from a continuous distribution: no new
row will equal it, so a model that trusts it 500 times overfits. The detector therefore counts
distinct rows. Repeats are real evidence in two cases only, where new rows will repeat them too:

- The columns are discrete, and have so few combinations that rows coincide by chance.
- One row is far more frequent than the others, as a row of zeros often is.

Equal rows are merged first, so a weight of 2 is the same as the row twice.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FloatArray

# A row with this many times the count of an ordinary one is expected to recur among new rows.
RECURRING = 10
# Discrete rows coincide by chance once the distinct ones fill this share of all combinations.
_FILLED_SHARE = 0.1
# With no more distinct rows than this, discrete columns allow no other combinations.
_FEW_COMBINATIONS = 50


def as_observations(summary: DataSummary) -> DataSummary:
    """The same rows and weights, counted for a cut that must hold on new rows.

    The survey's count is more trusting: it takes all repeats of categories, or of one column's
    values, for evidence. Here a row that is not expected to recur has a count of 1 in the sample,
    and unequal weights w make (Σw)² / Σw² observations (Kish's effective sample size).
    """
    sample, seen = summary.drawn, summary.drawn.counts * summary.repeats
    if _rows_coincide_by_chance(summary):
        return replace(summary, drawn=replace(sample, counts=seen), repeats=1.0)
    recurs = seen >= _least_recurring(seen)
    repeats = float(np.average(seen[~recurs], weights=sample.weights[~recurs]))
    counts = np.where(recurs, np.maximum(seen / repeats, RECURRING), 1.0)
    return replace(summary, drawn=replace(sample, counts=counts), repeats=repeats)


def _least_recurring(counts: FloatArray) -> float:
    """The first count that stands far above the mean, and above the lighter rows' weighted mean.

    The second condition tells a repeated row from the long tail of very uneven weights.
    """
    ascending = np.sort(counts)
    lighter = np.cumsum(ascending**2)[:-1] / np.cumsum(ascending)[:-1]
    stands_out = ascending[1:] >= RECURRING * np.maximum(lighter, counts.mean())
    return float(ascending[1:][stands_out].min(initial=np.inf))


def _rows_coincide_by_chance(summary: DataSummary) -> bool:
    values, on_a_grid = summary.drawn.values, np.ones(summary.d, bool)
    on_a_grid[: summary.encoding.n_numeric] = summary.numeric.types.step > 0
    n = len(values)
    filled = float(n)
    for column, discrete in zip(values.T, on_a_grid, strict=True):
        counts = np.unique(column, return_counts=True)[1].astype(float)
        # A row counts as agreeing with itself only on a grid, where another row could do so too.
        agreeing_pairs = counts @ counts if discrete else counts @ (counts - 1)
        filled *= agreeing_pairs / n**2
        if not agreeing_pairs or (filled < _FILLED_SHARE and n > _FEW_COMBINATIONS):
            return False
    return True
