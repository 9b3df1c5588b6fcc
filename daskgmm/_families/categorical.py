"""A categorical distribution for each coded column. Arrays are (k, slots).

A level's probability in a component is its share of all rows, times (n + a) / (e + a). Here n is
its count there, e the count that its share leads one to expect, and a some imaginary rows. A rare
level gets a few of those, so it says little. A common one gets next to none.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array
from scipy.special import gammaln, xlogy

from daskgmm._encoding.encoding import NEGATIVE, Encoding
from daskgmm._families.floor import shortfall
from daskgmm._kernels.levels import as_slots, count_slots
from daskgmm._types import BoolArray, FloatArray, IntArray

# Imaginary rows. More would steady predictions, and cost the likelihood of small, real classes.
_ROWS_IF_RARE, _ROWS_IF_COMMON = 2.0, 0.015
_COMMON_SHARE, _COMMON_COUNT = 0.025, 5  # a level is common in a component if it has both
_LEAST_RATIO = 1e-4  # of a level's share: so no level says more against a component than 9 nats

_IMPOSSIBLE = -1000.0  # the log probability of a negative amount, which only a detector scores
_MOST_COORDINATES = 32  # for a column; more levels get a random direction each


@dataclass(frozen=True)
class Categorical:
    encoding: Encoding
    least_rows: float = _ROWS_IF_COMMON
    least_ratio: float = _LEAST_RATIO

    @cached_property
    def shares(self) -> FloatArray:
        """(slots,): among the rows with a listed level."""
        weights = [np.append(own.weights, 0.0) for own in self.encoding.coded.values()]
        return np.concatenate([own / own.sum() for own in weights])

    @cached_property
    def listed(self) -> BoolArray:
        """(slots,): the levels that components tell apart. Any other says nothing of them."""
        return self.shares > 0

    @property
    def n_parameters(self) -> int:
        """Of one component."""
        return int(self.listed.sum()) - len(self.encoding.coded)

    def counts(self, codes: FloatArray, resp: csr_array) -> FloatArray:
        """Of (n, c) codes, given their (k, n) weighted responsibilities."""
        hole = len(self.shares)
        return count_slots(as_slots(codes, hole), resp, hole + 1)[:, :hole]

    def expected(self, counts: FloatArray) -> FloatArray:
        """The counts that components of these sizes would have if the levels said nothing."""
        return self._totals(counts * self.listed) * self.shares

    def estimate(self, counts: FloatArray) -> FloatArray:
        rows = counts.clip(min=0) / self._row_weights
        expected = self.expected(rows)
        rarity = np.maximum(self._rarity, shortfall(expected, _COMMON_COUNT))
        imaginary = self.least_rows + _ROWS_IF_RARE * rarity**2 + self.least_ratio * expected
        return self.normalized(self.shares * (rows + imaginary) / (expected + imaginary))

    def normalized(self, odds: FloatArray) -> FloatArray:
        return odds / self._totals(odds)

    def log_proba(self, proba: FloatArray) -> FloatArray:
        """What a cell in each slot adds to a row's log density."""
        with np.errstate(divide="ignore"):
            return np.log(np.where(self.listed, proba, 1.0)) + self._log_factors

    def log_evidence_lost(self, proba: FloatArray, sizes: FloatArray) -> float:
        """Σ log p(x) under a Dirichlet prior, less that under these probabilities."""
        counts, starts = proba * sizes[:, None], self.encoding.starts[:-1]
        prior = self.shares * self._totals(self.listed[None] / 2)[0]  # as heavy as Jeffreys's
        totals = np.add.reduceat(prior, starts)
        own = prior[self.listed]
        by_level = gammaln(own + counts[:, self.listed]) - gammaln(own)
        by_column = gammaln(totals + sizes[:, None]) - gammaln(totals)
        return float(by_level.sum() - by_column.sum() - xlogy(counts, proba).sum())

    @cached_property
    def lifts(self) -> FloatArray:
        """(slots + 1,): the nats by which a level is rarer than it is held to be odd, or 0."""
        least = [np.append(own.least_shares, 0.0) for own in self.encoding.coded.values()]
        ratios = np.concatenate(least) / np.where(self.listed, self.shares, np.inf)
        return np.append(np.log(np.maximum(ratios, 1)), 0.0)

    def draw(self, proba: FloatArray, labels: IntArray, rng: np.random.Generator) -> FloatArray:
        """(n, c) codes, by inverting one cumulative sum over all components."""
        codes = np.empty((len(labels), len(self.encoding.coded)))
        for column, feature in enumerate(self.encoding.coded):
            slots = self.encoding.slots(feature)
            cumulative = proba[:, slots].cumsum(axis=1)
            bounds = cumulative / cumulative[:, -1:] + np.arange(len(proba))[:, None]
            uniform = np.minimum(labels + rng.random(len(labels)), np.nextafter(labels + 1, 0))
            places = np.searchsorted(bounds.ravel(), uniform, "right")
            codes[:, column] = slots.start + places % cumulative.shape[1]
        return codes

    def moved(self, table: FloatArray, earlier: Encoding, new: FloatArray | float) -> FloatArray:
        """A table of an earlier encoding's slots, with `new` for the levels that it lacks."""
        moved = np.zeros((len(table), len(self.shares)))
        for feature, levels in self.encoding.coded.items():
            places = earlier.slots(feature).start + earlier.coded[feature].find(levels.keys)
            moved[:, self.encoding.slots(feature)] = table[:, places]
        return np.where(moved > 0, moved, new) * self.listed

    # Starts measure distances between rows. A mismatch counts as one sd in each of two columns.

    def coordinates(self, codes: FloatArray) -> FloatArray:
        """(n, e): indicators of the levels, less their shares. A hole lies at the origin."""
        places = as_slots(codes - self.encoding.starts[:-1], hole=-1)
        return np.hstack([own[at] for own, at in zip(self._points, places.T, strict=True)])

    def centres(self, proba: FloatArray) -> FloatArray:
        """(k, e): the mean coordinates of each component's rows."""
        parts = np.split(proba, self.encoding.starts[1:-1], axis=1)
        return np.hstack([part @ own for part, own in zip(parts, self._points, strict=True)])

    @property
    def n_coordinates(self) -> int:
        return sum(own.shape[1] for own in self._points)

    @cached_property
    def _points(self) -> list[FloatArray]:
        """For each column, where each of its slots lies."""
        rng, found = np.random.default_rng(0), []
        for shares in np.split(self.shares, self.encoding.starts[1:-1]):
            if len(shares) - 1 <= _MOST_COORDINATES:
                points = np.eye(len(shares))[:, :-1]
            else:
                points = rng.choice([-1, 1], (len(shares), _MOST_COORDINATES))
                points = points / np.sqrt(_MOST_COORDINATES)
            found.append((points - shares @ points) * (shares > 0)[:, None])
        return found

    @cached_property
    def _log_factors(self) -> FloatArray:
        """(slots,): the log probability of being listed, or of being no listed level."""
        coded = self.encoding.coded.values()
        listed = self._by_slot([1 - own.pooled / own.weight for own in coded])
        factors = np.log(
            np.where(self.listed, listed, self._by_slot([c.unseen_proba for c in coded]))
        )
        factors[[self.encoding.slots(i).start + NEGATIVE for i in self.encoding.amounts]] = (
            _IMPOSSIBLE
        )
        return factors

    @cached_property
    def _rarity(self) -> FloatArray:
        return shortfall(self.shares, _COMMON_SHARE)

    @cached_property
    def _row_weights(self) -> FloatArray:
        return self._by_slot([own.row_weight for own in self.encoding.coded.values()])

    @cached_property
    def _widths(self) -> IntArray:
        return np.diff(self.encoding.starts)

    def _by_slot(self, by_column: list[float]) -> FloatArray:
        return np.repeat(by_column, self._widths)

    def _totals(self, table: FloatArray) -> FloatArray:
        """In each slot, the sum over its column's."""
        return np.add.reduceat(table, self.encoding.starts[:-1], axis=1).repeat(
            self._widths, axis=1
        )
