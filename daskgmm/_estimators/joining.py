"""Reads the attributes of many mixtures at once, which is far quicker than reading each."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from daskgmm._classification.bayes_rule import JoinedDensities
from daskgmm._estimators.mixture import GaussianMixture
from daskgmm._model import codec
from daskgmm._model.density import Density
from daskgmm._model.mixture import log
from daskgmm._model.registry import ModelType

_GAUSSIANS = "weights_", "means_", "covariances_", "precisions_cholesky_"
_FACTORS = "weights_", "means_", "loadings_", "uniquenesses_"
_BY_COLUMN = "category_proba_", "zero_proba_"


def joined_densities(mixtures: Mapping[Hashable, Any]) -> JoinedDensities | None:
    """None unless all are plain mixtures of one type, whose components share no parameters."""
    first, held = next(iter(mixtures.values())), list(map(vars, mixtures.values()))
    kinds = {(type(each), each._fitted_type) for each in mixtures.values()}
    if kinds != {(GaussianMixture, first._fitted_type)} or not first._fitted_type:
        return None
    structure = ModelType(first._fitted_type).structure
    if (structure and structure.shared) or any("noise_weight_" in each for each in held):
        return None
    sizes = [np.size(each.get("weights_", ())) for each in held]
    attributes: dict[str, Any] = _joined(held, _GAUSSIANS if structure else _FACTORS, sizes)
    arrays = list(attributes.values())
    for name in _BY_COLUMN:
        attributes[name] = _joined(
            [each.get(name, {}) for each in held], held[0].get(name, ()), sizes
        )
        arrays += attributes[name].values()
    if any(array is None for array in arrays):
        return None
    mixture = codec.from_attributes(attributes, first._fitted_type, first._encoding)
    totals = np.add.reduceat(mixture.sizes, np.cumsum(sizes) - sizes)
    if not totals.all():
        return None
    density = Density(mixture.model, log(mixture.sizes / totals.repeat(sizes)), mixture.parameters)
    return JoinedDensities(list(mixtures), density, np.array(sizes))


def _joined(
    held: Sequence[Mapping[Any, Any]], names: Sequence[Any], sizes: Sequence[int]
) -> dict[Any, np.ndarray | None]:
    """Each name's arrays as one, or None if a user has set any to something that does not fit."""

    def join(name: Any) -> np.ndarray | None:
        parts = [each.get(name, ()) for each in held]
        shapes = [getattr(part, "shape", ()) for part in parts]
        return np.concatenate(parts) if shapes == [(k, *shapes[0][1:]) for k in sizes] else None

    return {name: join(name) for name in names}
