"""What the survey tells the driver about the rows that one mixture is to describe."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskgmm._summaries.queries import Distinct, Questions, Scannable, Selection
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.scales import Scales
from daskgmm._summaries.survey import SAMPLE_ROWS, Census, Columns, Survey
from daskgmm._types import FloatArray


@dataclass(frozen=True)
class DataSummary:
    """All rows, one class's rows or one column."""

    selection: Selection
    names: Sequence[Hashable]  # of the features
    n_rows: int
    weight: float
    columns: Columns
    drawn: Sample
    title: str = ""  # starts its warnings
    # What the classifier and the detector add to the automatic floor.
    least_variance: FloatArray | None = None
    added_variance: FloatArray | float = 0.0

    @property
    def d(self) -> int:
        return len(self.names)

    @property
    def complete(self) -> bool:
        """Whether the sample holds every row."""
        return len(self.drawn) >= self.n_rows

    @property
    def row_weight(self) -> float:
        """The weight that counts as one row: 1, unless the weights are shares."""
        return min(self.weight / self.n_rows, 1.0)

    @cached_property
    def sample(self) -> Sample:
        sample = self.drawn.distinct().weighing(self.weight)
        return replace(sample, counts=sample.counts / self.row_weight)

    @cached_property
    def scales(self) -> Scales:
        return Scales.of(self.sample, self.columns)

    def count_distinct(self, limit: int) -> int:
        """The distinct rows in the sample, up to `limit`."""
        if len(self.drawn[: 2 * limit].distinct()) >= limit:
            return limit
        return min(len(self.sample), limit)

    def column(self, position: int) -> DataSummary:
        """The values that one column has."""
        own = slice(position, position + 1)
        columns, drawn = self.columns[own], replace(self.drawn, values=self.drawn.values[:, own])
        weight, drawn = float(columns.weight[0]), drawn[~np.isnan(drawn.values[:, 0])]
        n_rows = len(drawn) if self.complete else round(self.n_rows * weight / self.weight)
        selection, title = Selection(column=position), f"Column {self.names[position]!r}: "
        return DataSummary(
            selection, self.names[own], max(n_rows, 1), weight, columns, drawn, title
        )


def survey(table: Scannable, seed: int, rows: int = SAMPLE_ROWS) -> dict[Hashable, DataSummary]:
    """Scan once, and return a summary for each class. Without labels, the class is None."""
    names = table.schema.features
    query = Survey(seed, len(names), 2 / table.n_blocks, rows)
    found = table.scan(query)
    if table.n_blocks > 2 and any(_starved(c, query.capacity(len(found))) for c in found.values()):
        found = table.scan(replace(query, share=1))  # a few blocks hold nearly all the weight
    if not found:
        raise ValueError(
            "X has no rows to fit (0 samples): it is empty, `missing` skipped them all, or every "
            "sample_weight is zero. Check filters, missing values and weights."
        )
    whole = Columns.join([census.columns for census in found.values()])
    if (tiny := ~whole.constant & (whole.high < whole.low + 1e-100)).any():
        raise ValueError(f"Column {names[tiny.argmax()]!r} varies by less than 1e-100: rescale it.")
    if (empty := whole.weight == 0).any():
        raise ValueError(
            f"Column {names[empty.argmax()]!r} has no values at all, so nothing can be learnt "
            "about it. Leave it out with `columns=`."
        )
    return {
        label: DataSummary(
            Selection(label),
            names,
            census.n_rows,
            census.weight,
            census.columns,
            Sample(census.reservoir.values, census.reservoir.weights, census.reservoir.counts),
        )
        for label, census in found.items()
    }


def _starved(census: Census, capacity: int) -> bool:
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
    result = [replace(s, drawn=replace(s.drawn, mapper=table.mapper)) for s in summaries]
    if not short:
        return result
    asked = [
        (summaries[index].selection, Distinct(limit, np.empty((0, summaries[index].d))))
        for index, limit in short.items()
    ]
    answers = table.scan(Questions(asked))
    for position, index in enumerate(short):
        summary, values = result[index], answers[position].values
        weights = np.full(len(values), summary.row_weight)
        drawn = summary.drawn + Sample(values, weights, weights)
        result[index] = replace(summary, drawn=drawn, n_rows=max(summary.n_rows, len(drawn) + 1))
    return result
