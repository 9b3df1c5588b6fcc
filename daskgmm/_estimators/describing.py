"""Builds a mixture's summary table, and finds skewed columns that have used up a component."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from daskgmm._clustering.segments import cluster_means, cluster_moments
from daskgmm._encoding.encoding import ZERO, Encoding
from daskgmm._model.mixture import Mixture
from daskgmm._questions.distributions import unlogged_moments
from daskgmm._summaries.encodings import right_skewed
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import NOISE, IntArray

_HEAVIEST = 16  # only so many of the heaviest components are compared in pairs
_SKEWED_REACH = 1.4  # a symmetric cluster has its lowest row more sds below its mean
_SPOILING_SKEW = 1.5  # components that differ in a less skewed column are likely real


def summary_table(
    mixture: Mixture,
    encoding: Encoding,
    names: Sequence[Hashable],
    weight: float,
    clusters: IntArray | None = None,
) -> pd.DataFrame:
    """One row for each component or, given each component's cluster, for each cluster."""
    clusters = np.arange(mixture.k) if clusters is None else clusters
    numbers, shares = pd.RangeIndex(clusters.max() + 1), mixture.shares
    means, variances = mixture.means, mixture.variances
    level_proba, is_uniform = mixture.level_proba, np.zeros(mixture.k, bool)
    if noise := mixture.background:
        clusters, is_uniform = np.append(clusters, len(numbers)), np.append(is_uniform, True)
        numbers, shares = numbers.append(pd.Index([NOISE])), np.append(shares, noise.sizes)
        means, variances = np.vstack([means, noise.means]), np.vstack([variances, noise.variances])
        level_proba = np.vstack([level_proba, noise.level_proba])
    pooled, totals = partial(cluster_means, clusters), np.bincount(clusters, shares)
    table: dict[str, Any] = {"weight": totals, "rows": totals * weight}
    for feature, name in enumerate(names):
        if levels := encoding.categories.get(feature):
            proba = pooled(shares, level_proba[:, encoding.slots(feature)])
            own = {"level": levels.labels[proba.argmax(axis=1)], "share": proba.max(axis=1)}
        else:
            mean, variance = (
                each[:, encoding.number_column[feature]] for each in (means, variances)
            )
            own = {}
            if feature in encoding.log_scaled:
                zeros = level_proba[:, encoding.slots(feature).start + ZERO]
                typical = np.exp(pooled(shares * (1 - zeros), mean))
                own = {"zeros": pooled(shares, zeros), "typical": typical}
                mean, variance = unlogged_moments(zeros, mean, np.sqrt(variance), is_uniform)
            mean, variance = cluster_moments(clusters, shares, mean, variance)
            own = {"mean": mean, "sd": np.sqrt(variance)} | own
        table |= {f"{name}_{suffix}": values for suffix, values in own.items()}
    return pd.DataFrame(table, numbers).rename_axis("component")


def spoiling_columns(mixture: Mixture, summary: DataSummary) -> list[Hashable]:
    """Skewed columns on whose tail or zeros the mixture has spent a component.

    Two components then differ more in that column than in all others together, and one of them
    reaches below 0, or far below the lowest value.
    """
    heavy = np.argsort(-mixture.weights, kind="stable")[:_HEAVIEST]
    numeric = summary.numeric
    low = numeric.columns.low
    suspects = low >= 0
    suspects[list(numeric.logged)] = False
    if summary.d < 2 or len(heavy) < 2 or not suspects.any():
        return []
    a, b = (heavy[each] for each in np.triu_indices(len(heavy), 1))
    means, variances = mixture.means, mixture.variances
    both = variances[a] + variances[b]
    distances = (means[a] - means[b]) ** 2 / (4 * both)  # Bhattacharyya's
    distances += np.log(both / 2 / np.sqrt(variances[a]) / np.sqrt(variances[b])) / 2
    decisive = distances > distances.sum(axis=1, keepdims=True) / 2
    reaches_low = np.minimum(means / 2, (means - low) / _SKEWED_REACH) < np.sqrt(variances)
    suspects &= (decisive & (reaches_low[a] | reaches_low[b])).any(axis=0)
    sample = numeric.drawn
    features = np.flatnonzero(suspects).tolist()
    skewed = right_skewed(
        sample.values[:, features] - low[features],
        sample.weights,
        range(len(features)),
        _SPOILING_SKEW,
    )
    return [numeric.names[features[i]] for i in skewed]
