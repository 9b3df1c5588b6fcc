"""The family that each `covariance_type` names."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from daskgmm._families.covariance import COVARIANCE_MODELS
from daskgmm._families.gaussian import Gaussian
from daskgmm._families.mclust import MCLUST_MODELS

_TABLES: Mapping[str, Any] = ChainMap[str, Any](MCLUST_MODELS, COVARIANCE_MODELS)
COVARIANCE_TYPES = _TABLES.keys()  # a view, so that types registered later count


def family_named(covariance_type: str) -> Gaussian:
    if covariance_type not in COVARIANCE_TYPES:
        raise ValueError(
            f"covariance_type must be one of {list(COVARIANCE_TYPES)}, not {covariance_type!r}."
        )
    if covariance_type in MCLUST_MODELS:
        return MCLUST_MODELS[covariance_type]
    return Gaussian(COVARIANCE_MODELS[covariance_type])
