"""Level probabilities as the attributes `category_proba_` and `zero_proba_`."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from daskgmm._components.categorical.counts import LevelCounts
from daskgmm._components.codec import Codec
from daskgmm._types import FloatArray, checked


class CategoricalCodec(Codec):
    def to_attributes(self, component: Any, proba: FloatArray) -> dict[str, Any]:
        by_level, zeros = {}, {}
        for column in component.slots.columns:
            if column.is_log_scaled:
                zeros[column.name] = proba[:, column.slots.start]
            else:
                by_level[column.name] = proba[:, column.slots]
        return {"category_proba_": by_level, "zero_proba_": zeros}

    def from_attributes(self, component: Any, attributes: Mapping[str, Any], k: int) -> FloatArray:
        proba = np.zeros((k, len(component.slots.shares)))
        for name, levels, slots, is_log_scaled, _ in component.slots.columns:
            attribute = "zero_proba_" if is_log_scaled else "category_proba_"
            given, title = attributes.get(attribute, {}).get(name), f"{attribute}[{name!r}]"
            if is_log_scaled:
                zeros = checked(given, title, (k,))
                given = np.column_stack([zeros, 1 - zeros])
            own = proba[:, slots] = checked(given, title, (k, len(levels)))
            if own[:, levels.weights > 0].min() <= 0 or abs(own.sum(axis=1) - 1).max() > 1e-6:
                raise ValueError(f"{title} should hold each component's probabilities, above 0.")
        return proba

    def to_sklearn(self, component: Any, proba: FloatArray) -> tuple[str, dict[str, Any]]:
        raise ValueError(
            "scikit-learn has no categories and no log scale, so to_sklearn needs a model without "
            "categorical_features and log_features."
        )

    def to_state(self, component: Any, statistics: LevelCounts) -> FloatArray:
        return statistics.counts

    def from_state(
        self, component: Any, proba: FloatArray, sizes: FloatArray, state: Any
    ) -> LevelCounts:
        return LevelCounts(sizes, checked(state, "counts", proba.shape))

    def checksum(self, proba: FloatArray, so_far: int) -> int:
        # The probability of being above 0 comes back as 1 - `zero_proba_`, with other last digits.
        return zlib.crc32(proba.astype(np.float32, order="C").data, so_far)
