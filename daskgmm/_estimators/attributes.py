"""A single mixture's public attributes: from a fit's result, and to and from scikit-learn."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from daskgmm._em.spec import FitResult
from daskgmm._model import codec
from daskgmm._model.mixture import Mixture

_OURS_ALONE = "n_passes_", "weight_seen_", "categories_", "log_features_"
# Only some models have these, so a fit must remove what an earlier one left.
BY_MODEL = (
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


def fitted_attributes(result: FitResult) -> dict[str, Any]:
    return codec.to_attributes(result.mixture) | {
        "weights_": result.weights,
        "weight_seen_": float(result.summary.weight),
        "converged_": bool(result.converged),
        "n_iter_": len(result.lower_bounds),
        "lower_bounds_": list(result.lower_bounds),
        "lower_bound_": result.lower_bounds[-1] if result.lower_bounds else -math.inf,
        "n_passes_": result.n_passes,
    }


def saved_fields(model: Any, mixture: Mixture) -> dict[str, Any]:
    """The parameters in full, though a user may have set only some, or set them as lists."""
    weights = np.asarray(model.weights_, float)  # as they are: dividing by their sum rounds
    return codec.to_attributes(mixture) | {
        "weights_": weights,
        "covariance_type": mixture.settings["covariance_type"],
    }


def to_sklearn(model: Any, twin: Any, mixture: Mixture) -> Any:
    """Fill `twin`, an unfitted scikit-learn mixture, with a model's parameters and attributes."""
    nearest, components = codec.to_sklearn(mixture)
    own = model.get_params() | {"covariance_type": nearest, "n_components": mixture.k}
    shared = {name: own[name] for name in twin.get_params()}
    twin.set_params(**{name: value for name, value in shared.items() if not is_auto(value)})
    ours = *_OURS_ALONE, *BY_MODEL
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
