"""What each group's mixture is expected to be, before its own rows are seen.

The prior is imaginary rows from a template mixture. Groups may also lie far apart for their spread,
as routes do in their air times. Then all components of a group share a *shift* b ~ N(0, B), and the
imaginary rows are moved by the group's estimate of it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskgmm._components.prior import shortfall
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
    # A group with fewer rows could not be fitted alone. However weak the strength that suits the
    # others, its covariances get up to one imaginary row.
    rows_needed: float = 0.0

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

    def covariance_rows(self, sizes: FloatArray) -> FloatArray:
        """The imaginary rows in the covariances of components that have (G, k) real ones."""
        strength, shares = self.strengths.covariances, self.template.weights
        if strength >= 1 or not self.rows_needed:
            return strength * shares
        return shortfall(sizes.sum(axis=1, keepdims=True), self.rows_needed).clip(strength) * shares

    def with_imaginary_rows(self, centred: GroupStatistics) -> tuple[GroupStatistics, FloatArray]:
        """The statistics of both kinds of rows, and what doubt about the shift adds to covariances.

        The means, the scatter and the counts each get the imaginary rows of their own strength.
        """
        template, strengths, dense = self.template, self.strengths, self.template.dense
        imaginary, means, doubt = strengths.means * template.weights, template.means, np.zeros(())
        reliance = imaginary / (imaginary + centred.weight)
        if self.shifts is not None:
            shift, covariance = self.shift(centred)
            means, doubt = means + shift, per_component(reliance**2, covariance) * covariance
        gaps = means - centred.centre
        pulled = (reliance * centred.weight)[..., None] * gaps
        second = centred.second + (pulled[..., None] * gaps[:, :, None] if dense else pulled * gaps)
        second += per_component(self.covariance_rows(centred.weight), second) * template.covariances
        return replace(
            centred,
            weight=centred.weight + strengths.weights * template.weights,
            centre=centred.centre + reliance[..., None] * gaps,
            second=second,
            counts=centred.counts + strengths.levels * template.weights[..., None] * template.proba,
        ), doubt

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
