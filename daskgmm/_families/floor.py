"""What keeps Gaussians from collapsing: scikit-learn's ridge, or `reg_covar="auto"`.

The automatic floor has three principles, none of which depends on units:

1. A component with few rows borrows from what is known of all rows, until it has enough.
2. No component resolves a discrete column more finely than the distance between its levels.
3. In a direction without variance, all components are alike.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from daskgmm._families.covariance import CovarianceModel
from daskgmm._families.moments import Moments
from daskgmm._summaries.null_space import NullSpace
from daskgmm._summaries.scales import Scales
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import BoolArray, FloatArray, checked

OWN_SHARE = 1e-9  # of a variance, added to itself: it keeps nearly collinear columns invertible
_SCALE_SHARE = 1e-12  # of a squared local scale: it keeps a component of equal rows finite
CONSTANT_VARIANCE = 1e-6  # of a constant column, in every component
_IN_NULL_SPACE = 1e-4  # a column's share in it, above which that is no rounding
_ROUNDING = 1e-14  # of a variance: what projecting a covariance may have lost

# Borrowing fades out as a component's rows reach these. More would cost the likelihood of small,
# real clusters; fewer would let thin ones overfit.
_MOST_ROWS_A_COLUMN, _ROWS_FOR_A_SIZE = 12, 20
_FADING = 1.5  # a power of the rows; with less, real clusters of a few rows would be widened
_IMAGINARY_ROWS = 2.0  # that a component without rows would borrow
_POINT_MASS_SHARE = 0.01  # of all rows; fewer equal rows are a spike, and count as one

_CLASS_ROWS_A_COLUMN = 6  # a class with fewer has them topped up with the classes' pooled spread
_LENT_SHARE = 0.1  # of the pooled variance, for a class that is constant in a column

Parts = tuple[FloatArray, FloatArray, FloatArray]  # means, covariances and precision factors
Change = Callable[[FloatArray, FloatArray], FloatArray]  # of covariances, given earlier ones


@dataclass(frozen=True)
class Ridge:
    """scikit-learn's `reg_covar`: a number that is added to every variance."""

    added: FloatArray  # (d,)

    def widen(self, model: CovarianceModel, covariances: FloatArray) -> FloatArray:
        return model.widen(covariances, 0.0, self.added)

    def apply(
        self,
        model: CovarianceModel,
        sizes: FloatArray,
        means: FloatArray,
        covariances: FloatArray,
        free_form: bool = True,
    ) -> Parts:
        """Regularise the estimates of maximum likelihood.

        `free_form` is False if components will share their shape or axes, which steadies them.
        """
        return self.bound(model, means, self.widen(model, covariances))

    def bound(self, model: CovarianceModel, means: FloatArray, covariances: FloatArray) -> Parts:
        """What even estimates with a prior of their own need."""
        return means, covariances, model.factorize(covariances)

    def where_rows_vary(
        self, model: CovarianceModel, change: Change, own: FloatArray, start: FloatArray
    ) -> FloatArray:
        """`change(own, start)`, which leaves the directions without variance as they are."""
        return change(own, start)

    def after(self, batch: Moments) -> Ridge:
        """The floor for a stream, once it has seen this batch too."""
        return self

    def collapsed(self, variances: FloatArray) -> FloatArray:
        """For components with these variances, the least spread that is the data's own doing."""
        return 2 * self.added


@dataclass(frozen=True)
class Floor(Ridge):
    scales: Scales
    constant: BoolArray  # (d,)
    row_weight: float
    least: FloatArray  # (d,): variances that hold besides the steps'
    null: NullSpace | None = None
    pooled: FloatArray | None = None  # for a thin class, one covariance to lean on
    pooled_share: float = 0.0
    observed: FloatArray | None = None  # (k, d): the weight that has each amount, and elsewhere 0

    @classmethod
    def of(cls, model: CovarianceModel, summary: DataSummary, k: int) -> Floor:
        """For k components. Classes get one floor, or its differences would tell them apart."""
        whole, pool = summary.whole, summary.pool
        scales, constant = whole.scales, whole.columns.constant
        added = np.where(constant, CONSTANT_VARIANCE, _SCALE_SHARE * scales.local**2)
        if model.isotropic and not constant.all():
            added[constant] = 0.0
        if len(whole.sample) <= k:  # k distinct rows are point masses indeed
            scales = Scales(scales.local, np.zeros(summary.d))
        null = whole.null_space if model.dense else None
        floor = cls(added, scales, constant, summary.row_weight, np.zeros(summary.d), null)
        if pool is None:
            return floor
        own = summary.columns
        lent = np.where(own.weight > 0, _LENT_SHARE * pool.variances, whole.columns.variance)
        enough = _CLASS_ROWS_A_COLUMN * (max(summary.d, 1) if model.dense else 2)
        floor = replace(floor, least=np.where(own.constant, lent, 0.0))
        if (share := shortfall(summary.counted_rows - 1, enough)) == 0:
            return floor
        pooled = model.restrict(pool.covariance if model.dense else pool.variances)
        return replace(floor, pooled=pooled, pooled_share=float(share))

    def widen(self, model: CovarianceModel, covariances: FloatArray) -> FloatArray:
        return model.widen(covariances, OWN_SHARE, self.added)

    def apply(
        self,
        model: CovarianceModel,
        sizes: FloatArray,
        means: FloatArray,
        covariances: FloatArray,
        free_form: bool = True,
    ) -> Parts:
        rows = sizes / self.row_weight
        if model.shared:
            rows = np.maximum(rows.sum(keepdims=True) - len(rows) + 1, 1)
        if self.pooled is not None:
            covariances = covariances + self.pooled_share * (self.pooled - covariances)
        elif model.dense and free_form and rows.min() < rows_for_a_shape((~self.constant).sum()):
            covariances = self._rounder(model, rows, covariances)
        covariances = self.widen(model, covariances)
        return self.bound(model, means, covariances, rows)

    def bound(
        self,
        model: CovarianceModel,
        means: FloatArray,
        covariances: FloatArray,
        rows: FloatArray | None = None,
    ) -> Parts:
        """Top up each column's variance given the others, to what its levels and the rows allow."""
        if self.null is not None:
            covariances = self.null.filled(covariances)
        factors = model.factorize(covariances)
        own = model.conditional_variances(factors)
        least = np.maximum(self.scales.steps_at(means) ** 2 / 4, self.least)
        if rows is not None and len(rows) > 1 and _may_borrow(rows):
            spreads = model.diagonal(covariances)
            least = np.maximum(least, self._borrowed(rows, own, own <= self.collapsed(spreads)))
        if self.observed is not None:
            least = np.maximum(least, self._borrowed_by_column(self.observed, own))
        lacking = model.reduce_variances(least) - own
        if lacking.max(initial=0) <= 0 and self.null is None:
            return means, covariances, factors
        covariances = model.widen(covariances, 0.0, np.maximum(lacking, self._one_hot_ridge()))
        if self.null is not None:
            means, covariances = self.null.levelled(means, covariances)
            covariances = model.widen(covariances, _ROUNDING, np.zeros(len(self.added)))
        return means, covariances, model.factorize(covariances)

    def where_rows_vary(
        self, model: CovarianceModel, change: Change, own: FloatArray, start: FloatArray
    ) -> FloatArray:
        varying, null = ~self.constant, self.null
        if model.isotropic or not varying.any() or (varying.all() and null is None):
            return change(own, start)
        if not model.dense:
            variances = own.copy()
            variances[:, varying] = change(own[:, varying], start[:, varying])
            return variances
        axes, fixed = self._varying_axes, np.diag(self.added * self.constant)
        if null is not None:
            fixed += null.covariance
        changed = change(*(axes.T @ (each - fixed) @ axes for each in (own, start)))
        across = np.eye(len(varying)) - axes @ axes.T  # at right angles, to be axes of the result
        covariances = across @ fixed @ across + axes @ changed @ axes.T
        return model.widen(covariances, _ROUNDING, np.zeros(len(varying)))

    def collapsed(self, variances: FloatArray) -> FloatArray:
        # To sit on one level of a count is no collapse, but on one value of a measurement it is.
        return 100 * OWN_SHARE * variances + 2 * self.added + 1.001 * self.scales.rounding**2 / 4

    def after(self, batch: Moments) -> Floor:
        """A column or direction that starts to vary is no longer treated as constant."""
        model, centred = batch.model, batch.centred()
        variance = model.diagonal(batch.second).sum(axis=0) / batch.weight.sum()
        moved, null = self.constant & (variance > 0), self.null
        if null is not None:
            off = ((centred.centre - null.origin) @ null.normals.T) ** 2
            spread = np.einsum("md,kde,me->m", null.normals, centred.second, null.normals)
            if (spread + centred.weight @ off > 4 * null.variances * batch.weight.sum()).any():
                null = None
        scales = replace(self.scales, local=np.where(moved, np.sqrt(variance), self.scales.local))
        added = np.where(moved, _SCALE_SHARE * variance, self.added)
        return replace(self, added=added, scales=scales, constant=self.constant & ~moved, null=null)

    @cached_property
    def _varying_axes(self) -> FloatArray:
        varying = ~self.constant
        return np.eye(len(varying))[:, varying] if self.null is None else self.null.plane(varying)

    def _one_hot_ridge(self) -> FloatArray | float:
        """Another level moves two columns of a block, so each gets twice a flag's variance.

        It is added whatever they have: a bound on each column would leave their contrasts free.
        """
        if self.null is None:
            return 0.0
        step = self.scales.step
        in_a_block = (self.null.shares > _IN_NULL_SPACE) & (self.scales.local < 1.01 * step)
        return np.where(in_a_block, step**2 / 2, 0.0)

    def _rounder(
        self, model: CovarianceModel, rows: FloatArray, covariances: FloatArray
    ) -> FloatArray:
        """Pull thin covariances to a ball of their own size, in the columns' local scales."""
        units = np.where(self.constant, 0.0, self.scales.local**2)
        n_varying = (~self.constant).sum()
        imaginary = _IMAGINARY_ROWS * shortfall(rows, rows_for_a_shape(n_varying))
        pull = imaginary / (rows + imaginary)
        sizes = (model.diagonal(covariances) / self.scales.local**2).sum(axis=1) / n_varying
        return model.widen(covariances * model.expand(1 - pull), 0.0, np.outer(pull * sizes, units))

    def _borrowed(self, rows: FloatArray, own: FloatArray, flat: BoolArray) -> FloatArray | float:
        """The share of a typical component's variances that each needs, for lack of rows."""
        spikes = (flat & ~self.constant).any(axis=1) & (rows < _POINT_MASS_SHARE * rows.sum())
        evidence = np.where(spikes, np.minimum(rows, 1), rows)
        if evidence.min() >= _ROWS_FOR_A_SIZE:
            return 0.0
        order = np.argsort(np.log(own).sum(axis=1), kind="stable")
        typical = order[np.searchsorted(np.cumsum(rows[order]), rows.sum() / 2)]
        return np.outer(_borrowed_share(evidence), own[typical])

    def _borrowed_by_column(self, observed: FloatArray, own: FloatArray) -> FloatArray:
        """The same for an amount that is mostly 0 in a component. Each column takes a row."""
        typical = (observed * own).sum(axis=0) / (observed.sum(axis=0) + np.finfo(float).tiny)
        evidence = np.maximum(observed / self.row_weight - observed.shape[1], 0)
        return typical * _borrowed_share(evidence)

    def to_fields(self) -> dict[str, Any]:
        """As the saved format has it."""
        return {name: value for name, value in asdict(self).items() if name != "observed"}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], d: int) -> Floor:
        scales, null = (
            Scales(**fields["scales"]),
            fields.get("null") and NullSpace(**fields["null"]),
        )
        floor = cls(**{**fields, "scales": scales, "null": null})
        checked(
            [floor.added, floor.constant, floor.least, scales.local, scales.step], "floor", (5, d)
        )
        return floor


def _may_borrow(rows: FloatArray) -> bool:
    return bool(rows.min() < max(_ROWS_FOR_A_SIZE, _POINT_MASS_SHARE * rows.sum()))


def _borrowed_share(rows: FloatArray) -> FloatArray:
    return shortfall(rows, _ROWS_FOR_A_SIZE) / (rows + 1) ** _FADING


def rows_for_a_shape(d: int) -> int:
    """Two rows for each parameter of a component, as far as that stays in proportion to d."""
    return d * min(d + 3, _MOST_ROWS_A_COLUMN)


def shortfall(rows: Any, enough: float) -> Any:
    return np.maximum(1 - rows / enough, 0)
