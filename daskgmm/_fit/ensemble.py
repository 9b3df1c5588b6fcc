"""The detector's default: mixtures of several sizes, whose light components are marked down.

One mixture's density gives anomalies a component of their own, and then finds them normal. The
coarse mixtures' mean score finds such groups. Alone, it would rank small ordinary clusters below
stray rows, so a fine mixture takes more from the few rows that are far from everything.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from daskgmm._fit.rules import Rule
from daskgmm._fit.sketchpad import Sketchpad
from daskgmm._fit.start import Start
from daskgmm._fit.subject import Subject
from daskgmm._model.anomaly import lightest
from daskgmm._model.density import Density, Mixture
from daskgmm._types import BoolArray, FloatArray

COARSE, FINE = (1, 2, 4, 8), 32  # components
TOL = 1e-3  # ranks settle long before the likelihood does
_RIDGE = 1e-3  # of each column's variance: a thin direction should not outvote the others
_STRAY_SHARE = 0.03


def sizes(subject: Subject) -> list[int]:
    """The numbers of components that the rows allow."""
    rows = int(subject.weight / subject.row_weight)
    # Few rows leave more to the luck of the start, and make more starts cheap.
    coarse = [k for k in COARSE if subject.count_distinct(k) == k] * (4 if rows < 5000 else 1)
    fine = subject.count_distinct(min(FINE, rows // (5 * subject.d + 5)) or 1)
    return [*coarse, fine] if fine > COARSE[-1] else coarse


def with_ridge(subject: Subject) -> Subject:
    return replace(subject, added_variance=_RIDGE * subject.scales.bulk_variance(subject.columns))


def without_loners(subject: Subject, mixture: Mixture) -> Mixture:
    """A component on one row would call that row normal, and keep a copy of it in the model."""
    rows = mixture.sizes / subject.row_weight
    return mixture.reorder(np.flatnonzero(rows >= min(1.5, rows.max())))


def light(weights: FloatArray, together: float, k: int) -> BoolArray:
    """Among k equal clusters, the lightest are no more anomalous than the rest."""
    return lightest(weights, together) & (weights < (0.75 if k in COARSE else 0.1) / k)


def stray_level(subject: Subject, fine: Density) -> float:
    """The fine mixture's score below which a row is a stray."""
    scores, weights = fine.unit_free_score(subject.sample.rows), subject.sample.weights
    return float(np.quantile(scores, _STRAY_SHARE, weights=weights, method="inverted_cdf"))


@dataclass
class Standardised(Start):
    """k-means on standardised columns. It sets far groups apart, where likelier starts do not."""

    k: int

    def sketch(self, rule: Rule, pad: Sketchpad) -> Mixture:
        return pad.mixture(rule, pad.kmeans("standard", self.k, max_steps=30))
