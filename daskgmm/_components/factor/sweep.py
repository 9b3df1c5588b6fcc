"""The E-step of factor analysers: compiled for complete rows, and in NumPy for the others."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskgmm._components.component import Posterior
from daskgmm._components.factor.missing import Conditioned
from daskgmm._components.factor.moments import FactorMoments
from daskgmm._components.factor.parameters import Factors
from daskgmm._components.incomplete import posterior_of
from daskgmm._kernels.factors import FactorKernel
from daskgmm._kernels.levels import NO_LOOKUP, Lookup
from daskgmm._types import FloatArray, IntArray, Rows

_PIECE_VALUES = 2**21  # in the largest array for the incomplete rows that are in hand
_COPIES = 8  # of those rows that conditioning makes
_NEGLIGIBLE = 1e-12  # a cluster with less of a row leaves it out of its statistics
_FEW_VALUES = 2**14  # rows × clusters × columns, up to which complete rows go with incomplete ones


@dataclass(frozen=True)
class FactorSweep:
    offsets: FloatArray  # (k,)
    parameters: Factors

    def evaluate(
        self, rows: Rows, lookup: Lookup, statistics: bool, scores: bool, proba: bool, rough: bool
    ) -> Posterior:
        incomplete = np.zeros(len(rows), bool)
        if rows.has_missing:
            np.isnan(rows.values).any(axis=1, out=incomplete)
        if not incomplete.any():
            return self._of_complete(rows, lookup, statistics, scores, proba, rough)
        if rows.values.size * len(self.offsets) <= _FEW_VALUES:  # not worth a compilation
            incomplete[:] = True
        n, k = len(rows), len(self.offsets)
        log_density, unit_offset, totals, sums = np.empty(n), np.empty(n), np.zeros(2), None
        labels, resp = np.empty(n, np.int64), np.empty((n if proba else 0, k))
        parts = self._pieces(np.flatnonzero(incomplete))
        for at in parts if incomplete.all() else [np.flatnonzero(~incomplete), *parts]:
            if incomplete[at[0]]:
                found = self._of_incomplete(rows[at], lookup.only(at), statistics)
            else:
                found = self._of_complete(rows[at], lookup.only(at), statistics, True, proba, rough)
            totals += found.log_likelihood, found.entropy
            log_density[at], unit_offset[at] = found.log_density, found.unit_offset
            labels[at] = found.labels
            if proba:
                resp[at] = found.proba
            sums = found.statistics if sums is None else sums + found.statistics
        return Posterior(totals[0], totals[1], sums, log_density, labels, resp, unit_offset)

    def labels(self, rows: Rows) -> IntArray:
        if not rows.has_missing:
            return self._kernel.labels(rows)
        return self.evaluate(rows, NO_LOOKUP, False, True, False, False).labels

    def expectations(self, rows: Rows, lookup: Lookup) -> FloatArray:
        expected = np.zeros(rows.values.shape)
        for at in self._pieces(np.arange(len(rows))):
            piece = Rows(rows.values[at], None, True)
            proba = self._of_incomplete(piece, lookup.only(at), statistics=False).proba
            for members, shares, given in self._by_cluster(piece, proba):
                expected[at[members]] += shares[:, None] * (given.own.means + given.centred)
        return expected

    @cached_property
    def _kernel(self) -> FactorKernel:
        own = self.parameters
        constants = self.offsets + own.log_peaks
        return FactorKernel(
            constants, own.means, own.loadings, own.uniquenesses, own.probes, own.woodbury_factor
        )

    @cached_property
    def _clusters(self) -> list[Factors]:
        return [self.parameters[one] for one in np.arange(len(self.offsets))[:, None]]

    def _pieces(self, places: IntArray) -> list[IntArray]:
        k, q, d = self.parameters.loadings.shape
        size = _PIECE_VALUES // max(k, _COPIES * d, _COPIES * q * q) + 1
        return [places[start : start + size] for start in range(0, len(places), size)]

    def _of_complete(
        self, rows: Rows, lookup: Lookup, statistics: bool, scores: bool, proba: bool, rough: bool
    ) -> Posterior:
        swept = self._kernel(
            rows, moments=statistics, scores=scores, proba=proba, rough=rough, lookup=lookup
        )
        sums = None
        if statistics:
            cross, second = swept.second[:, :-1], swept.second[:, -1]
            sums = FactorMoments.of_sums(self.parameters, swept.weight, swept.first, second, cross)
        by_row = swept.log_density, swept.labels, swept.proba
        return Posterior(swept.log_likelihood, swept.entropy, sums, *by_row)

    def _of_incomplete(self, rows: Rows, lookup: Lookup, statistics: bool) -> Posterior:
        log_prob, entropy = np.empty((2, len(self.offsets), len(rows)))
        for j, cluster in enumerate(self._clusters):
            given = Conditioned.of(cluster, rows.values)
            log_prob[j], entropy[j] = given.log_density, given.missing_entropy
        found = posterior_of(log_prob + self.offsets[:, None], entropy, rows, lookup)
        if not statistics:
            return found
        parts = [given.moments(shares) for _, shares, given in self._by_cluster(rows, found.proba)]
        return replace(
            found, statistics=replace(FactorMoments.concatenate(parts), frame=self.parameters)
        )

    def _by_cluster(
        self, rows: Rows, proba: FloatArray
    ) -> Iterator[tuple[IntArray, FloatArray, Conditioned]]:
        """For each cluster: its rows, its shares of them, and itself given each of them."""
        least = _NEGLIGIBLE * rows.explicit_weights()
        for shares, cluster in zip(proba.T, self._clusters, strict=True):
            members = np.flatnonzero(shares > least)
            yield members, shares[members], Conditioned.of(cluster, rows.values[members])
