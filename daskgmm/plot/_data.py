"""The numbers behind the pictures: samples of rows, and histograms."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from daskgmm._clustering.segments import Segments
from daskgmm._engine.input.carrying import Carrier
from daskgmm._engine.scan.table import open_table
from daskgmm._estimators.base import Estimator
from daskgmm._estimators.segmenting import SegmentingEstimator
from daskgmm._summaries.queries import Position, Scannable, SumQuery
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import take_census
from daskgmm._types import BoolArray, Data, FloatArray, Groups, Rows, RowsWithColumns

POINTS = 5000
HISTOGRAM_ROWS = 100_000
# The seed is unusual, since data made from the same random numbers would be sampled unfairly.
SEED = 1_790_413_577
# The logarithm of the largest value that a model takes.
_MOST_LOG = 230.0


def read(
    model: Estimator, X: Data, rows: int, sample_weight: Data = None, y: Data = None
) -> dict[Hashable, Sample]:
    """At most `rows` rows of each class, in one scan. Without y, the class is None."""
    with model._open_for_scan(X, sample_weight, y) as table:
        return _samples(table, rows)


def read_with_sizes(
    model: SegmentingEstimator, X: Data, rows: int, sample_weight: Data
) -> tuple[Sample, FloatArray]:
    """A sample, and each cluster's share of all rows, in the same scan. Noise comes last."""
    segments = model._segments()
    counting = SumQuery(partial(_cluster_sizes, segments), segments.k + 1)
    with model._open_for_scan(X, sample_weight) as table:
        both = _AlsoAsking(table, counting)
        return _samples(both, rows)[None], both.answer / both.answer.sum()


def _cluster_sizes(segments: Segments, _: Hashable, rows: Rows) -> list[float]:
    places = segments.labels(rows) % (segments.k + 1)  # This moves noise from -1 to the end.
    return np.bincount(places, rows.weights, segments.k + 1).tolist()


class _AlsoAsking:
    """A table that answers one more query in each of its scans, and keeps the last answer."""

    answer: Any

    def __init__(self, table: Scannable, query: Any) -> None:
        self.encoding, self.mapper, self.n_blocks = table.encoding, table.mapper, table.n_blocks
        self._table, self._query = table, query

    def scan(self, query: Any) -> Any:
        result, self.answer = self._table.scan(_Pair(query, self._query))
        return result


@dataclass(frozen=True)
class _Pair:
    """Two queries in one."""

    first: Any
    second: Any

    @property
    def size(self) -> int:
        return self.first.size + self.second.size

    def map(self, groups: Groups, position: Position) -> tuple[Any, Any]:
        return self.first.map(groups, position), self.second.map(groups, position)

    def merge(self, results: Sequence[tuple[Any, Any]]) -> tuple[Any, Any]:
        firsts, seconds = zip(*results, strict=True)
        return self.first.merge(firsts), self.second.merge(seconds)


def _samples(table: Scannable, rows: int) -> dict[Hashable, Sample]:
    found = take_census(table, SEED, rows)
    if not found:
        raise ValueError("X has no rows to draw: it is empty, all skipped, or all of weight zero.")
    reservoirs = {label: census.reservoir for label, census in found.items()}
    return {label: Sample(r.values, r.weights, r.counts)[:rows] for label, r in reservoirs.items()}


class _FirstRows:
    """The query for up to two rows, one by one."""

    size = 1

    def map(self, groups: Groups, position: Position) -> list[Any]:
        return [rows[i : i + 1] for rows in groups.values() for i in range(min(len(rows), 2))]

    def merge(self, results: Sequence[list[Any]]) -> list[Any]:
        return [row for rows in results for row in rows][:2]


def read_row(model: Estimator, row: Data) -> RowsWithColumns:
    """The only row, with its features as the user has them."""
    if isinstance(row, pd.Series):
        row = row.to_frame().T.infer_objects()
    elif isinstance(row, np.ndarray | list | tuple):
        row = np.atleast_2d(np.array(row, object))
    X, decoder = model._match_features(row)
    with open_table(X, Carrier.of(decoder, decoder.schema)) as table:
        found = table.scan(_FirstRows())
    if not found:
        raise ValueError(
            "There is no row to draw: the table is empty, or its row was skipped for a missing "
            'value. To draw such a row, set missing="marginalize".'
        )
    if len(found) > 1:
        raise ValueError("This plot takes one row, but got several. Choose one, as in X.head(1).")
    return found[0]


def check_count(value: object, name: str) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")


def find_features(model: Estimator, columns: Any, counts: Sequence[int]) -> list[int]:
    """The positions, among the model's features, of columns given as in the model's `columns`."""
    schema = model._schema
    labels = schema.labels()
    places = dict(zip(labels, range(len(labels)), strict=True))
    places |= dict(zip(schema.features, range(len(labels)), strict=True))
    places = {position: i for i, position in enumerate(schema.positions)} | places
    single = not is_list_like(columns) or (isinstance(columns, tuple) and columns in places)
    wanted = [columns] if single else list(columns)
    if unknown := [name for name in wanted if name not in places]:
        raise ValueError(f"The model has no feature {unknown[0]!r}. Choose from {labels[:20]}.")
    found = [places[name] for name in wanted]
    if len(found) not in counts or len(set(found)) < len(found):
        many = " or ".join(map(str, counts))
        raise ValueError(f"This plot takes {many} different feature(s), not {wanted}.")
    if levelled := [labels[i] for i in found if i in model._encoding.categories]:
        raise ValueError(
            f"Column {levelled[0]!r} is categorical, so it has no axis. Choose numeric features, "
            "or see a mixture's levels with plot.profile."
        )
    return found


def numeric_features(model: Estimator, function: str, least: int) -> list[int]:
    """Their positions among the model's features, if there are enough for a plot."""
    numeric, cure = model._encoding.numeric, "For one, use plot.density."
    if model._encoding.categories:
        cure = "To see a mixture's categories, use plot.profile."
    if len(numeric) < least:
        wanted = "a numeric feature" if least == 1 else "two numeric features"
        raise ValueError(
            f"plot.{function} needs {wanted}, but the model has {len(numeric)}. {cure}"
        )
    return numeric


def find_zeros(
    model: Estimator, values: FloatArray, features: Sequence[int]
) -> dict[Hashable, BoolArray]:
    """For each log-scaled column among the features, which of a model's rows have no logarithm."""
    encoding, labels, missing = model._encoding, model._schema.labels(), np.isnan(values)
    return {
        labels[i]: missing[:, encoding.number_column[i]] & ~missing[:, encoding.code_column[i]]
        for i in features
        if i in encoding.log_scaled
    }


def unlogged(points: FloatArray, logged: Any) -> FloatArray:
    """In the user's units. `logged` says which columns are logarithms, or whether all are."""
    return np.where(logged, np.exp(np.clip(points, -_MOST_LOG, _MOST_LOG)), points)


def present(sample: Sample, position: int, name: Hashable) -> tuple[FloatArray, FloatArray]:
    """The values that one column has, and their weights."""
    rows = sample.rows.column(position)
    if not len(rows):
        raise ValueError(
            f"Column {name!r} has too few values to draw: nearly all are missing or, on a log "
            "scale, 0. Drop those rows."
        )
    return rows.values[:, 0], rows.explicit_weights()


def bulk(values: FloatArray, weights: FloatArray, tail: float = 0.002) -> tuple[float, float]:
    """The values' range, without the extreme outliers that would squeeze the rest into one bin."""
    low, high = np.quantile(values, [tail, 1 - tail], weights=weights, method="inverted_cdf")
    reach = (high - low) / 4 or math.inf
    near = values[(values >= low - reach) & (values <= high + reach)]
    return float(near.min()), float(near.max())


def count_bins(n_values: int) -> int:
    return int(np.clip(4 * n_values ** (1 / 3), 10, 100))


def bin_edges(
    values: FloatArray, low: float, high: float, bins: int | None, logged: bool = False
) -> FloatArray:
    """Equal bins. Unless their number is given, each holds whole steps of a gridded column."""
    if low == high:
        half = max(0.5, 1e-6 * abs(low))
        return np.linspace(low - half, high + half, (bins or 1) + 1)
    edges = np.linspace(low, high, (bins or count_bins(len(values))) + 1)
    levels = unlogged(np.unique(values[(values >= low) & (values <= high)]), logged)
    if bins is not None or not (step := _grid_step(levels)):
        return edges
    if logged:  # each edge moves to midway between two steps, and the last beyond them all
        steps = np.unique(np.round((np.exp(edges) - levels[0]) / step))
        halfway = levels[0] + step * (np.append(steps[:-1], steps[-1] + 1) - 0.5)
        return np.log(np.maximum(halfway, levels[0] / 2))
    width = step * max(round((edges[1] - edges[0]) / step), 1)
    return low - step / 2 + width * np.arange(math.ceil((high - low + step / 2) / width) + 1)


def _grid_step(levels: FloatArray) -> float:
    """Of distinct, ascending values, or 0 if they lie on no coarse grid."""
    if not 2 < len(levels) < 2000:
        return 0.0
    gaps = np.diff(levels)
    step = float(gaps.min())
    is_coarse = np.ptp(levels) < 1e4 * step
    return step if is_coarse and np.allclose(gaps / step, (gaps / step).round(), atol=0.01) else 0.0


def heights(values: FloatArray, weights: FloatArray, edges: FloatArray) -> FloatArray:
    """A density histogram. Rows beyond its edges still count, so that it matches a model's."""
    return np.histogram(values, edges, weights=weights)[0] / np.diff(edges) / (weights.sum() or 1)


def padded(points: FloatArray) -> FloatArray:
    """(m, 2): limits for each axis that leave a margin round the points."""
    low, high = points.min(axis=0), points.max(axis=0)
    margin = np.where(high > low, 0.08 * (high - low), np.maximum(0.5, 1e-6 * abs(low)))
    return np.column_stack([low - margin, high + margin])


def ticks(low: float, high: float, means: FloatArray, sds: FloatArray, each: int) -> FloatArray:
    """Where to evaluate curves: evenly, and closely near components too narrow for that."""
    narrow = sds < (high - low) / 100
    near = means[narrow, None] + sds[narrow, None] * np.linspace(-4, 4, each)
    return np.unique(np.r_[np.linspace(low, high, 250), near[(near > low) & (near < high)]])


def normal(x: FloatArray, mean: float, sd: float) -> FloatArray:
    return np.exp(-0.5 * ((x - mean) / sd) ** 2) / (sd * math.sqrt(math.tau))
