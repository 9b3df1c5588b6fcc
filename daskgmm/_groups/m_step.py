"""The M-step of G mixtures, which treats their components as G·k ordinary ones.

Only what ties components together is done within each group: a shared covariance, and the spread
that a component with few rows borrows from the others.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskgmm._components.categorical.counts import LevelCounts
from daskgmm._components.gaussian.covariance import FULL, CovarianceStructure
from daskgmm._components.gaussian.decomposition import Decomposition
from daskgmm._components.gaussian.mclust import Constrained
from daskgmm._components.gaussian.regularization import bounded, where_rows_vary, with_ridge
from daskgmm._components.prior import borrowed_share, rows_for_a_shape
from daskgmm._components.statistics import DegenerateError
from daskgmm._groups.factors import nearest_factors
from daskgmm._groups.mixtures import (
    GroupStatistics,
    Mixtures,
    Room,
    as_matrices,
    diagonals,
    factorize,
    flat,
    layout_of,
    per_component,
)
from daskgmm._groups.prior import GroupPrior
from daskgmm._model.model import Model
from daskgmm._types import BoolArray, FloatArray


@dataclass(frozen=True)
class GroupMStep:
    """For mixtures of one size and covariance type."""

    k: int
    model: Model  # with the prior that the model of all rows had, for weights that count as rows

    @property
    def structure(self) -> CovarianceStructure:
        return getattr(self.model.components[0], "structure", FULL)

    @property
    def room(self) -> Room:
        return Room(self.k, self.structure.dense, getattr(self.model.components[0], "n_factors", 0))

    @property
    def n_parameters(self) -> int:
        return self.model.n_parameters(self.k)

    def update(
        self, statistics: GroupStatistics, previous: Mixtures, prior: GroupPrior | None = None
    ) -> tuple[Mixtures, BoolArray]:
        """The next mixtures, and the groups that have none and so keep their previous ones."""
        centred = statistics.centred()
        evidence = centred.weight
        if prior is None:
            covariances = self._steadied(evidence, _estimate(centred.second, evidence))
        else:
            imaginary = prior.covariance_rows(evidence)
            (centred, doubt), evidence = prior.with_imaginary_rows(centred), evidence + imaginary
            # The template has had the ridge added, which must not be added to its share again.
            ridge = self.model.prior.ridge * np.ones(previous.d)
            ridge = as_matrices(ridge) if previous.dense else ridge
            scatter = centred.second - np.multiply.outer(imaginary, ridge)
            covariances = _estimate(scatter, evidence) + doubt
        sizes, counts = centred.weight, centred.counts
        proba = counts
        for coded in self.model.components[1:]:
            levels = LevelCounts(flat(sizes), flat(counts))
            proba = coded.maximize(levels, self.model.prior, None).reshape(counts.shape)
        weights = sizes / np.einsum("gk->g", sizes)[:, None]
        unbounded = Mixtures(
            weights, centred.centre, covariances, covariances, proba, previous.loadings
        )
        return self._where_possible(unbounded, evidence, previous)

    def _steadied(self, sizes: FloatArray, covariances: FloatArray) -> FloatArray:
        """Without a prior, a component with few rows would have a far too narrow covariance."""
        if self.model.prior.types is None or not covariances.size:
            return covariances
        variances = diagonals(covariances)
        typical = _group_mean(sizes, variances)
        rows = sizes.sum(axis=1, keepdims=True) if self.structure.shared else sizes
        added = borrowed_share(rows)[..., None] * typical
        if not self.structure.dense:
            return covariances + added
        # The imaginary rows have the component's own variances, and no correlations.
        pull = self.model.prior.imaginary_share(rows, rows_for_a_shape(variances.shape[2]))
        steadied = covariances * per_component(1 - pull, covariances)
        np.einsum("gkii->gki", steadied)[...] = variances + added
        return steadied

    def _where_possible(
        self, unbounded: Mixtures, evidence: FloatArray, previous: Mixtures
    ) -> tuple[Mixtures, BoolArray]:
        """One singular covariance fails a whole batch, so its group is found by halving."""
        try:
            return self._bounded(unbounded, evidence, previous), np.zeros(len(previous), bool)
        except DegenerateError:
            mixtures, failed = previous.padded(self.room), np.ones(len(previous), bool)
            middle = len(previous) // 2
            for half in (slice(middle), slice(middle, None)) if middle else ():
                parts = unbounded[half], evidence[half], previous[half]
                mixtures[half], failed[half] = self._where_possible(*parts)
            return mixtures, failed

    def _bounded(self, unbounded: Mixtures, evidence: FloatArray, previous: Mixtures) -> Mixtures:
        """With covariances that are above the lower bound and of the right type."""
        if not unbounded.d:
            return unbounded
        structure, prior, own = self.structure, self.model.prior, unbounded.covariances
        layout = structure if structure.isotropic else layout_of(own)
        if structure.shared:
            own = _group_mean(evidence, own).repeat(self.k, axis=1)
        elif structure.isotropic:
            own = own.mean(axis=2, keepdims=True)
        elif q := self.room.n_factors:  # the lower bound then raises only the uniquenesses
            loadings, own = nearest_factors(own, previous, q)
            unbounded = replace(unbounded, loadings=loadings)
        found = bounded(layout, prior, flat(unbounded.means), with_ridge(layout, prior, flat(own)))
        covariances, factors = (a.reshape(own.shape) for a in (found.covariances, found.factors))
        if structure.shared or isinstance(self.model.components[0], Constrained):
            covariances = self._constrained(covariances, evidence, previous)
            factors = factorize(covariances)
        if structure.isotropic:
            covariances, factors = (a.repeat(unbounded.d, axis=2) for a in (covariances, factors))
        means = found.means.reshape(unbounded.means.shape)
        return replace(unbounded, means=means, covariances=covariances, factors=factors)

    def _constrained(self, own: FloatArray, evidence: FloatArray, previous: Mixtures) -> FloatArray:
        """The constraint comes after the lower bound, so that it holds exactly."""
        if self.structure.shared:
            return _group_mean(evidence, own).repeat(self.k, axis=1)
        impose, prior = Decomposition(*self.model.name).impose, self.model.prior
        groups = zip(evidence, own, previous.covariances[:, :, : own.shape[2]], strict=True)
        return np.array(
            [
                where_rows_vary(self.structure, prior, partial(impose, rows / rows.sum()), *pair)
                for rows, *pair in groups
            ]
        )


def _estimate(scatter: FloatArray, sizes: FloatArray) -> FloatArray:
    return layout_of(scatter).estimate(flat(scatter), flat(sizes)).reshape(scatter.shape)


def _group_mean(sizes: FloatArray, values: FloatArray) -> FloatArray:
    """(G, 1, ...): the weighted mean over each group's components."""
    shares = sizes / np.einsum("gk->g", sizes)[:, None]
    return np.einsum("gk,gk...->g...", shares, values)[:, None]
