"""Matches the clusters of a new model to those of an earlier one, without any real rows.

Each model draws rows from each of its clusters, and both models label all of them. Two clusters
match to the extent that each one's rows fall in the other.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from daskgmm._clustering.segments import Segments, cluster_moments
from daskgmm._encoding.encoding import Encoding
from daskgmm._model.mixture import Mixture
from daskgmm._types import NOISE, FloatArray, IntArray, Rows

# So many rows are drawn from each cluster, unless all clusters together would exceed the budget.
_DRAWS = 2000
_FEWEST_DRAWS = 100
_MOST_VALUES = 2**22
# Two clusters whose overlap is below this are not the same.
_LEAST_OVERLAP = 0.2
# Neither are two that lie this many standard deviations apart, though each is the other's nearest.
_MOST_SHIFT = 6.0
# A matched cluster has moved if its overlap or its shift is beyond these limits.
_STEADY_OVERLAP = 0.8
_STEADY_SHIFT = 0.5


@dataclass(frozen=True)
class Side:
    """One of the two models."""

    mixture: Mixture
    segments: Segments
    encoding: Encoding
    occupied: IntArray  # the clusters that hold any rows

    @property
    def weights(self) -> FloatArray:
        return self.mixture.shares @ self.segments.membership

    @property
    def moments(self) -> tuple[FloatArray, FloatArray]:
        """Each cluster's means and variances in the numeric columns."""
        own = self.mixture
        return cluster_moments(self.segments.clusters, own.weights, own.means, own.variances)


def align(new: Side, old: Side) -> tuple[IntArray, pd.DataFrame]:
    """The number that each new cluster is to have, and a line for each cluster of either model."""
    if not _shared(new.encoding, old.encoding):
        raise ValueError(
            "The two models have no feature in common, so their clusters cannot be compared. Fit "
            "both on columns with the same names and types."
        )
    overlaps, shifts = np.sqrt(_flows(new, old) * _flows(old, new).T), _shifts(new, old)
    is_candidate = (overlaps >= _LEAST_OVERLAP) & ~(shifts > _MOST_SHIFT)
    rows_kept = is_candidate * overlaps * np.sqrt(np.outer(new.weights, old.weights))
    pairs = zip(*linear_sum_assignment(rows_kept, maximize=True), strict=True)
    previous = {int(j): int(i) for j, i in pairs if is_candidate[j, i]}
    numbers = _numbers(previous, new, old.segments.k)

    lines = []
    for j in sorted(new.occupied.tolist(), key=numbers.__getitem__):
        line = {"cluster": numbers[j], "status": "appeared", "weight": new.weights[j]}
        if (i := previous.get(j)) is not None:
            moved = overlaps[j, i] < _STEADY_OVERLAP or shifts[j, i] > _STEADY_SHIFT
            line |= {"previous": i, "previous_weight": old.weights[i]}
            line |= {"status": "moved" if moved else "matched"}
            line |= {"overlap": overlaps[j, i], "shift": shifts[j, i]}
        lines.append(line)
    for i in sorted(set(old.occupied.tolist()) - set(previous.values())):
        lines.append({"previous": i, "status": "vanished", "previous_weight": old.weights[i]})
    columns = "cluster", "previous", "status", "weight", "previous_weight", "overlap", "shift"
    report = pd.DataFrame(lines, columns=columns)
    return numbers, report.astype({"cluster": "Int64", "previous": "Int64"})


def _numbers(previous: dict[int, int], new: Side, n_old: int) -> IntArray:
    """Each matched cluster keeps its number if there are that many, and the others get the rest.

    The largest of the others get the numbers that were never used, so that an old number takes on
    a new meaning only where the count leaves no choice.
    """
    k = new.segments.k
    kept = {j: i for j, i in previous.items() if i < k}
    free = sorted(set(range(k)) - set(kept.values()), key=lambda number: (number < n_old, number))
    others = [j for j in np.argsort(-new.weights, kind="stable").tolist() if j not in kept]
    numbers = kept | dict(zip(others, free, strict=True))
    return np.array([numbers[j] for j in range(k)])


def _flows(source: Side, target: Side) -> FloatArray:
    """For each cluster of the source, the shares of its rows in each cluster of the target."""
    mixture, segments, rng = source.mixture, source.segments, np.random.default_rng(0)
    size = max(min(_MOST_VALUES // (mixture.model.d * segments.k), _DRAWS), _FEWEST_DRAWS)
    flows = np.zeros((segments.k, target.segments.k + 1))  # The last column is for noise.
    for j in source.occupied:
        (members,) = np.nonzero(segments.clusters == j)
        odds = mixture.weights[members] + np.finfo(float).tiny
        components = rng.choice(members, size, p=odds / odds.sum())
        features = source.encoding.decode(mixture.model.draw(mixture.parameters, components, rng))
        own, other = (
            side.segments.labels(_encoded(features, source.encoding, side.encoding))
            for side in (source, target)
        )
        np.add.at(flows, (own[own != NOISE], other[own != NOISE]), source.weights[j])
    flows /= np.maximum(flows.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    return flows[:, :-1]


def _encoded(features: FloatArray, source: Encoding, target: Encoding) -> Rows:
    """One model's decoded rows as another model's. A feature that the first lacks is missing."""
    values = np.full((len(features), len(target.names)), np.nan)
    for own, other in _shared(source, target).values():
        values[:, other] = features[:, own]
        if levels := source.categories.get(own):
            keys = target.categories[other].recognized_keys(levels.labels)
            values[:, other] = np.append(keys, np.nan)[features[:, own].astype(int)]
    return target.encode(Rows(values, None, bool(np.isnan(values).any())))


def _shared(first: Encoding, second: Encoding) -> dict[Hashable, tuple[int, int]]:
    """The positions in both of each feature that is numeric in both, or categorical in both."""
    places = {name: place for place, name in enumerate(second.names)}
    return {
        name: (place, places[name])
        for place, name in enumerate(first.names)
        if name in places and (place in first.categories) == (places[name] in second.categories)
    }


def _shifts(new: Side, old: Side) -> FloatArray:
    """For each new and old cluster, the largest change in a numeric feature's mean, in old sds."""
    (means, _), (old_means, old_variances) = new.moments, old.moments
    shifts = np.full((len(means), len(old_means)), np.nan)
    for own, other in _shared(new.encoding, old.encoding).values():
        same_scale = (own in new.encoding.log_scaled) == (other in old.encoding.log_scaled)
        if same_scale and own not in new.encoding.categories:
            a, b = new.encoding.number_column[own], old.encoding.number_column[other]
            sds = np.sqrt(old_variances[:, b]) + np.finfo(float).tiny ** 0.25
            shifts = np.fmax(shifts, abs(means[:, a, None] - old_means[:, b]) / sds)
    return shifts
