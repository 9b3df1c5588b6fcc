"""A single mixture's public attributes: from a fit's result, and to and from scikit-learn."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from daskgmm._em.spec import FitResult
from daskgmm._encoding.encoding import Encoding
from daskgmm._families.mixture import Mixture
from daskgmm._families.registry import family_of
from daskgmm._types import checked

_OURS_ALONE = "n_passes_", "weight_seen_", "categories_", "log_features_"
# Those that some families lack, and that a fit must therefore not leave from an earlier one.
BY_FAMILY = (
    "covariances_",
    "precisions_",
    "precisions_cholesky_",
    "loadings_",
    "uniquenesses_",
    "noise_weight_",
    "noise_box_",
    "category_proba_",
    "zero_proba_",
)


def parameter_attributes(mixture: Mixture) -> dict[str, Any]:
    common = {"weights_": mixture.shares, "category_proba_": {}, "zero_proba_": {}}
    return common | mixture.family.to_attributes(mixture.parameters)


def fitted_attributes(result: FitResult) -> dict[str, Any]:
    return parameter_attributes(result.mixture) | {
        "weights_": result.weights,
        "weight_seen_": float(result.summary.weight),
        "converged_": bool(result.converged),
        "n_iter_": len(result.lower_bounds),
        "lower_bounds_": list(result.lower_bounds),
        "lower_bound_": result.lower_bounds[-1] if result.lower_bounds else -math.inf,
        "n_passes_": result.n_passes,
    }


def read_mixture(
    attributes: Mapping[str, Any], covariance_type: str, encoding: Encoding
) -> Mixture:
    """The mixture that the attributes describe. Users may have set them, so they are checked."""
    family, d = family_of(covariance_type, attributes, encoding), encoding.n_numeric
    weights = attributes.get("weights_")
    weights = checked(weights, "weights_", (np.size(weights),))  # type: ignore[arg-type]
    if not weights.min(initial=0) >= 0 < weights.sum():
        raise ValueError("weights_ should not be negative, and should sum to 1.")
    return Mixture(family, weights, family.from_attributes(attributes, len(weights), d))


def saved_fields(model: Any, mixture: Mixture) -> dict[str, Any]:
    """The parameters in full, though a user may have set only some, or set them as lists."""
    weights = np.asarray(model.weights_, float)  # as they are: dividing by their sum rounds
    return parameter_attributes(mixture) | {
        "weights_": weights,
        "covariance_type": mixture.settings["covariance_type"],
    }


def to_sklearn(model: Any, twin: Any, mixture: Mixture) -> Any:
    """Fill `twin`, an unfitted scikit-learn mixture, with a model's parameters and attributes."""
    nearest, components = mixture.family.as_sklearn(mixture.parameters)
    own = model.get_params() | {"covariance_type": nearest, "n_components": mixture.k}
    shared = {name: own[name] for name in twin.get_params()}
    twin.set_params(**{name: value for name, value in shared.items() if not is_auto(value)})
    ours = *_OURS_ALONE, *BY_FAMILY
    history = {name: value for name, value in _public_attributes(model).items() if name not in ours}
    vars(twin).update(history | {"weights_": mixture.weights} | components)
    return twin


def attributes_from_sklearn(model: Any, expected: type) -> dict[str, Any]:
    if not isinstance(model, expected):
        raise TypeError(f"Expected scikit-learn's {expected.__name__}, got {type(model)}.")
    check_is_fitted(model)
    attributes = _public_attributes(model)
    for name, value in attributes.items():
        if isinstance(value, np.ndarray) and value.dtype == np.float32:
            attributes[name] = value.astype(float)
    return attributes | {"n_passes_": 0, "weight_seen_": math.nan}


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def _public_attributes(model: Any) -> dict[str, Any]:
    return {n: copy.deepcopy(v) for n, v in vars(model).items() if n[-1] == "_" and n[0] != "_"}
