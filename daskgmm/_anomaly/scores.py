"""How normal a row is: the detector's scores."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskgmm._families.family import Density
from daskgmm._types import BoolArray, FloatArray, Rows

MARKDOWN = 20.0  # nats
_STRAY = 4.0  # nats lost for each nat below the stray level
_CERTAIN = 700.0  # log-odds


def lightest(weights: FloatArray, together: float) -> BoolArray:
    """The lightest components that together hold at most this share."""
    order, light = np.argsort(weights, kind="stable"), np.zeros(len(weights), bool)
    light[order[:-1]] = np.cumsum(weights[order])[:-1] <= together + 1e-12
    return light


def marked_down(density: Density, light: BoolArray, leads: FloatArray | float) -> Density:
    """Anomalies may have a component of their own. Dropping it would condemn ordinary ones too."""
    return replace(density, offsets=density.offsets - (MARKDOWN + leads) * light)


def measure_leads(density: Density, light: BoolArray, rows: Rows) -> FloatArray:
    """By how many nats each light component's rows outscore the heavy ones', on average.

    A tight group gains nats in every column, so no fixed markdown would bring it down.
    """
    found, k = density.evaluate(rows, scores=True), len(light)
    weights = rows.explicit_weights()
    sizes = np.bincount(found.labels, weights, k)
    totals = np.bincount(found.labels, weights * found.unit_free_score, k)
    leads, judged = np.zeros(k), light & (sizes > 0) & sizes[~light].any()
    if judged.any():
        leads[judged] = totals[judged] / sizes[judged] - totals[~light].sum() / sizes[~light].sum()
    return np.maximum(leads, 0)


@dataclass(frozen=True)
class MeanScore:
    """The mean of several log densities.

    Given a `stray_level`, the last density only takes away, from the rows that it scores lower.
    """

    densities: Sequence[Density]
    stray_level: float | None = None

    def __call__(self, rows: Rows) -> FloatArray:
        scores = [density.unit_free_score(rows) for density in self.densities]
        if self.stray_level is None:
            return np.mean(scores, axis=0)
        return np.mean(scores[:-1], axis=0) + _STRAY * np.minimum(scores[-1] - self.stray_level, 0)


@dataclass(frozen=True)
class OddsScore:
    """The log-odds of not belonging to the light components."""

    density: Density
    light: BoolArray

    def __call__(self, rows: Rows) -> FloatArray:
        if not self.light.any():
            return np.full(len(rows), _CERTAIN)
        heavy, light = (self.density.only(part) for part in (~self.light, self.light))
        return heavy.log_density(rows) - light.log_density(rows)


@dataclass(frozen=True)
class Guarded:
    """A score under which rows without any value get at least `least`, or NaN if that is NaN."""

    score: MeanScore | OddsScore
    least: float

    def __call__(self, rows: Rows) -> FloatArray:
        scores = self.score(rows)
        if rows.has_holes:
            empty = np.isnan(rows.values).all(axis=1)
            scores[empty] = np.maximum(scores[empty], self.least)
        return scores


@dataclass(frozen=True)
class LowerSquares:
    """Σ w (mode - score)² and Σ w, over the scores below the mode."""

    score: Guarded
    mode: float

    def __call__(self, _: Hashable, rows: Rows) -> list[float]:
        shortfall = np.nan_to_num(self.mode - self.score(rows))
        weights = rows.explicit_weights() * (shortfall > 0)
        return [float((weights * shortfall**2).sum()), float(weights.sum())]


@dataclass(frozen=True)
class Verdict:
    """A score and its cut."""

    score: MeanScore | OddsScore
    offset: float

    def scores(self, rows: Rows) -> Sequence[np.ndarray]:
        return [Guarded(self.score, self.offset)(rows)]

    def margins(self, rows: Rows) -> Sequence[np.ndarray]:
        return [self.scores(rows)[0] - self.offset]

    def signs(self, rows: Rows) -> Sequence[np.ndarray]:
        return [np.where(self.margins(rows)[0] < 0, -1, 1)]

    def everything(self, rows: Rows) -> Sequence[np.ndarray]:
        (margins,) = self.margins(rows)
        return [margins < 0, -margins]
