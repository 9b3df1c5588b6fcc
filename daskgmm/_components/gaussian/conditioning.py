"""Normal components, given some cells.

With Λ the precision of the cells that a row has and g = Λ(x - μ), cell i given the others has the
variance 1/Λᵢᵢ and the mean xᵢ - gᵢ/Λᵢᵢ. So one product with Λ serves all columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from daskgmm._components.conditional import Conditional, by_column
from daskgmm._kernels.conditionals import in_panels, regress
from daskgmm._types import BoolArray, FloatArray, IntArray

_BATCH_VALUES = 2**21  # in the matrices of rows with unlike holes: fewer would cost more calls

Found = tuple[FloatArray, FloatArray, FloatArray]  # a `Conditional`'s log density, means and sds


def condition_diagonal(means: FloatArray, variances: FloatArray, values: FloatArray) -> Conditional:
    cells, means, sds = by_column(values), means[:, :, None], np.sqrt(variances)[:, :, None]
    holes = np.isnan(cells)
    z = np.subtract(cells, means)
    z *= 1 / sds
    log_volumes = np.log(math.tau * variances)
    total = log_volumes.sum(axis=1, keepdims=True)
    if holes.any():
        np.copyto(z, 0.0, where=holes)
        total = np.einsum("kd,dn->kn", log_volumes, 1.0 - holes)
    return Conditional(cells, -(np.einsum("kdn,kdn->kn", z, z) + total) / 2, means, sds)


@dataclass(frozen=True)
class DenseConditioner:
    means: FloatArray  # (k, d)
    precisions: FloatArray  # (k or 1, d, d)
    log_peaks: FloatArray  # (k,)
    _last: list[_Lacking] = field(default_factory=list)  # the next rows will likely need it too

    def __call__(self, values: FloatArray) -> Conditional:
        cells = by_column(values)
        holes = np.isnan(cells)
        if holes[:, :1].any() and (holes == holes[:, :1]).all():
            return self._lacking(holes[:, 0])(cells)
        return assembled(cells, len(self.means), self._complete, self._with_holes)

    @cached_property
    def _panels(self) -> FloatArray:
        return in_panels(self.precisions)

    @cached_property
    def _variances(self) -> FloatArray:
        return 1 / self.precisions.diagonal(axis1=1, axis2=2)

    @cached_property
    def _sds(self) -> FloatArray:
        return np.sqrt(np.broadcast_to(self._variances, self.means.shape))[:, :, None]

    @cached_property
    def _unit_free(self) -> FloatArray:
        """Λ with ones on its diagonal, so that inverting a part of it ignores the units."""
        sds = np.sqrt(self._variances)
        return self.precisions * sds[:, :, None] * sds[:, None, :]

    def _complete(self, cells: FloatArray) -> Found:
        means, squares = regress(cells, self.means, self._panels, self._variances)
        return self.log_peaks[:, None] - squares / 2, means, self._sds

    def _lacking(self, absent: BoolArray) -> _Lacking:
        """`_with_holes`, worked out once for all rows with these holes."""
        for known in self._last[:]:
            if (known.absent == absent).all():
                return known
        units, links = np.sqrt(self._variances), self._unit_free[:, absent]
        part = links[:, :, absent]
        covariances = np.linalg.inv(part)
        slopes = covariances @ links
        matrices = self._unit_free - links.mT @ slopes
        variances = 1 / np.maximum(matrices.diagonal(axis1=1, axis2=2), np.finfo(float).eps)
        variances[:, absent] = covariances.diagonal(axis1=1, axis2=2)
        matrices[:, :, absent] = slopes.mT / variances[:, None, absent]
        matrices /= units[:, :, None] * units[:, None, :]
        log_volumes = np.log(math.tau * self._variances[:, absent]).sum(axis=1)
        log_peaks = self.log_peaks + (log_volumes - np.linalg.slogdet(part)[1]) / 2
        found = _Lacking(absent, self.means, in_panels(matrices), variances * units**2, log_peaks)
        self._last[:] = [found]
        return found

    def _with_holes(self, cells: FloatArray) -> Found:
        """The holes M get C = (Λ_MM)⁻¹ and their mean, and the other cells Λ - Λ_:M C Λ_M:."""
        (k, d), n, holes = self.means.shape, cells.shape[1], np.isnan(cells)
        precisions, units, centres = self._unit_free, self._sds, self.means[:, :, None]
        centred = np.where(holes, 0.0, cells - centres) / units
        pulls = precisions @ centred
        variances, log_volumes = np.empty((len(precisions), d, n)), np.empty((len(precisions), n))
        for rows, absent in _batches(holes, _BATCH_VALUES // (k * d)):
            at = np.s_[:, absent[:, :, None], rows[:, None, :]]
            part = precisions[:, absent[:, :, None], absent[:, None, :]]
            covariances, links = np.linalg.inv(part), precisions[:, absent]
            centred[at] = -covariances @ pulls[at]
            left = 1 - np.einsum("kpmd,kpmd->kdp", covariances @ links, links)
            variances[:, :, rows] = 1 / np.maximum(left, np.finfo(float).eps)[..., None]
            variances[at] = covariances.diagonal(axis1=2, axis2=3)[..., None]
            log_volumes[:, rows] = -np.linalg.slogdet(part)[1][..., None]
        pulls = np.where(holes, 0.0, precisions @ centred)
        log_volumes += np.einsum("kd,dn->kn", np.log(math.tau * self._variances), 1.0 * holes)
        squares = np.einsum("kdn,kdn->kn", pulls, centred)
        means = centres + (centred - pulls * variances) * units
        return self.log_peaks[:, None] + (log_volumes - squares) / 2, means, variances**0.5 * units


@dataclass(frozen=True)
class _Lacking:
    """For rows that all lack the same cells M, one product serves as it does for complete rows.

    Its matrix has the precision of the other cells, and in the columns M what gives the holes'
    regression on them. The holes and their means enter as 0, so they add nothing to the square.
    """

    absent: BoolArray  # (d,)
    means: FloatArray  # (k, d)
    panels: FloatArray
    variances: FloatArray  # (k or 1, d)
    log_peaks: FloatArray  # (k,)

    def __call__(self, cells: FloatArray) -> Conditional:
        centres, zeroed = np.where(self.absent, 0.0, self.means), cells.copy()
        zeroed[self.absent] = 0.0
        means, squares = regress(zeroed, centres, self.panels, self.variances)
        means[:, self.absent] += self.means[:, self.absent, None]
        sds = np.sqrt(np.broadcast_to(self.variances, self.means.shape))[:, :, None]
        return Conditional(cells, self.log_peaks[:, None] - squares / 2, means, sds)


def _batches(holes: BoolArray, most_holes: int) -> Iterator[tuple[IntArray, IntArray]]:
    """(p, r) rows and their (p, m) holes: one pattern for all rows, or a pattern for each."""
    counts = holes.sum(axis=0)
    for m in np.unique(counts):
        rows = np.flatnonzero(counts == m)
        absent = np.nonzero(holes[:, rows].T)[1].reshape(-1, m)
        if (absent == absent[0]).all():
            yield rows[None], absent[:1]
            continue
        step = most_holes // m + 1
        for start in range(0, len(rows), step):
            yield rows[start : start + step, None], absent[start : start + step]


def assembled(
    cells: FloatArray,
    k: int,
    complete: Callable[[FloatArray], Found],
    with_holes: Callable[[FloatArray], Found],
) -> Conditional:
    holed = np.isnan(cells).any(axis=0)
    if not holed.any():
        return Conditional(cells, *complete(cells))
    if holed.all():
        return Conditional(cells, *with_holes(cells))
    log_density, means, sds = complete(np.nan_to_num(cells))
    sds = np.broadcast_to(sds, (k, *cells.shape)).copy()
    log_density[:, holed], means[:, :, holed], sds[:, :, holed] = with_holes(cells[:, holed])
    return Conditional(cells, log_density, means, sds)
