"""The parameters and the statistics of a model: those of each of its blocks of columns."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskgmm._components.component import Parameters
from daskgmm._components.statistics import Statistics
from daskgmm._types import Clusters, FloatArray


@dataclass(frozen=True)
class ModelParameters:
    blocks: tuple[Parameters, ...]  # one for each component
    noise: float = 0.0  # the background's share of all rows

    def __getitem__(self, clusters: Clusters) -> ModelParameters:
        return ModelParameters(tuple(block[clusters] for block in self.blocks), self.noise)


@dataclass(frozen=True)
class ModelStatistics(Statistics):
    blocks: tuple[Any, ...]  # one for each component
    # (k,): in sum, the weight of the noise. Each cluster carries a part of it, so that none is lost
    # when clusters are merged or reordered. It is None if no background took part.
    noise: FloatArray | None = None
    # For each of the model's sets of rare columns: the first block's statistics once more, over
    # only the rows that have a value in that set.
    rare: tuple[Any, ...] = ()

    @classmethod
    def of(
        cls, blocks: Sequence[Any], noise: FloatArray | None = None, rare: Sequence[Any] = ()
    ) -> ModelStatistics:
        return cls(blocks[0].weight, tuple(blocks), noise, tuple(rare))

    @property
    def total(self) -> float:
        return float(self.weight.sum() + (0.0 if self.noise is None else self.noise.sum()))

    def __add__(self, other: ModelStatistics) -> ModelStatistics:
        return _combined(operator.add, operator.add, self, other)

    def extrapolated(self, earlier: ModelStatistics) -> ModelStatistics:
        return _combined(lambda a, b: a.extrapolated(b), lambda a, b: 2 * a - b, self, earlier)

    def __mul__(self, factor: float) -> ModelStatistics:
        return self._map(lambda part: part * factor)

    def __getitem__(self, clusters: Clusters) -> ModelStatistics:
        return self._map(lambda part: part[clusters])

    def merged_with(self, other: ModelStatistics) -> ModelStatistics:
        return _combined(lambda a, b: a.merged_with(b), operator.add, self, other)

    @classmethod
    def concatenate(cls, parts: Sequence[ModelStatistics]) -> ModelStatistics:
        return _combined(
            lambda *own: type(own[0]).concatenate(own), lambda *own: np.concatenate(own), *parts
        )

    def _map(self, function: Callable[[Any], Any]) -> ModelStatistics:
        noise = None if self.noise is None else function(self.noise)
        return self.of([*map(function, self.blocks)], noise, [*map(function, self.rare)])


def _combined(
    of_blocks: Callable[..., Any], of_noise: Callable[..., FloatArray], *parts: ModelStatistics
) -> ModelStatistics:
    """The statistics of rare columns are dropped unless all parts have them. EM is then slower."""
    noise = None
    if any(part.noise is not None for part in parts):
        noise = of_noise(*(part.weight * 0 if part.noise is None else part.noise for part in parts))
    blocks = list(map(of_blocks, *(part.blocks for part in parts)))
    return ModelStatistics.of(blocks, noise, list(map(of_blocks, *(part.rare for part in parts))))
