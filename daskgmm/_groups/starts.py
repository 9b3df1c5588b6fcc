"""Starts from each group's own rows, by bisecting k-means.

Each round splits the widest cluster of every group along its longest axis. That needs only the
clusters' statistics, so all groups do it together, and nothing is left to chance.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from daskgmm._groups.e_step import EStep
from daskgmm._groups.mixtures import GroupStatistics, Mixtures, Room, as_matrices, diagonals
from daskgmm._groups.rows import GroupedRows
from daskgmm._types import FloatArray, IntArray

_KMEANS_STEPS = 2
_POWER_ITERATIONS = 6
# k-means is EM with equal variances that are this share of the real ones, so that each row goes to
# its nearest centre alone.
_SHARPNESS = 1e-6
# The halves of a normal distribution have their means this many standard deviations from its own.
_HALF_MEAN = 0.8


def own_starts(
    rows: GroupedRows, e_step: EStep, sizes: Collection[int], dense: bool
) -> dict[int, list[tuple[GroupStatistics, Mixtures]]]:
    """For each number of components, some partitions of each group's rows.

    A partition is its statistics, and the mixtures that stand in where those describe none.
    """
    columns, levels = rows.columns, e_step.levels
    variances = np.where(columns.variances > 0, columns.variances, 1.0)[:, None]
    shares = np.empty(0) if levels is None else levels.shares
    single = Mixtures.of(
        np.ones((rows.n_groups, 1)),
        columns.means[:, None],
        as_matrices(variances) if dense else variances,
        np.tile(shares, (rows.n_groups, 1, 1)),
    )
    whole = e_step.statistics(rows, single)
    # Standardised columns suit any units, but hide clusters that only one wide column shows.
    units = [variances] if single.d else []
    if single.d > 1:
        units.append(np.broadcast_to(variances.mean(axis=2, keepdims=True), variances.shape))
    found: dict[int, list[tuple[GroupStatistics, Mixtures]]] = {k: [] for k in sizes if k > 1}
    for unit in units:
        statistics = whole
        for k in range(2, max(sizes) + 1):
            statistics = _kmeans(rows, e_step, single, unit, _split(statistics.centred(), unit))
            if k in sizes:
                found[k].append((statistics, _copies(single, k)))
    for k in found if levels is not None else ():
        scattered = _with_unlike_levels(_copies(single, k), e_step)
        found[k].append((e_step.statistics(rows, scattered), scattered))
    return found | {1: [(whole, single)]}


def matching_order(means: FloatArray, reference: Mixtures) -> IntArray:
    """(G, k): for each of the reference's components, the nearest of the (G, k, d) means.

    The closest pair of each group is matched first, and so on.
    """
    groups, k = np.arange(len(reference)), reference.k
    distances = np.stack(
        [((means[:, [j]] - reference.means) ** 2 / reference.variances).sum(2) for j in range(k)], 2
    )
    order = np.empty((len(groups), k), np.int64)
    for _ in range(k):
        place, own = np.divmod(distances.reshape(-1, k * k).argmin(axis=1), k)
        order[groups, place] = own
        distances[groups, place] = distances[groups, :, own] = np.inf
    return order


def _copies(single: Mixtures, k: int) -> Mixtures:
    return replace(single[:, np.zeros(k, np.int64)], weights=np.full((len(single), k), 1 / k))


def _with_unlike_levels(copies: Mixtures, e_step: EStep) -> Mixtures:
    """Components that differ only in their levels, for clusters that no numeric column shows."""
    assert e_step.levels is not None
    proba = copies.proba[0] * np.exp(
        np.random.default_rng(0).standard_normal(copies.proba.shape[1:])
    )
    return replace(copies, proba=np.tile(e_step.levels.normalized(proba), (len(copies), 1, 1)))


def _split(centred: GroupStatistics, unit: FloatArray) -> FloatArray:
    """(G, k + 1, d): the centres, with two in the place of the widest cluster's."""
    groups, scales = np.arange(len(centred)), np.sqrt(unit[:, 0])
    spreads = diagonals(centred.second) / unit
    widest = np.einsum("gkd->gk", spreads).argmax(axis=1)
    spreads, tiny = spreads[groups, widest], np.finfo(float).tiny
    axes = np.eye(spreads.shape[1])[spreads.argmax(axis=1)]
    lengths = spreads.max(axis=1).clip(min=0)
    if centred.second.ndim == 4:
        scatter = centred.second[groups, widest] / (scales[:, :, None] * scales[:, None, :])
        for _ in range(_POWER_ITERATIONS):
            axes = np.einsum("gab,gb->ga", scatter, axes)
            lengths = np.sqrt(np.einsum("ga,ga->g", axes, axes))
            axes /= lengths[:, None] + tiny
    steps = _HALF_MEAN * np.sqrt(lengths / centred.weight[groups, widest])[:, None] * axes * scales
    centres = np.concatenate([centred.centre, (centred.centre[groups, widest] + steps)[:, None]], 1)
    centres[groups, widest] -= steps
    return centres


def _kmeans(
    rows: GroupedRows, e_step: EStep, single: Mixtures, unit: FloatArray, centres: FloatArray
) -> GroupStatistics:
    """Only the last step needs the clusters' correlations."""
    copies, k = _copies(single, centres.shape[1]), centres.shape[1]
    sharp = Mixtures.of(copies.weights, centres, _SHARPNESS * unit.repeat(k, axis=1), copies.proba)
    for _ in range(_KMEANS_STEPS):
        sharp = replace(sharp, means=e_step.statistics(rows, sharp).centred().centre)
    return e_step.statistics(rows, sharp.padded(Room(k, single.dense)))
