"""Categorical columns in an E-step: look up each level's log probability, and count the levels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from daskgmm._kernels.vectors import LANES
from daskgmm._types import FloatArray, IntArray


class LevelTables(NamedTuple):
    """Each has a row for each slot and a last one for missing values.

    There is a column for each component, and further columns that fill the last register.
    """

    log_proba: FloatArray
    counts: FloatArray  # receives Σ w r; it has no rows if no counts are wanted


class Lookup(NamedTuple):
    """What is known about some rows besides their numbers: their levels, and any given offsets."""

    codes: FloatArray  # (n, c): slots, or NaN
    tables: LevelTables
    offsets: FloatArray = np.empty((0, 0))  # (n, k), or no rows: added to the log joint densities

    @classmethod
    def of(cls, codes: FloatArray, log_proba: FloatArray, counted: bool) -> Lookup:
        """`log_proba` comes from `padded`."""
        counts = np.zeros((len(log_proba) if counted else 0, log_proba.shape[1]))
        return cls(codes, LevelTables(log_proba, counts))

    def only(self, rows: IntArray | slice) -> Lookup:
        codes, offsets = (each[rows] if len(each) else each for each in (self.codes, self.offsets))
        return self if self is NO_LOOKUP else Lookup(codes, self.tables, offsets)

    def log_probs(self, k: int) -> FloatArray | float:
        """(n, k): all that the lookup adds to the log joint densities."""
        terms = (self.tables.log_proba[own, :k] for own in self._slots().T)
        return sum(terms, self.offsets if len(self.offsets) else 0.0)

    def add_counts(self, resp: FloatArray) -> None:
        """Add to the counts, if any are wanted, given (n, k) weighted responsibilities."""
        if len(counts := self.tables.counts):
            (n, c), slots = self.codes.shape, self._slots().ravel()
            indicators = csr_array((np.ones(n * c), slots, np.arange(n + 1) * c), (n, len(counts)))
            counts[:, : resp.shape[1]] += indicators.T @ resp

    def _slots(self) -> IntArray:
        return as_slots(self.codes, len(self.tables.log_proba) - 1)


def as_slots(codes: FloatArray, if_missing: int) -> IntArray:
    return np.where(np.isnan(codes), if_missing, codes).astype(np.int64)


def padded(log_proba: FloatArray) -> FloatArray:
    """(k, slots) log probabilities as a table."""
    k, n_slots = log_proba.shape
    table = np.zeros((n_slots + 1, k + -k % LANES))
    table[:-1, :k] = log_proba.T
    return table


NO_LOOKUP = Lookup.of(np.empty((0, 0)), np.empty((0, 0)), counted=False)
