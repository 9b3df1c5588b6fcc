"""Sets the outlier threshold by cross-validation, since new rows score lower than fitted ones.

Each fold of the fitted rows is scored after the ensemble has been refitted without it. The refit
starts from the fitted mixtures and keeps their formula. Its scores are therefore on the same
scale, which those of an ensemble with other starts and other light components would not be.
"""

from __future__ import annotations

import numpy as np

from daskgmm._anomaly.ensemble import FittedEnsemble
from daskgmm._anomaly.observations import RECURRING
from daskgmm._anomaly.scores import Guarded
from daskgmm._summaries.ranks import Ranks
from daskgmm._summaries.sample import MANY_ROWS
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import ROUNDING, FloatArray

# With fewer folds, the refitted mixtures would be clearly worse than those of all rows.
_FOLDS = 5
# On the scale of arcsinh(score), the lower tail is about exponential with this scale.
_TAIL_SCALE = 0.15


def cut_for_new_rows(ensemble: FittedEnsemble, cut: float, share: float) -> float:
    """Lower `cut`, which flags `share` of the fitted rows, until it flags no more of new ones."""
    whole = ensemble.batch.whole
    # If the batch is a small part of the rows, nearly all of them are new to the mixtures already.
    mostly_new = whole.counted_rows >= _FOLDS * MANY_ROWS
    if mostly_new or len(whole.drawn) == 1 or not 0 < share < 1:
        return cut
    fitted = Guarded(ensemble.score)(whole.drawn.rows)
    scores = _held_out_scores(ensemble, fitted)
    counts = whole.drawn.weights / whole.row_weight
    wanted = share * counts.sum()

    def holds(cut: float) -> bool:
        """Whether held-out rows exceed the share by at most a standard error."""
        # A new row counts as one more, since it may be the lowest of all.
        return bool(counts[scores < cut].sum() + 1 <= wanted + np.sqrt(wanted))

    if holds(cut):
        return cut
    lowered = conformal_cut(scores, counts, wanted)
    # A user who asks for some outliers expects at least the most unusual fitted row.
    above_lowest = fitted.min() + ROUNDING * (1 + abs(fitted.min()))
    return min(cut, max(lowered, above_lowest) if holds(above_lowest) else lowered)


def _held_out_scores(ensemble: FittedEnsemble, in_sample: FloatArray) -> FloatArray:
    """For each row of the sample, its score under mixtures that were fitted without it."""
    sample, fitted = ensemble.batch.whole.drawn, ensemble.batch.positions
    scores = in_sample.copy()
    # The sample is sorted by its values, so the order of the user's rows does not matter.
    folds = np.arange(len(fitted)) % _count_folds(ensemble.batch.summary)
    folds[sample.counts[fitted] >= RECURRING] = -1  # such a row will not be new when it comes again
    for fold in np.unique(folds[folds >= 0]):
        left_out = fitted[folds == fold]
        scores[left_out] = Guarded(ensemble.score_without(folds == fold))(sample[left_out].rows)
    return scores


def _count_folds(summary: DataSummary) -> int:
    """More folds if there are about as many rows as columns, when a covariance needs each row."""
    spare_share = 1 - summary.encoding.n_numeric / summary.counted_rows
    return round(_FOLDS / np.clip(spare_share**2, 1 / _FOLDS, 1))


def conformal_cut(scores: FloatArray, counts: FloatArray, wanted: float) -> float:
    """The score below which `wanted` of as many new rows are expected.

    Of n new rows, about m + 1 score below the row that has m of n others below it. We take the
    first row that is not to be flagged, so that gross outliers cannot pull the cut down to them,
    and follow an exponential tail from there for the remaining fraction of a row.
    """
    ranks = Ranks.of(np.arcsinh(scores), counts)
    first = np.searchsorted(ranks.scores[:-1], ranks.cut(wanted))
    expected = ranks.weights[:first].sum() + 1
    return float(np.sinh(ranks.scores[first] + _TAIL_SCALE * np.log(wanted / expected)))
