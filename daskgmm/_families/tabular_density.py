"""The E-step with coded columns: p(x) = Σⱼ πⱼ N(numbers | θⱼ) Πᵢ P(levelᵢ | j) / Π amounts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from daskgmm._families.family import Density, Parameters, Posterior
from daskgmm._families.statistics import WrappingStatistics
from daskgmm._kernels.levels import Lookup, padded
from daskgmm._types import FloatArray, Rows

if TYPE_CHECKING:
    from daskgmm._families.tabular import Tabular


@dataclass(frozen=True)
class TabularParameters:
    numbers: Parameters  # of the numeric columns' own family
    proba: FloatArray  # (k, slots): in each column, it sums to 1

    def __getitem__(self, components: np.ndarray) -> TabularParameters:
        return TabularParameters(self.numbers[components], self.proba[components])


@dataclass(frozen=True)
class TabularStatistics(WrappingStatistics):
    numbers: Any  # the statistics of the numeric columns' own family
    counts: FloatArray  # (k, slots)


class TabularDensity(Density):
    family: Tabular
    parameters: TabularParameters

    def evaluate(
        self,
        rows: Rows,
        *,
        statistics: bool = False,
        scores: bool = False,
        proba: bool = False,
        rough: bool = False,
    ) -> Posterior:
        """The numeric columns' own E-step, which looks up and counts the levels on its way."""
        numbers, lookup = self._split(rows, counted=statistics)
        found = self.numeric.evaluate(
            numbers, statistics=statistics, scores=scores, proba=proba, lookup=lookup
        )
        if statistics:
            counts = lookup.tables.counts[:-1, : len(self.offsets)].T
            found = replace(found, statistics=TabularStatistics.of(found.statistics, counts))
        if len(found.log_density) and (lifts := self.family.levels.lifts).any():
            lifted = lifts[lookup.slots()].sum(axis=1)  # no level is odder than a new one
            found = replace(found, unit_offset=found.unit_offset - lifted)
        return self._in_own_units(found, numbers) if self.family.encoding.amounts else found

    def expectations(self, rows: Rows) -> FloatArray:
        """A missing code stays missing."""
        numbers, lookup = self._split(rows, counted=False)
        if not numbers.has_holes:
            return rows.values
        return np.hstack([self.numeric.expectations(numbers, lookup), lookup.codes])

    @cached_property
    def numeric(self) -> Any:
        return self.family.inner.density(self.offsets, self.parameters.numbers)

    @cached_property
    def _log_proba(self) -> FloatArray:
        return padded(self.family.levels.log_proba(self.parameters.proba))

    def _split(self, rows: Rows, counted: bool) -> tuple[Rows, Lookup]:
        numbers, codes = self.family.split(rows.values)
        has_holes = rows.has_holes and bool(np.isnan(numbers).any())
        return Rows(numbers, rows.weights, has_holes), Lookup.of(codes, self._log_proba, counted)

    def _in_own_units(self, found: Posterior, numbers: Rows) -> Posterior:
        """The density of x is that of log x, over x."""
        encoding = self.family.encoding
        log_jacobian = np.zeros(len(numbers))
        for feature in encoding.amounts:
            logs = numbers.values[:, encoding.number_column[feature]]
            log_jacobian -= np.where(np.isnan(logs), 0.0, logs)
        total = found.log_likelihood + float((numbers.explicit_weights() * log_jacobian).sum())
        if not len(found.log_density):
            return replace(found, log_likelihood=total)
        by_row = found.log_density + log_jacobian, found.unit_offset + log_jacobian
        return replace(found, log_likelihood=total, log_density=by_row[0], unit_offset=by_row[1])
