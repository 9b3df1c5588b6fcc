"""Any family, with a uniform background that takes the rows which no component explains.

k stays the number of real components, and their weights are those among the rows that are no noise.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from daskgmm._families.box import Background, Box
from daskgmm._families.conditional import Conditional, Uniform
from daskgmm._families.family import Density, Family, Parameters
from daskgmm._families.floor import CONSTANT_VARIANCE
from daskgmm._families.noise_density import NoisyDensity, NoisyParameters, NoisyStatistics
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import NOISE, FloatArray, IntArray, Rows, checked

_LEAST_SHARE = 1e-12  # of the noise, and of the rest: EM could never leave 0
_STEEPEST_FALL = 0.1  # of the noise's share in one step, so that no extrapolation wipes it out


@dataclass(frozen=True)
class Noisy(Family):
    inner: Family
    volume: float | None = None  # that the user gave
    box: Box | None = None  # known once the family has seen rows, or a fitted model
    assumed: float = 0.1  # the share of noise in a start, whose groups of rows say nothing of it

    @property
    def name(self) -> str:
        volume = "" if self.volume is None else f" over a volume of {self.volume}"
        return f"{self.inner.name} (with noise{volume})"

    @property
    def trusts_units(self) -> bool:  # type: ignore[override]
        return self.inner.trusts_units

    @property
    def _box(self) -> Box:
        assert self.box is not None
        return self.box

    def foreground(self, parameters: NoisyParameters) -> tuple[Family, Parameters]:
        return self.inner, parameters.components

    def background(self, parameters: NoisyParameters) -> Background:
        return Background(parameters.noise, self._box)

    def regularized(self, summary: DataSummary, k: int, reg_covar: float | str) -> Noisy:
        """Classes get one box, or its volume would tell them apart."""
        least = CONSTANT_VARIANCE if isinstance(reg_covar, str) else reg_covar or CONSTANT_VARIANCE
        box = Box.around(summary.whole.columns, least, self.volume)
        return replace(self, inner=self.inner.regularized(summary, k, reg_covar), box=box)

    def blurred(self, summary: DataSummary, share: float) -> Noisy:
        return replace(self, inner=self.inner.blurred(summary, share))

    def density(self, offsets: FloatArray, parameters: NoisyParameters) -> Density:
        scoring = self.inner.density(offsets, parameters.components).family  # what workers need
        return NoisyDensity(replace(self, inner=scoring), offsets, parameters)

    def log_prob(self, parameters: NoisyParameters, rows: Rows) -> FloatArray:
        return self.inner.log_prob(parameters.components, rows)

    def statistics(self, values: FloatArray, resp: csr_array) -> NoisyStatistics:
        own = self.inner.statistics(values, resp)
        return NoisyStatistics.of(own, own.weight * (self.assumed / (1 - self.assumed)))

    def maximize(
        self, statistics: NoisyStatistics, previous: NoisyParameters | None
    ) -> NoisyParameters:
        """ε = the weight of the noise / all weight."""
        noise, before = statistics.noise.sum() / statistics.total, None
        if previous is not None:
            noise, before = max(noise, _STEEPEST_FALL * previous.noise), previous.components
        return NoisyParameters(self.inner.maximize(statistics.components, before), _bounded(noise))

    def expected_log_prob(
        self, parameters: NoisyParameters, statistics: NoisyStatistics
    ) -> FloatArray:
        own = self.inner.expected_log_prob(parameters.components, statistics.components)
        own = own + statistics.weight * math.log1p(-parameters.noise)
        return own + statistics.noise * (math.log(parameters.noise) - self._box.log_volume)

    def n_parameters(self, k: int, d: int) -> int:
        """As in mclust, the background counts for its weight and its volume."""
        return self.inner.n_parameters(k, d) + 2

    def draw(
        self, parameters: NoisyParameters, labels: IntArray, rng: np.random.Generator
    ) -> FloatArray:
        box, noise = self._box, labels == NOISE
        rows = np.empty((len(labels), len(box.low)))
        rows[~noise] = self.inner.draw(parameters.components, labels[~noise], rng)
        rows[noise] = rng.uniform(box.low, box.high, (noise.sum(), len(box.low)))
        return rows

    def condition(self, parameters: NoisyParameters, values: FloatArray) -> Conditional:
        own, box = self.inner.condition(parameters.components, values), self._box
        log_volumes = np.einsum("dn,d->n", ~np.isnan(own.cells), np.log(box.widths))
        noise = Uniform(box, math.log(parameters.noise) - log_volumes)
        log_density = own.log_density + math.log1p(-parameters.noise)
        return replace(own, log_density=log_density, noise=noise)

    def squared_change(self, change: NoisyStatistics, parameters: NoisyParameters) -> FloatArray:
        return self.inner.squared_change(change.components, parameters.components)

    def merge_loss(
        self, statistics: NoisyStatistics, parameters: NoisyParameters, a: IntArray, b: IntArray
    ) -> FloatArray:
        return self.inner.merge_loss(statistics.components, parameters.components, a, b)

    def defects(
        self, parameters: NoisyParameters, rows: FloatArray, summary: DataSummary
    ) -> list[str]:
        return self.inner.defects(parameters.components, rows * (1 - parameters.noise), summary)

    def settings(self, d: int) -> dict[str, Any]:
        return self.inner.settings(d) | {"noise": True if self.volume is None else self.volume}

    def to_attributes(self, parameters: NoisyParameters) -> dict[str, Any]:
        box = np.array([self._box.low, self._box.high])
        own = self.inner.to_attributes(parameters.components)
        return own | {"noise_weight_": parameters.noise, "noise_box_": box}

    @classmethod
    def fitted(cls, inner: Family, attributes: Mapping[str, Any], d: int) -> Noisy:
        """With the box of a model that has these attributes."""
        low, high = checked(attributes.get("noise_box_"), "noise_box_", (2, d))
        if not (low < high).all():
            raise ValueError("noise_box_ should hold each feature's low end, then a higher one.")
        return cls(inner, box=Box(low, high))

    def from_attributes(self, attributes: Mapping[str, Any], k: int, d: int) -> NoisyParameters:
        noise = float(checked(attributes.get("noise_weight_"), "noise_weight_", ()))
        if not 0 <= noise < 1:
            raise ValueError("noise_weight_ should be at least 0, and below 1.")
        return NoisyParameters(self.inner.from_attributes(attributes, k, d), _bounded(noise))

    def as_sklearn(self, parameters: NoisyParameters) -> tuple[str, dict[str, Any]]:
        raise ValueError(
            "scikit-learn has no noise component, so to_sklearn needs a model with noise=False."
        )

    def moved_to(self, parameters: NoisyParameters, means: FloatArray) -> NoisyParameters:
        return replace(parameters, components=self.inner.moved_to(parameters.components, means))

    def assembled(self, means: FloatArray, covariances: FloatArray) -> NoisyParameters:
        return NoisyParameters(self.inner.assembled(means, covariances), self.assumed)

    def resumed(self, fields: Mapping[str, Any] | None, reg_covar: float | str, d: int) -> Noisy:
        return replace(self, inner=self.inner.resumed(fields, reg_covar, d))

    def after(self, batch: NoisyStatistics) -> Noisy:
        if not batch.weight.sum() > 0:  # all noise
            return self
        return replace(self, inner=self.inner.after(batch.components))

    def remembered(
        self, parameters: NoisyParameters, sizes: FloatArray, memory: Any
    ) -> NoisyStatistics:
        own = self.inner.remembered(parameters.components, sizes * (1 - parameters.noise), memory)
        return NoisyStatistics.of(own, sizes * parameters.noise)

    def lowest_ordinary_score(self, density: Density, share: float) -> float:
        """Below it a row is likelier noise than not, and may be the first of a new cluster."""
        assert isinstance(density, NoisyDensity)
        return density.noise_score + math.log(2)

    # The rest is the components' alone.

    def means(self, parameters: NoisyParameters) -> FloatArray:
        return self.inner.means(parameters.components)

    def variances(self, parameters: NoisyParameters) -> FloatArray:
        return self.inner.variances(parameters.components)

    def n_values(self, k: int, d: int) -> int:
        return self.inner.n_values(k, d)

    def row_work(self, k: int, d: int) -> int:
        return self.inner.row_work(k, d)

    def rows_needed(self, d: int) -> int:
        return self.inner.rows_needed(d)

    def units(self, local_scales: FloatArray) -> FloatArray:
        return self.inner.units(local_scales)

    def check_width(self, d: int) -> None:
        self.inner.check_width(d)

    def given_covariances(self, precisions_init: Any, k: int, d: int) -> FloatArray:
        return self.inner.given_covariances(precisions_init, k, d)

    def floor_fields(self) -> dict[str, Any] | None:
        return self.inner.floor_fields()

    def memory(self, statistics: NoisyStatistics) -> FloatArray | None:
        return self.inner.memory(statistics.components)

    def checksum(self, parameters: NoisyParameters) -> int:
        return self.inner.checksum(parameters.components)


def with_noise(family: Family, noise: Any) -> Family:
    """As the parameter `noise` asks: False, True or a volume."""
    if isinstance(noise, bool | np.bool_):
        return Noisy(family) if noise else family
    return Noisy(family, volume=float(noise))


def _bounded(share: float) -> float:
    return float(min(max(share, _LEAST_SHARE), 1 - _LEAST_SHARE))
