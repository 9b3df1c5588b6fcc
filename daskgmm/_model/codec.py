"""Between a mixture and an estimator's attributes. Each component's codec does its own part."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from daskgmm._encoding.encoding import Encoding
from daskgmm._model.background import background_of
from daskgmm._model.mixture import Mixture
from daskgmm._model.model import Model, bounded_noise
from daskgmm._model.registry import ModelType
from daskgmm._model.values import ModelParameters, ModelStatistics
from daskgmm._types import FloatArray, checked

_STATE_KEYS = "numbers", "counts"  # the saved format's names for the state of each block


def to_attributes(mixture: Mixture) -> dict[str, Any]:
    attributes = {"weights_": mixture.shares, "category_proba_": {}, "zero_proba_": {}}
    for component, block in zip(mixture.model.components, mixture.parameters.blocks, strict=True):
        attributes |= component.codec.to_attributes(component, block)
    if background := mixture.background:
        attributes |= {"noise_weight_": mixture.parameters.noise, "noise_box_": background.numeric}
    return attributes


def from_attributes(
    attributes: Mapping[str, Any], covariance_type: str, encoding: Encoding
) -> Mixture:
    """The mixture that the attributes describe. A user may have set them, so they are checked."""
    shape = np.shape(attributes.get("loadings_", ()))
    model = ModelType(covariance_type, shape[2] if len(shape) == 3 else "auto").for_columns(
        encoding
    )
    weights = attributes.get("weights_")
    weights = checked(weights, "weights_", (np.size(weights),))  # type: ignore[arg-type]
    if not weights.min(initial=0) >= 0 < weights.sum():
        raise ValueError("weights_ should not be negative, and should sum to 1.")
    blocks = tuple(
        each.codec.from_attributes(each, attributes, len(weights)) for each in model.components
    )
    if "noise_weight_" not in attributes and "noise_box_" not in attributes:
        return Mixture(model, weights, ModelParameters(blocks))
    box = checked(attributes.get("noise_box_"), "noise_box_", (2, model.n_numeric))
    if not (box[0] < box[1]).all():
        raise ValueError("noise_box_ should hold each feature's low end, then a higher one.")
    noise = float(checked(attributes.get("noise_weight_"), "noise_weight_", ()))
    if not 0 <= noise < 1:
        raise ValueError("noise_weight_ should be at least 0, and below 1.")
    model = replace(model, background=background_of(model, box))
    return Mixture(model, weights, ModelParameters(blocks, bounded_noise(noise)))


def to_sklearn(mixture: Mixture) -> tuple[str, dict[str, Any]]:
    """The `covariance_type` and the attributes of the same mixture in scikit-learn."""
    if mixture.model.background:
        raise ValueError(
            "scikit-learn has no noise component, so to_sklearn needs a model with noise=False."
        )
    pairs = zip(mixture.model.components, mixture.parameters.blocks, strict=True)
    (converted,) = (component.codec.to_sklearn(component, block) for component, block in pairs)
    return converted


def with_numeric(model: Model, sizes: FloatArray, numeric: Any, noise: float = 0.0) -> Mixture:
    """Clusters with these parameters in the first block, which are alike in their levels."""
    blocks = [numeric]
    if not model.encoding.is_plain:
        blocks.append(np.tile(model.encoding.slot_table.shares, (len(sizes), 1)))
    return Mixture(model, sizes, ModelParameters(tuple(blocks))).with_noise(model, noise)


def to_state(model: Model, statistics: ModelStatistics) -> Any:
    """What `partial_fit` keeps of the statistics, as the saved format has it."""
    pairs = zip(model.components, model.completed(statistics), strict=True)
    states = [component.codec.to_state(component, block) for component, block in pairs]
    return states[0] if len(states) == 1 else dict(zip(_STATE_KEYS, states, strict=True))


def from_state(mixture: Mixture, state: Any) -> ModelStatistics:
    """Statistics that give this mixture. Without a state, the prior's effect counts as data."""
    model, parameters = mixture.model, mixture.parameters
    expected = model.expected_statistics(parameters, mixture.sizes)
    if state is None:
        return expected
    states = [state[key] for key in _STATE_KEYS] if len(model.components) > 1 else [state]
    triples = zip(model.components, parameters.blocks, states, strict=True)
    blocks = [
        each.codec.from_state(each, own, expected.weight, kept) for each, own, kept in triples
    ]
    return ModelStatistics.of(blocks, expected.noise)


def checksum(mixture: Mixture) -> int:
    """It changes when a user sets attributes by hand, after which a kept state is out of date."""
    so_far = 0
    for component, block in zip(mixture.model.components, mixture.parameters.blocks, strict=True):
        so_far = component.codec.checksum(block, so_far)
    return so_far


def with_levels(mixture: Mixture, state: Any, encoding: Encoding) -> tuple[dict[str, Any], Any]:
    """The attributes and state for other levels. A new one is as likely in every cluster."""
    earlier, slots = mixture.model.encoding.slot_table, encoding.slot_table
    proba = slots.normalized(slots.moved(mixture.level_proba, earlier, slots.shares))
    if state is not None:
        state = state | {"counts": slots.moved(state["counts"], earlier, 0.0)}
    coded = ModelType("full").for_columns(encoding).components[-1]
    return coded.codec.to_attributes(coded, proba), state
