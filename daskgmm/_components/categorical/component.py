"""A categorical distribution for each coded column. The parameters are (k, slots) probabilities.

A level's probability in a cluster is its share of all rows, times (n + a) / (e + a). Here n is its
count in the cluster, e the count that its share leads one to expect there, and a the prior's
imaginary rows. A rare level is given a few of those, so that it has little influence. A common one
is given almost none.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskgmm._components.categorical.codec import CategoricalCodec
from daskgmm._components.categorical.counts import LevelCounts
from daskgmm._components.component import (
    ColumnMoments,
    Component,
    Cost,
    LevelTable,
    Responsibilities,
)
from daskgmm._components.conditional import CodedCells, Conditional
from daskgmm._components.prior import IMAGINARY_ROWS, Prior, shortfall
from daskgmm._components.statistics import EMPTY
from daskgmm._encoding.slots import Slots
from daskgmm._kernels.levels import padded
from daskgmm._types import FloatArray, IntArray

# More imaginary rows would steady predictions, but cost small, real classes their likelihood.
_ROWS_IF_COMMON = 0.015
_COMMON_SHARE = 0.025  # a level is common if it has this share of all rows,
_COMMON_COUNT = 5  # and if this many of a cluster's rows are expected to have it
# This share of a start's counts is spread over all levels, because EM is slow to leave a 0.
_START_SMOOTHING = 0.2
_LEVEL_WORK = 4  # a lookup and a count cost about as much as this many multiplications


@dataclass(frozen=True)
class Categorical(Component):
    slots: Slots

    name = "categorical"
    codec = CategoricalCodec()
    is_separable = True

    def log_prob(self, proba: FloatArray, codes: FloatArray) -> FloatArray:
        return CodedCells.of(codes, self.slots.log_proba(proba)).log_density

    def statistics(
        self, codes: FloatArray, resp: Responsibilities, proba: FloatArray | None
    ) -> LevelCounts:
        counts = self.slots.counts(codes, resp)
        if proba is None:
            counts += _START_SMOOTHING * (self.slots.expected(counts) - counts)
        return LevelCounts(resp.sum(axis=1), counts)

    def maximize(
        self, statistics: LevelCounts, prior: Prior, previous: FloatArray | None
    ) -> FloatArray:
        slots, rows = self.slots, statistics.counts.clip(min=0) / prior.row_weight
        expected, imaginary = slots.expected(rows), EMPTY  # no probability may be exactly 0
        if prior.smooths_levels:
            rarity = np.maximum(
                shortfall(slots.shares, _COMMON_SHARE), shortfall(expected, _COMMON_COUNT)
            )
            imaginary = max(prior.level_rows, _ROWS_IF_COMMON) + IMAGINARY_ROWS * rarity**2
            imaginary += prior.level_share * expected
        return slots.normalized(slots.shares * (rows + imaginary) / (expected + imaginary))

    def expected_log_prob(self, proba: FloatArray, statistics: LevelCounts) -> FloatArray:
        return (statistics.counts * self.slots.log_proba(proba)).sum(axis=1)

    def n_parameters(self, k: int) -> int:
        return k * (
            int(self.slots.informative.sum())
            - sum(not each.is_implied for each in self.slots.columns)
        )

    def moments(self, proba: FloatArray) -> ColumnMoments:
        """Those of the levels' indicators, so each array is (k, slots)."""
        variances = proba * (1 - proba)
        return ColumnMoments(proba, variances, variances)

    def draw(self, proba: FloatArray, labels: IntArray, rng: np.random.Generator) -> FloatArray:
        """Each column inverts one cumulative sum, in which cluster j runs from j to j + 1."""
        codes, starts = np.empty((len(labels), self.d)), self.slots.starts
        for column in range(self.d):
            cumulative = proba[:, starts[column] : starts[column + 1] - 1].cumsum(axis=1)
            bounds = cumulative / cumulative[:, -1:] + np.arange(len(proba))[:, None]
            uniform = np.minimum(labels + rng.random(len(labels)), np.nextafter(labels + 1, 0))
            places = np.searchsorted(bounds.ravel(), uniform, "right")
            codes[:, column] = starts[column] + places % cumulative.shape[1]
        return codes

    def cost(self, k: int) -> Cost:
        return Cost(k * len(self.slots.shares), k * _LEVEL_WORK * self.d, 1)

    def condition(self, proba: FloatArray, codes: FloatArray) -> Conditional:
        coded, nothing = (
            CodedCells.of(codes, self.slots.log_proba(proba)),
            np.empty((len(proba), 0, 1)),
        )
        return Conditional(np.empty((0, len(codes))), coded.log_density, nothing, nothing, coded)

    def expected_statistics(self, proba: FloatArray, sizes: FloatArray) -> LevelCounts:
        return LevelCounts(sizes, proba * sizes[:, None])

    def compile(self, offsets: FloatArray, proba: FloatArray) -> LevelTable:
        return LevelTable(padded(self.slots.log_proba(proba)))
