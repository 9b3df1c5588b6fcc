"""The directions in which the rows do not vary at all."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import qr
from scipy.linalg.lapack import dpotrf

from daskgmm._summaries.column_types import FINE, ColumnTypes
from daskgmm._summaries.heaps import HEAP_SHARE
from daskgmm._summaries.sample import FEWEST_ROWS, SOME_ROWS, Sample
from daskgmm._types import ROUNDING, BoolArray, FloatArray, IntArray

# Variances here are in units of the squared column scales.
_NO_VARIANCE = 1e-10  # anything less is rounding error, even in float32
# Every cluster gets this variance in such a direction. With less, the rounding of its covariance
# would decide where a row goes that is slightly off the constraint.
_VARIANCE = 1e-5
# A constraint still holds if a few rows break it, as with a mistyped total. More may be a cluster.
_MOST_VIOLATIONS = 10
_MOST_WIDENING = 1000  # their errors may multiply `_VARIANCE` by this; more would blur other axes
_VIOLATION = 40  # a row breaks a constraint if it lies this many squared sds out on the thin axes
_DIGITS = np.arange(3, 7)  # how many significant digits a text file may have kept


class _Allowance(NamedTuple):
    """How far a constraint may be broken."""

    rows: int
    squares: float  # the sum of those rows' squared errors


@dataclass(frozen=True)
class NullSpace:
    """Directions without variance: a total, a one-hot block, a column repeated in another unit."""

    normals: FloatArray  # (m, d): V, with V (x - origin) = 0 for every row x
    directions: FloatArray  # (m, d): B, with V Bᵀ = I
    origin: FloatArray  # (d,)
    variances: FloatArray  # (m,): of V x, in every component

    @classmethod
    def of(cls, sample: Sample, types: ColumnTypes, strict: bool) -> NullSpace | None:
        """None if the complete rows vary in every direction, or are too few to tell.

        The variance covers the rows that break a constraint. If `strict` it does not, so that a
        detector flags them.
        """
        if sample.rows.has_missing:
            sample = sample[~np.isnan(sample.values).any(axis=1)]
        values, single = sample.values, sample.counts <= 1
        d = values.shape[1]
        if d < 2 or len(values) < d + FEWEST_ROWS:
            return None
        if not strict and _varies_widely(values, types):
            return None
        squares = np.inf if strict else _MOST_WIDENING * _VARIANCE * len(values)
        allowed = _Allowance(min(int(HEAP_SHARE * len(values)), _MOST_VIOLATIONS), squares)
        # Most tables have no constraint, which a few of their rows show cheaply.
        few = slice(None, None, max(len(values) // (4 * d + 200), 1))
        if few.step > 1 and not len(_flat_normals(values[few], single[few], types, allowed)):
            return None
        if not len(flat := _flat_normals(values, single, types, allowed)):
            return None
        basis = np.linalg.qr((flat * types.scale).T)[0].T  # orthonormal in local units
        normals = basis / types.scale
        residuals = (values - values[0]) @ normals.T
        if strict:
            errors = abs(residuals - np.median(residuals, axis=0)).max(axis=1)
            residuals = residuals[np.argsort(errors)[: len(values) - allowed.rows]]
        variances = residuals.var(axis=0) + (ROUNDING if strict else _VARIANCE)
        origin = values[0] + residuals.mean(axis=0) @ (basis * types.scale)
        return cls(normals, basis * types.scale, origin, variances)

    @property
    def covariance(self) -> FloatArray:
        """(d, d): what every component has in these directions."""
        return (self.directions.T * self.variances) @ self.directions

    @property
    def shares(self) -> FloatArray:
        """(d,): each column's part in these directions, from 0 to 1."""
        return np.asarray((self.normals * self.directions).sum(axis=0))

    @property
    def involves(self) -> BoolArray:
        """(d,): the columns that take part in a constraint."""
        return self.shares > _VARIANCE

    def dependent_columns(self, types: ColumnTypes) -> IntArray:
        """One column for each constraint, so chosen that the other columns determine them."""
        return qr(self.normals * types.scale, mode="r", pivoting=True)[1][: len(self.normals)]

    def one_hot_variances(self, types: ColumnTypes) -> FloatArray:
        """(d,): what the columns of a one-hot block get in every cluster, whatever they have.

        Another level moves two of those columns, so each needs twice the variance of a flag. A
        lower bound on each column would leave the differences between them free to collapse.
        """
        return np.where(self.involves & (types.scale < 1.01 * types.step), types.step**2 / 2, 0.0)

    def holds_for(self, sample: Sample) -> bool:
        """Whether new rows obey the constraints about as closely as the first ones did."""
        errors = (sample.values - self.origin) @ self.normals.T
        squares = sample.weights @ np.nan_to_num(errors) ** 2 / sample.weight
        return bool((squares <= 4 * self.variances).all())

    def plane(self, varying: BoolArray) -> FloatArray:
        """Orthonormal axes on which the rows vary. No axis mixes columns that are unrelated."""
        normals = np.linalg.qr((self.normals * (self.shares > _VARIANCE / 100)).T)[0]
        axes = qr(np.diag(varying * 1.0) - normals @ normals.T, pivoting=True)[0]
        return np.asarray(axes[:, : varying.sum() - len(self.normals)])

    def filled(self, covariances: FloatArray) -> FloatArray:
        """With ample variance in these directions, so that the others can be judged."""
        return covariances + self.directions.T @ self.directions

    def levelled(self, means: FloatArray, covariances: FloatArray) -> tuple[FloatArray, FloatArray]:
        """With the same mean and variance in these directions, and no correlation with others.

        For P = I - BᵀV, that is PΣPᵀ + Bᵀ diag(variances) B.
        """
        normals, directions = self.normals, self.directions
        means = means - (means - self.origin) @ normals.T @ directions
        covariances = covariances - covariances @ normals.T @ directions
        covariances -= directions.T @ (normals @ covariances)
        covariances += self.covariance
        return means, (covariances + covariances.mT) / 2


def _varies_widely(values: FloatArray, types: ColumnTypes) -> bool:
    """Whether some rows vary more in every direction than rounding and allowed errors could."""
    some = values[:: len(values) // SOME_ROWS + 1]
    centred = (some - some[0]) / types.scale
    totals = np.ones(len(some)) @ centred
    scatter = centred.T @ centred
    allowed = (_MOST_WIDENING * _VARIANCE + FINE**2) * len(values) + ROUNDING * scatter.trace()
    scatter -= np.outer(totals, totals / len(some)) + allowed * np.eye(len(scatter))
    return not dpotrf(scatter)[1]  # it fails unless the matrix is positive definite


def _flat_normals(
    values: FloatArray, single: BoolArray, types: ColumnTypes, allowed: _Allowance
) -> FloatArray:
    """(m, d): the combinations of the varying columns that vary by no more than their rounding.

    A few rows may break a constraint, if they occur only a `single` time.
    """
    d, varying = values.shape[1], np.flatnonzero(np.ptp(values, axis=0))
    values, local = values[:, varying], types.scale[varying]
    some = values[:: len(values) // 64 + 1]
    rounding = np.maximum(types.rounding[varying], _last_digits(some, local))
    tolerance = np.sqrt(_NO_VARIANCE * local**2 + rounding**2 / 4)
    centred = values - np.median(some, axis=0)
    # A direction is flat under any weights. These stop far rows from drowning the rest in rounding.
    weights = 1 / (1 + ((centred / local) ** 2).sum(axis=1) / (9 * len(varying) + 9))
    centred /= tolerance
    axes, distances = _flat_axes(centred, weights)
    kept = np.ones(len(values), bool)
    while (broken := single & kept & (distances > _VIOLATION)).any():
        kept &= ~broken
        # A rare flag is constant without its few 1s, but those are not errors.
        if (~kept).sum() > allowed.rows or not np.ptp(values[kept], axis=0).all():
            break
        found, distances[kept] = _flat_axes(centred[kept], weights[kept])
        errors = centred[~kept] @ found.T / np.linalg.norm(found * local / tolerance, axis=1)
        if len(found) > len(axes) and (errors**2).sum(axis=0).max() < allowed.squares:
            axes = found
    normals = np.zeros((len(axes), d))
    normals[:, varying] = axes / tolerance
    return normals


def _flat_axes(points: FloatArray, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Those with a variance below 1, and each point's squared distance on the thinnest others."""
    centred = points - weights @ points / weights.sum()
    variances, axes = np.linalg.eigh(centred.T @ (centred * weights[:, None]) / weights.sum())
    thin = (variances < 1).sum() + _MOST_VIOLATIONS
    along, variances = centred @ axes[:, :thin], variances[:thin]
    flat = (variances < 1) & (along.var(axis=0) < 1)  # without the weights too
    return axes.T[:thin][flat], along**2 @ (1 / np.maximum(variances, 1))


def _last_digits(values: FloatArray, local: FloatArray) -> FloatArray:
    """(d,): the step of the largest values, in columns that keep few significant digits, else 0."""
    powers = 10 ** np.floor(np.log10(np.where(values == 0, local, abs(values))))
    multiples = values / powers * 10.0 ** (_DIGITS - 1)[:, None, None]
    whole = (abs(multiples - multiples.round()) < 1e-6).all(axis=1)
    steps = powers.max(axis=0) / 10.0 ** (_DIGITS[whole.argmax(axis=0)] - 1)
    return np.where(whole.any(axis=0) & (steps < FINE * local), steps, 0.0)
