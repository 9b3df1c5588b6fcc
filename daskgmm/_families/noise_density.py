"""The E-step with a background: p(x) = (1 - ε) Σⱼ πⱼ p(x | θⱼ) + ε / V."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from daskgmm._families.box import Background
from daskgmm._families.family import Density, Parameters, Posterior
from daskgmm._families.statistics import WrappingStatistics
from daskgmm._types import NOISE, FloatArray, Rows

_PROBABILITIES = 2**19  # that are held at once, unless all are wanted
_SURELY_NOISE = 1e-12  # a row with less probability of anything else adds to no component


@dataclass(frozen=True)
class NoisyParameters:
    components: Parameters
    noise: float  # ε

    def __getitem__(self, components: np.ndarray) -> NoisyParameters:
        return NoisyParameters(self.components[components], self.noise)


@dataclass(frozen=True)
class NoisyStatistics(WrappingStatistics):
    """Each component carries a part of the noise, so that merging and reordering lose none."""

    components: Any  # their own family's statistics
    noise: FloatArray  # (k,): in sum, the weight of the noise

    @property
    def total(self) -> float:
        return float(self.weight.sum() + self.noise.sum())


class NoisyDensity(Density):
    """The offsets are those of a row that is known to be no noise."""

    parameters: NoisyParameters

    @cached_property
    def foreground(self) -> Density:
        family, parameters = self.family.foreground(self.parameters)
        return family.density(self.offsets + math.log1p(-self.parameters.noise), parameters)

    @cached_property
    def background(self) -> Background:
        background = self.family.background(self.parameters)
        assert background is not None
        return background

    @property
    def noise_score(self) -> float:
        """log(ε / V)"""
        return math.log(self.background.weight) - self.background.box.log_volume

    def evaluate(
        self,
        rows: Rows,
        *,
        statistics: bool = False,
        scores: bool = False,
        proba: bool = False,
        rough: bool = False,
    ) -> Posterior:
        """Score the rows, then sum them with each weight times the chance of being no noise."""
        weights, holes = rows.explicit_weights(), self.background.box.hole_entropy(rows)
        own, own_holes, best, labels, shares = self._scored(rows, proba, rough)
        level = self.noise_score + holes
        log_density = np.logaddexp(own, level)
        signal, noise = np.exp(own - log_density), np.exp(level - log_density)
        best *= signal
        totals = None
        if statistics:
            kept = signal > _SURELY_NOISE
            thinned = Rows(rows.values, weights * signal, rows.has_holes)
            found = self.foreground.evaluate(
                thinned if kept.all() else thinned[kept], statistics=True, rough=rough
            )
            parts = np.exp(self.offsets - self.offsets.max())
            totals = NoisyStatistics.of(
                found.statistics, parts / parts.sum() * (weights * noise).sum()
            )
        return Posterior(
            log_likelihood=float((weights * log_density).sum()),
            entropy=-float((weights * np.log(np.maximum(best, noise))).sum()),
            statistics=totals,
            log_density=log_density,
            labels=np.where(noise > best, NOISE, labels),
            proba=shares * (weights * signal)[:, None] if proba else shares,
            unit_offset=signal * own_holes + noise * holes if rows.has_holes else 0.0,
            noise=weights * noise,
        )

    def expectations(self, rows: Rows) -> FloatArray:
        noise = self.evaluate(Rows(rows.values, None, True)).noise
        assert noise is not None
        own = self.foreground.expectations(rows)
        return own * (1 - noise[:, None]) + np.outer(noise, self.background.box.centre)

    def _scored(self, rows: Rows, proba: bool, rough: bool) -> tuple[np.ndarray, ...]:
        """The components' log density, hole entropy, top probability, label and probabilities."""
        n, k = len(rows), len(self.offsets)
        log_density, hole_entropy, best = np.empty((3, n))
        labels, shares = np.empty(n, np.int64), np.empty((n if proba else 0, k))
        step = _PROBABILITIES // k + 1
        for start in range(0, n, step):
            at = slice(start, start + step)
            some = Rows(rows.values[at], None, rows.has_holes)
            found = self.foreground.evaluate(some, proba=True, rough=rough)
            log_density[at], hole_entropy[at] = found.log_density, found.unit_offset
            labels[at], best[at] = found.labels, found.proba[np.arange(len(some)), found.labels]
            if proba:
                shares[at] = found.proba
        return log_density, hole_entropy, best, labels, shares
