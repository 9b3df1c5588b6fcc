"""A mixture's parameters, and the density that scores rows with them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskgmm._kernels.launch import Kernel
from daskgmm._model.covariance import Structure
from daskgmm._model.moments import Moments, Totals
from daskgmm._types import BoolArray, FloatArray, IntArray, Rows


@dataclass(frozen=True)
class Mixture:
    """The state of a fit. `covariance.py` gives the shapes."""

    structure: Structure
    sizes: FloatArray  # (k,): the weight of the rows in each component
    means: FloatArray  # (k, d)
    covariances: FloatArray
    factors: FloatArray

    @classmethod
    def of(
        cls, structure: Structure, sizes: FloatArray, means: FloatArray, covariances: FloatArray
    ) -> Mixture:
        return cls(structure, sizes, means, covariances, structure.factorize(covariances))

    @property
    def weights(self) -> FloatArray:
        return self.sizes / self.sizes.sum()

    @property
    def variances(self) -> FloatArray:
        return np.broadcast_to(self.structure.diagonal(self.covariances), self.means.shape)

    @property
    def density(self) -> Density:
        return Density(self.structure, log(self.weights), self.means, self.factors)

    def with_covariances(self, covariances: FloatArray) -> Mixture:
        return Mixture.of(self.structure, self.sizes, self.means, covariances)

    def reorder(self, order: np.ndarray) -> Mixture:
        own = slice(None) if self.structure.shared else order
        parts = self.sizes[order], self.means[order], self.covariances[own], self.factors[own]
        return Mixture(self.structure, *parts)

    def ascending(self) -> IntArray:
        """The order of the means, by first feature first."""
        return np.lexsort(self.means.T[::-1])

    def draw(self, labels: IntArray, rng: np.random.Generator) -> FloatArray:
        """A random row from the component that each label names."""
        rows = rng.standard_normal((len(labels), self.means.shape[1]))
        for j, mean in enumerate(self.means):
            own, covariance = labels == j, self.covariances[j % len(self.covariances)]
            rows[own] = mean + self.structure.colour(rows[own], covariance)
        return rows


@dataclass(frozen=True)
class Density:
    """Σⱼ exp(offsetⱼ) N(x | μⱼ, Σⱼ). For maximum likelihood the offsets are the log weights."""

    structure: Structure
    offsets: FloatArray  # (k,)
    means: FloatArray  # (k, d)
    factors: FloatArray

    @cached_property
    def constants(self) -> FloatArray:
        d = self.means.shape[1]
        return self.offsets + self.structure.log_det(self.factors, d) - d / 2 * math.log(math.tau)

    @cached_property
    def evaluate(self) -> Kernel:
        return Kernel(self.structure.form, self.constants, self.means, self.factors)

    def __reduce__(self) -> tuple[type[Density], tuple[object, ...]]:
        return Density, (self.structure, self.offsets, self.means, self.factors)  # not the kernel

    def only(self, components: BoolArray) -> Density:
        factors = self.factors if self.structure.shared else self.factors[components]
        return Density(self.structure, self.offsets[components], self.means[components], factors)

    def log_density(self, rows: Rows) -> FloatArray:
        return self.evaluate(rows, scores=True).log_density

    def unit_free_score(self, rows: Rows) -> FloatArray:
        return self.evaluate(rows, scores=True).unit_free_score

    def impute(self, rows: Rows) -> FloatArray:
        """The rows' values, with each hole's conditional mean in it."""
        if not rows.has_holes:
            return rows.values
        expected = self.evaluate(Rows(rows.values, None, True), impute=True).imputed
        return np.where(np.isnan(rows.values), expected, rows.values)

    def e_step(self, rows: Rows, scores: bool = False) -> tuple[Totals, FloatArray]:
        """The rows' totals and, if asked for, their unit-free scores."""
        swept = self.evaluate(rows, moments=True, scores=scores)
        moments = Moments(self.structure, self.means, swept.weight, swept.first, swept.second)
        return Totals(moments, swept.log_likelihood, swept.doubt), swept.unit_free_score

    def expected_log_joint(self, moments: Moments) -> float:
        """EM's Q: Σⱼ wⱼcⱼ - ½ tr(Σⱼ⁻¹ Sⱼ), with S about this density's means."""
        squares = self.structure.square(self.factors) * moments.about(self.means).second
        return float(moments.weight @ self.constants - 0.5 * squares.sum())


def log(probabilities: FloatArray) -> FloatArray:
    """The logarithm, finite at 0."""
    return np.log(np.maximum(probabilities, np.finfo(float).tiny))
