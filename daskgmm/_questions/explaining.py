"""Why a row is odd: what its other cells lead one to expect of each cell, and the surprise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskgmm._components.conditional import Conditional
from daskgmm._encoding.encoding import Encoding
from daskgmm._kernels.conditionals import highest, surprises
from daskgmm._kernels.layout import aligned
from daskgmm._model.density import Density
from daskgmm._questions.chunks import chunks
from daskgmm._questions.distributions import Choices, LogScaled, Numbers
from daskgmm._types import BoolArray, FloatArray, IntArray, Rows

EXPECTED, SURPRISE = range(2)

_DROWNING = 1e6  # beside a larger surprise, rounding error spoils what the other values predict
_ORDINARY = 10.0  # a smaller surprise (4.5 sd) means that only the row's cluster is unusual


@dataclass(frozen=True)
class Explainer:
    """By one mixture, or by the mean over a detector's, which have light components.

    Its tables are (features, 2, n). What is expected of a category is a level's position.
    """

    encoding: Encoding
    densities: Sequence[Density]
    light: Sequence[BoolArray] = ()

    def __call__(self, rows: Rows) -> list[np.ndarray]:
        """The most surprising feature, or -1, and then each one's expectation and surprise."""
        table = self.table(rows)
        columns = table.reshape(2 * len(table), len(rows))
        if not self.encoding.categories:
            return [_reasons(table), columns.T]
        parts = list(columns)
        for feature in self.encoding.categories:
            parts[2 * feature] = table[feature, EXPECTED].astype(np.int64)
        return [_reasons(table), *parts]

    def expectations(self, rows: Rows) -> FloatArray:
        """(n, features)"""
        return self.table(rows)[:, EXPECTED].T

    def table(self, rows: Rows) -> FloatArray:
        """The mean over the mixtures. Levels have no mean, so the mixtures vote on them."""
        table, categories = self._by(0, rows), list(self.encoding.categories)
        if len(self.densities) == 1:
            return table
        votes = [table[categories, EXPECTED]]
        for index in range(1, len(self.densities)):
            own = self._by(index, rows)
            votes.append(own[categories, EXPECTED])
            table += own
        table /= len(self.densities)
        winners = np.argmax([sum(one == other for other in votes) for one in votes], axis=0)
        table[categories, EXPECTED] = np.take_along_axis(np.array(votes), winners[None], 0)[0]
        return table

    def _by(self, index: int, rows: Rows) -> FloatArray:
        """A typical row of a light cluster is compared with the heavy clusters instead."""
        density = self.densities[index]
        table = self._explain(density, rows.values)
        if self.light and (light := self.light[index]).any():
            members = light[density.labels(rows)] & (_highest(table) < _ORDINARY)
            table[:, :, members] = self._explain(density.only(~light), rows.values[members])
        return table

    def _explain(self, density: Density, values: FloatArray) -> FloatArray:
        """A fill value such as 1e9 drowns the rest of its row, so it is predicted as if missing."""
        table = self._in_chunks(density, values)
        if len(drowned := np.flatnonzero(_highest(table) > _DROWNING)):
            features, rows = _reasons(table[:, :, drowned]), np.arange(len(drowned))
            without = values[drowned]
            without[rows, np.searchsorted(self.encoding.numeric, features)] = np.nan
            again = self._in_chunks(density, without)
            table[features, EXPECTED, drowned] = again[features, EXPECTED, rows]
        return table

    def _in_chunks(self, density: Density, values: FloatArray) -> FloatArray:
        (n, d), encoding = values.shape, self.encoding
        table = aligned((len(encoding.names), 2, n))
        for rows in chunks(n, len(density.offsets), d):
            conditional = density.condition(values[rows])
            if encoding.is_plain:
                _fill_numbers(conditional, density.offsets, table[:, :, rows])
            else:
                self._fill_features(conditional, density, table[:, :, rows])
        return table

    def _fill_features(self, conditional: Conditional, density: Density, table: FloatArray) -> None:
        """A log-scaled feature adds two surprises: of being 0 or not, and of its logarithm."""
        encoding, numbers = self.encoding, np.empty((self.encoding.n_numeric, *table.shape[1:]))
        _fill_numbers(conditional, density.offsets, numbers)
        table[encoding.numeric] = numbers
        for feature in encoding.coded:
            levels = Choices.of(conditional, density, encoding, feature)
            if feature in encoding.log_scaled:
                expected = LogScaled.of(conditional, density, encoding, feature).mean
                table[feature] = expected, levels.surprise + np.nan_to_num(table[feature, SURPRISE])
            else:
                table[feature] = levels.proba.argmax(axis=0), levels.surprise


def _fill_numbers(conditional: Conditional, offsets: FloatArray, table: FloatArray) -> None:
    """Surprises ignore the background, which takes every odd row and finds no value unusual."""
    joint = conditional.log_density + offsets[:, None]
    surprises(conditional.cells, joint, conditional.means, conditional.sds, table)
    if conditional.noise is not None:
        for i in range(len(table)):
            table[i, EXPECTED] = Numbers.of(conditional, offsets, i).mean


def _highest(table: FloatArray) -> FloatArray:
    return highest(table[:, SURPRISE])[0]


def _reasons(table: FloatArray) -> IntArray:
    return highest(table[:, SURPRISE])[1]
