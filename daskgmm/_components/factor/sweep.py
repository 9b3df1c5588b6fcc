"""The E-step of factor analysers. A screen picks pairs of a row and a component to score."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from daskgmm._components.component import Posterior
from daskgmm._components.factor.missing import Conditioned
from daskgmm._components.factor.moments import FactorMoments
from daskgmm._components.factor.parameters import Factors
from daskgmm._kernels.factor_screen import FactorScreen
from daskgmm._kernels.factors import pair_distances
from daskgmm._kernels.levels import NO_LOOKUP, Lookup
from daskgmm._types import FloatArray, IntArray, Rows

_SLAB_VALUES = 2**21  # cells, or pairs, of the rows in hand: more would read parameters less often
_HOLE_COPIES = 8  # of a slab's cells that rows with holes take
_SCREENED_FROM = 4  # components; with fewer, scoring all pairs costs less than choosing
# Components that trail a row's likeliest by more than a margin, in nats, are left out.
_EXACT_MARGIN = math.log(1e10)  # with log k added, they hold under 1e-10 of the row together
_ROUGH_MARGIN = math.log(1e3)


@dataclass(frozen=True)
class _Slab:
    """What the E-step finds on some rows, which are all complete or all have holes."""

    places: IntArray  # among all rows
    values: FloatArray
    log_density: FloatArray
    best: FloatArray  # the joint log density with the likeliest component
    labels: IntArray
    resp: csr_array  # (k, n), times the rows' weights
    has_holes: bool
    offsets: FloatArray  # (k, n): each component's, with what it says of each row's levels


@dataclass(frozen=True)
class FactorSweep:
    offsets: FloatArray  # (k,)
    parameters: Factors

    def evaluate(
        self, rows: Rows, lookup: Lookup, statistics: bool, scores: bool, proba: bool, rough: bool
    ) -> Posterior:
        n, k, weights = len(rows), len(self.offsets), rows.explicit_weights()
        log_density, best, hole_entropy = np.zeros((3, n))
        labels, resp = np.zeros(n, np.int64), np.zeros((n if proba else 0, k))
        total = None
        for slab in self._slabs(rows, rough, lookup):
            at = slab.places
            lookup.add_counts(at, slab.resp)
            log_density[at], best[at], labels[at] = slab.log_density, slab.best, slab.labels
            if proba:
                pairs = slab.resp.tocoo()
                resp[at[pairs.col], pairs.row] = pairs.data
            parts = []
            if slab.has_holes and (statistics or scores or proba):
                for members, shares, given in self._conditioned(slab):
                    hole_entropy[at[members]] += shares * given.hole_entropy
                    if statistics:
                        parts.append(given.moments(shares * weights[at[members]]))
            if statistics:
                found = self._moments(slab, parts)
                total = found if total is None else total + found
        if statistics and total is None:
            total = FactorMoments.expected(self.parameters, np.zeros(k))
        totals = float((weights * log_density).sum()), float((weights * (log_density - best)).sum())
        return Posterior(*totals, total, log_density, labels, resp, hole_entropy)

    def labels(self, rows: Rows) -> IntArray:
        return self.evaluate(rows, NO_LOOKUP, False, False, False, False).labels

    def expectations(self, rows: Rows, lookup: Lookup) -> FloatArray:
        """(n, d): each cell's mean, given the cells that its row has."""
        expected = np.array(rows.values, float)
        incomplete = np.flatnonzero(np.isnan(expected).any(axis=1))
        for slab in self._slabs(
            Rows(expected[incomplete], None, True), False, lookup.only(incomplete)
        ):
            means = np.zeros(slab.values.shape)
            for members, shares, given in self._conditioned(slab):
                means[members] += shares[:, None] * (given.own.means + given.centred)
            expected[incomplete[slab.places]] = means
        return expected

    def _moments(self, slab: _Slab, parts: list[FactorMoments]) -> FactorMoments:
        if slab.has_holes:
            return replace(FactorMoments.concatenate(parts), frame=self.parameters)
        return FactorMoments.of_rows(self.parameters, slab.values, slab.resp)

    @cached_property
    def _screen(self) -> FactorScreen:
        own = self.parameters
        constants = self.offsets + own.log_peaks
        return FactorScreen(constants, own.means, own.uniquenesses, own.explained)

    @cached_property
    def _components(self) -> list[Factors]:
        return [self.parameters[one] for one in np.arange(len(self.offsets))[:, None]]

    def _slabs(self, rows: Rows, rough: bool, lookup: Lookup) -> Iterator[_Slab]:
        k, q, d = self.parameters.loadings.shape
        margin = _ROUGH_MARGIN if rough else _EXACT_MARGIN + math.log(k)
        size, weights = _SLAB_VALUES // max(k, d) + 1, rows.explicit_weights()
        if rows.has_holes:
            size = _SLAB_VALUES // max(k, _HOLE_COPIES * d, 4 * q * q) + 1
        for start in range(0, len(rows), size):
            values = np.ascontiguousarray(rows.values[start : start + size], float)
            places = np.arange(start, start + len(values))
            groups = [(places, values, False)]
            if rows.has_holes:
                holed = np.isnan(values).any(axis=1)
                groups = [
                    (places[~holed], values[~holed], False),
                    (places[holed], values[holed], True),
                ]
            for at, own, has_holes in groups:
                if not len(at):
                    continue
                offsets = np.broadcast_to(self.offsets[:, None], (k, len(at)))
                if lookup is not NO_LOOKUP:
                    offsets = offsets + lookup.only(at).log_probs(k).T
                if has_holes:
                    components, members, log_probs = self._all_pairs(own)
                else:  # the screen's bounds know no levels
                    screened = k >= _SCREENED_FROM and lookup is NO_LOOKUP
                    components, members, log_probs = self._pairs(own, screened, margin, rough)
                joint = log_probs + offsets[components, members]
                found = _softmax(components, members, joint, weights[at], k, margin)
                yield _Slab(at, own, *found, has_holes, offsets)

    def _pairs(
        self, values: FloatArray, screened: bool, margin: float, rough: bool
    ) -> tuple[IntArray, IntArray, FloatArray]:
        """Components, rows and their log densities, sorted by component."""
        own, k, n = self.parameters, len(self.offsets), len(values)
        if screened:
            chosen = np.flatnonzero(self._screen.candidates(values, margin, rough))
        else:
            chosen = np.arange(k * n)
        components, members = np.divmod(chosen, n)
        starts, precisions = np.searchsorted(components, np.arange(k + 1)), 1 / own.uniquenesses
        distances = pair_distances(
            values, starts, members, own.means, own.probes, own.loadings, precisions
        )
        return components, members, own.log_peaks[components] - distances / 2

    def _all_pairs(self, values: FloatArray) -> tuple[IntArray, IntArray, FloatArray]:
        """The same for rows with holes, which the screen cannot judge."""
        log_probs = np.array([Conditioned.of(one, values).log_density for one in self._components])
        components, members = np.divmod(np.arange(log_probs.size), len(values))
        return components, members, log_probs.ravel()

    def _conditioned(self, slab: _Slab) -> Iterator[tuple[IntArray, FloatArray, Conditioned]]:
        """For each component: its rows, its shares of them, and itself given each."""
        starts = slab.resp.indptr
        for j, one in enumerate(self._components):
            members = slab.resp.indices[starts[j] : starts[j + 1]]
            given = Conditioned.of(one, slab.values[members])
            shares = np.exp(
                slab.offsets[j, members] + given.log_density - slab.log_density[members]
            )
            yield members, shares, given


def _softmax(
    components: IntArray,
    members: IntArray,
    joint: FloatArray,
    weights: FloatArray,
    k: int,
    margin: float,
) -> tuple[FloatArray, FloatArray, IntArray, csr_array]:
    """Each row's log density, best joint and label, and the responsibilities within the margin."""
    n = len(weights)
    best, labels = np.full(n, -np.inf), np.full(n, k - 1)
    np.maximum.at(best, members, joint)
    lags = best[members] - joint
    kept = np.flatnonzero(~(lags > margin))
    components, members, lags = components[kept], members[kept], lags[kept]
    np.minimum.at(labels, members[lags == 0], components[lags == 0])
    odds = np.exp(-lags)
    sums = np.bincount(members, odds, n)
    starts = np.searchsorted(components, np.arange(k + 1))
    resp = csr_array((odds * (weights / sums)[members], members, starts), shape=(k, n))
    return best + np.log(sums), best, labels, resp
