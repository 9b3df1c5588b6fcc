"""How normal a row is: the detector's scores."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskgmm._encoding.encoding import Encoding
from daskgmm._model.density import Density
from daskgmm._types import BoolArray, FloatArray, Rows, checked

Score = Callable[[Rows], FloatArray]  # higher is more normal

# Saved detectors score by these two, so they never change.
_MARKDOWN = 20.0  # nats: a light component's rows then rank with rows 6 sd from a heavy one
_STRAY_WEIGHT = 4.0  # lost for each nat below the stray level: enough to outrank a markdown

_CERTAIN = 700.0  # log-odds
_LEAST_SPREAD = 0.5  # nats: about one normal column's. Repeated rows may leave none.
_ABOVE_ALL = 1e9  # a score that no cut reaches


def lightest(weights: FloatArray, together: float) -> BoolArray:
    """The lightest components that together hold at most this share."""
    order, light = np.argsort(weights, kind="stable"), np.zeros(len(weights), bool)
    light[order[:-1]] = np.cumsum(weights[order])[:-1] <= together + 1e-12
    return light


def marked_down(density: Density, light: BoolArray, leads: FloatArray | float) -> Density:
    """Anomalies may have a component of their own. Dropping it would condemn ordinary ones too."""
    return replace(density, offsets=density.offsets - (_MARKDOWN + leads) * light)


def measure_leads(density: Density, light: BoolArray, rows: Rows) -> FloatArray:
    """By how many nats each light component's rows outscore the heavy ones', on average.

    A tight group gains nats in every column, so no fixed markdown would bring it down.
    """
    if not light.any():
        return np.zeros(len(light))
    found, k = density.evaluate(rows, scores=True), len(light)
    weights = rows.explicit_weights()
    sizes = np.bincount(found.labels, weights, k)
    totals = np.bincount(found.labels, weights * found.unit_free_score, k)
    leads, judged = np.zeros(k), light & (sizes > 0) & sizes[~light].any()
    if judged.any():
        leads[judged] = totals[judged] / sizes[judged] - totals[~light].sum() / sizes[~light].sum()
    return np.maximum(leads, 0)


def quantile(scores: FloatArray, rows: Rows, share: float) -> float:
    return float(np.quantile(scores, share, weights=rows.explicit_weights(), method="inverted_cdf"))


@dataclass(frozen=True)
class MeanScore:
    """The mean of several log densities."""

    densities: Sequence[Density]

    def __call__(self, rows: Rows) -> FloatArray:
        return np.mean([density.unit_free_score(rows) for density in self.densities], axis=0)

    def median_and_spread(self, rows: Rows) -> tuple[float, float]:
        scores = self(rows)
        first, median, third = (quantile(scores, rows, share) for share in (0.25, 0.5, 0.75))
        return median, max(third - first, _LEAST_SPREAD)


@dataclass(frozen=True)
class Blend:
    """-log mean exp(-z) of standardised scores z: their mean if they agree, or else the lowest."""

    parts: Sequence[tuple[Score, float, float]]  # each with its median and its spread

    def __call__(self, rows: Rows) -> FloatArray:
        standard = [(score(rows) - median) / spread for score, median, spread in self.parts]
        return np.log(len(standard)) - np.logaddexp.reduce(np.negative(standard), axis=0)


@dataclass(frozen=True)
class StraysFirst:
    """A score that also falls as far as a fine density is below `level`."""

    score: Score
    fine: Density
    level: float

    def __call__(self, rows: Rows) -> FloatArray:
        shortfall = np.maximum(self.level - self.fine.unit_free_score(rows), 0)
        return self.score(rows) - _STRAY_WEIGHT * shortfall


@dataclass(frozen=True)
class Formula:
    """What turns the densities of some mixtures into one score."""

    light: Sequence[BoolArray]  # for each mixture, the components that may be anomalous groups
    leads: Sequence[FloatArray]  # by how much their rows outscore the others'
    # For each run of mixtures that is blended: its length, its median and its spread.
    views: Sequence[tuple[int, float, float]] = ()
    stray_level: float | None = None  # of the last mixture, which then counts only below it

    @classmethod
    def of(cls, densities: Sequence[Density], light: Sequence[BoolArray], rows: Rows) -> Formula:
        pairs = zip(densities, light, strict=True)
        return cls(light, [measure_leads(*pair, rows) for pair in pairs])

    def check(self) -> None:
        """Whether the views, as a file gave them, describe the mixtures."""
        if not self.views:
            return
        lengths, _, spreads = checked(self.views, "views", (len(self.views), 3)).T
        blended = len(self.light) if self.stray_level is None else len(self.light) - 1
        whole = all(isinstance(length, int) for length, *_ in self.views)
        if not whole or lengths.sum() != blended or lengths.min() < 1 or spreads.min() <= 0:
            raise ValueError("views do not describe the mixtures")

    def marked(self, densities: Sequence[Density]) -> list[Density]:
        return list(map(marked_down, densities, self.light, self.leads))

    def score(self, densities: Sequence[Density]) -> Score:
        marked = self.marked(densities)
        if self.stray_level is None:
            return self._combined(marked)
        return StraysFirst(self._combined(marked[:-1]), marked[-1], self.stray_level)

    def _combined(self, densities: Sequence[Density]) -> Score:
        if not self.views:
            return MeanScore(densities)
        parts, first = [], 0
        for length, median, spread in self.views:
            parts.append((MeanScore(densities[first : first + length]), median, spread))
            first += length
        return Blend(parts)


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

    score: Score
    least: float = _ABOVE_ALL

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

    score: Score
    offset: float
    encoding: Encoding

    def scores(self, rows: Rows) -> Sequence[np.ndarray]:
        scores = Guarded(self.score, self.offset)(rows)
        if self.encoding.amounts:  # a negative one lowers all components alike, and so no odds
            negative = self.encoding.has_negative(rows.values)
            scores[negative] = np.minimum(scores[negative], self.offset - _CERTAIN)
        return [scores]

    def margins(self, rows: Rows) -> Sequence[np.ndarray]:
        return [self.scores(rows)[0] - self.offset]

    def signs(self, rows: Rows) -> Sequence[np.ndarray]:
        return [np.where(self.margins(rows)[0] < 0, -1, 1)]

    def everything(self, rows: Rows) -> Sequence[np.ndarray]:
        (margins,) = self.margins(rows)
        return [margins < 0, -margins]
