"""Covariance structures: one class each, in one table.

Covariances and their precision factors U (with Σ⁻¹ = U Uᵀ) always have a leading axis here:

               covariances   scatter
    full       (k, d, d)     (k, d, d)
    tied       (1, d, d)     (1, d, d)
    diag       (k, d)        (k, d)
    spherical  (k, 1)        (k, d)
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import rq

from daskgmm._components.statistics import DegenerateError
from daskgmm._kernels import sweep
from daskgmm._kernels.cholesky import factorize
from daskgmm._types import FloatArray


class CovarianceStructure(ABC):
    """The layout and the estimate of one `covariance_type`."""

    name: ClassVar[str]
    form: ClassVar[int]  # which kernel evaluates it
    dense: ClassVar[bool]  # whether it has correlations
    shared: ClassVar[bool] = False  # whether all components have the same one
    isotropic: ClassVar[bool] = False  # whether all columns have the same variance

    @abstractmethod
    def shape(self, k: int, d: int) -> tuple[int, ...]:
        """The shape of `covariances_`, as in scikit-learn."""

    @abstractmethod
    def n_parameters(self, k: int, d: int) -> int:
        """Free parameters of the covariances."""

    @abstractmethod
    def rows_needed(self, d: int) -> int:
        """The fewest rows that determine a component."""

    @abstractmethod
    def internal(self, public: FloatArray) -> FloatArray:
        """From scikit-learn's shape to ours."""

    @abstractmethod
    def outer(self, a: FloatArray, b: FloatArray) -> FloatArray:
        """aⱼbⱼᵀ for each component, laid out as a scatter."""

    @abstractmethod
    def summed_outer(self, a: FloatArray, b: FloatArray) -> FloatArray:
        """The sum of `outer` over the last axis of two (k, d, n) arrays."""

    @abstractmethod
    def whiten(self, factors: FloatArray, centred: FloatArray) -> FloatArray:
        """Uᵀ(x - μ) for (k, d, n) centred rows."""

    @abstractmethod
    def estimate(self, scatter: FloatArray, weight: FloatArray) -> FloatArray:
        """The likeliest covariances of this type."""

    @abstractmethod
    def restrict(self, matrix: FloatArray) -> FloatArray:
        """One (d, d) matrix or (d,) diagonal, as the covariance of one component."""

    @abstractmethod
    def diagonal(self, covariances: FloatArray) -> FloatArray:
        """The variances, which broadcast to (k, d)."""

    @abstractmethod
    def widen(self, covariances: FloatArray, share: float, added: ArrayLike) -> FloatArray:
        """Σ + share·diag(Σ) + diag(added)"""

    @abstractmethod
    def conditional_variances(self, factors: FloatArray) -> FloatArray:
        """Each column's variance given all others, laid out as `diagonal` is."""

    @abstractmethod
    def factorize(self, covariances: FloatArray) -> FloatArray:
        """U, or DegenerateError."""

    @abstractmethod
    def square(self, factors: FloatArray) -> FloatArray:
        """U Uᵀ"""

    @abstractmethod
    def colour(self, noise: FloatArray, covariance: FloatArray) -> FloatArray:
        """Give rows of standard normal noise one component's covariance."""

    def reduce_variances(self, variances: FloatArray) -> FloatArray:
        """The nearest to (d,) or (k, d) variances that this structure can hold."""
        if self.isotropic:
            variances = variances.mean(axis=-1, keepdims=True)
        return variances.max(axis=0) if self.shared and variances.ndim == 2 else variances

    def upper(self, factors: FloatArray) -> FloatArray:
        """U from any F with F Fᵀ = Σ⁻¹: upper triangular, with a positive diagonal."""
        return abs(factors)

    def invert(self, covariances: FloatArray) -> FloatArray:
        return self.square(self.factorize(covariances))

    def log_det(self, factors: FloatArray, d: int) -> FloatArray:
        """log|U|"""
        logs = np.log(self.diagonal(factors))
        return logs.sum(axis=1) * (d if self.isotropic else 1)

    def n_values(self, k: int, d: int) -> int:
        """How many floats the moments of k components take."""
        n_scatters = 1 if self.shared else k
        return k * d + n_scatters * (d * d if self.dense else d)

    def scatter(self, covariances: FloatArray, weight: FloatArray, d: int) -> FloatArray:
        """A scatter from which `estimate` gives these covariances."""
        scatter = covariances * self.expand(weight.sum(keepdims=True) if self.shared else weight)
        return scatter * np.ones(d)

    def expand(self, per_component: FloatArray) -> FloatArray:
        """Reshapes a number for each component, so that it broadcasts against covariances."""
        return per_component.reshape((-1, 1, 1) if self.dense else (-1, 1))


COVARIANCE_STRUCTURES: dict[str, CovarianceStructure] = {}


def register(kind: type[CovarianceStructure]) -> type[CovarianceStructure]:
    """Make a class's `name` a `covariance_type` of every fit by maximum likelihood."""
    COVARIANCE_STRUCTURES[kind.name] = kind()
    return kind


@register
class Full(CovarianceStructure):
    name, form, dense = "full", sweep.TRIANGULAR, True

    def shape(self, k: int, d: int) -> tuple[int, ...]:
        return (k, d, d)

    def n_parameters(self, k: int, d: int) -> int:
        return k * d * (d + 1) // 2

    def rows_needed(self, d: int) -> int:
        return d + 1

    def internal(self, public: FloatArray) -> FloatArray:
        return public if public.ndim == 3 else public[None]

    def outer(self, a: FloatArray, b: FloatArray) -> FloatArray:
        return a[:, :, None] * b[:, None, :]

    def summed_outer(self, a: FloatArray, b: FloatArray) -> FloatArray:
        return a @ b.mT

    def whiten(self, factors: FloatArray, centred: FloatArray) -> FloatArray:
        return factors.mT @ centred

    def estimate(self, scatter: FloatArray, weight: FloatArray) -> FloatArray:
        symmetric = scatter + scatter.mT
        symmetric /= self.expand(2 * weight)
        return symmetric

    def restrict(self, matrix: FloatArray) -> FloatArray:
        return (matrix if matrix.ndim == 2 else np.diag(matrix))[None]

    def diagonal(self, covariances: FloatArray) -> FloatArray:
        return covariances.diagonal(axis1=1, axis2=2)

    def widen(self, covariances: FloatArray, share: float, added: ArrayLike) -> FloatArray:
        widened = covariances.copy()
        variances = np.einsum("jii->ji", widened)
        variances += share * variances + added
        return widened

    def conditional_variances(self, factors: FloatArray) -> FloatArray:
        return 1 / np.einsum("kij,kij->ki", factors, factors)

    def factorize(self, covariances: FloatArray) -> FloatArray:
        try:
            return factorize(covariances)
        except np.linalg.LinAlgError:
            raise DegenerateError from None

    def upper(self, factors: FloatArray) -> FloatArray:
        if np.tril(factors, -1).any():  # F = U Q with an orthogonal Q, so F Fᵀ = U Uᵀ
            factors = np.array([rq(factor, mode="r") for factor in factors])
        signs = np.sign(self.diagonal(factors))
        return factors if (signs > 0).all() else factors * signs[:, None, :]

    def square(self, factors: FloatArray) -> FloatArray:
        return factors @ factors.mT

    def colour(self, noise: FloatArray, covariance: FloatArray) -> FloatArray:
        return noise @ np.linalg.cholesky(covariance).T


@register
class Tied(Full):
    name, form, shared = "tied", sweep.SHARED, True

    def shape(self, k: int, d: int) -> tuple[int, ...]:
        return (d, d)

    def n_parameters(self, k: int, d: int) -> int:
        return super().n_parameters(1, d)

    def rows_needed(self, d: int) -> int:
        return 2

    def outer(self, a: FloatArray, b: FloatArray) -> FloatArray:
        return (a.T @ b)[None]

    def summed_outer(self, a: FloatArray, b: FloatArray) -> FloatArray:
        return super().summed_outer(a, b).sum(axis=0, keepdims=True)

    def estimate(self, scatter: FloatArray, weight: FloatArray) -> FloatArray:
        return super().estimate(scatter, weight.sum(keepdims=True))


@register
class Diagonal(CovarianceStructure):
    name, form, dense = "diag", sweep.DIAGONAL, False

    def shape(self, k: int, d: int) -> tuple[int, ...]:
        return (k, d)

    def n_parameters(self, k: int, d: int) -> int:
        return k * d

    def rows_needed(self, d: int) -> int:
        return 2

    def internal(self, public: FloatArray) -> FloatArray:
        return public.reshape(len(public), -1)

    def outer(self, a: FloatArray, b: FloatArray) -> FloatArray:
        return a * b

    def summed_outer(self, a: FloatArray, b: FloatArray) -> FloatArray:
        return np.einsum("kdn,kdn->kd", a, b)

    def whiten(self, factors: FloatArray, centred: FloatArray) -> FloatArray:
        return factors[:, :, None] * centred

    def estimate(self, scatter: FloatArray, weight: FloatArray) -> FloatArray:
        return scatter / self.expand(weight)

    def restrict(self, matrix: FloatArray) -> FloatArray:
        return (matrix.diagonal() if matrix.ndim == 2 else matrix)[None]

    def diagonal(self, covariances: FloatArray) -> FloatArray:
        return covariances

    def widen(self, covariances: FloatArray, share: float, added: ArrayLike) -> FloatArray:
        return covariances * (1 + share) + self.reduce_variances(np.array(added, float, ndmin=1))

    def conditional_variances(self, factors: FloatArray) -> FloatArray:
        return factors**-2.0

    def factorize(self, covariances: FloatArray) -> FloatArray:
        if not covariances.min(initial=1) > 0:
            raise DegenerateError
        return 1 / np.sqrt(covariances)

    def square(self, factors: FloatArray) -> FloatArray:
        return factors**2

    def colour(self, noise: FloatArray, covariance: FloatArray) -> FloatArray:
        return noise * np.sqrt(covariance)


@register
class Spherical(Diagonal):
    name, form, isotropic = "spherical", sweep.ISOTROPIC, True

    def shape(self, k: int, d: int) -> tuple[int, ...]:
        return (k,)

    def n_parameters(self, k: int, d: int) -> int:
        return k

    def estimate(self, scatter: FloatArray, weight: FloatArray) -> FloatArray:
        return super().estimate(scatter.mean(axis=1, keepdims=True), weight)

    def restrict(self, matrix: FloatArray) -> FloatArray:
        return super().restrict(matrix).mean(axis=1, keepdims=True)


FULL, TIED, DIAGONAL, SPHERICAL = COVARIANCE_STRUCTURES.values()
