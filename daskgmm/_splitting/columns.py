"""From the survey of a table to a one-column fit for each column that is worth splitting."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from daskgmm._em.fit import rescored
from daskgmm._em.spec import FitResult, FitSpec
from daskgmm._em.tables import Fittable, Regrouped
from daskgmm._encoding.encoding import Encoding
from daskgmm._engine.warning import warn
from daskgmm._model.codec import with_numeric
from daskgmm._model.registry import ModelType
from daskgmm._starts.automatic import Automatic
from daskgmm._starts.intervals import MOST_INTERVALS, Intervals
from daskgmm._summaries.summary import DataSummary, survey
from daskgmm._types import NO_CLASS, Groups

# If the sample has fewer values of a column, one more scan draws a sample of that column alone.
_FEWEST_SAMPLED = 1000
# A component is dropped if it has both fewer rows and a smaller share of the weight than these.
_FEWEST_ROWS = 5
_LEAST_SHARE = 0.05
# The gain in log-likelihood per row that is worth another scan. On a column with one mode, many
# mixtures fit almost equally well, and EM would drift among them for as long as it may.
_TOL = 1e-5


def is_flag(summary: DataSummary, feature: int) -> bool:
    """Whether a column has at most two values, so that splitting it would add nothing.

    The sample may lack a third one. But the variance of all rows equals (mean - min)(max - mean)
    only if every value is the minimum or the maximum.
    """
    columns, values = summary.columns, summary.drawn.values[:, feature]
    low, mean, high = columns.low[feature], columns.mean[feature], columns.high[feature]
    if ((low < values) & (values < high)).any():
        return False
    return bool(np.isclose(columns.variance[feature], (mean - low) * (high - mean), atol=0))


def column_summaries(
    table: Fittable, summary: DataSummary, features: Sequence[int], seed: int
) -> list[DataSummary]:
    """For each of these features, the summary of the values that it has."""
    sampled = summary.drawn.counts @ ~np.isnan(summary.drawn.values)
    sparse = [i for i in features if not summary.complete and sampled[i] < _FEWEST_SAMPLED]
    own = survey(Regrouped(table, partial(_by_column, sparse)), seed) if sparse else {}

    def summarized(feature: int) -> DataSummary:
        if feature not in own:
            return summary.column(feature)
        alone = own[feature]
        # `column` takes the feature's place in a row, so every place gets its values.
        values = np.broadcast_to(alone.drawn.values, (len(alone.drawn), summary.d))
        widened = replace(alone, columns=summary.columns, drawn=replace(alone.drawn, values=values))
        return widened.column(feature)

    return list(table.mapper(summarized, features))


def _by_column(features: Sequence[int], groups: Groups) -> Groups:
    """Each column's values, as if they were the rows of a class."""
    columns = ((i, groups[NO_CLASS].column(i)) for i in features if NO_CLASS in groups)
    return {feature: rows for feature, rows in columns if len(rows)}


def economized(spec: FitSpec) -> FitSpec:
    """Leaves out work that gains nothing in one column: the search, and the last few scans.

    The restarts of `n_init` still search briefly, since they would otherwise all be alike.
    """
    fewest_rows = min(_FEWEST_ROWS, _LEAST_SHARE * spec.summary.counted_rows)
    candidates, keys = [], set()
    for each in spec.candidates:
        if isinstance(start := each.start, Automatic):
            if start.k <= MOST_INTERVALS and each.key not in keys:
                each = replace(each, start=Intervals(start.k, spec.summary, fewest_rows))
            else:
                each = replace(each, start=replace(start, frugal=True))
        candidates.append(each)
        keys.add(each.key)
    tol = _TOL if spec.tol is None and spec.accelerate and not spec.summary.complete else spec.tol
    return replace(spec, candidates=candidates, tol=tol)


def without_tiny_components(table: Fittable, results: Sequence[FitResult]) -> list[FitResult]:
    """Drops components on a few rows, whose columns would let a later model memorise those rows."""
    edited = {}
    for index, result in enumerate(results):
        weights = result.mixture.weights
        rows = (weights * result.summary.counted_rows).round()
        kept = np.flatnonzero(
            (rows >= _FEWEST_ROWS) | (weights >= min(_LEAST_SHARE, weights.max()))
        )
        if result.m_step.may_collapse and len(kept) < len(weights):
            edited[index] = result.with_mixture(result.mixture[kept])
            warn(
                f"{result.summary.title}it gets {len(kept)} component(s), since "
                f"{len(weights) - len(kept)} more had too few rows for a model to learn from."
            )
    edited = dict(zip(edited, rescored(table, list(edited.values())), strict=True))
    return [edited.get(index, result) for index, result in enumerate(results)]


def with_zeros(result: FitResult, encoding: Encoding) -> FitResult:
    """Turns the fit to a column's logarithms into a model of the column, which may have zeros.

    Nothing tells which component a 0 belongs to, so each gets the same share of them.
    """
    if encoding.is_plain:
        return result
    fitted, weight = result.mixture, encoding.log_scaled[0].weight
    components = *fitted.model.components, ModelType("full").for_columns(encoding).components[-1]
    prior = replace(fitted.model.prior, smooths_levels=True)
    model = replace(result.m_step.model, components=components, encoding=encoding, prior=prior)
    return replace(
        result,
        summary=replace(result.summary, encoding=encoding, weight=weight),
        m_step=replace(result.m_step, model=model),
        mixture=with_numeric(model, fitted.sizes, fitted.numeric),
        statistics=None,
    )
