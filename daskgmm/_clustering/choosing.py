"""Chooses the mixture, its tree and the number of clusters, all on one batch of rows.

1. A path of mixtures runs from many components down to the *plain* one, which has the best BIC.
2. If its components run into each other, and the rows show no deep valley, they are one cloud.
3. If all its components lie clearly apart, they are the clusters.
4. Otherwise each mixture on the path gets a tree, and the number of clusters that lasts longest in
   those trees wins. A valley that one mixture has by chance is missing from the others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from daskgmm._clustering.hierarchy import SIZE_POWER, lifetimes, link, top_strength
from daskgmm._clustering.paths import SHRINKAGE, Fit, Paths, lowest_bic
from daskgmm._clustering.valleys import CLOUD_SEPARATION, Valleys, is_complete, separations
from daskgmm._em.m_step import MStep
from daskgmm._em.spec import Candidate, FitSpec
from daskgmm._model.mixture import Mixture
from daskgmm._model.registry import ModelType
from daskgmm._starts.classic import Given
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FloatArray

# --- The sizes of the batch and of the mixtures ---

# The batch has this many rows. It has more where the smallest cluster would otherwise get too few.
_BATCH_ROWS = 2**14
_ROWS_IN_THE_SMALLEST = 20
# With `min_cluster_size="auto"`, a cluster needs this many of the batch's rows.
_FEWEST_ROWS = 8
# A path begins with the root of the number of rows as its components, but with at most this many.
_MOST_COMPONENTS = 100
# Full covariances in more than three columns cost more, and each covers more of a shape.
_MOST_WIDE_COMPONENTS = 48
_FEW_COLUMNS = 3
# If the clusters are more than this share of the first components, some may have been missed.
_CROWDED = 0.6
# The path then begins again with twice as many, up to this limit.
MOST_CLUSTERS = 400
# Rows show the shape of a valley only in this many columns or fewer, and only if there are
# this many for each parameter of one component.
_SHAPE_COLUMNS = 12
_ROWS_A_PARAMETER = 20
# Paths from other cells vote too, as long as one step of EM on each takes this many
# multiplications in all. Few rows make that both cheap and worthwhile.
_CHEAP_WORK = 1e7
_MOST_PATHS = 2

# --- Choosing the number of clusters ---

# Valleys up to this strength are chance, in a mixture with more components than it needs.
_CHANCE = 2.5
# For a number of clusters that the user gave, valleys count from this strength on.
_SLIGHTEST = 0.5
# The plain mixture shows more than one cloud only if it has a valley of this strength.
_REAL = 2.5
# A component with this many rows may lie a standard deviation further from others by chance. Where
# rows show shapes, BIC admits more components that only tile a cloud, and chance goes further.
_CHANCE_ROWS = 12.0
_CHANCE_ROWS_IN_SHAPES = 60.0
# A valley among the rows also shows more than one cloud, if its strength is as great as that of a
# valley with this logarithmic depth around all rows.
_DEEP = 0.7
# Components that are this many standard deviations apart are not pieces of one shape.
_CLEARLY_APART = 4.0
# Nearer ones are the clusters too, if they are at most this many times as many as valleys show.
_HIDDEN_CLUSTERS = 1.5
# Among more clusters the weakest is weaker, so a larger count is given more credit, up to this one.
_MANY_CLUSTERS = 15
# The most cuts that are listed.
_LISTED_CUTS = 10

# --- Choosing the mixture for a number of clusters ---

# One Gaussian for each cluster is used if that mixture's log-likelihood per row, less BIC's
# penalty, is this near the best of any size.
_NEARLY_AS_GOOD = 0.02
# That mixture is not tried where BIC asks for more than this many times as many components.
_FAR_MORE = 3
# It is also used if the number of clusters has a shorter lifetime than this in the trees.
_FLEETING = 0.15
# Of the trees in which a cut lasts at least this share of its longest lifetime, the finest is used.
_NEARLY_AS_CLEAR = 0.7
# The chosen mixture gets this many scans of all rows, and has converged if the last gains less.
_REFINING_PASSES = 2
_REFINED = 1e-2


@dataclass(frozen=True)
class Tree:
    mixture: Mixture
    linkage: FloatArray


class Clustering(NamedTuple):
    n_clusters: int
    trees: Sequence[Tree]  # the one to cut, and then any finer one that can give more clusters
    cuts: pd.DataFrame


def find_clustering(
    summary: DataSummary, seed: int, n_clusters: int | None, min_share: float | None, noise: bool
) -> Clustering:
    """None lets the rows decide the number of clusters, or the least share of the rows in one."""
    size = max(_BATCH_ROWS, _ROWS_IN_THE_SMALLEST * (n_clusters or 0))
    if min_share is not None:
        size = max(size, int(min(_ROWS_IN_THE_SMALLEST / min_share, summary.n_rows)))
    paths = Paths(summary, seed, size, noise)
    min_rows = _FEWEST_ROWS if min_share is None else min_share * paths.n_rows
    candidates = _Candidates(paths, min_rows, 2 * (n_clusters or 1))
    while n_clusters is None and candidates.is_crowded:
        candidates = _Candidates(paths, min_rows, min(2 * candidates.most, MOST_CLUSTERS))
    if n_clusters is None:
        n_clusters = int(candidates.cuts["n_clusters"].iloc[0])
        tree = candidates.tree_for_best_cut(n_clusters)
    else:
        tree = candidates.tree_for(n_clusters)
    finer = [candidates.finest] if candidates.most > tree.mixture.k else []
    return Clustering(n_clusters, [tree, *finer], candidates.cuts)


def refinement(summary: DataSummary, tree: Tree, seed: int) -> FitSpec:
    """A few plain steps of EM on all rows. They sharpen the components and leave the tree valid."""
    candidate = Candidate(MStep(tree.mixture.model), Given(tree.mixture))
    return FitSpec(summary, [candidate], seed, _REFINED, _REFINING_PASSES, accelerate=False)


class _Candidates:
    """The mixtures of one path, which begins with at least `least` components, and their trees."""

    def __init__(self, paths: Paths, min_rows: float, least: int) -> None:
        self.paths, self.min_rows = paths, min_rows
        # Strengths mean the same in a batch that was enlarged to show small clusters.
        self._counted_rows = min(paths.n_rows, _BATCH_ROWS)
        encoding, batch = paths.summary.encoding, paths.batch
        self.complete = batch.rows[is_complete(encoding, batch.rows)]
        n_parameters = ModelType("full").for_columns(encoding).n_parameters(1)
        enough = paths.n_rows * len(self.complete) / len(batch) >= _ROWS_A_PARAMETER * n_parameters
        self.shows_shapes = (
            enough and 0 < encoding.n_numeric <= len(encoding.names) <= _SHAPE_COLUMNS
        )
        is_wide = self.shows_shapes and encoding.n_numeric > _FEW_COLUMNS
        most = _MOST_WIDE_COMPONENTS if is_wide else _MOST_COMPONENTS
        k = min(
            max(min(int(paths.n_rows**0.5), most), least), paths.summary.count_distinct(len(batch))
        )
        self.most = k
        if self.shows_shapes:
            n_paths = int(np.clip(_CHEAP_WORK // (len(batch) * k * n_parameters), 1, _MOST_PATHS))
            self.fits = [paths.from_cells("full", k, attempt) for attempt in range(n_paths)]
            self.plain = lowest_bic([lowest_bic(path) for path in self.fits])
        else:
            self.fits = [paths.from_cells("diag", k)]
            self.plain = lowest_bic([*self.fits[0], *paths.with_correlations(self.fits[0])])

    @property
    def is_crowded(self) -> bool:
        k, batch = self.most, self.paths.batch
        has_room = k < MOST_CLUSTERS and 2 * k * _FEWEST_ROWS <= min(self.paths.n_rows, len(batch))
        return has_room and self.cuts["n_clusters"].iloc[0] > _CROWDED * k

    @cached_property
    def cuts(self) -> pd.DataFrame:
        """The numbers of clusters that have any support, with the best first."""
        strengths = self._votes.copy()
        best = max(strengths.max(), math.log(2))
        evidence = self._evidence
        # Near the limit between one cloud and several, both answers are listed as nearly as strong.
        if evidence < 1 or not strengths.any():
            first, strengths = 1, strengths * min(evidence, 1)
        else:
            first = self.plain.k if self._is_gaussian else int(strengths.argmax())
            strengths[1] = best / evidence**2
        strengths[first] = best
        order = np.lexsort([np.arange(len(strengths)) != first, -strengths])[:_LISTED_CUTS]
        order = order[strengths[order] > best / 100]
        return pd.DataFrame({"n_clusters": order, "strength": strengths[order]})

    def tree_for_best_cut(self, k: int) -> Tree:
        if k == 1 or self._is_gaussian:
            return self._tree_between_means(self.paths.converged(self.plain))
        return self._clearest_tree(k)

    def tree_for(self, k: int) -> Tree:
        """That of just k Gaussians if they describe the rows well, or if valleys do not part k."""
        lasting = self._lifetimes(_SLIGHTEST)[:, k].mean()
        is_parted = self.shows_shapes and lasting >= _FLEETING
        if is_parted and self.plain.k > _FAR_MORE * k:
            return self._clearest_tree(k)
        types = ["full"] if self.shows_shapes else self.paths.covariance_types
        gaussians = self.paths.of_size(k, types)
        deficit = (gaussians.bic - self.plain.bic) / (2 * self.paths.n_rows)
        minds_size = self.shows_shapes or self.min_rows > _FEWEST_ROWS
        is_too_small = minds_size and lasting > 0 and self._has_small(gaussians)
        if is_too_small or (is_parted and deficit > _NEARLY_AS_GOOD):
            return self._clearest_tree(k)
        return self._tree_between_means(gaussians)

    @cached_property
    def finest(self) -> Tree:
        return self._trees[0] if self.shows_shapes else self._tree_between_means(self.fits[0][0])

    @property
    def _evidence(self) -> float:
        """For more than one cloud. It suffices from 1 on."""
        evidence = top_strength(self._plain_tree.linkage) / _REAL
        if not self.shows_shapes or self.plain.k == 1:
            return evidence
        strength = np.mean([top_strength(tree.linkage) for tree in self._trees])
        return max(evidence, float(strength) / (_DEEP * self._counted_rows**SIZE_POWER))

    @cached_property
    def _is_gaussian(self) -> bool:
        """Whether the plain mixture's components are the clusters."""
        mixture = self.plain.mixture
        if self._has_small(self.plain):
            return False
        nearest = separations(mixture)[np.triu_indices(mixture.k, 1)].min(initial=np.inf)
        is_about_as_many = mixture.k <= _HIDDEN_CLUSTERS * self._votes.argmax()
        return bool(nearest > (CLOUD_SEPARATION if is_about_as_many else _CLEARLY_APART))

    @cached_property
    def _votes(self) -> FloatArray:
        """For each number of clusters from 0 on, how well the trees support it."""
        lasting = self._lifetimes(_CHANCE).mean(axis=0)
        return np.asarray(lasting * np.log1p(np.arange(len(lasting)).clip(max=_MANY_CLUSTERS)))

    @cached_property
    def _trees(self) -> list[Tree]:
        """Those that vote on the number of clusters, from the most components to the fewest."""
        if not self.shows_shapes:
            return [self._plain_tree]
        fits = sorted((fit for path in self.fits for fit in _spaced(path)), key=lambda fit: -fit.k)
        return [self._tree(fit, Valleys.along_rows(fit.mixture, self.complete)) for fit in fits]

    @cached_property
    def _plain_tree(self) -> Tree:
        return self._tree_between_means(self.plain)

    def _clearest_tree(self, k: int) -> Tree:
        """A tree in which k clusters last long. More components follow the borders better."""
        lasting = self._lifetimes(_SLIGHTEST)[:, k]
        return self._trees[(lasting >= _NEARLY_AS_CLEAR * lasting.max()).argmax()]

    def _has_small(self, fit: Fit) -> bool:
        return bool(fit.mixture.shares.min() * fit.n_rows < self.min_rows)

    def _lifetimes(self, floor: float) -> FloatArray:
        return np.array([lifetimes(tree.linkage, floor, self.most) for tree in self._trees])

    def _tree_between_means(self, fit: Fit) -> Tree:
        rows = _CHANCE_ROWS_IN_SHAPES if self.shows_shapes else _CHANCE_ROWS
        valleys = Valleys.between_means(fit.mixture, self.paths.batch, rows / fit.n_rows)
        return self._tree(fit, valleys)

    def _tree(self, fit: Fit, valleys: Valleys) -> Tree:
        n_rows = self._counted_rows
        return Tree(fit.mixture, link(valleys, n_rows, self.min_rows * n_rows / self.paths.n_rows))


def _spaced(path: Sequence[Fit]) -> list[Fit]:
    """The mixtures of a path down to its best, without those that are nearly the same size."""
    best, kept = lowest_bic(path), [path[0]]
    for fit in path:
        if fit.k < kept[-1].k and (
            fit is best or best.k < fit.k <= math.ceil(SHRINKAGE * kept[-1].k)
        ):
            kept.append(fit)
    return kept
