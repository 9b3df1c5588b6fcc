"""Views of a model's numeric columns in a plane, and the choice of one that parts the clusters."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from scipy.linalg import eigh
from scipy.spatial import KDTree

from daskgmm._clustering.segments import cluster_means
from daskgmm._encoding.encoding import POSITIVE
from daskgmm._estimators.base import Estimator
from daskgmm._estimators.segmenting import SegmentingEstimator
from daskgmm._summaries.sample import Sample
from daskgmm._types import NOISE, BoolArray, FloatArray, IntArray, Rows
from daskgmm.plot import _data as data

# A view is judged on this many rows, by whether each has its nearest neighbours in its own cluster.
_JUDGED_ROWS = 1000
_NEIGHBOURS = 5
# The eye does not part points that lie within about this share of an axis.
_BLUR = 0.015
# Pairs are formed from this many features, and from this many discriminant axes.
_BEST_FEATURES = 7
_BEST_AXES = 4
# Features are easier to read than mixed axes, so a pair of them may part this share of rows fewer.
_READABILITY = 0.03
# In a column with fewer distinct values, the points would hide each other.
_FEW_VALUES = 12
# This share of each column's variance is added within clusters, so that no flat direction wins.
_RIDGE = 0.01


@dataclass(frozen=True)
class View:
    """A linear map from a model's d numeric columns to the m axes of a picture."""

    origin: FloatArray  # (d,)
    basis: FloatArray  # (d, m)
    labels: Sequence[Hashable]
    logged: Sequence[bool] = (False, False)  # which axes show a logarithm in its column's unit

    @classmethod
    def of_features(cls, model: Estimator, chosen: Sequence[int]) -> View:
        encoding, labels = model._encoding, model._schema.labels()
        basis = np.equal.outer(encoding.numeric, chosen).astype(float)
        logged = [i in encoding.log_scaled for i in chosen]
        return cls(np.zeros(len(basis)), basis, [labels[i] for i in chosen], logged)

    @classmethod
    def principal(cls, values: FloatArray, weights: FloatArray) -> View:
        """The first two principal components, of standardised columns so that no unit wins."""
        if len(values) < 2:
            raise ValueError("One row has no principal components: choose a pair with `columns`.")
        shares = weights / weights.sum()
        origin = shares @ values
        centred = (values - origin) * np.sqrt(shares)[:, None]
        scale = np.where(np.ptp(values, axis=0) > 0, np.linalg.norm(centred, axis=0), np.inf)
        _, singular, directions = np.linalg.svd(centred / scale, full_matrices=False)
        basis = directions[:2].T
        basis = basis * np.sign(basis[abs(basis).argmax(axis=0), [0, 1]])  # SVD's signs are free
        explained = singular**2 / ((singular**2).sum() or 1)
        labels = [f"principal component {i + 1} ({explained[i]:.0%} of variance)" for i in (0, 1)]
        return cls(origin, basis / scale[:, None], labels)

    def points(self, values: FloatArray) -> FloatArray:
        return (values - self.origin) @ self.basis


def parting_view(
    model: SegmentingEstimator, values: FloatArray, labels: IntArray, drawn: BoolArray
) -> list[int] | View | None:
    """Two features, or else two discriminant axes, that show the clusters of these rows apart.

    `drawn` says which values would have a place on their feature's own axis. It returns None if
    the rows have only one cluster.
    """
    kept = np.flatnonzero(labels != NOISE)
    kept = kept[:: len(kept) // _JUDGED_ROWS + 1]
    values, drawn, labels = (
        values[kept],
        drawn[kept],
        np.unique(labels[kept], return_inverse=True)[1],
    )
    if not labels.any():
        return None
    origin, sds = (
        values.mean(axis=0),
        np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), np.inf),
    )
    scaled = (values - origin) / sds
    centres = cluster_means(labels, np.ones(len(labels)), scaled)
    residuals, offsets = scaled - centres[labels], centres - centres.mean(axis=0)
    within = residuals.T @ residuals / len(labels) + _RIDGE * np.eye(len(sds))
    axes = eigh(offsets.T @ offsets, within)[1][:, ::-1][:, : max(min(labels.max(), _BEST_AXES), 2)]
    if labels.max() == 1:  # Two clusters differ along one axis, so the other shows their spread.
        rest = scaled - np.outer(scaled @ axes[:, 0], within @ axes[:, 0])
        widest = np.linalg.svd(rest, full_matrices=False)[2][0]
        axes[:, 1] = widest - axes[:, 0] * (axes[:, 0] @ within @ widest)
    axes = axes * np.sign(axes[abs(axes).argmax(axis=0), np.arange(axes.shape[1])])
    mixed = {
        pair: _purity(scaled @ axes[:, pair], labels)
        for pair in combinations(range(axes.shape[1]), 2)
    }

    varied = [i for i, own in enumerate(values.T) if len(np.unique(own)) >= _FEW_VALUES]
    telling = sorted(varied, key=lambda i: within[i, i])[:_BEST_FEATURES]
    plain = {
        pair: _purity(scaled[:, pair], labels) * drawn[:, pair].all(axis=1).mean()
        for pair in combinations(sorted(telling), 2)
    }
    if plain and max(plain.values()) >= max(mixed.values()) - _READABILITY:
        return [model._encoding.numeric[i] for i in max(plain, key=plain.__getitem__)]
    basis = axes[:, max(mixed, key=mixed.__getitem__)]
    names = [model._schema.labels()[i] for i in model._encoding.numeric]
    return View(origin, basis / sds[:, None], [_describe(axis, names) for axis in basis.T])


def _purity(points: FloatArray, labels: IntArray) -> float:
    """The share of rows' nearest neighbours in the picture that are in their own cluster."""
    points = points / (np.ptp(points, axis=0) + np.finfo(float).tiny)
    points = points + np.random.default_rng(data.SEED).normal(0, _BLUR, points.shape)
    nearest = KDTree(points).query(points, min(_NEIGHBOURS + 1, len(points)))[1][:, 1:]
    return float((labels[nearest] == labels[:, None]).mean())


def _describe(axis: FloatArray, names: Sequence[Hashable]) -> str:
    """Names the one or two standardised columns that weigh most in a mixed axis."""
    order = np.argsort(-abs(axis), kind="stable")[:2]
    main = order[abs(axis[order]) >= abs(axis).max() / 3]
    return "mostly " + "\nand ".join(f"{'high' if axis[i] > 0 else 'low'} {names[i]}" for i in main)


def chosen_features(
    model: Estimator, function: str, columns: Any, counts: tuple[int, ...]
) -> list[int] | None:
    """The features to draw, or None if the model has more than two and the user chose none."""
    numeric = data.numeric_features(model, function, min(counts))
    if columns is not None:
        return data.find_features(model, columns, counts)
    return numeric if len(numeric) <= 2 else None


@dataclass(frozen=True)
class Projection:
    """The rows that have a place in a view."""

    view: View
    rows: Rows
    points: FloatArray
    imputed: BoolArray  # which rows owe their place to an estimate of a value

    @classmethod
    def of(
        cls, model: SegmentingEstimator, sample: Sample, chosen: list[int] | View | None
    ) -> Projection:
        """On two features, in a given view, or for None on the principal components.

        On mixed axes, the logarithm of a 0 is estimated just as a missing value is.
        """
        encoding, kept = model._encoding, np.ones(len(sample), bool)
        features = chosen if isinstance(chosen, list) else []
        for zeros in data.find_zeros(model, sample.values, features).values():
            kept &= ~zeros
        if not kept.any():
            raise ValueError("Each sampled row has a 0 on a log axis: choose other `columns`.")
        rows = sample.rows[kept]
        values = model._density().impute(rows)[:, : encoding.n_numeric]
        missing = np.isnan(rows.values[:, : encoding.n_numeric])
        if isinstance(chosen, list):
            view = View.of_features(model, chosen)
            missing = missing[:, [encoding.number_column[i] for i in chosen]]
        else:
            view = chosen or View.principal(values, rows.explicit_weights())
        return cls(view, rows, view.points(values), missing.sum(axis=1) > 0)


def share_above_zero(model: SegmentingEstimator, features: Sequence[int]) -> FloatArray:
    """For each component, the share in which no log-scaled column among these features is 0."""
    mixture, encoding = model._mixture(), model._encoding
    shares = np.ones(mixture.k)
    for i in set(features) & set(encoding.log_scaled):
        shares *= mixture.level_proba[:, encoding.slots(i).start + POSITIVE]
    return shares


def root(covariance: FloatArray) -> FloatArray:
    """R with R Rᵀ = Σ, found on the correlations so that neither unit drowns the other."""
    sds = np.sqrt(np.diag(covariance))
    sds = np.where(sds > 0, sds, 1)
    variances, directions = np.linalg.eigh(covariance / np.outer(sds, sds))
    return sds[:, None] * directions * np.sqrt(np.maximum(variances, 1e-12))
