"""Factor analysers as an estimator's attributes."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from daskgmm._components.codec import Codec
from daskgmm._components.factor.moments import FactorMoments
from daskgmm._components.factor.parameters import Factors
from daskgmm._components.gaussian.codec import GaussianCodec
from daskgmm._components.gaussian.covariance import FULL
from daskgmm._components.gaussian.parameters import GaussianParameters
from daskgmm._types import FloatArray, checked

FACTOR = "factor"  # their `covariance_type`


class FactorCodec(Codec):
    def to_attributes(self, component: Any, parameters: Factors) -> dict[str, Any]:
        return {
            "means_": parameters.means,
            "loadings_": np.ascontiguousarray(parameters.loadings.mT),
            "uniquenesses_": parameters.uniquenesses,
        }

    def from_attributes(self, component: Any, attributes: Mapping[str, Any], k: int) -> Factors:
        d, q = component.d, component.n_factors
        means = checked(attributes.get("means_"), "means_", (k, d))
        loadings = checked(attributes.get("loadings_"), "loadings_", (k, d, q))
        uniquenesses = checked(attributes.get("uniquenesses_"), "uniquenesses_", (k, d))
        if uniquenesses.min() <= 0:
            raise ValueError("uniquenesses_ should be positive.")
        return Factors(means, np.ascontiguousarray(loadings.mT), uniquenesses)

    def settings(self, component: Any) -> dict[str, Any]:
        return {"covariance_type": FACTOR, "n_factors": component.n_factors}

    def to_sklearn(self, component: Any, parameters: Factors) -> tuple[str, dict[str, Any]]:
        """scikit-learn has no factors, so it gets the same covariances in full."""
        covariances = parameters.loadings.mT @ parameters.loadings
        np.einsum("kii->ki", covariances)[:] += parameters.uniquenesses
        full = GaussianParameters.of(FULL, parameters.means, covariances)
        return GaussianCodec().to_sklearn(component, full)

    def to_state(self, component: Any, statistics: FactorMoments) -> FloatArray:
        """(k, q + 1, d): the loadings and the uniquenesses, before the prior."""
        own = statistics.estimate()
        return np.concatenate([own.loadings, own.uniquenesses[:, None]], axis=1)

    def from_state(
        self, component: Any, parameters: Factors, sizes: FloatArray, state: Any
    ) -> FactorMoments:
        k, q, d = parameters.loadings.shape
        state = checked(state, "scatter", (k, q + 1, d))
        return FactorMoments.expected(Factors(parameters.means, state[:, :q], state[:, q]), sizes)

    def checksum(self, parameters: Factors, so_far: int) -> int:
        return zlib.crc32(parameters.loadings.tobytes() + parameters.uniquenesses.tobytes(), so_far)
