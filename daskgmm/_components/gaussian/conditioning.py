"""Normal components, given some of each row's values.

With Λ the precision of the values that a row has and g = Λ(x - μ), value i given the others has the
variance 1/Λᵢᵢ and the mean xᵢ - gᵢ/Λᵢᵢ. So one product with Λ serves all columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from daskgmm._components.conditional import Conditional, by_column
from daskgmm._kernels.conditionals import regress
from daskgmm._kernels.layout import in_panels
from daskgmm._types import BoolArray, FloatArray, IntArray

_BATCH_VALUES = 2**21  # in the matrices for many patterns; fewer would cost more calls

# The log density, means, sds and missing entropy of a `Conditional`.
Found = tuple[FloatArray, FloatArray, FloatArray, FloatArray | float]


def condition_diagonal(means: FloatArray, variances: FloatArray, values: FloatArray) -> Conditional:
    cells, means, sds = by_column(values), means[:, :, None], np.sqrt(variances)[:, :, None]
    missing = np.isnan(cells)
    z = np.subtract(cells, means)
    z *= 1 / sds
    log_volumes = np.log(math.tau * variances) / 2
    total, entropy = log_volumes.sum(axis=1, keepdims=True), np.zeros((1, 1))
    if missing.any():
        np.copyto(z, 0.0, where=missing)
        total, entropy = log_volumes @ (1.0 - missing), (log_volumes + 0.5) @ missing
    log_density = -np.einsum("kdn,kdn->kn", z, z) / 2 - total
    return Conditional(cells, log_density, means, sds, missing_entropy=entropy)


class _Patterns(NamedTuple):
    """For each cluster and each of p patterns, what follows from lacking the m columns M.

    The missing values have the covariance C = (Λ_MM)⁻¹, and the other values have the precision
    Λ - Λ_:M C Λ_M:.
    """

    slopes: FloatArray  # (k, p, m, d): C Λ_M:, which gives x̂_M - μ_M = -slopes (x - μ)
    variances: FloatArray  # (k, p, d): of each value, given those that the row has besides
    log_volumes: FloatArray  # (k, p): ½ log|2πC|


@dataclass(frozen=True)
class DenseConditioner:
    means: FloatArray  # (k, d)
    precisions: FloatArray  # (k or 1, d, d)
    log_peaks: FloatArray  # (k,)
    _last: list[_OnePattern] = field(default_factory=list)  # the next rows will likely need it too

    def __call__(self, values: FloatArray) -> Conditional:
        cells = by_column(values)
        missing = np.isnan(cells)
        if missing[:, :1].any() and (missing == missing[:, :1]).all():
            return self._one_pattern(missing[:, 0])(cells)
        return assembled(cells, len(self.means), self._complete, self._incomplete)

    @cached_property
    def _panels(self) -> FloatArray:
        return in_panels(self.precisions)

    @cached_property
    def _variances(self) -> FloatArray:
        return 1 / self.precisions.diagonal(axis1=1, axis2=2)

    def _complete(self, cells: FloatArray) -> Found:
        means, squares = regress(cells, self.means, self._panels, self._variances)
        return self.log_peaks[:, None] - squares / 2, means, _sds(self._variances, self.means), 0.0

    def _patterns(self, absent: IntArray) -> _Patterns:
        """`absent` is (p, m). Λ_MM is inverted with ones on its diagonal to be free of units."""
        units = np.sqrt(self._variances)[:, absent, None]
        links = self.precisions[:, absent] * units
        block = self.precisions[:, absent[:, :, None], absent[:, None, :]] * units * units.mT
        inverse = np.linalg.inv(block)
        slopes = inverse @ links
        left = 1 - np.einsum("kpmd,kpmd->kpd", slopes, links) * self._variances[:, None]
        variances = self._variances[:, None] / np.maximum(left, np.finfo(float).eps)
        own = inverse.diagonal(axis1=2, axis2=3) * units[..., 0] ** 2
        variances[:, np.arange(len(absent))[:, None], absent] = own
        log_volumes = (
            np.log(math.tau * units[..., 0] ** 2).sum(axis=2) - np.linalg.slogdet(block)[1]
        )
        return _Patterns(slopes * units, variances, log_volumes / 2)

    def _one_pattern(self, missing: BoolArray) -> _OnePattern:
        for known in self._last[:]:
            if (known.missing == missing).all():
                return known
        slopes, variances, log_volumes = (
            a[:, 0] for a in self._patterns(np.flatnonzero(missing)[None])
        )
        matrices = self.precisions - self.precisions[:, :, missing] @ slopes
        matrices[:, :, missing] = slopes.mT / variances[:, None, missing]
        panels = in_panels(matrices)
        found = _OnePattern(missing, self.means, panels, variances, self.log_peaks, log_volumes)
        self._last[:] = [found]
        return found

    def _incomplete(self, cells: FloatArray) -> Found:
        (k, d), n, missing = self.means.shape, cells.shape[1], np.isnan(cells)
        centres, distinct = self.means[:, :, None], len(self.precisions)
        centred = np.where(missing, 0.0, cells - centres)
        variances, log_volumes = np.empty((distinct, d, n)), np.empty((distinct, n))
        for rows, absent in _batches(missing, _BATCH_VALUES // (k * d)):
            found, own = self._patterns(absent), centred[:, :, rows].transpose(0, 2, 1, 3)
            centred[:, absent[:, :, None], rows[:, None, :]] = -(found.slopes @ own)
            variances[:, :, rows] = found.variances.mT[..., None]
            log_volumes[:, rows] = found.log_volumes[..., None]
        gradients = np.where(missing, 0.0, self.precisions @ centred)
        squares = np.einsum("kdn,kdn->kn", gradients, centred)
        log_density = self.log_peaks[:, None] + log_volumes - squares / 2
        means = centres + centred - gradients * variances
        sds = np.sqrt(np.broadcast_to(variances, means.shape))  # tied clusters have one in all
        return log_density, means, sds, log_volumes + missing.sum(axis=0) / 2


@dataclass(frozen=True)
class _OnePattern:
    """For rows that all lack the same columns M, one product serves as it does for complete rows.

    Its matrix has the precision of the other columns, and in the columns M what gives the missing
    values' regression on them. Those values and their means enter as 0, and add no square.
    """

    missing: BoolArray  # (d,)
    means: FloatArray  # (k, d)
    panels: FloatArray
    variances: FloatArray  # (k or 1, d)
    log_peaks: FloatArray  # (k,)
    log_volumes: FloatArray  # (k or 1,)

    def __call__(self, cells: FloatArray) -> Conditional:
        centres, zeroed = np.where(self.missing, 0.0, self.means), cells.copy()
        zeroed[self.missing] = 0.0
        means, squares = regress(zeroed, centres, self.panels, self.variances)
        means[:, self.missing] += self.means[:, self.missing, None]
        log_density = (self.log_peaks + self.log_volumes)[:, None] - squares / 2
        sds, entropy = (
            _sds(self.variances, self.means),
            self.log_volumes[:, None] + self.missing.sum() / 2,
        )
        return Conditional(cells, log_density, means, sds, missing_entropy=entropy)


def _sds(variances: FloatArray, means: FloatArray) -> FloatArray:
    return np.sqrt(np.broadcast_to(variances, means.shape))[:, :, None]


def _batches(missing: BoolArray, most_missing: int) -> Iterator[tuple[IntArray, IntArray]]:
    """(p, r) rows and the (p, m) columns that they lack: one pattern for all, or one for each."""
    counts = missing.sum(axis=0)
    for m in np.unique(counts):
        rows = np.flatnonzero(counts == m)
        absent = np.nonzero(missing[:, rows].T)[1].reshape(-1, m)
        if (absent == absent[0]).all():
            yield rows[None], absent[:1]
            continue
        step = most_missing // m + 1
        for start in range(0, len(rows), step):
            yield rows[start : start + step, None], absent[start : start + step]


def assembled(
    cells: FloatArray,
    k: int,
    of_complete: Callable[[FloatArray], Found],
    of_incomplete: Callable[[FloatArray], Found],
) -> Conditional:
    """Calls one function for the complete rows and one for the others, and joins the results."""
    at = np.isnan(cells).any(axis=0)
    if not at.any() or at.all():
        log_density, means, sds, entropy = (of_incomplete if at.any() else of_complete)(cells)
        return Conditional(cells, log_density, means, sds, missing_entropy=entropy)
    log_density, means, sds, _ = of_complete(np.nan_to_num(cells))
    sds, entropy = np.broadcast_to(sds, (k, *cells.shape)).copy(), np.zeros(log_density.shape)
    log_density[:, at], means[:, :, at], sds[:, :, at], entropy[:, at] = of_incomplete(cells[:, at])
    return Conditional(cells, log_density, means, sds, missing_entropy=entropy)
