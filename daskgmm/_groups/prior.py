"""What each group's mixture is expected to be, before its own rows are seen.

The prior is imaginary rows from a template mixture. Groups may also lie far apart for their spread,
as routes do in their air times. Then all components of a group share a *shift* b ~ N(0, B), and the
imaginary rows are moved by the group's estimate of it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskgmm._groups.mixtures import (
    GroupStatistics,
    Mixtures,
    as_matrices,
    diagonals,
    factorize,
    flat,
    layout_of,
    per_component,
)
from daskgmm._groups.rows import GroupedRows
from daskgmm._types import FloatArray


@dataclass(frozen=True)
class Strengths:
    """How many imaginary rows each part of a group's mixture gets."""

    weights: float
    means: float
    covariances: float
    levels: float

    @classmethod
    def equal(cls, rows: float) -> Strengths:
        return cls(rows, rows, rows, rows)


@dataclass(frozen=True)
class Shifts:
    """How the groups' shifts are distributed."""

    covariance: FloatArray  # B, shaped as the covariances of one component in one group
    spread: FloatArray  # (d,): the variance of the groups' means, which their weights add to


@dataclass(frozen=True)
class GroupPrior:
    template: Mixtures  # of one group
    strengths: Strengths
    shifts: Shifts | None = None

    def start(self, rows: GroupedRows) -> Mixtures:
        """The template for each group, moved by a first guess at its shift."""
        start = self.template.repeated(rows.n_groups)
        if self.shifts is None:
            return start
        mean, variance = overall_moments(self.template)
        between, columns = diagonals(self.shifts.covariance)[0, 0], rows.columns
        spread = np.maximum(self.shifts.spread, between)
        slopes = between * columns.weights / (spread * columns.weights + variance)
        doubt = (between * (1 - slopes))[:, None]
        means = start.means + (slopes * (columns.means - mean))[:, None]
        covariances = start.covariances + (as_matrices(doubt) if start.dense else doubt)
        return replace(start, means=means, covariances=covariances, factors=factorize(covariances))

    def shift(self, centred: GroupStatistics) -> tuple[FloatArray, FloatArray]:
        """The (G, 1, d) mean of each group's shift given its rows, and its covariance.

        A component's n rows have a mean that differs from the template's by the shift, by the
        component's own deviation and by chance. The last two have the covariance Σ/m + Σ/n, for m
        imaginary rows.
        """
        assert self.shifts is not None
        template, imaginary = self.template, self.strengths.means * self.template.weights
        evidence = centred.weight * imaginary / (centred.weight + imaginary)
        gaps = evidence[..., None] * (centred.centre - template.means)
        precisions = np.tensordot(evidence, self._precisions, 1)[:, None] + self._shift_precision
        covariance = _inverse(precisions)
        if not template.dense:
            return covariance * (gaps * self._precisions).sum(axis=1, keepdims=True), covariance
        pulls = np.tensordot(gaps, self._precisions, 2)
        return np.einsum("gab,gb->ga", covariance[:, 0], pulls)[:, None], covariance

    def imaginary_rows(self, centred: GroupStatistics) -> tuple[GroupStatistics, FloatArray]:
        """Their statistics, and what the doubt about the shift adds to each covariance.

        The statistics have the weight that holds for the means, and a scatter and counts that are
        in proportion to their own strengths.
        """
        template, strengths = self.template.repeated(len(centred)), self.strengths
        sizes, means, doubt = strengths.means * template.weights, template.means, np.zeros(())
        if self.shifts is not None:
            shift, covariance = self.shift(centred)
            reliance = sizes / (sizes + centred.weight)
            means, doubt = means + shift, per_component(reliance**2, covariance) * covariance
        scatter = per_component(template.weights, template.covariances) * template.covariances
        imaginary = replace(
            GroupStatistics.zeros(template),
            weight=sizes,
            centre=means,
            second=strengths.covariances * scatter,
            counts=strengths.levels * template.weights[..., None] * template.proba,
        )
        return imaginary, doubt

    @property
    def weakest_pull(self) -> float:
        """The least weight, in rows, that the template has in any part of a group's mixture."""
        strengths, template = self.strengths, self.template
        pulls = [strengths.weights] if template.k > 1 else []
        if template.proba.size:
            pulls.append(strengths.levels)
        if template.d:
            pulls += [strengths.covariances, 1 / (1 / strengths.means + self.largest_shift)]
        return min(pulls)

    @property
    def largest_shift(self) -> float:
        """The shifts' variance over that within a component, in the column where it is largest."""
        if self.shifts is None:
            return 0.0
        within = self.template.weights[0] @ self.template.variances[0]
        return float((diagonals(self.shifts.covariance) / within).max())

    @cached_property
    def _precisions(self) -> FloatArray:
        return layout_of(self.template.factors).square(self.template.factors[0])

    @cached_property
    def _shift_precision(self) -> FloatArray:
        assert self.shifts is not None
        return _inverse(self.shifts.covariance)


def overall_moments(template: Mixtures) -> tuple[FloatArray, FloatArray]:
    """The (d,) means and variances of one mixture's rows."""
    weights, means = template.weights[0], template.means[0]
    mean = weights @ means
    return mean, weights @ (template.variances[0] + (means - mean) ** 2)


def _inverse(covariances: FloatArray) -> FloatArray:
    return layout_of(covariances).square(flat(factorize(covariances))).reshape(covariances.shape)
