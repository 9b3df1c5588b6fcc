"""How mixtures are fitted and read by the estimators that hold them.

`Member` wraps a mixture estimator, so that other estimators need not call its private methods.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from sklearn.base import clone

from daskgmm._em.fit import fit_many
from daskgmm._em.spec import FitResult, FitSpec
from daskgmm._em.tables import Fittable
from daskgmm._encoding.encoding import Encoding
from daskgmm._engine.input.schema import Schema, each_column
from daskgmm._engine.scan.memory import free_memory
from daskgmm._engine.warning import warn
from daskgmm._model.density import Density
from daskgmm._model.mixture import Mixture
from daskgmm._model.registry import ModelType
from daskgmm._summaries.summary import DataSummary, with_distinct_rows
from daskgmm._summaries.survey import SAMPLE_VALUES
from daskgmm._types import IntArray

_MOSTLY_EMPTY = 0.6  # of the rows
MAX_VALUES = 250_000_000  # k·d² for full covariances, d² for tied, k·d·q for factors
_COPIES_OF_A_MODEL = 12  # that a fit holds at its peak
# A task on a worker holds the model, its factors, the sums of its kernel, the statistics of several
# blocks, and their pickles.
_COPIES_IN_A_TASK = 25
# scikit-learn keeps covariances, precisions and their factors, and computing them takes two more.
_COPIES_IN_A_CONVERSION = 5
_SMALL_MODEL = 2**19  # values: no machine lacks room for fewer, so small fits need not ask


class Template(Protocol):
    """The hooks that `Member` needs from a mixture estimator. See `MixtureEstimator` for each."""

    _counts_weights: bool

    def _grid(self) -> list[tuple[int, ModelType]]: ...
    def _check_width(self, d: int) -> None: ...
    def _parameters_for_at_most(self, most: int) -> dict[str, Any]: ...
    def _spec(self, summary: DataSummary, seed: int) -> FitSpec: ...
    def _warn_of(self, result: FitResult) -> None: ...
    def _assign(self, attributes: Mapping[str, Any]) -> None: ...
    def _set_schema(self, schema: Schema) -> None: ...
    def _set_encoding(self, encoding: Encoding) -> None: ...
    def _set_fitted(self, result: FitResult) -> None: ...
    def _mixture(self) -> Mixture: ...
    def _density(self) -> Density: ...
    def _occupied(self) -> IntArray: ...


@dataclass(frozen=True)
class Member:
    estimator: Template

    @classmethod
    def of(cls, template: Template, parameters: Mapping[str, Any]) -> Member:
        """An unfitted copy of a template, with some other parameters."""
        estimator = clone(template).set_params(**parameters)
        estimator._validate_params()
        return cls(estimator)

    @property
    def grid(self) -> list[tuple[int, ModelType]]:
        return self.estimator._grid()

    @property
    def most_components(self) -> int:
        return max(k for k, _ in self.grid)

    @property
    def fewest_components(self) -> int:
        return min(k for k, _ in self.grid)

    def fewest_values(self, d: int) -> int:
        return min(kind.component(d).cost(k).n_values for k, kind in self.grid)

    def fewest_values_for(self, encoding: Encoding) -> int:
        """The same once the columns are known, so that it includes the levels of categories."""
        return min(kind.for_columns(encoding).cost(k).n_values for k, kind in self.grid)

    def check(self, d: int) -> None:
        self.estimator._check_width(d)

    def check_weights(self, summaries: Sequence[DataSummary]) -> None:
        mean = sum(each.weight for each in summaries) / sum(each.n_rows for each in summaries)
        if self.estimator._counts_weights and mean < 1 - 1e-9:
            raise ValueError(
                f"{type(self.estimator).__name__} counts weights as rows, but the nonzero values "
                f"of sample_weight average {mean:.3g}. Rescale them to average at least 1."
            )

    def supported_by(self, summary: DataSummary) -> int:
        """The largest requested number of components, capped at what these rows can support."""
        needed = min(kind.for_columns(summary.encoding).rows_needed for _, kind in self.grid)
        most = max(int(summary.counted_rows / needed), 1)
        return summary.count_distinct(min(self.most_components, most))

    def limited(self, most: int) -> Member:
        """With at most this many components."""
        if most >= self.most_components:
            return self
        return Member.of(self.estimator, self.estimator._parameters_for_at_most(most))

    def spec(self, summary: DataSummary, seed: int) -> FitSpec:
        return self.estimator._spec(summary, seed)

    def warn_of(self, result: FitResult) -> None:
        self.estimator._warn_of(result)

    def fitted(self, result: FitResult, schema: Schema) -> Any:
        """The estimator, with the result for its attributes."""
        self.estimator._set_schema(schema)
        self.estimator._set_encoding(result.summary.encoding)
        self.estimator._set_fitted(result)
        return self.estimator

    @property
    def mixture(self) -> Mixture:
        return self.estimator._mixture()

    @property
    def density(self) -> Density:
        return self.estimator._density()

    @property
    def occupied(self) -> IntArray:
        """The components, without those that the fit has emptied."""
        return self.estimator._occupied()


def checked_summaries(
    table: Fittable, members: Sequence[Member], summaries: Sequence[DataSummary]
) -> list[DataSummary]:
    """Each member's summary, checked, and with rows enough in its sample for every component."""
    members[0].check_weights(summaries)
    n_values = sum(map(Member.fewest_values_for, members, (each.encoding for each in summaries)))
    check_size(n_values, table.memory_per_thread() if n_values > _SMALL_MODEL else None)
    return with_distinct_rows(table, summaries, [member.most_components for member in members])


def fit_members(
    table: Fittable, members: Sequence[Member], summaries: Sequence[DataSummary], seed: int
) -> list[FitResult]:
    """Fit each member to its rows, all in the same scans, and warn of what is amiss."""
    specs = [member.spec(summary, seed) for member, summary in zip(members, summaries, strict=True)]
    results = fit_many(table, specs)
    for member, result in zip(members, results, strict=True):
        member.warn_of(result)
    return results


def check_size(n_values: int, worker_memory: float | None = None) -> None:
    """Refuse a model that is beyond the limit, or whose fit would not fit in the free memory.

    On a cluster, `worker_memory` is what each thread of a worker has.
    """
    needed = 8 * (_COPIES_OF_A_MODEL * n_values + SAMPLE_VALUES)
    if n_values > MAX_VALUES:
        excess = f"the limit is {MAX_VALUES:,}"
    elif n_values > _SMALL_MODEL and needed > (free := free_memory()):
        excess = f"a fit takes about {needed / 1e9:.1f} GB, of {free / 1e9:.1f} GB that are free"
    elif worker_memory is not None and (each := 8 * _COPIES_IN_A_TASK * n_values) > worker_memory:
        excess = (
            f"each thread of a worker needs about {each / 1e9:.2f} GB for it, but has "
            f"{worker_memory / 1e9:.2f} GB. Give the workers more memory, or fewer threads"
        )
    else:
        return
    raise ValueError(
        f"The model is too large for memory: it has {n_values:,} values (n_components × features² "
        f"for full covariances, and n_components × levels for categories), and {excess}. Use "
        "fewer components, features or levels, or "
        'covariance_type="factor", which keeps the main correlations in a small share of the '
        'memory, or "diag", which keeps none.'
    )


def check_conversion(mixture: Mixture) -> None:
    """Refuse to expand a factor model into full covariances that would not fit in memory."""
    n_values = mixture.k * mixture.model.n_numeric**2
    needed = 8 * _COPIES_IN_A_CONVERSION * n_values
    if n_values > MAX_VALUES or (n_values > _SMALL_MODEL and needed > free_memory()):
        raise ValueError(
            "The model is too large for memory as a scikit-learn mixture, which has no factors and "
            f"would take about {needed / 1e9:.1f} GB for full covariances. Use `save` instead."
        )


def warn_of_empty_rows(summary: DataSummary) -> None:
    rows = summary.sample.rows
    if rows.has_missing:
        share = np.average(np.isnan(rows.values).all(axis=1), weights=rows.weights)
        if share > _MOSTLY_EMPTY:
            warn(
                f"{share:.0%} of the rows have no value at all. They count as rows, for the fit "
                'and for any share. Drop them, give them a weight of 0, or pass missing="skip".'
            )


def warn_of_constants(summary: DataSummary) -> None:
    if names := summary.whole.constant_features:
        warn(
            f"{each_column(names)} is constant, so it carries no information. Leave it out "
            "with `columns=`."
        )
