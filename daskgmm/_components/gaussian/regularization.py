"""Applies the prior to covariances: first its imaginary rows, then its lower bound."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from daskgmm._components.gaussian.covariance import CovarianceStructure
from daskgmm._components.gaussian.parameters import GaussianParameters
from daskgmm._components.prior import Prior, rows_for_a_shape
from daskgmm._types import LAST_DIGITS, ROUNDING, FloatArray


def regularized(
    structure: CovarianceStructure,
    prior: Prior,
    sizes: FloatArray,
    means: FloatArray,
    covariances: FloatArray,
    free_shapes: bool = True,
) -> GaussianParameters:
    """From the maximum-likelihood estimates of clusters whose rows weigh `sizes`.

    `free_shapes` is False if the clusters will share their shape or axes. That steadies them
    enough, so they need no imaginary rows.
    """
    if prior.types is None:
        return GaussianParameters.of(structure, means, with_ridge(structure, prior, covariances))
    rows = sizes / prior.row_weight
    if structure.shared:  # each mean uses up one of the rows
        rows = np.maximum(rows.sum(keepdims=True) - len(rows) + 1, 1)
    enough = rows_for_a_shape(prior.types.n_varying)
    if prior.pooled is not None:
        covariances = covariances + prior.pooled_share * (
            structure.restrict(prior.pooled) - covariances
        )
    elif structure.dense and free_shapes and rows.min() < enough:
        share = prior.imaginary_share(rows, enough)
        imaginary = share[:, None] * prior.round_variances(structure.diagonal(covariances))
        covariances = structure.widen(covariances * structure.expand(1 - share), 0.0, imaginary)
    return bounded(structure, prior, means, with_ridge(structure, prior, covariances), rows)


def with_ridge(structure: CovarianceStructure, prior: Prior, covariances: FloatArray) -> FloatArray:
    if prior.types is None:
        return structure.widen(covariances, 0.0, prior.ridge)
    if structure.isotropic and prior.types.n_varying:  # a constant column has no say in the unit
        return structure.widen(covariances, ROUNDING, prior.ridge * ~prior.types.constant)
    return structure.widen(covariances, ROUNDING, prior.ridge)


def bounded(
    structure: CovarianceStructure,
    prior: Prior,
    means: FloatArray,
    covariances: FloatArray,
    rows: FloatArray | None = None,
) -> GaussianParameters:
    """Raises each column's variance, given the other columns, to the prior's lower bound."""
    null = prior.null
    if null is not None:
        covariances = null.filled(covariances)
    factors = structure.factorize(covariances)
    if prior.types is None:
        return GaussianParameters(structure, means, covariances, factors)
    conditional = structure.conditional_variances(factors)
    bound = prior.lower_bound((means, structure.diagonal(covariances), conditional), rows)
    lacking = structure.reduce_variances(bound) - conditional
    if null is None:
        if lacking.max(initial=0) <= 0:
            return GaussianParameters(structure, means, covariances, factors)
        covariances = structure.widen(covariances, 0.0, np.maximum(lacking, 0))
    else:
        added = np.maximum(lacking, null.one_hot_variances(prior.types))
        means, covariances = null.levelled(means, structure.widen(covariances, 0.0, added))
        covariances = structure.widen(covariances, LAST_DIGITS, 0.0)
    return GaussianParameters.of(structure, means, covariances)


def where_rows_vary(
    structure: CovarianceStructure,
    prior: Prior,
    change: Callable[[FloatArray, FloatArray], FloatArray],
    own: FloatArray,
    start: FloatArray,
) -> FloatArray:
    """`change(own, start)` of two sets of covariances, in the directions that have any variance.

    The other directions stay alike in all clusters, so they never decide where a new row goes.
    """
    if prior.types is None or structure.isotropic:
        return change(own, start)
    varying, null = ~prior.types.constant, prior.null
    if not varying.any() or (varying.all() and null is None):
        return change(own, start)
    if not structure.dense:
        variances = own.copy()
        variances[:, varying] = change(own[:, varying], start[:, varying])
        return variances
    identity, fixed = np.eye(len(varying)), np.diag(prior.ridge * ~varying)
    axes = identity[:, varying]
    if null is not None:
        axes, fixed = null.plane(varying), fixed + null.covariance
    changed = change(*(axes.T @ (each - fixed) @ axes for each in (own, start)))
    across = identity - axes @ axes.T
    return structure.widen(across @ fixed @ across + axes @ changed @ axes.T, LAST_DIGITS, 0.0)
