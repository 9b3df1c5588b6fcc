"""Chooses the features' encoding from the first scan, and summarises the encoded columns."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from daskgmm._encoding.encoding import Encoding, check_not_negative, fitted_levels, zero_levels
from daskgmm._encoding.levels import Levels
from daskgmm._summaries.columns import Columns
from daskgmm._summaries.heaps import HEAP_SHARE
from daskgmm._summaries.nesting import implied_features
from daskgmm._summaries.sample import FEWEST_ROWS, MANY_ROWS
from daskgmm._summaries.survey import Census
from daskgmm._types import FloatArray, Rows

# `log_features="auto"` takes a column that is clearly right-skewed, or has a heap at 0.
_TRIMMED = 0.002  # this share of the largest values is left out, since fill values are no skew
_CLEAR_SKEW = 1.0  # an exponential distribution has 2
_LOG_MUST_CUT = 0.75  # the logarithm may keep this share of the skew; a far cluster's would stay
_ZERO_EXCESS = 10  # a heap of zeros has this many times the rows of any other value


def find_encoding(
    names: Sequence[Hashable], whole: Census, tallies: Mapping[int, Levels], logs: Iterable[int]
) -> Encoding:
    """`tallies` are those of the categorical features, and `logs` the features to log."""
    categories = {i: fitted_levels(tallies[i], names[i]) for i in sorted(tallies)}
    zeros = {i: _zeros(whole, i, names[i]) for i in sorted(logs)}
    return Encoding(
        tuple(names), categories, zeros, implied_features(whole.reservoir.values, categories)
    )


def check_fittable(encoding: Encoding) -> None:
    for i, levels in encoding.log_scaled.items():
        if not levels.weights[-1]:
            raise ValueError(
                f"Column {encoding.names[i]!r} is in log_features, but has no value above 0. Leave "
                "it out with `columns=`."
            )


def encoded_census(census: Census, encoding: Encoding) -> Census:
    """The census of the model's columns. Logarithms and codes are estimated from the sample."""
    if encoding.is_plain:
        return census
    raw = census.reservoir
    rows = encoding.encode(Rows(raw.values, raw.weights, True))
    columns = Columns.of(replace(rows, weights=raw.weights * (census.weight / raw.weights.sum())))
    for feature, column in encoding.number_column.items():
        if feature not in encoding.log_scaled:
            for name, exact in vars(census.columns).items():
                getattr(columns, name)[column] = exact[feature]
        elif (high := census.columns.high[feature]) > 0:
            columns.high[column] = np.log(high)
            if not columns.weight[column]:  # the sample has only zeros
                columns.weight[column] = census.weight / census.n_rows
                columns.low[column] = columns.mean[column] = np.log(high)
    return replace(census, columns=columns, reservoir=replace(raw, values=rows.values))


def without_negatives(census: Census, encoding: Encoding) -> Census:
    """As if no log-scaled feature went below 0. Such values count for neither of its levels."""
    low, logged = census.columns.low.copy(), list(encoding.log_scaled)
    low[logged] = np.where(low[logged] < 0, np.inf, low[logged])
    return replace(census, columns=replace(census.columns, low=low))


def right_skewed(
    values: FloatArray, weights: FloatArray, features: Iterable[int], least: float = _CLEAR_SKEW
) -> list[int]:
    """Those of some non-negative features that a log scale suits clearly better."""
    stride = len(values) // MANY_ROWS + 1
    return [i for i in features if _wants_log(values[::stride, i], weights[::stride], least)]


def _wants_log(x: FloatArray, weights: FloatArray, least: float) -> bool:
    x, weights = x[x >= 0], weights[x >= 0]
    values, places = np.unique(x, return_inverse=True)
    if len(x) < FEWEST_ROWS or len(values) <= 2:  # a flag needs no logarithm
        return False
    shares = np.bincount(places, weights) / weights.sum()
    if values[0] == 0 and shares[0] > max(HEAP_SHARE, _ZERO_EXCESS * shares[1:].max()):
        return True
    bulk = np.cumsum(shares) - shares < 1 - _TRIMMED
    values, shares, positive = values[bulk], shares[bulk], values[bulk] > 0
    skew = _skew(values, shares)
    return skew > least and (
        _skew(np.log(values[positive]), shares[positive]) < _LOG_MUST_CUT * skew
    )


def _skew(values: FloatArray, weights: FloatArray) -> float:
    if len(values) < 2:
        return 0.0
    centred = (values - np.average(values, weights=weights)) / np.ptp(values)
    second, third = (np.average(centred**power, weights=weights) for power in (2, 3))
    return float(third / second**1.5)


def _zeros(whole: Census, feature: int, name: Hashable) -> Levels:
    """The weights of zeros and other values in the sample. Each kind that occurs gets a row."""
    columns, sample = whole.columns, whole.reservoir
    check_not_negative(name, columns.low[[feature]])
    x, one_row = sample.values[:, feature], whole.weight / whole.n_rows
    zeros = max(sample.weights[x == 0].sum(), one_row if columns.low[feature] == 0 else 0)
    positives = max(sample.weights[x > 0].sum(), one_row if columns.high[feature] > 0 else 0)
    return zero_levels(zeros, positives, (zeros + positives) / one_row)
