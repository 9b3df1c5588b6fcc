"""A uniform distribution over a box, which is the background of the numeric columns."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from daskgmm._components.component import ColumnMoments, Component, Responsibilities
from daskgmm._components.conditional import Conditional, by_column
from daskgmm._components.prior import Prior
from daskgmm._components.statistics import Statistics
from daskgmm._types import FloatArray, IntArray


@dataclass(frozen=True)
class Uniform(Component):
    """One cluster, whose parameters are the box's (2, d) low and high ends. EM never moves them.

    The box sets the density, which also holds outside it, so that a far new row is noise too.
    """

    name = "uniform"

    def log_prob(self, box: FloatArray, values: FloatArray) -> FloatArray:
        return -np.einsum("nd,d->n", ~np.isnan(values), np.log(box[1] - box[0]))[None]

    def statistics(
        self, values: FloatArray, resp: Responsibilities, box: FloatArray | None
    ) -> Statistics:
        return Statistics(resp.sum(axis=1))

    def maximize(self, statistics: Statistics, prior: Prior, box: FloatArray | None) -> FloatArray:
        assert box is not None
        return box

    def expected_log_prob(self, box: FloatArray, statistics: Statistics) -> FloatArray:
        return -statistics.weight * np.log(box[1] - box[0]).sum()

    def n_parameters(self, k: int) -> int:
        """As in mclust, the volume counts as one parameter."""
        return 1

    def moments(self, box: FloatArray) -> ColumnMoments:
        variances = np.diff(box, axis=0) ** 2 / 12
        return ColumnMoments(box.mean(axis=0, keepdims=True), variances, variances)

    def draw(self, box: FloatArray, labels: IntArray, rng: np.random.Generator) -> FloatArray:
        return rng.uniform(box[0], box[1], (len(labels), self.d))

    def condition(self, box: FloatArray, values: FloatArray) -> Conditional:
        means, sds = box.mean(axis=0), (box[1] - box[0]) / math.sqrt(12)
        log_density = self.log_prob(box, values)
        return Conditional(by_column(values), log_density, means[None, :, None], sds[None, :, None])
