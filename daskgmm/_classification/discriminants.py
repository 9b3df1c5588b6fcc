"""Cheap mixtures that need no EM: each class is cut into k-means cells, with one component a cell.

A cell's covariance S is shrunk towards the covariance P within all classes, as in Friedman's
regularised discriminant analysis: (1 - s) S + s (P + ridge I). With s = 1 and one cell a class,
that is linear discriminant analysis. The other components have Student's t tails, so that a row
which is far from every cell is given to no class with confidence.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dtrtri

from daskgmm._classification.bayes_rule import NEGLIGIBLE_LOG_PROBA
from daskgmm._classification.coordinates import Coordinates, View
from daskgmm._starts.kmeans import CELL_STEPS, kmeans, nearest
from daskgmm._types import FloatArray, IntArray

_DEGREES_OF_FREEDOM = 8
_ROWS_A_CELL = 8
_IMAGINARY_ROWS = 3  # with the shared covariance, in each cell
_RIDGE_FOR_FEW_ROWS = 0.1  # times the coordinates for each row, added to a linear model's ridge
MOST_COMPONENTS = 512  # of all classes together, unless each has only one
_MOST_VALUES = 2**21  # in one model's covariances
_CACHED_VALUES = 2**16  # that scoring holds at once


@dataclass(frozen=True)
class Partition:
    """How the classes are cut into cells."""

    view: View
    n_cells: int  # for each class, at most
    linear: bool = False  # whether all classes share one covariance


@dataclass(frozen=True)
class Recipe:
    partition: Partition
    shrinkage: float
    ridge: float


# They are ordered by their cost. More recipes gained nothing on real tables.
RECIPES = (
    Recipe(Partition("standard", 1, linear=True), shrinkage=1.0, ridge=0.003),
    Recipe(Partition("ramps", 1, linear=True), shrinkage=1.0, ridge=0.5),
    Recipe(Partition("ramps", 1, linear=True), shrinkage=1.0, ridge=0.003),
    Recipe(Partition("standard", 1), shrinkage=0.1, ridge=0.05),
    Recipe(Partition("ranks", 1), shrinkage=0.4, ridge=0.3),
    Recipe(Partition("ranks", 4), shrinkage=0.1, ridge=0.05),
    Recipe(Partition("standard", 16), shrinkage=0.1, ridge=0.05),
)


def affordable_recipes(coordinates: Coordinates, n_classes: int) -> list[Recipe]:
    """Those that are small enough to be fitted and scored quickly."""

    def n_values(partition: Partition) -> int:
        n_matrices = 1 if partition.linear else n_classes * min(partition.n_cells, 2)
        return n_matrices * coordinates.width(partition.view) ** 2

    most_cells = max(MOST_COMPONENTS // n_classes, 1)
    return [
        recipe
        for recipe in RECIPES
        if 0 < n_values(recipe.partition) <= _MOST_VALUES and recipe.partition.n_cells <= most_cells
    ]


@dataclass(frozen=True)
class CellSums:
    """Weighted sums over the rows of one class. Coordinates are near 0, so they need no centre."""

    weight: FloatArray  # (k,)
    first: FloatArray  # (k, d)
    second: FloatArray  # (k, d, d)

    @classmethod
    def of(cls, points: FloatArray, weights: FloatArray, centres: FloatArray) -> CellSums:
        """Of (d, n) points, each in the cell with the nearest centre."""
        k, d = centres.shape
        sums = cls(np.zeros(k), np.zeros((k, d)), np.zeros((k, d, d)))
        cells = nearest(points.T, centres) if k > 1 else None
        for cell in range(k):
            own = slice(None) if cells is None else np.flatnonzero(cells == cell)
            roots = np.sqrt(weights[own])
            scaled = points[:, own] * roots
            sums.weight[cell], sums.first[cell] = roots @ roots, scaled @ roots
            sums.second[cell] = scaled @ scaled.T
        return sums

    def __add__(self, other: CellSums) -> CellSums:
        return CellSums(*map(np.add, vars(self).values(), vars(other).values()))

    def __mul__(self, factor: float) -> CellSums:
        return CellSums(*(sums * factor for sums in vars(self).values()))


def cell_centres(
    points: FloatArray, weights: FloatArray, n_rows: float, most: int, n_classes: int
) -> FloatArray:
    """(k, d): as many as a class's effective rows support, for its (d, n) points."""
    d, n = points.shape
    k = int(min(most, n_rows / _ROWS_A_CELL + 1e-9, n, _MOST_VALUES // (n_classes * d**2)))
    if k <= 1:
        return np.zeros((1, d))
    rows = np.ascontiguousarray(points.T)
    cells = kmeans(rows, weights, k, np.random.default_rng(0), CELL_STEPS, spread=False)
    shares = (np.unique(cells)[:, None] == cells) * weights
    return shares @ rows / shares.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class Discriminant:
    """A fitted recipe. Its components are sorted by class."""

    view: View
    linear: bool
    starts: IntArray  # (classes,): each class's first component
    constants: FloatArray  # (k,): the part of a component's log density that is the same for all x
    # A linear model's scores are `matrix @ x + constants`. In any other, each component has d rows
    # of it, which whiten x, and `shifts` is the whitened mean.
    matrix: FloatArray
    shifts: FloatArray

    def log_joint(self, points: FloatArray) -> FloatArray:
        """(classes, n) for (d, n) points, up to a term that all classes share."""
        if self.linear:
            return self.matrix @ points + self.constants[:, None]
        (d, n), k = points.shape, len(self.constants)
        scores, step = np.empty((k, n)), max(_CACHED_VALUES // max(d * n, 1), 1)
        for start in range(0, k, step):
            own = slice(start * d, (start + step) * d)
            white = self.matrix[own] @ points
            white -= self.shifts[own, None]
            by_component = white.reshape(len(white) // d, d, n)
            np.einsum("kdn,kdn->kn", by_component, by_component, out=scores[start : start + step])
        scores += _DEGREES_OF_FREEDOM
        np.log(scores, out=scores)
        scores *= -(_DEGREES_OF_FREEDOM + d) / 2
        scores += self.constants[:, None]
        return scores if k == len(self.starts) else self._summed_by_class(scores)

    def _summed_by_class(self, scores: FloatArray) -> FloatArray:
        scores -= scores.max(axis=0)
        np.exp(scores.clip(min=NEGLIGIBLE_LOG_PROBA, out=scores), out=scores)
        return np.log([own.sum(axis=0) for own in np.split(scores, self.starts[1:])])


def fit_discriminant(
    recipe: Recipe, sums: Sequence[CellSums], rows_per_weight: FloatArray
) -> Discriminant:
    """From each class's sums, and what turns its weights into effective rows."""
    filled = [own.weight > 0 for own in sums]
    classes = np.repeat(np.arange(len(sums)), [own.sum() for own in filled])
    starts = np.searchsorted(classes, np.arange(len(sums)))
    weight, first = (
        np.concatenate([getattr(own, name)[kept] for own, kept in zip(sums, filled, strict=True)])
        for name in ("weight", "first")
    )
    means, rows = first / weight[:, None], weight * rows_per_weight[classes]
    log_shares, d = np.log(weight / weight.sum()), first.shape[1]
    class_first = np.add.reduceat(first, starts)
    between = class_first.T @ (class_first / np.add.reduceat(weight, starts)[:, None])
    within = (sum(own.second.sum(axis=0) for own in sums) - between) / weight.sum()
    view = recipe.partition.view
    if recipe.partition.linear:
        ridge = recipe.ridge + _RIDGE_FOR_FEW_ROWS * d / rows.sum()
        slopes = np.linalg.solve(within + ridge * np.eye(d), means.T).T
        constants = log_shares - (slopes * means).sum(axis=1) / 2
        return Discriminant(view, True, starts, constants, slopes.copy(), np.empty(0))
    shared = within + recipe.ridge * np.eye(d)
    own_shares = (1 - recipe.shrinkage) * rows / (rows + _IMAGINARY_ROWS)
    seconds = (s for own, kept in zip(sums, filled, strict=True) for s in own.second[kept])
    factors = np.empty((len(weight), d, d))
    for j, (second, share) in enumerate(zip(seconds, own_shares, strict=True)):
        own = second / weight[j] - np.outer(means[j], means[j])
        factors[j] = dtrtri(np.linalg.cholesky(shared + share * (own - shared)), lower=True)[0]
    constants = log_shares + np.log(factors.diagonal(axis1=1, axis2=2)).sum(axis=1)
    shifts = (factors @ means[:, :, None]).ravel()
    return Discriminant(view, False, starts, constants, factors.reshape(-1, d), shifts)
