"""Finds weighted quantiles in bounded memory. One scan brackets each, and a second finds it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from daskgmm._types import FloatArray, Rows


@dataclass(frozen=True)
class Ranks:
    """Ascending scores with their weights, thinned to at most about `limit`.

    Thinning moves weight up to the next score that is kept. So the weight at or below a score is
    understated, by at most `error`.
    """

    scores: FloatArray
    weights: FloatArray
    limit: int
    below: float = 0.0  # the weight of the scores under the range that was asked for
    error: float = 0.0

    @classmethod
    def of(cls, scores: FloatArray, weights: FloatArray) -> Ranks:
        """Of scores that are all at hand."""
        order = np.argsort(scores, kind="stable")
        return cls(scores[order], weights[order], len(scores)).thinned()

    @classmethod
    def join(cls, parts: Sequence[Ranks], limit: int) -> Ranks:
        scores = np.concatenate([part.scores for part in parts])
        weights = np.concatenate([part.weights for part in parts])
        order = np.argsort(scores, kind="stable")
        sums = sum(part.below for part in parts), sum(part.error for part in parts)
        return cls(scores[order], weights[order], limit, *sums).thinned()

    def __add__(self, other: Ranks) -> Ranks:
        return Ranks.join([self, other], self.limit)

    def thinned(self) -> Ranks:
        if not len(self.scores):
            return self
        starts = np.flatnonzero(np.r_[True, self.scores[1:] != self.scores[:-1]])
        scores, weights = self.scores[starts], np.add.reduceat(self.weights, starts)
        if len(scores) <= self.limit:
            return Ranks(scores, weights, self.limit, self.below, self.error)
        cumulative = np.cumsum(weights)
        step = cumulative[-1] / self.limit
        kept = np.diff(cumulative // step, prepend=-1) > 0
        kept[-1] = True
        weights = np.diff(cumulative[kept], prepend=0)
        return Ranks(scores[kept], weights, self.limit, self.below, self.error + step)

    def bracket(self, weight: float) -> tuple[float, float]:
        """A range that holds the scores on both sides of the lowest `weight`."""
        cumulative, slack = np.cumsum(self.weights), 1e-9 * self.weights.sum()
        low = int(np.searchsorted(cumulative, weight - self.error - slack)) - 2
        high = int(np.searchsorted(cumulative, weight + slack, "right")) + 1
        return (
            self.scores[low] if low >= 0 else -math.inf,
            self.scores[high] if high < len(self.scores) else math.inf,
        )

    def cut(self, weight: float) -> float:
        """A score below which lies as much as `weight`, rounded down to whole rows and ties.

        Where that would lose more than half, it rounds up instead, if that is nearer.
        """
        cumulative = self.below + np.cumsum(self.weights)
        n = int(np.searchsorted(cumulative, weight + 1e-6 * self.weights.min() + 1e-13 * weight))
        down = cumulative[n - 1] if n else self.below
        if n < len(cumulative) and weight - down > max(down, cumulative[n] - weight):
            n += 1
        if n == 0 or n == len(self.scores):
            edge = self.scores[min(n, len(self.scores) - 1)]
            return edge + (1e-9 if n else -1e-9) * (1 + abs(edge))
        return max(
            (self.scores[n - 1] + self.scores[n]) / 2, np.nextafter(self.scores[n - 1], np.inf)
        )

    def mode(self) -> float:
        """The peak of a Gaussian kernel density, with Silverman's bandwidth from the quartiles."""
        cumulative = np.cumsum(self.weights)
        first, median, third = self.scores[
            np.searchsorted(cumulative / cumulative[-1], [0.25, 0.5, 0.75])
        ]
        bandwidth = 0.9 * (third - first) / 1.34 * min(len(self.scores), self.limit // 2) ** -0.2
        if not bandwidth > 1e-9:
            return median
        # Count from the median, so that a change of unit shifts the bins with the scores.
        cells = (self.scores - median) / bandwidth * 16
        near = abs(cells) < 2**14
        left = np.floor(cells[near])
        share, index = (cells[near] - left) * self.weights[near], left.astype(int) + 2**14
        size = 2**15 + 1
        bins = np.bincount(index, self.weights[near] - share, size) + np.bincount(
            index + 1, share, size
        )
        density = np.convolve(bins, np.exp(-0.5 * (np.arange(-64, 65) / 16) ** 2), "same")
        return median + (int(density.argmax()) - 2**14) * bandwidth / 16


@dataclass(frozen=True)
class RankScores:
    """The question: the `Ranks` of the scores from `low` to `high`."""

    score: Callable[[Rows], FloatArray]
    limit: int = 2**15
    low: float = -math.inf
    high: float = math.inf

    @property
    def size(self) -> int:
        return 2**16  # between its bounds, a block has far fewer scores than `limit`

    def __call__(self, rows: Rows) -> Ranks:
        scores, weights = self.score(rows), rows.explicit_weights()
        below = float(weights[scores < self.low].sum())
        inside = (scores >= self.low) & (scores <= self.high)
        scores, weights = scores[inside], weights[inside]
        if rows.weights is None:
            return Ranks(np.sort(scores), weights, self.limit, below).thinned()
        order = np.argsort(scores)
        return Ranks(scores[order], weights[order], self.limit, below).thinned()
