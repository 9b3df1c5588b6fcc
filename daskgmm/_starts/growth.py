"""Doubles a mixture: halves every component, and adds some where the rows are denser than it."""

from __future__ import annotations

import numpy as np

from daskgmm._em.accelerate import plain_steps
from daskgmm._em.e_step import Responsibilities, responsibility_matrix
from daskgmm._em.m_step import MStep
from daskgmm._families.family import DegenerateError
from daskgmm._families.mixture import Mixture
from daskgmm._starts.kmeans import nearest, one_hot
from daskgmm._summaries.sample import Sample
from daskgmm._types import BoolArray, FloatArray, IntArray

_POWER_STEPS = 2  # towards a component's longest axis; few leave some variety between rounds
_PROBES = 96  # small cells, whose rows are compared with what the mixture expects there
_NEW_COMPONENTS = 4  # at most, from the best of those cells
_SETTLING_STEPS = 2


def grown(
    m_step: MStep,
    batch: Sample,
    mixture: Mixture,
    units: FloatArray,
    radial: bool,
    rng: np.random.Generator,
) -> Mixture:
    """Cuts are across each longest axis or, if `radial`, between each core and its tails."""
    resp = Responsibilities.of(mixture.density, batch)
    values = mixture.density.impute(batch.rows)
    if radial:
        side = _in_tails(resp, mixture.k)
    else:
        points = mixture.family.coordinates(values)
        centred = (points[resp.rows] - mixture.centres[resp.components]) / units
        side = _beyond_mean(centred, resp, mixture.k, rng)
    groups = 2 * resp.components + side
    if mixture.k <= _PROBES // 4:  # more components are about as fine as the probes
        new = _unexpected_cells(m_step, batch, values, units, resp.scores, rng)[resp.rows]
        groups = np.where(new >= 0, 2 * mixture.k + new, groups)
    filled = np.bincount(groups) > 0
    if filled.sum() <= mixture.k:
        raise DegenerateError
    shape = int(filled.sum()), len(batch)
    matrix = responsibility_matrix((np.cumsum(filled) - 1)[groups], resp.rows, resp.weights, shape)
    return plain_steps(m_step, batch, m_step.update_from(values, matrix), _SETTLING_STEPS)


def _in_tails(resp: Responsibilities, k: int) -> BoolArray:
    """Where a component's own log density is below its mean."""
    own = resp.scores[resp.rows] + np.log(resp.shares)
    totals, sizes = (np.bincount(resp.components, w, k) for w in (resp.weights * own, resp.weights))
    return own * sizes[resp.components] < totals[resp.components]


def _beyond_mean(
    centred: FloatArray, resp: Responsibilities, k: int, rng: np.random.Generator
) -> BoolArray:
    by_component = one_hot(resp.components, k, resp.weights)
    axes = rng.standard_normal((k, centred.shape[1]))
    for _ in range(_POWER_STEPS):
        along = np.einsum("nd,nd->n", centred, axes[resp.components])
        by_component.data = (resp.weights * along)[by_component.indices]
        axes = by_component @ centred
        axes /= abs(axes).max(axis=1, keepdims=True) + np.finfo(float).tiny
    return np.einsum("nd,nd->n", centred, axes[resp.components]) > 0


def _unexpected_cells(
    m_step: MStep,
    batch: Sample,
    values: FloatArray,
    units: FloatArray,
    scores: FloatArray,
    rng: np.random.Generator,
) -> IntArray:
    """For each row, which of the cells that gain most by a component of their own it is in, or -1.

    This finds what no cut does: a dense clump in a cloud, or a few rows far from a large cluster.
    """
    family, weights = m_step.family, batch.weights
    n_cells = min(_PROBES, len(batch) // (4 * family.rows_needed(len(units))))
    if n_cells < 2:
        return np.full(len(batch), -1)
    worst = np.argpartition(scores, n_cells // 8)[: n_cells // 8]
    seeds = np.append(worst, rng.integers(len(batch), size=n_cells - len(worst)))
    points = family.coordinates(values)
    points = (points - points[seeds[-1]]) / units
    labels = nearest(points, points[seeds])
    statistics = family.statistics(values, one_hot(labels, n_cells, weights))
    cells = m_step.update(statistics)
    gains = family.expected_log_prob(cells.parameters, statistics)
    gains += cells.sizes * np.log(cells.weights) - np.bincount(labels, weights * scores, n_cells)
    best = np.argsort(-gains, kind="stable")[:_NEW_COMPONENTS]
    numbers = np.full(n_cells, -1)
    numbers[best[gains[best] > 0]] = np.arange((gains[best] > 0).sum())
    return numbers[labels]
