"""How normal a row is: the detector's scores."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskgmm._encoding.encoding import Encoding
from daskgmm._model.density import Density
from daskgmm._types import SUM_ERROR, BoolArray, FloatArray, Rows, checked

Score = Callable[[Rows], FloatArray]  # higher is more normal

# Saved detectors score by the next three numbers, so they never change.
# A light component's log density is lowered by this, to that of a row 6 sd from a heavy one.
_MARKDOWN = 20.0
# An isolated row loses this much score for each unit of log density below the level.
_ISOLATED_WEIGHT = 4.0
# The log-odds of a certain verdict.
_CERTAIN = 700.0

# A component is clearly lighter than another if it has at most this share of its weight.
UNEQUAL = 0.75
# The spread of one normal column's log density. Repeated rows could leave a spread of 0.
_LEAST_SPREAD = 0.3


def lightest(weights: FloatArray, together: float) -> BoolArray:
    """The lightest components that together hold at most this share."""
    order, light = np.argsort(weights, kind="stable"), np.zeros(len(weights), bool)
    light[order[:-1]] = np.cumsum(weights[order])[:-1] <= together + SUM_ERROR
    return light


def marked_down(density: Density, light: BoolArray, leads: FloatArray | float) -> Density:
    """The density with less weight on its light components, which may consist of anomalies.

    They are not dropped, since the rows of a small ordinary cluster would then rank below all.
    """
    return replace(density, offsets=density.offsets - (_MARKDOWN + leads) * light)


def measure_leads(density: Density, light: BoolArray, rows: Rows) -> FloatArray:
    """By how much the mean log density of each light component's rows exceeds the heavy ones'.

    A tight group gains log density in every column, so no fixed markdown would bring it down.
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
        """The spread is half of the interquartile range."""
        scores = self(rows)
        first, median, third = (quantile(scores, rows, share) for share in (0.25, 0.5, 0.75))
        return median, max((third - first) / 2, _LEAST_SPREAD)


@dataclass(frozen=True)
class Blend:
    """A soft minimum, -log mean exp(-z), of standardised scores z."""

    parts: Sequence[tuple[Score, float, float]]  # each with its median and its spread

    def __call__(self, rows: Rows) -> FloatArray:
        standard = [(score(rows) - median) / spread for score, median, spread in self.parts]
        return np.log(len(standard)) - np.logaddexp.reduce(np.negative(standard), axis=0)


@dataclass(frozen=True)
class IsolatedFirst:
    """A score that is lowered for the rows whose log density in a fine mixture is below `level`."""

    score: Score
    fine: Density
    level: float

    def __call__(self, rows: Rows) -> FloatArray:
        shortfall = np.maximum(self.level - self.fine.unit_free_score(rows), 0)
        return self.score(rows) - _ISOLATED_WEIGHT * shortfall


@dataclass(frozen=True)
class Formula:
    """What turns the densities of some mixtures into one score."""

    light: Sequence[BoolArray]  # for each mixture, the components that may be anomalous groups
    leads: Sequence[FloatArray]  # by how much their rows outscore the others'
    # For each run of mixtures that is blended: its length, its median and its spread.
    views: Sequence[tuple[int, float, float]] = ()
    isolated_level: float | None = None  # of the last mixture, which then counts only below it

    @classmethod
    def of(cls, densities: Sequence[Density], light: Sequence[BoolArray], rows: Rows) -> Formula:
        pairs = zip(densities, light, strict=True)
        return cls(light, [measure_leads(*pair, rows) for pair in pairs])

    def check(self) -> None:
        """Whether the views, as a file gave them, describe the mixtures."""
        if not self.views:
            return
        lengths, _, spreads = checked(self.views, "views", (len(self.views), 3)).T
        blended = len(self.light) if self.isolated_level is None else len(self.light) - 1
        whole = all(isinstance(length, int) for length, *_ in self.views)
        if not whole or lengths.sum() != blended or lengths.min() < 1 or spreads.min() <= 0:
            raise ValueError("views do not describe the mixtures")

    def marked(self, densities: Sequence[Density]) -> list[Density]:
        return list(map(marked_down, densities, self.light, self.leads))

    def score(self, densities: Sequence[Density]) -> Score:
        marked = self.marked(densities)
        if self.isolated_level is None:
            return self._combined(marked)
        return IsolatedFirst(self._combined(marked[:-1]), marked[-1], self.isolated_level)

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
    least: float = sys.maxsize  # above every score, and finite so that a cut can lie midway to it

    def __call__(self, rows: Rows) -> FloatArray:
        scores = self.score(rows)
        if rows.has_missing:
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
        # A negative value in a log-scaled column is impossible, but it would change no odds.
        if self.encoding.log_scaled:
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
