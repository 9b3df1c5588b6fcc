"""The peaks of a mixture's components, and the saddles between them, as log densities.

A saddle is the highest level at which one can go from one component to another. The valley between
them is as deep as their peaks are above it. Both measures here are independent of units.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.distance import cdist

from daskgmm._encoding.encoding import Encoding
from daskgmm._model.mixture import Mixture
from daskgmm._summaries.sample import Sample
from daskgmm._types import NOISE, BoolArray, FloatArray, Rows

# Components that merely divide one cloud among them have means less than this many standard
# deviations apart. That holds for skewed, heavy-tailed and uniform clouds, in any dimension.
CLOUD_SEPARATION = 3.0
# This stands for the logarithm of 0, and is far below any saddle that matters.
_LOWEST = -700.0
# Among more numeric columns, separations are measured only in the directions between the means.
_MOST_DIRECTIONS = 128


@dataclass(frozen=True)
class Valleys:
    sizes: FloatArray  # (k,): each component's share of all rows
    peaks: FloatArray  # (k,)
    saddles: FloatArray  # (k, k)

    @classmethod
    def along_rows(cls, mixture: Mixture, rows: Rows) -> Valleys:
        """Measured on complete rows, so that only rows can connect two components.

        A row of component i reaches component j at its own log density if it lies on their border,
        and lower by log(2rⱼ / (rᵢ + rⱼ)) elsewhere. The saddle is the mean of the highest reach
        from each side. A component's reach to itself is its peak.
        """
        found = mixture.density.evaluate(replace(rows, weights=None), proba=True)
        scores = found.unit_free_score
        # Where no row reaches a component at all, the nearer ones still come first.
        centres = mixture.means / np.sqrt(mixture.weights @ mixture.variances)
        reach = scores.min() + 2 * _LOWEST - np.log1p(cdist(centres, centres))
        for i in range(mixture.k):
            if len(members := np.flatnonzero(found.labels == i)):
                proba, peak = found.proba[members], scores[members].max()
                proba /= proba + proba[:, i, None]
                proba *= 2 * np.exp(scores[members, None] - peak)
                highest = proba.max(axis=0)
                reach[i, highest > 0] = peak + np.log(highest[highest > 0])
        return cls(mixture.shares, reach.diagonal(), (reach + reach.T) / 2)

    @classmethod
    def between_means(cls, mixture: Mixture, batch: Sample, chance_share: float) -> Valleys:
        """From the distances between components, which needs no rows on their borders.

        It suits many columns, where rows are too sparse to show a valley, and a mixture with no
        more components than the rows support. Small components lie further apart by chance, so a
        pair must be one more standard deviation apart if the smaller has the share `chance_share`.
        """
        found = mixture.density.evaluate(replace(batch.rows, weights=None), scores=True)
        kept, scores = found.labels != NOISE, found.unit_free_score
        labels, weights = found.labels[kept], batch.weights[kept]
        totals = np.bincount(labels, weights, mixture.k)
        peaks = np.full(mixture.k, scores.min())
        sums = np.bincount(labels, weights * scores[kept], mixture.k)
        np.divide(sums, totals, out=peaks, where=totals > 0)
        squares = separations(mixture) ** 2
        smaller = np.minimum.outer(mixture.shares, mixture.shares)
        limits = CLOUD_SEPARATION + chance_share / np.maximum(smaller, chance_share / 100)
        # The last term is tiny. It only puts the nearest first among components without a valley.
        depths = (squares - limits**2).clip(min=0) / 2 + 1e-4 * squares
        return cls(mixture.shares, peaks, np.minimum.outer(peaks, peaks) - depths)


def separations(mixture: Mixture) -> FloatArray:
    """(k, k): the Mahalanobis distances between means, under each pair's average covariance.

    A categorical column adds to their squares 8 times the Bhattacharyya distance between the
    components' levels, which is what a numeric column with the same overlap would add.
    """
    squares = np.zeros((mixture.k, mixture.k))
    if mixture.model.n_numeric:
        basis = _directions(mixture)
        means, covariances = mixture.means @ basis, mixture.numeric.projected_covariances(basis)
        for i in range(1, mixture.k):
            gaps = means[:i] - means[i]
            solved = np.linalg.solve((covariances[:i] + covariances[i]) / 2, gaps[:, :, None])
            squares[i, :i] = squares[:i, i] = (gaps * solved[:, :, 0]).sum(axis=1)
    encoding, roots = mixture.model.encoding, np.sqrt(mixture.level_proba)
    for feature in encoding.coded:
        own = roots[:, encoding.slots(feature)]
        squares -= 8 * np.log(np.clip(own @ own.T, np.exp(_LOWEST), 1))
    return np.sqrt(squares.clip(min=0))


def is_complete(encoding: Encoding, rows: Rows) -> BoolArray:
    """(n,): which rows lack no value. A 0 in a log-scaled column has no logarithm, but is known."""
    missing = np.isnan(rows.values)
    missing[:, [encoding.number_column[feature] for feature in encoding.log_scaled]] = False
    return np.asarray(~missing.any(axis=1))


def _directions(mixture: Mixture) -> FloatArray:
    """(d, m): a basis in which a typical component has a variance of about 1."""
    sds = np.sqrt(mixture.weights @ mixture.variances)
    if len(sds) <= _MOST_DIRECTIONS:
        return np.diag(1 / sds)
    centred = (mixture.means - mixture.weights @ mixture.means) / sds
    return np.linalg.svd(centred, full_matrices=False)[2][:_MOST_DIRECTIONS].T / sds[:, None]
