"""What the survey tells the driver about the rows that one mixture is to describe."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskgmm._engine.table import Table
from daskgmm._fit.floor import OWN_SHARE, Floor, Scales
from daskgmm._model.covariance import Structure
from daskgmm._model.queries import Distinct, Questions, Selection
from daskgmm._model.sample import Sample
from daskgmm._model.survey import SAMPLE_ROWS, Census, Columns, Survey
from daskgmm._types import FloatArray


@dataclass(frozen=True)
class Subject:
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

    def floor(self, structure: Structure, k: int, reg_covar: float | str) -> Floor:
        """The variance floor for k components of these rows."""
        if not isinstance(reg_covar, str):
            return Floor.fixed(reg_covar, self.columns.constant)
        floor = Floor.automatic(structure, k, self.sample, self.columns, self.scales)
        added, least = floor.added + self.added_variance, self.least_variance
        if least is None:
            return replace(floor, added=added)
        # A lent variance is in the column's unit, which a constant column's fixed one is not.
        added = np.where(floor.constant & (least > 0), OWN_SHARE * least, added)
        lent = structure.restrict(least) + (0 if floor.least is None else floor.least)
        collapsed = np.minimum(floor.collapsed, 2 * added)
        return replace(floor, added=added, least=lent, collapsed=collapsed)

    def count_distinct(self, limit: int) -> int:
        """The distinct rows in the sample, up to `limit`."""
        if len(self.drawn[: 2 * limit].distinct()) >= limit:
            return limit
        return min(len(self.sample), limit)

    def column(self, position: int) -> Subject:
        """The values that one column has."""
        own = slice(position, position + 1)
        columns, drawn = self.columns[own], replace(self.drawn, values=self.drawn.values[:, own])
        weight, drawn = float(columns.weight[0]), drawn[~np.isnan(drawn.values[:, 0])]
        n_rows = len(drawn) if self.complete else round(self.n_rows * weight / self.weight)
        selection, title = Selection(column=position), f"Column {self.names[position]!r}: "
        return Subject(selection, self.names[own], max(n_rows, 1), weight, columns, drawn, title)


def survey(table: Table, seed: int, rows: int = SAMPLE_ROWS) -> dict[Hashable, Subject]:
    """Scan once, and return a subject for each class. Without labels, the class is None."""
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
        label: Subject(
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
    table: Table, subjects: Sequence[Subject], wanted: Sequence[int]
) -> list[Subject]:
    """Make each sample hold as many distinct rows as wanted, if the data does: one more scan."""
    short: Mapping[int, int] = {
        index: limit
        for index, (subject, limit) in enumerate(zip(subjects, wanted, strict=True))
        if not subject.complete and subject.count_distinct(limit) < limit
    }
    result = [replace(s, drawn=replace(s.drawn, mapper=table.mapper)) for s in subjects]
    if not short:
        return result
    asked = [
        (subjects[index].selection, Distinct(limit, np.empty((0, subjects[index].d))))
        for index, limit in short.items()
    ]
    answers = table.scan(Questions(asked))
    for position, index in enumerate(short):
        subject, values = result[index], answers[position].values
        weights = np.full(len(values), subject.row_weight)
        drawn = subject.drawn + Sample(values, weights, weights)
        result[index] = replace(subject, drawn=drawn, n_rows=max(subject.n_rows, len(drawn) + 1))
    return result
