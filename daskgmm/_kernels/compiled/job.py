"""One call of a sweep: its rows, and the arrays that receive its results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskgmm._kernels.compiled.layout import ByRow, SingleArray, Sums
from daskgmm._kernels.compiled.pairs import Batch
from daskgmm._kernels.compiled.screened import Limits, Screen
from daskgmm._kernels.compiled.terms import terms_of
from daskgmm._kernels.layout import rows_at
from daskgmm._kernels.levels import Lookup
from daskgmm._kernels.results import SweepResult, Wanted
from daskgmm._types import FloatArray, IntArray, Rows

_NO_VECTOR, _NO_MATRIX, _NO_MATRICES = np.empty(0), np.empty((0, 0)), np.empty((0, 0, 0))
_NO_SINGLES, _NO_LABELS = np.empty((0, 0), np.float32), np.empty(0, np.int64)


@dataclass(slots=True)
class Job:
    values: Any  # (n, d), in float64 or float32
    weights: FloatArray  # (n,), or empty for a weight of 1
    lookup: Lookup
    margin: float  # components that trail a row's likeliest by more may be left out
    sums: Sums
    by_row: ByRow

    @classmethod
    def of(
        cls,
        rows: Rows,
        lookup: Lookup,
        wanted: Wanted,
        margin: float,
        k: int,
        zero_moments: Callable[[], tuple[FloatArray, FloatArray]],
    ) -> Job:
        n, totals = len(rows), _NO_VECTOR if wanted.only_labels else np.zeros(2)
        values = rows.values if rows.values.dtype == np.float32 else np.asarray(rows.values, float)
        weights = _NO_VECTOR if rows.weights is None else np.asarray(rows.weights, float)
        if wanted.moments:
            sums = Sums(totals, np.zeros(k), *zero_moments())
        else:
            sums = Sums(totals, _NO_VECTOR, _NO_MATRIX, _NO_MATRICES)
        by_row = ByRow(
            np.empty(n) if wanted.scores else _NO_VECTOR,
            np.empty(n, np.int64) if wanted.scores or wanted.only_labels else _NO_LABELS,
            np.zeros((n if wanted.proba else 0, k)),
        )
        return cls(values, weights, lookup, margin, sums, by_row)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def cells(self) -> tuple[FloatArray, SingleArray]:
        """The values as float64 and as float32, of which one is empty: one kernel takes both."""
        if self.values.dtype == np.float32:
            return _NO_MATRIX, self.values
        return self.values, _NO_SINGLES

    def run(
        self,
        sweep: Callable[..., tuple[int, int]],
        model: Any,
        screen: Screen,
        batch: Batch,
        limits: Limits,
        first_row: int,
    ) -> tuple[int, int]:
        """Call a kernel that `screened.sweep_of` made."""
        rows = *self.cells, self.weights, terms_of(self.lookup, len(batch.rows))
        results = self.sums, self.by_row
        return sweep(*rows, model, screen, batch, *results, limits, first_row, self.margin)

    @contextmanager
    def part(self, rows: IntArray) -> Iterator[Job]:
        """A job for some rows, which adds to the same sums. Its results by row are copied back."""
        shapes = ((len(rows) if len(out) else 0, *out.shape[1:]) for out in self.by_row)
        by_row = ByRow._make(map(np.zeros, shapes, (out.dtype for out in self.by_row)))
        values = rows_at(self.values, rows)
        weights = self.weights[rows] if len(self.weights) else self.weights
        lookup = self.lookup.only(rows)
        yield replace(self, values=values, weights=weights, lookup=lookup, by_row=by_row)
        for out, found in zip(self.by_row, by_row, strict=True):
            if len(out):
                out[rows] = found

    def clear(self) -> None:
        """Forget what a failed sweep has added up."""
        for array in *self.sums, self.by_row.proba:
            array.fill(0.0)

    def result(
        self,
        moments: tuple[FloatArray, FloatArray],
        entropy: FloatArray | float,
        imputed: FloatArray,
    ) -> SweepResult:
        totals = self.sums.totals.tolist() or (np.nan, np.nan)
        found = *totals, self.sums.weight, *moments, *self.by_row, entropy, imputed
        return SweepResult._make(found)
