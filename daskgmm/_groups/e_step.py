"""The E-step in which each row meets only the components of its own group.

A run of rows that lack the columns M is scored by the marginal distribution of the others. Its
missing values have the mean A(x - μ) about μ and the covariance C, so its moments about μ become
A Σ r (x - μ) and A S Aᵀ + C Σ r. That is linear, and so needs no second look at the rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskgmm._encoding.encoding import Encoding
from daskgmm._encoding.slots import Slots
from daskgmm._groups.mixtures import (
    LOG_ROOT_TAU,
    GroupStatistics,
    Mixtures,
    as_matrices,
    diagonals,
    factorize,
    flat,
)
from daskgmm._groups.rows import GroupedRows
from daskgmm._kernels.grouped import RunComponents, RunResults, Runs, is_small, sweep_runs
from daskgmm._model.mixture import log
from daskgmm._types import BoolArray, FloatArray, IntArray

# The most floats that the parameters of the runs in one call of the kernel may take.
_VALUES_AT_ONCE = 2**20


@dataclass(frozen=True)
class Marginals:
    """For each of R runs, its group's mixture on the numeric columns that its rows have."""

    whole: Mixtures
    absent: BoolArray | None  # (R, d)

    @cached_property
    def means(self) -> FloatArray:
        """They are 0 where values are missing, as the rows are, so those add nothing."""
        return self.whole.means if self.absent is None else self.whole.means * ~self.absent[:, None]

    @cached_property
    def factors(self) -> FloatArray:
        """Of covariances in which the missing columns are independent, and have a variance of 1."""
        whole, absent = self.whole, self.absent
        if absent is None:
            return whole.factors
        if not whole.dense:
            return np.where(absent[:, None], 1.0, whole.factors)
        return factorize(np.where(self._both(~absent), whole.covariances, np.eye(whole.d)))

    @cached_property
    def log_peaks(self) -> FloatArray:
        if self.absent is None:
            return self.whole.log_peaks
        n_present = (~self.absent).sum(axis=1, keepdims=True)
        return np.log(diagonals(self.factors)).sum(axis=2) - n_present * LOG_ROOT_TAU

    @property
    def missing_entropy(self) -> FloatArray:
        """(R, k): the entropy of the missing values, given the others."""
        n_absent = 0 if self.absent is None else self.absent.sum(axis=1, keepdims=True)
        return self.log_peaks - self.whole.log_peaks + n_absent / 2

    @cached_property
    def precisions(self) -> FloatArray:
        """(R, k, d, d), of the columns that are present, and 0 elsewhere."""
        factors = self.factors if self.whole.dense else as_matrices(self.factors)
        precisions = factors @ factors.mT
        return precisions if self.absent is None else precisions * self._both(~self.absent)

    def regression(self) -> tuple[FloatArray, FloatArray]:
        """A and C, as (R, k, d, d) matrices."""
        assert self.absent is not None
        whole = self.whole
        covariances = whole.covariances if whole.dense else as_matrices(whole.covariances)
        slopes = covariances @ self.precisions
        slopes = np.where(self.absent[:, None, :, None], slopes, np.eye(whole.d))
        return slopes, (covariances - slopes @ covariances) * self._both(self.absent)

    def completed(
        self, weight: FloatArray, first: FloatArray, second: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """The expected moments of all columns, from those of the columns that are present."""
        if self.absent is None:
            return first, second
        if not self.whole.dense:
            return first, second + weight[..., None] * self.absent[:, None] * self.whole.covariances
        slopes, left = self.regression()
        second = slopes @ second @ slopes.mT + weight[..., None, None] * left
        return np.einsum("rkab,rkb->rka", slopes, first), second

    @staticmethod
    def _both(chosen: BoolArray) -> BoolArray:
        """(R, 1, d, d): the cells of a matrix whose row and column are both chosen."""
        return chosen[:, None, :, None] & chosen[:, None, None, :]


@dataclass(frozen=True)
class RowScores:
    """What each row's own mixture says of it, in the order of the sorted rows."""

    joint: FloatArray  # (k, n): log wⱼ p(x | j)
    log_density: FloatArray  # (n,)
    missing_entropy: FloatArray | None  # (k, n), or None if no number is missing

    @property
    def proba(self) -> FloatArray:
        """(k, n)"""
        odds = np.exp(self.joint - self.joint.max(axis=0))
        return odds / odds.sum(axis=0)


@dataclass(frozen=True)
class EStep:
    levels: Slots | None  # None if no column is coded
    small: bool | None = None  # whether to spare the compilation; None decides for each call

    @classmethod
    def of(cls, encoding: Encoding, small: bool | None = None) -> EStep:
        return cls(None if encoding.is_plain else encoding.slot_table, small)

    def statistics(
        self, rows: GroupedRows, mixtures: Mixtures, groups: IntArray | None = None
    ) -> GroupStatistics:
        """Of all groups, or of the ascending `groups` that the mixtures belong to."""
        sums = GroupStatistics.zeros(mixtures)
        for runs, owners, marginals in self.runs(rows, mixtures, groups):
            components = self._components(marginals)
            shapes = (each.shape for each in components)
            weight, first, second, counts = map(np.zeros, shapes)
            totals, unwanted = np.zeros((len(owners), 2)), (np.empty((0, 0)), np.empty(0))
            results = RunResults(totals, weight, first, second, counts, *unwanted)
            sweep_runs(runs, components, results, self._is_small(rows, mixtures))
            first, second = marginals.completed(
                weight, first, second.reshape(marginals.factors.shape)
            )
            found = [*totals.T, weight, first, second, counts[..., : mixtures.proba.shape[2]]]
            targets = sums.log_likelihood, sums.entropy, sums.weight, sums.first, sums.second
            if rows.absent is not None:  # a group may have several runs
                firsts = np.flatnonzero(np.diff(owners, prepend=-1))
                owners, found = owners[firsts], [np.add.reduceat(own, firsts) for own in found]
            places = _as_slice(owners)
            for target, own in zip((*targets, sums.counts), found, strict=True):
                target[places] += own
        return sums

    def scores(self, rows: GroupedRows, mixtures: Mixtures) -> RowScores:
        """Without the log-scaled columns' Jacobian."""
        joint, log_density = np.zeros((mixtures.k, len(rows))), np.zeros(len(rows))
        entropy = None if rows.absent is None else np.zeros_like(joint)
        unwanted = [np.empty((0,) * ndim) for ndim in (2, 3, 4, 3)]
        for runs, owners, marginals in self.runs(rows, mixtures):
            results = RunResults(np.zeros((len(owners), 2)), *unwanted, joint, log_density)  # type: ignore[call-arg]
            sweep_runs(runs, self._components(marginals), results, self._is_small(rows, mixtures))
            if entropy is not None:
                own = marginals.missing_entropy.repeat(runs.stops - runs.starts, axis=0)
                entropy[:, runs.starts[0] : runs.stops[-1]] = own.T
        return RowScores(joint, log_density, entropy)

    def runs(
        self, rows: GroupedRows, mixtures: Mixtures, groups: IntArray | None = None
    ) -> Iterator[tuple[Runs, IntArray, Marginals]]:
        """Some runs at a time, with the position of each one's mixture, and its marginals."""
        starts, stops = rows.run_bounds[:-1], rows.run_bounds[1:]
        owners = rows.groups[starts]
        if groups is not None and len(groups) < rows.n_groups:
            positions = np.full(rows.n_groups, -1)
            positions[groups] = np.arange(len(groups))
            kept = positions[owners] >= 0
            starts, stops, owners = starts[kept], stops[kept], positions[owners[kept]]
        values = mixtures.covariances[:1].size + mixtures.proba[:1].size
        step = _VALUES_AT_ONCE // (values + 1) + 1
        for first in range(0, len(starts), step):
            own = slice(first, first + step)
            absent = None if rows.absent is None else rows.absent[:, starts[own]].T
            chosen = _as_slice(owners[own]) if absent is None else owners[own]
            runs = Runs(rows.numbers, rows.slots, rows.weights, starts[own], stops[own])
            yield runs, owners[own], Marginals(mixtures[chosen], absent)

    def _is_small(self, rows: GroupedRows, mixtures: Mixtures) -> bool:
        return is_small(len(rows), mixtures.k, mixtures.d) if self.small is None else self.small

    def _components(self, marginals: Marginals) -> RunComponents:
        whole, factors = marginals.whole, marginals.factors
        log_proba = whole.proba
        if self.levels is not None:  # a missing level has a last slot, which adds nothing
            log_proba = np.zeros((len(whole), whole.k, whole.proba.shape[2] + 1))
            flat(log_proba)[:, :-1] = self.levels.log_proba(flat(whole.proba))
        factors = factors if whole.dense else factors[:, :, None]
        constants = log(whole.weights) + marginals.log_peaks
        return RunComponents(constants, marginals.means, factors, log_proba)


def _as_slice(places: IntArray) -> slice | IntArray:
    """Different ascending positions as a slice if they are consecutive, which spares a copy."""
    consecutive = places[-1] - places[0] + 1 == len(places)
    return slice(places[0], places[-1] + 1) if consecutive else places
