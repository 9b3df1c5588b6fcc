"""A cut that holds on new rows, which score lower than the rows that a model was fitted on.

Each fold of the sample is scored by a model of the other folds. Those scores are standardised, so
one cut serves all of these models, and the model of all rows too.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from daskgmm._anomaly.scores import Guarded, Score
from daskgmm._summaries.columns import Columns
from daskgmm._summaries.ranks import Ranks
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FloatArray

_FOLDS = 5  # with fewer, their models would be much worse than the one of all rows
# From either on, fitted and new rows score nearly alike, and the folds are not worth their time.
_MANY_ROWS_A_COLUMN, _MANY_ROWS = 5000, 50_000
_RECURRING = 5  # a row that was seen this often will be seen again, so it is never held out
# Standard errors by which held-out rows may exceed the share before the exact cut is given up.
_CHANCE = 1.5
# On the scale of arcsinh(score), where tails are about exponential:
_GAP = 0.5  # rows beyond so wide a gap are gross outliers, and the cut does not follow them
_TAIL = 0.15  # over which the share of ordinary rows falls by a factor of e


def cut_for_new_rows(
    fit: Callable[[DataSummary], Score],
    summary: DataSummary,
    score: Score,
    cut: float,
    share: float,
) -> float:
    """Lower `cut`, which flags `share` of the fitted rows, until it flags no more of new ones."""
    many = min(_MANY_ROWS_A_COLUMN * summary.d, _MANY_ROWS)
    if summary.counted_rows >= many or len(summary.sample) == 1:
        return cut
    scores = _held_out_scores(fit, summary, score)
    counts = summary.sample.weights / summary.row_weight
    wanted = share * counts.sum()
    if counts[scores < cut].sum() <= wanted + _CHANCE * np.sqrt(max(wanted - 1, 0)):
        return cut
    return min(cut, _conformal_cut(scores, counts, wanted))


def _held_out_scores(
    fit: Callable[[DataSummary], Score], summary: DataSummary, score: Score
) -> FloatArray:
    sample = summary.sample
    scores = Guarded(score)(sample.rows)
    # The sample is sorted by a hash of its values, so the order of the rows does not matter.
    folds = np.where(sample.counts < _RECURRING, np.arange(len(sample)) % _FOLDS, -1)
    for fold in np.unique(folds[folds >= 0]):
        own = fit(_summary_of(sample[folds != fold], summary))
        scores[folds == fold] = Guarded(own)(sample[folds == fold].rows)
    return scores


def _conformal_cut(scores: FloatArray, counts: FloatArray, wanted: float) -> float:
    """At the last row to flag: a new row scores below the m-th lowest of n in m cases of n + 1.

    If less than one row is wanted, it follows the tail beyond the lowest.
    """
    levels = np.arcsinh(scores)
    flagged = levels < Ranks.of(levels, counts).cut(wanted)
    level = levels.min()
    if flagged.any() and not flagged.all():
        level = max(levels[flagged].max(), levels[~flagged].min() - _GAP)
    if 0 < wanted < 1:
        level += _TAIL * np.log(wanted)
    return float(np.sinh(level))


def _summary_of(part: Sample, whole: DataSummary) -> DataSummary:
    """As a survey of these rows alone would give it: a column may be constant only here."""
    columns = Columns.of(part.rows)
    return replace(
        whole,
        n_rows=max(round(part.weight / whole.row_weight), 1),
        weight=part.weight,
        columns=columns if columns.weight.all() else whole.columns,
        drawn=replace(part, counts=part.counts * whole.row_weight),
    )
