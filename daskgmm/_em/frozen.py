"""An M-step in which some parameters keep their values, as under an infinitely strong prior."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

import numpy as np

from daskgmm._em.m_step import MStep, sizes_of
from daskgmm._model.mixture import Mixture
from daskgmm._model.values import ModelStatistics
from daskgmm._types import BoolArray, FloatArray


@dataclass(frozen=True)
class Frozen:
    """For each kind of parameter, a (k,) mask of the clusters in which it is frozen."""

    weights: BoolArray
    means: BoolArray
    covariances: BoolArray


@dataclass(frozen=True)
class FrozenMStep(MStep):
    """The frozen values are those of the `previous` mixture, and so those of the start.

    The free parameters are the likeliest ones given the frozen ones. For example, a covariance is
    the scatter about its cluster's frozen mean.
    """

    frozen: Frozen
    is_separable: ClassVar[bool] = False

    def update(self, statistics: ModelStatistics, previous: Mixture | None = None) -> Mixture:
        if previous is None:  # a start, which is given its frozen values afterwards
            return super().update(statistics)
        frozen, (first, *others) = self.frozen, self.model.completed(statistics)
        if frozen.means.any():
            first = first.with_fixed_means(previous.numeric.means, frozen.means)
        statistics = ModelStatistics.of([first, *others], statistics.noise)
        parameters = self.model.maximize(statistics, previous.parameters)
        numeric = _with_kept(parameters.blocks[0], previous.numeric, frozen)
        parameters = replace(parameters, blocks=(numeric, *parameters.blocks[1:]))
        return Mixture(
            self.model,
            _shared_out(sizes_of(statistics), previous.weights, frozen.weights),
            parameters,
        )


def _with_kept(new: Any, old: Any, frozen: Frozen) -> Any:
    """Every array of the parameters other than the means describes the covariances."""
    changes = {}
    for field in fields(new):
        if isinstance(own := getattr(new, field.name), np.ndarray):
            kept = frozen.means if field.name == "means" else frozen.covariances[: len(own)]
            changes[field.name] = np.where(
                kept.reshape(-1, *[1] * (own.ndim - 1)), getattr(old, field.name), own
            )
    return replace(new, **changes)


def _shared_out(sizes: FloatArray, weights: FloatArray, kept: BoolArray) -> FloatArray:
    """The free clusters share what the frozen weights leave, in proportion to their rows."""
    if kept.all():
        return weights * sizes.sum()
    free = sizes * (weights[~kept].sum() / sizes[~kept].sum())
    return np.where(kept, weights, free) * sizes.sum()
