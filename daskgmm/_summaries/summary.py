"""What the survey tells the driver about the rows that one mixture is to describe."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskgmm._encoding.encoding import Encoding
from daskgmm._summaries.column_types import ColumnTypes
from daskgmm._summaries.columns import Columns
from daskgmm._summaries.evidence import MOST_REPEATS, chance_repeats, weight_of_a_row
from daskgmm._summaries.level_axes import level_axes
from daskgmm._summaries.modes import mode_shares
from daskgmm._summaries.null_space import NullSpace
from daskgmm._summaries.queries import Distinct, QueryBatch, Scannable, Selection
from daskgmm._summaries.sample import MANY_ROWS, SOME_ROWS, Sample
from daskgmm._summaries.survey import SAMPLE_ROWS, Census, Survey
from daskgmm._types import BoolArray, FloatArray

_BINS = 2048  # a single column is fitted in bins, so fine that a scan or two corrects the rest
_OVERSUPPLY = 1.5  # blocks offer this many times the sample, since some are smaller than others
_RARE_SHARES = 0.25, 0.025, 0.0025  # columns that fewer rows have are fitted on their own rows


@dataclass(frozen=True)
class DataSummary:
    """All rows, one class's rows or one column."""

    selection: Selection
    encoding: Encoding
    n_rows: int
    weight: float
    columns: Columns
    drawn: Sample  # each distinct row once
    complete: bool  # whether that stands for every row
    title: str = ""  # the start of its warnings, which names the class or column
    n_alike: int = 1  # the classes that are fitted together, this one included
    pool: Pool | None = None  # for a class, what all classes have in common
    logged: Collection[int] = ()  # the columns that are logarithms, once their codes are gone
    strict: bool = False  # whether even a slight break of a linear constraint makes a row unusual
    repeats: float = 1.0  # by how much weights or duplicates overstate the evidence

    @cached_property
    def names(self) -> Sequence[Hashable]:
        return self.encoding.column_names

    @property
    def d(self) -> int:
        return len(self.names)

    @property
    def row_weight(self) -> float:
        """The weight that is worth one independent row: 1, unless the rows have weights."""
        return min(self.weight / self.n_rows, 1.0) * self.repeats

    @property
    def counted_rows(self) -> float:
        """The effective number of distinct rows."""
        return self.weight / self.row_weight

    @cached_property
    def inflation(self) -> float:
        """What likelihoods are divided by, where they are weighed against a model's size.

        Small whole weights count as repeated rows do, so that BIC keeps its textbook value.
        """
        if self.repeats == 1:
            return 1.0
        counts = self.drawn.counts * self.repeats
        whole = abs(counts - counts.round()).max() < 1e-6
        return 1.0 if whole and self.repeats <= MOST_REPEATS else self.repeats

    @property
    def evidence(self) -> float:
        """The number of rows in criteria such as BIC: the total weight, unless that is inflated."""
        return self.weight / self.inflation

    @property
    def exact(self) -> bool:
        """Whether sums over the sample are those over all rows."""
        return self.complete and self.sample is self.drawn

    @property
    def whole(self) -> DataSummary:
        """The rows of all classes together."""
        return self if self.pool is None else self.pool.whole

    @cached_property
    def sample(self) -> Sample:
        """Distinct rows that stand for the whole weight. A single column's are binned."""
        distinct = self.drawn
        if (
            self.d == 1
            and len(distinct) > 2 * _BINS
            and not distinct.rows.has_missing
            and distinct.offsets is None
        ):
            return distinct.binned(_BINS, self.types.scale[0])
        return distinct

    @cached_property
    def numeric(self) -> DataSummary:
        """Without the coded columns."""
        if self.encoding.is_plain:
            return self
        own = slice(self.encoding.n_numeric)
        columns, drawn = self.columns[own], replace(self.drawn, values=self.drawn.values[:, own])
        return replace(
            self,
            encoding=Encoding(tuple(self.names[own])),
            columns=columns,
            drawn=drawn.distinct(columns),
            pool=self.pool and self.pool.numeric,
            logged=[self.encoding.number_column[i] for i in self.encoding.log_scaled],
        )

    @cached_property
    def types(self) -> ColumnTypes:
        """Of the numeric columns."""
        if not self.encoding.is_plain:
            return self.numeric.types
        return ColumnTypes.of(self.drawn, self.columns, self.logged)

    @property
    def bulk_variance(self) -> FloatArray:
        """Each numeric column's variance, unless far clusters or fill values inflate it."""
        return self.types.bulk_variance(self.numeric.columns)

    @cached_property
    def rare_columns(self) -> tuple[BoolArray, ...]:
        """Masks of the numeric columns that few rows have. Each is a part of the one before."""
        shares = self.columns.weight[: self.encoding.n_numeric] / self.weight
        masks = {tuple(shares < limit) for limit in _RARE_SHARES}
        return tuple(np.array(mask) for mask in sorted(masks, key=sum, reverse=True) if any(mask))

    @cached_property
    def level_axes(self) -> FloatArray:
        """(slots, m): coordinates for the coded columns."""
        sample = self.drawn.thin(max(SOME_ROWS, 2 * self.d), np.random.default_rng(0))
        codes = sample.values[:, self.encoding.n_numeric :]
        return level_axes(self.encoding.slot_table, codes, sample.weights / sample.weight)

    @cached_property
    def mode_scales(self) -> FloatArray:
        """Of the numeric columns: like the sd within one of a column's modes."""
        if not self.encoding.is_plain:
            return self.numeric.mode_scales
        sample = self.drawn.thin(SOME_ROWS, np.random.default_rng(0))
        return self.types.scale * mode_shares(sample.values)

    @cached_property
    def null_space(self) -> NullSpace | None:
        return NullSpace.of(self.drawn, self.types, self.strict)

    @property
    def constant_features(self) -> list[Hashable]:
        encoding, constant = self.encoding, np.ones(len(self.encoding.names), bool)
        constant[encoding.numeric] = self.columns.constant[: encoding.n_numeric]
        for feature, levels in encoding.coded.items():
            constant[feature] &= np.count_nonzero(levels.weights) == 1
        return [encoding.names[i] for i in np.flatnonzero(constant)]

    def batch(self, size: int, rng: np.random.Generator) -> Sample:
        """Rows for a start. No single one weighs enough to attract a cluster."""
        return self._tempered.draw(size, self.row_weight, rng)

    @cached_property
    def _tempered(self) -> Sample:
        sample = self.sample
        if (
            sample is not self.drawn
            or not self.encoding.n_numeric
            or sample.counts.max() <= MOST_REPEATS
        ):
            return sample
        kept = np.minimum(MOST_REPEATS * chance_repeats(sample) / sample.counts, 1)
        return replace(sample, weights=sample.weights * kept, counts=sample.counts * kept)

    def count_distinct(self, limit: int) -> int:
        """The distinct rows in the sample, up to `limit`."""
        return min(len(self.drawn), limit)

    def column(self, position: int) -> DataSummary:
        """The values that one column has."""
        own = slice(position, position + 1)
        columns, drawn = self.columns[own], replace(self.drawn, values=self.drawn.values[:, own])
        weight = float(columns.weight[0])
        if drawn.rows.has_missing:
            drawn = drawn[~np.isnan(drawn.values[:, 0])]
        return DataSummary(
            Selection(column=position),
            Encoding((self.names[position],)),
            max(round(self.n_rows * weight / self.weight), 1),
            weight,
            columns,
            drawn.distinct(columns).weighing(weight),
            self.complete,
            title=f"Column {self.names[position]!r}: ",
            logged=[0] if position in self.encoding.log_scaled else [],
            repeats=self.repeats,
        )


@dataclass(frozen=True)
class Pool:
    """What classes have in common: all their rows, and their spread about their own means."""

    classes: Sequence[DataSummary]

    @cached_property
    def whole(self) -> DataSummary:
        n_rows, weight = (
            sum(getattr(c, name) for c in self.classes) for name in ("n_rows", "weight")
        )
        columns = Columns.join([each.columns for each in self.classes])
        drawn = Sample.concatenate(self._samples).distinct(columns)
        first = self.classes[0]
        repeats = sum(each.weight * each.repeats for each in self.classes) / weight
        whole = DataSummary(Selection(), first.encoding, n_rows, weight, columns, drawn, False)
        return replace(whole, logged=first.logged, repeats=repeats)

    @cached_property
    def numeric(self) -> Pool:
        return Pool([each.numeric for each in self.classes])

    @cached_property
    def variances(self) -> FloatArray:
        """(d,). One imaginary row with a tenth of the overall sd covers classes of single rows."""
        columns, row_weight = self.whole.columns, self.whole.row_weight
        scatter = sum(each.columns.scatter for each in self.classes) / row_weight
        freedom = sum(np.maximum(each.columns.weight / row_weight - 1, 0) for each in self.classes)
        return (scatter + columns.variance / 100) / (freedom + 1)

    @cached_property
    def covariance(self) -> FloatArray:
        """(d, d), with an imaginary row without correlations for each column."""
        pairs = zip(self._samples, self.classes, strict=True)
        residuals = np.concatenate(
            [
                np.nan_to_num(s.values - c.columns.mean) * np.sqrt(s.weights)[:, None]
                for s, c in pairs
            ]
        )
        norms = np.linalg.norm(residuals, axis=0)
        residuals /= np.where(norms > 0, norms, 1)
        freedom = max(self.whole.counted_rows - len(self.classes), 0)
        freedom = min(freedom, len(residuals))
        correlation = residuals.T @ residuals * freedom / (freedom + self.whole.d)
        np.fill_diagonal(correlation, 1.0)
        sds = np.sqrt(self.variances)
        return correlation * np.outer(sds, sds)

    @cached_property
    def _samples(self) -> list[Sample]:
        size = max(MANY_ROWS // len(self.classes), 2)
        return [each.sample.thin(size, np.random.default_rng(0)) for each in self.classes]


def pooled(classes: Sequence[DataSummary]) -> list[DataSummary]:
    """Each class with the pool. Where one has no value in a column, its mean is that of all."""
    pool = Pool(classes)
    means = (
        np.where(c.columns.weight > 0, c.columns.mean, pool.whole.columns.mean) for c in classes
    )
    return [
        replace(each, pool=pool, columns=replace(each.columns, mean=mean))
        for each, mean in zip(classes, means, strict=True)
    ]


def survey(table: Scannable, seed: int, rows: int = SAMPLE_ROWS) -> dict[Hashable, DataSummary]:
    """Scan once, and return a summary for each class. Without labels, the class is None."""
    return summarize(table, take_census(table, seed, rows))


def summarize(table: Scannable, found: Mapping[Hashable, Census]) -> dict[Hashable, DataSummary]:
    return {label: _summary(table, label, census, len(found)) for label, census in found.items()}


def _summary(table: Scannable, label: Hashable, census: Census, n_classes: int) -> DataSummary:
    reservoir, row_weight = census.reservoir, min(census.weight / census.n_rows, 1.0)
    sample = Sample(
        reservoir.values, reservoir.weights, reservoir.counts / row_weight, table.mapper
    )
    drawn = sample.distinct(census.columns).weighing(census.weight)
    # Latent class data comes as patterns with counts, so without numbers every count is evidence.
    repeats = weight_of_a_row(drawn) if table.encoding.n_numeric else 1.0
    return DataSummary(
        Selection(label),
        table.encoding,
        census.n_rows,
        census.weight,
        census.columns,
        replace(drawn, counts=drawn.counts / repeats),
        complete=len(sample) >= census.n_rows,
        n_alike=n_classes,
        repeats=repeats,
    )


def take_census(table: Scannable, seed: int, rows: int) -> dict[Hashable, Census]:
    """Of each class that has rows."""
    query = Survey(seed, len(table.encoding.column_names), _OVERSUPPLY / table.n_blocks, rows)
    found = table.scan(query)
    if table.n_blocks > 2 and any(
        _is_too_small(c, query.capacity(len(found))) for c in found.values()
    ):
        return table.scan(replace(query, share=1))  # a few blocks hold nearly all the weight
    return found


def check_census(found: Mapping[Hashable, Census], names: Sequence[Hashable]) -> None:
    if not found:
        raise ValueError(
            "X has no rows to fit (0 samples): it is empty, `missing` skipped them all, or every "
            "sample_weight is zero. Check filters, missing values and weights."
        )
    whole = Columns.join([census.columns for census in found.values()])
    if (tiny := ~whole.constant & (whole.high < whole.low + 1e-100)).any():
        raise ValueError(
            f"Column {names[int(tiny.argmax())]!r} varies by less than 1e-100: rescale it."
        )
    if (empty := whole.weight == 0).any():
        raise ValueError(
            f"Column {names[int(empty.argmax())]!r} has no values at all, so nothing can be learnt "
            "about it. Leave it out with `columns=`."
        )


def _is_too_small(census: Census, capacity: int) -> bool:
    """Whether the sample is worth far fewer rows than it could be."""
    weights = census.reservoir.weights
    effective = weights.sum() ** 2 / (weights**2).sum()
    sampled = (weights > census.reservoir.counts).any()
    return bool(
        sampled and len(weights) < capacity and effective < min(capacity, census.n_rows) / 32
    )


def with_distinct_rows(
    table: Scannable, summaries: Sequence[DataSummary], wanted: Sequence[int]
) -> list[DataSummary]:
    """Make each sample hold as many distinct rows as wanted, if the data does: one more scan."""
    short: Mapping[int, int] = {
        index: limit
        for index, (summary, limit) in enumerate(zip(summaries, wanted, strict=True))
        if not summary.complete and summary.count_distinct(limit) < limit
    }
    result = list(summaries)
    if not short:
        return result
    asked = [
        (summaries[index].selection, Distinct(limit, np.empty((0, summaries[index].d))))
        for index, limit in short.items()
    ]
    answers = table.scan(QueryBatch(asked))
    for position, index in enumerate(short):
        summary, values = result[index], answers[position].values
        once = Sample(values, np.full(len(values), summary.row_weight), np.ones(len(values)))
        drawn = Sample.concatenate([summary.drawn, once]).distinct(summary.columns)
        result[index] = replace(summary, drawn=drawn.weighing(summary.weight))
    return result
