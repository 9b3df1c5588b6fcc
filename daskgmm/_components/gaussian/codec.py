"""Gaussian parameters under scikit-learn's names, and in its shapes."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from daskgmm._components.codec import Codec
from daskgmm._components.gaussian.covariance import (
    DIAGONAL,
    FULL,
    SPHERICAL,
    TIED,
    CovarianceStructure,
)
from daskgmm._components.gaussian.moments import Moments
from daskgmm._components.gaussian.parameters import GaussianParameters
from daskgmm._components.statistics import DegenerateError
from daskgmm._types import FloatArray, checked

# A registered structure converts to the one of scikit-learn's four that has its layout.
_SKLEARN_TYPES = {each.form: each.name for each in (FULL, TIED, DIAGONAL, SPHERICAL)}


class GaussianCodec(Codec):
    def to_attributes(self, component: Any, parameters: GaussianParameters) -> dict[str, Any]:
        structure = parameters.structure
        shape = structure.shape(*parameters.means.shape)
        return {
            "means_": parameters.means,
            "covariances_": parameters.covariances.reshape(shape),
            "precisions_cholesky_": parameters.factors.reshape(shape),
            "precisions_": structure.square(parameters.factors).reshape(shape),
        }

    def from_attributes(
        self, component: Any, attributes: Mapping[str, Any], k: int
    ) -> GaussianParameters:
        structure, d = component.structure, component.d
        means, shape = checked(attributes.get("means_"), "means_", (k, d)), structure.shape(k, d)
        covariances, factors = map(attributes.get, ("covariances_", "precisions_cholesky_"))
        if factors is None:
            covariances = checked_matrices(structure, covariances, "covariances_", k, d)
            return GaussianParameters.of(structure, means, covariances)
        factors = checked(factors, "precisions_cholesky_", shape)
        factors = structure.upper(structure.internal(factors))
        if covariances is None:
            covariances = structure.invert(structure.square(factors))
        else:
            covariances = structure.internal(checked(covariances, "covariances_", shape))
        return GaussianParameters(structure, means, covariances, factors)

    def settings(self, component: Any) -> dict[str, Any]:
        return {"covariance_type": component.name}

    def to_sklearn(
        self, component: Any, parameters: GaussianParameters
    ) -> tuple[str, dict[str, Any]]:
        return _SKLEARN_TYPES[parameters.structure.form], self.to_attributes(component, parameters)

    def from_precisions(
        self, component: Any, means: FloatArray, precisions_init: Any
    ) -> GaussianParameters:
        structure = component.structure
        precisions = checked_matrices(structure, precisions_init, "precisions_init", *means.shape)
        return GaussianParameters.of(structure, means, structure.invert(precisions))

    def to_state(self, component: Any, statistics: Moments) -> FloatArray:
        """The scatter about the means, before the prior."""
        return statistics.centred().second

    def from_state(
        self, component: Any, parameters: GaussianParameters, sizes: FloatArray, state: Any
    ) -> Moments:
        shape = component.expected_statistics(parameters, sizes).second.shape
        scatter = checked(state, "scatter", shape)
        return Moments.about_means(sizes, parameters.means, scatter, parameters.structure)

    def checksum(self, parameters: GaussianParameters, so_far: int) -> int:
        return zlib.crc32(np.ascontiguousarray(parameters.covariances).data, so_far)


def checked_matrices(
    structure: CovarianceStructure, given: Any, name: str, k: int, d: int
) -> FloatArray:
    """Covariances or precisions in our layout, if they are symmetric and positive definite."""
    array = structure.internal(checked(given, name, structure.shape(k, d)))
    try:
        structure.factorize(array)
        if structure.dense:
            sds = np.sqrt(structure.diagonal(array))
            if (abs(array - array.mT) > 1e-6 * sds[:, :, None] * sds[:, None, :]).any():
                raise DegenerateError
    except DegenerateError:
        raise ValueError(f"{name} should be symmetric and positive-definite.") from None
    return array
