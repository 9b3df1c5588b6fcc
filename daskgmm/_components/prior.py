"""What keeps clusters from collapsing: imaginary rows, and one lower bound on variances.

A cluster with few rows is given imaginary ones, which fade out as it gains real ones. The bound
stops any cluster from resolving a column more finely than the data or its own rows allow. Neither
depends on the columns' units. A numeric `reg_covar` replaces both by scikit-learn's fixed ridge.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from daskgmm._summaries.column_types import BULK_SCALES, ColumnTypes, Curve, JoinedTypes
from daskgmm._summaries.heaps import HEAP_SHARE
from daskgmm._summaries.null_space import NullSpace
from daskgmm._summaries.sample import FEWEST_ROWS
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import ROUNDING, FloatArray, checked

# Each variance grows by its own rounding error, which keeps nearly collinear columns invertible.
# It also grows by this share of the column's squared scale, which keeps equal rows finite.
_SCALE_SHARE = 1e-12
CONSTANT_VARIANCE = 1e-6  # what every cluster gets in a constant column, which has no scale

IMAGINARY_ROWS = 2.0  # that a cluster without rows is given
_MOST_ROWS_A_COLUMN = 12  # with so many for each column, even a full covariance is given none
# A cluster with few rows may not be much narrower than the others. That bound falls as this power
# of its rows; a slower fall would widen real clusters.
_FADING = 1.5

_CLASS_LEAST_SHARE = 0.1  # of the pooled variance, for a class that is constant in a column
_CLASS_LEVEL_ROWS = 0.5  # imaginary rows of every level, since a class must predict new rows


@dataclass(frozen=True)
class Prior:
    """Arrays of shape (d,) cover the numeric columns. The default is plain maximum likelihood."""

    ridge: FloatArray | float = 0.0  # added to every variance
    types: ColumnTypes | None = None  # None leaves the numeric columns with the ridge alone
    row_weight: float = 1.0  # the weight that counts as one row
    least: FloatArray | float = 0.0  # a part of the bound that is the same for all clusters
    null: NullSpace | None = None  # directions without variance, in which all clusters are alike
    pooled: FloatArray | None = None  # (d, d) or (d,): the covariance of a class's imaginary rows
    pooled_share: float = 0.0  # their share of the class's rows
    smooths_levels: bool = False  # whether rare levels of a category are given imaginary rows
    level_rows: float = 0.0  # imaginary rows that every level is given besides
    level_share: float = 0.0  # the same, as a share of the rows that are expected to have it
    # (k, d): during one M-step, the weight of each cluster's rows that have each column.
    observed: FloatArray | None = field(default=None, compare=False)
    # During an M-step that several mixtures share, the clusters of each.
    members: Sequence[slice] = field(default=(), compare=False)

    @classmethod
    def fixed(cls, reg_covar: float) -> Prior:
        return cls(float(reg_covar), smooths_levels=reg_covar > 0)

    @classmethod
    def automatic(cls, summary: DataSummary, k: int, correlated: bool) -> Prior:
        """For k clusters, which may have `correlated` columns.

        All classes get the bound of the whole table, or its differences would tell them apart.
        """
        numeric = summary.numeric
        whole, pool = numeric.whole, numeric.pool
        types = whole.types
        if len(whole.sample) <= k:  # each distinct row gets a cluster, however narrow
            types = ColumnTypes(types.scale, np.zeros(numeric.d), types.constant)
        elif k == 1:  # a heap has no other cluster to take rows from
            types = replace(types, heaps=())
        ridge = np.where(types.constant, CONSTANT_VARIANCE, _SCALE_SHARE * types.scale**2)
        null = whole.null_space if correlated else None
        prior = cls(ridge, types, summary.row_weight, null=null, smooths_levels=True)
        if pool is None:
            return prior
        own = numeric.columns
        least = np.where(
            own.weight > 0, _CLASS_LEAST_SHARE * pool.variances, whole.columns.variance
        )
        prior = replace(prior, least=least * own.constant, level_rows=_CLASS_LEVEL_ROWS)
        # A class with few rows is topped up with rows of the pooled covariance.
        enough = rows_for_a_shape(max(numeric.d, 1) if correlated else 2)
        if (share := shortfall(summary.counted_rows - 1, enough)) == 0:
            return prior
        pooled = pool.covariance if correlated else pool.variances
        return replace(prior, pooled=pooled, pooled_share=float(share))

    @property
    def kind(self) -> Hashable:
        """Priors that agree in this can be `joined`."""
        constant = self.types and self.types.constant.tobytes()
        levels = self.smooths_levels, self.level_rows, self.level_share
        return constant, self.row_weight, id(self.null), id(self.pooled), self.pooled_share, levels

    @classmethod
    def joined(cls, priors: Sequence[Prior], members: Sequence[slice]) -> Prior:
        """For an M-step that several mixtures share. What differs is given for each cluster."""
        first, ks = priors[0], [own.stop - own.start for own in members]
        if all(each is first for each in priors):
            return replace(first, members=members)
        types, joined = [each.types for each in priors if each.types is not None], first.types
        if any(each is not joined for each in types):
            joined = JoinedTypes.of_members(types, members)
        d = len(types[0].scale) if types else 1
        ridge, least = np.empty((2, len(priors), d))
        for place, each in enumerate(priors):
            ridge[place], least[place] = each.ridge, each.least
        ridge, least = ridge.repeat(ks, axis=0), least.repeat(ks, axis=0)
        return replace(first, ridge=ridge, types=joined, least=least, members=members)

    def blurred(self, summary: DataSummary, share: float) -> Prior:
        """With a share of each column's variance added to every cluster's, for smooth densities."""
        ridge = self.ridge + share * summary.bulk_variance
        ridge[ridge == 0] = CONSTANT_VARIANCE
        return replace(self, ridge=ridge, level_share=self.level_share + share, smooths_levels=True)

    def imaginary_share(self, rows: FloatArray, enough: float) -> FloatArray:
        """(k,): the imaginary rows' share in clusters of so many real rows."""
        imaginary = IMAGINARY_ROWS * shortfall(rows, enough)
        return imaginary / (rows + imaginary)

    def round_variances(self, variances: FloatArray) -> FloatArray:
        """(k, d): those of imaginary rows. They form a ball as large as the cluster, on average.

        In that average, no column counts as more than a few times wider than the median one.
        Otherwise one with far clumps, such as dates written as MMDDYY, would widen all the others.
        """
        assert self.types is not None
        units, n_varying = self.types.scale**2, self.types.n_varying
        ratios = np.sort(variances / units, axis=1)  # those of constant columns come first
        most = BULK_SCALES**2 * np.maximum(ratios[:, -1 - n_varying // 2, None], 1)
        sizes = np.minimum(ratios, most).sum(axis=1, keepdims=True) / max(n_varying, 1)
        return sizes * (units * ~self.types.constant)

    def lower_bound(self, moments: tuple[FloatArray, ...], rows: FloatArray | None) -> FloatArray:
        """The least variance of each column given the others, which broadcasts to (k, d).

        `moments` are the clusters' means, variances and conditional variances. `rows` is None if
        the estimates have another prior that allows for small clusters.
        """
        assert self.types is not None
        means, variances, conditional = moments
        bound = np.maximum(self.types.resolution_at(means) ** 2, self.least)
        if rows is None or len(rows) == 1:
            return bound
        few = HEAP_SHARE * self._of_each_mixture(rows)
        if self.observed is None and (rows >= np.maximum(FEWEST_ROWS, few)).all():
            return bound
        flat = ((conditional <= self.collapsed(variances)) & ~self.types.constant).any(axis=1)
        # A few equal rows, too few to be a heap, have the evidence of a single one.
        evidence = np.where(flat & (rows < few), np.minimum(rows, 1), rows)[:, None]
        if self.observed is not None and conditional.shape == self.observed.shape:
            # A column's regression on the others uses up one of its rows for each of them.
            sparse = self.observed < (1 - ROUNDING) * (rows * self.row_weight)[:, None]
            spare = np.maximum(self.observed / self.row_weight - means.shape[1], 0)
            evidence = np.where(sparse, np.minimum(spare, evidence), evidence)
        borrowed = borrowed_share(evidence) * np.ones(conditional.shape)
        for own in self.members or [slice(None)]:
            if borrowed[own].any():
                borrowed[own] *= _weighted_medians(conditional[own], evidence[own])
        return np.maximum(bound, borrowed)

    def _of_each_mixture(self, rows: FloatArray) -> FloatArray:
        """For each cluster, the rows of the whole mixture that it is in."""
        if not self.members:
            return rows.sum()
        starts, ks = zip(*((own.start, own.stop - own.start) for own in self.members), strict=True)
        return np.add.reduceat(rows, starts).repeat(ks)

    def collapsed(self, variances: FloatArray) -> FloatArray:
        """For clusters with these variances: the conditional variance of one without any spread."""
        if self.types is None:
            return np.full_like(variances, 2 * self.ridge)
        # A cluster on one level of a count has not collapsed, but one on a rounded measurement has.
        return 100 * ROUNDING * variances + 2 * self.ridge + 1.001 * self.types.rounding**2 / 4

    def after(self, batch: DataSummary, means: FloatArray, share: float) -> Prior:
        """For a stream whose newest batch has this share of all the weight that it remembers.

        `means` are the stream's (d,) means before the batch.
        """
        numeric, types, null = batch.numeric, self.types, self.null
        if types is None:
            return self
        columns = numeric.columns
        if types.uneven or types.heaps or types.step.any():
            types = types.updated(numeric.types, columns, share * (batch.n_rows >= FEWEST_ROWS))
        if null is not None and not null.holds_for(numeric.drawn):
            null = None
        squares = columns.variance + np.where(columns.weight > 0, columns.mean - means, 0) ** 2
        moved = types.constant & (squares > 0)  # such a column is no longer constant
        scale = np.where(moved, np.sqrt(squares), types.scale)
        types = replace(types, scale=scale, constant=types.constant & ~moved)
        ridge = np.where(types.constant, self.ridge, _SCALE_SHARE * scale**2)
        return replace(self, ridge=ridge, types=types, null=null)

    def to_fields(self) -> dict[str, Any] | None:
        """As the saved format has it. A fixed ridge needs none, since `reg_covar` holds it."""
        if (types := self.types) is None:
            return None
        return {
            "added": self.ridge,
            "scales": {
                "local": types.scale,
                "step": types.step,
                "uneven": [*map(tuple, types.uneven)],
                "heaps": [*map(tuple, types.heaps)],
            },
            "constant": types.constant,
            "row_weight": self.row_weight,
            "least": self.least + np.zeros(len(types.scale)),
            "null": self.null and asdict(self.null),
            "pooled": self.pooled,
            "pooled_share": self.pooled_share,
        }

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], d: int) -> Prior:
        scales, constant, pooled = fields["scales"], fields["constant"], fields.get("pooled")
        curves = ([Curve(*each) for each in scales.get(kind, ())] for kind in ("uneven", "heaps"))
        types = ColumnTypes(scales["local"], scales["step"], constant, *curves)
        checked(
            [fields["added"], constant, fields["least"], types.scale, types.step], "floor", (5, d)
        )
        if pooled is not None and pooled.shape not in ((d,), (d, d)):
            pooled = pooled[0] * np.ones(d)  # format 3 has it with a leading axis of one cluster
        return cls(
            fields["added"],
            types,
            fields["row_weight"],
            fields["least"],
            fields.get("null") and NullSpace(**fields["null"]),
            pooled,
            fields.get("pooled_share", 0.0),
            smooths_levels=True,
        )


def rows_for_a_shape(d: int) -> int:
    """Two rows for each parameter of a full covariance, up to a fixed number for each column."""
    return d * min(d + 3, _MOST_ROWS_A_COLUMN)


def borrowed_share(rows: FloatArray) -> FloatArray:
    """The least variance of a cluster with so few rows, as a share of a typical cluster's."""
    return shortfall(rows, FEWEST_ROWS) / (rows + 1) ** _FADING


def shortfall(rows: Any, enough: float) -> Any:
    """The share of `enough` rows that is lacking, from 1 down to 0."""
    return np.maximum(1 - rows / enough, 0)


def _weighted_medians(values: FloatArray, weights: FloatArray) -> FloatArray:
    """(d,): of each column of (k, d) values. The weights broadcast to them."""
    order, columns = np.ascontiguousarray(values.T).argsort(), np.arange(values.shape[1])
    cumulative = weights[order, columns[:, None] % weights.shape[1]].cumsum(axis=1)
    return values[order[columns, (cumulative < cumulative[:, -1:] / 2).sum(axis=1)], columns]
