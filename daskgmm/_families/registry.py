"""The family that each `covariance_type` names."""

from __future__ import annotations

from daskgmm._families.covariance import COVARIANCE_MODELS
from daskgmm._families.gaussian import Gaussian


def family_named(covariance_type: str) -> Gaussian:
    if covariance_type not in COVARIANCE_MODELS:
        raise ValueError(
            f"covariance_type must be one of {list(COVARIANCE_MODELS)}, not {covariance_type!r}."
        )
    return Gaussian(COVARIANCE_MODELS[covariance_type])
