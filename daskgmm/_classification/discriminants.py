"""Cheap mixtures that need no EM: each class is cut into k-means cells, with one component a cell.

A cell's covariance S is shrunk towards the covariance P within all classes, as in Friedman's
regularised discriminant analysis: (1 - s) S + s (P + ridge I). With s = 1 and one cell a class,
that is linear discriminant analysis. The other components have Student's t tails, so that a row
which is far from every cell is given to no class with confidence.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg.lapack import dtrtri

from daskgmm._classification.bayes_rule import NEGLIGIBLE_LOG_PROBA
from daskgmm._classification.coordinates import Coordinates, View, pieces
from daskgmm._classification.low_rank import LowRankCells
from daskgmm._classification.stacking import LOWEST_LOG_PROBA, evidence
from daskgmm._kernels.class_scores import student_mixtures
from daskgmm._kernels.layout import in_panels
from daskgmm._starts.kmeans import kmeans, nearest
from daskgmm._types import FloatArray, IntArray

_DEGREES_OF_FREEDOM = 8
_ROWS_A_CELL = 8
_IMAGINARY_ROWS = 3  # with the shared covariance, in each cell
_RIDGE_FOR_FEW_ROWS = 0.1  # times the coordinates for each row, added to a linear model's ridge
MOST_COMPONENTS = 512  # of all classes together, unless each has only one
_MOST_VALUES = 2**21  # in one model's covariances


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
    Recipe(Partition("relevant", 16), shrinkage=0.1, ridge=0.05),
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
    cells = kmeans(rows, weights, k, np.random.default_rng(0), spread=False)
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
    low_rank: LowRankCells | None = None  # With these, `matrix` whitens by the shared covariance.

    def to_fields(self) -> dict[str, Any]:
        """As the saved format has it."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Discriminant:
        low_rank = LowRankCells(**fields["low_rank"]) if "low_rank" in fields else None
        return cls(**{**fields, "low_rank": low_rank})

    def evidence(self, points: FloatArray, compiled: bool = False) -> FloatArray:
        """(classes, n) for (d, n) points: what a stack takes of this model."""
        if self.linear:
            return evidence(self.matrix @ points + self.constants[:, None], compiled)
        if compiled and self.low_rank is None:
            model = *self._means_and_panels, self.constants, self.starts, _DEGREES_OF_FREEDOM
            return evidence(student_mixtures(points, *model), compiled)
        found = np.empty((len(self.starts), points.shape[1]))
        for piece in pieces(points.shape[1], max(len(self.matrix), len(self.constants))):
            found[:, piece] = self._posterior(self._distances(points[:, piece]))
        return np.log(found, out=found).clip(min=LOWEST_LOG_PROBA, out=found)

    def _distances(self, points: FloatArray) -> FloatArray:
        """(k, n): f + ‖y‖² for each whitened point y, with f the degrees of freedom.

        They are scaled such that a component's density is their power -(f + d)/2.
        """
        (d, n), k = points.shape, len(self.constants)
        if self.low_rank is not None:
            squares = self.low_rank.squared_distances(self.matrix @ points)
        elif k > d:  # The components share the products of the coordinates, which are all near 0.
            (first, second), coefficients = self._polynomials
            padded = np.vstack([points, np.ones(n)])
            return coefficients @ (padded[first] * padded[second])
        else:
            white = self.matrix @ points
            white -= self.shifts[:, None]
            squares = np.einsum("kdn,kdn->kn", *[white.reshape(k, d, n)] * 2)
        return (squares + _DEGREES_OF_FREEDOM) * self._scales[:, None]

    def _posterior(self, distances: FloatArray) -> FloatArray:
        """By repeated squaring, which is several times faster than logarithms would be."""
        twice_the_power = _DEGREES_OF_FREEDOM + self.matrix.shape[1]
        ratios = np.divide(distances.min(axis=0), distances, out=distances)
        np.maximum(ratios, math.exp(2 * NEGLIGIBLE_LOG_PROBA / twice_the_power), out=ratios)
        odds = ratios
        for bit in f"{twice_the_power // 2:b}"[1:]:
            odds = np.multiply(odds, odds, out=None if odds is ratios else odds)
            if bit == "1":
                odds *= ratios
        if twice_the_power % 2:
            odds *= np.sqrt(ratios, out=ratios)
        if len(odds) > len(self.starts):
            odds = self._membership @ odds
        return np.divide(odds, odds.sum(axis=0), out=odds)

    @cached_property
    def _scales(self) -> FloatArray:
        return np.exp(-2 * self.constants / (_DEGREES_OF_FREEDOM + self.matrix.shape[1]))

    @cached_property
    def _membership(self) -> FloatArray:
        """(classes, k): 1 where a component belongs to a class."""
        return np.eye(len(self.starts)).repeat(np.diff([*self.starts, len(self.constants)]), 1)

    @cached_property
    def _polynomials(self) -> tuple[tuple[IntArray, ...], FloatArray]:
        """The pairs of (x, 1)'s entries, and the distances' (k, pairs) coefficients for them."""
        k, d = len(self.constants), self.matrix.shape[1]
        affine = np.column_stack([self.matrix, -self.shifts]).reshape(k, d, d + 1)
        forms, (first, second) = affine.mT @ affine, np.triu_indices(d + 1)
        forms[:, d, d] += _DEGREES_OF_FREEDOM
        coefficients = forms[:, first, second] * np.where(first == second, 1, 2)
        return (first, second), coefficients * self._scales[:, None]

    @cached_property
    def _means_and_panels(self) -> tuple[np.ndarray, FloatArray]:
        k, d = len(self.constants), self.matrix.shape[1]
        factors = self.matrix.reshape(k, d, d)
        return np.linalg.solve(factors, self.shifts.reshape(k, d, 1))[..., 0], in_panels(factors.mT)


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
    covariances = (s / w - np.outer(m, m) for s, w, m in zip(seconds, weight, means, strict=True))
    # Each row adds at most one direction to its cell. A triangular factor costs as much as d / 2.
    if rows.clip(max=d).sum().round() + d < len(weight) * d / 2:
        whitening = _whitening(shared)
        cells, log_dets = LowRankCells.of(whitening, means, covariances, own_shares)
        return Discriminant(
            view, False, starts, log_shares + log_dets, whitening, np.empty(0), cells
        )
    factors = np.empty((len(weight), d, d))
    for j, (own, share) in enumerate(zip(covariances, own_shares, strict=True)):
        factors[j] = _whitening(shared + share * (own - shared))
    constants = log_shares + np.log(factors.diagonal(axis1=1, axis2=2)).sum(axis=1)
    shifts = (factors @ means[:, :, None]).ravel()
    return Discriminant(view, False, starts, constants, factors.reshape(-1, d), shifts)


def _whitening(covariance: FloatArray) -> FloatArray:
    """The lower triangular W with WᵀW = Σ⁻¹. It is in C order, as it will be when it is loaded."""
    return np.ascontiguousarray(dtrtri(np.linalg.cholesky(covariance), lower=True)[0])
