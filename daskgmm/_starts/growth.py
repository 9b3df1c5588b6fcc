"""Splits every cluster in two, and adds clusters where the mixture underestimates the density."""

from __future__ import annotations

import numpy as np

from daskgmm._components.statistics import DegenerateError
from daskgmm._em.e_step import SparseResponsibilities, responsibility_matrix
from daskgmm._em.m_step import MStep
from daskgmm._model.mixture import Mixture
from daskgmm._model.registry import shares_one_unit
from daskgmm._starts.cuts import ClusterRows, Cut
from daskgmm._starts.kmeans import nearest, one_hot
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.sample import Sample
from daskgmm._types import BoolArray, FloatArray, IntArray

_PROBES = 96  # small cells, whose rows are compared with what the mixture expects there
_NEW_CLUSTERS = 4  # at most, from the best of those cells


def grown(
    m_step: MStep,
    batch: Sample,
    mixture: Mixture,
    partitioner: Partitioner,
    cut: Cut,
    rng: np.random.Generator,
) -> Mixture:
    """Cuts see columns in the width of their modes, so one with several clusters is the longest."""
    model, k, density = m_step.model, mixture.k, mixture.density
    resp, values = SparseResponsibilities.of(density, batch), density.impute(batch.rows)
    points = partitioner.view("raw" if shares_one_unit(model) else "modes", values)
    if batch.rows.has_missing:
        values = _scattered(values, np.isnan(batch.values), mixture, resp, rng)
    groups = 2 * resp.clusters + (cut(ClusterRows(points, resp, k), rng) > 0)
    if k <= _PROBES // 4:  # more clusters are about as fine as the probes
        new = _unexpected_cells(m_step, batch, values, points, resp.scores, rng)[resp.rows]
        groups = np.where(new >= 0, 2 * k + new, groups)
    filled = np.bincount(groups) > 0
    if filled.sum() <= k:
        raise DegenerateError
    shape = int(filled.sum()), len(batch)
    matrix = responsibility_matrix((np.cumsum(filled) - 1)[groups], resp.rows, resp.weights, shape)
    larger = m_step.update_from(batch.values, matrix, values)
    return larger.with_noise(model, mixture.parameters.noise)


def _scattered(
    values: FloatArray,
    missing: BoolArray,
    mixture: Mixture,
    resp: SparseResponsibilities,
    rng: np.random.Generator,
) -> FloatArray:
    """Adds noise to the imputed values. Their means alone would flatten clusters in every round."""
    rows, columns = np.nonzero(missing[:, : mixture.model.n_numeric])
    labels = np.zeros(len(values), np.int64)
    labels[resp.rows] = resp.clusters
    variances = mixture.model.moments(mixture.parameters).conditional_variances[
        labels[rows], columns
    ]
    values[rows, columns] += np.sqrt(variances) * rng.standard_normal(len(rows))
    return values


def _unexpected_cells(
    m_step: MStep,
    batch: Sample,
    values: FloatArray,
    points: FloatArray,
    scores: FloatArray,
    rng: np.random.Generator,
) -> IntArray:
    """For each row, which of the cells that gain most by a cluster of their own it is in, or -1.

    This finds what no cut does, such as a dense clump inside a cloud.
    """
    model, weights = m_step.model, batch.weights
    n_cells = min(_PROBES, len(batch) // (4 * model.rows_needed))
    if n_cells < 2:
        return np.full(len(batch), -1)
    labels = nearest(points, points[rng.integers(len(batch), size=n_cells)])
    statistics = model.statistics(batch.values, one_hot(labels, n_cells, weights), values)
    cells = m_step.update(statistics)
    gains = model.expected_log_prob(cells.parameters, statistics)
    gains += cells.sizes * np.log(cells.weights) - np.bincount(labels, weights * scores, n_cells)
    best = np.argsort(-gains, kind="stable")[:_NEW_CLUSTERS]
    numbers = np.full(n_cells, -1)
    numbers[best[gains[best] > 0]] = np.arange((gains[best] > 0).sum())
    return numbers[labels]
