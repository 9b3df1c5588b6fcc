"""What the detector's fits share: their results, and fitting rows that are held in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from daskgmm._anomaly.observations import as_observations
from daskgmm._em.fit import fit_many
from daskgmm._em.spec import Candidate, FitResult, FitSpec
from daskgmm._em.tables import Fittable, Held
from daskgmm._model.density import Density
from daskgmm._summaries.sample import MANY_ROWS
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import BoolArray, FloatArray, IntArray, Rows


class Specs(Protocol):
    def __call__(self, summary: DataSummary, seed: int, **parameters: Any) -> FitSpec:
        """What the user's template asks for, with some other parameters."""


@dataclass(frozen=True)
class Fit:
    """A fitted mixture, and the parameters in which its estimator differs from the template."""

    result: FitResult
    parameters: Mapping[str, Any]

    @property
    def density(self) -> Density:
        return self.result.m_step.density(self.result.mixture).foreground


@dataclass(frozen=True)
class Batch:
    """Some rows of the sample, counted as observations, to which mixtures are fitted in memory."""

    table: Fittable
    whole: DataSummary  # of all rows, counted as observations too
    seed: int
    positions: IntArray  # of its rows in the whole's sample
    weights: FloatArray

    @classmethod
    def draw(cls, table: Fittable, summary: DataSummary, seed: int) -> Batch:
        whole = as_observations(summary)
        numbered = replace(whole.drawn, values=np.arange(len(whole.drawn), dtype=float)[:, None])
        drawn = numbered.thin(MANY_ROWS, np.random.default_rng(seed)).as_seen(whole.row_weight)
        return cls(table, whole, seed, drawn.values[:, 0].astype(np.int64), drawn.weights)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: BoolArray) -> Batch:
        return replace(self, positions=self.positions[rows], weights=self.weights[rows])

    @cached_property
    def summary(self) -> DataSummary:
        """As if the table held these rows alone."""
        whole = self.whole
        sample = replace(whole.drawn[self.positions], weights=self.weights)
        n_rows = max(round(sample.weight / whole.row_weight), 1)
        # `repeats` is chosen so that one observation has the same weight as in the whole.
        repeats = whole.row_weight / min(sample.weight / n_rows, 1.0)
        return replace(
            whole, n_rows=n_rows, weight=sample.weight, drawn=sample, complete=True, repeats=repeats
        )

    @property
    def rows(self) -> Rows:
        return self.summary.drawn.rows

    def spec(self, run: Candidate, steps: int) -> FitSpec:
        """At most this many plain steps of EM: ranks settle long before the likelihood does."""
        return FitSpec(self.summary, [run], self.seed, max_iter=steps, accelerate=False)

    def fit(self, specs: Sequence[FitSpec]) -> list[FitResult]:
        """Fit this batch's specs, without reading the table."""
        held = Held(self.table, {self.summary.selection.group: self.summary.sample.rows})
        return fit_many(held, specs) if specs else []
