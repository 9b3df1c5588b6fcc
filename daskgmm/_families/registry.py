"""The family that each `covariance_type` names."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import numpy as np

from daskgmm._encoding.encoding import Encoding
from daskgmm._families.covariance import COVARIANCE_MODELS
from daskgmm._families.factor import FACTOR, FactorAnalyzer
from daskgmm._families.family import Family
from daskgmm._families.gaussian import Gaussian
from daskgmm._families.mclust import MCLUST_MODELS
from daskgmm._families.noise import Noisy
from daskgmm._families.tabular import for_encoding

_TABLES: Mapping[str, Any] = ChainMap[str, Any](
    {FACTOR: FactorAnalyzer}, MCLUST_MODELS, COVARIANCE_MODELS
)
COVARIANCE_TYPES = _TABLES.keys()  # a view, so that types registered later count


def family_named(covariance_type: str, n_factors: int | str = "auto") -> Family:
    if covariance_type not in COVARIANCE_TYPES:
        raise ValueError(
            f"covariance_type must be one of {list(COVARIANCE_TYPES)}, not {covariance_type!r}."
        )
    if covariance_type == FACTOR:
        return FactorAnalyzer(n_factors=None if isinstance(n_factors, str) else int(n_factors))
    return gaussian_named(covariance_type)


def family_of(covariance_type: str, attributes: Mapping[str, Any], encoding: Encoding) -> Family:
    """The family of a model with these fitted attributes."""
    shape = np.shape(attributes.get("loadings_", ()))
    family = family_named(covariance_type, shape[2] if len(shape) == 3 else "auto")
    if "noise_weight_" in attributes:
        family = Noisy.fitted(family, attributes, encoding.n_numeric)
    return for_encoding(family, encoding)


def gaussian_named(covariance_type: str) -> Gaussian:
    if covariance_type in MCLUST_MODELS:
        return MCLUST_MODELS[covariance_type]
    return Gaussian(COVARIANCE_MODELS[covariance_type])
