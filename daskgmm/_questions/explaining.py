"""Why a row is odd: what its other cells lead one to expect of each cell, and the surprise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskgmm._families.conditional import Conditional
from daskgmm._families.family import Density
from daskgmm._kernels.conditionals import first_highest, surprises
from daskgmm._kernels.layout import aligned
from daskgmm._questions.chunks import chunks
from daskgmm._questions.distributions import Numbers
from daskgmm._types import BoolArray, FloatArray, IntArray, Rows

EXPECTED, SURPRISE = range(2)

_DROWNING = 1e6  # nats of surprise, from which rounding shows in what the other cells say
_ORDINARY = 10.0  # nats, as for 4.5 sd: with less, a row is odd only for the group that it is in


@dataclass(frozen=True)
class Explainer:
    """By one mixture, or by the mean over a detector's, which have light components."""

    densities: Sequence[Density]
    light: Sequence[BoolArray] = ()

    def __call__(self, rows: Rows) -> list[np.ndarray]:
        """The most surprising column, or -1, and then each column's expectation and surprise."""
        table = self._by(0, rows)
        if len(self.densities) > 1:
            for index in range(1, len(self.densities)):
                table += self._by(index, rows)
            table /= len(self.densities)
        return [_reasons(table), table.reshape(2 * len(table), len(rows)).T]

    def _by(self, index: int, rows: Rows) -> FloatArray:
        """An ordinary member of a light component is held against the heavy ones."""
        density = self.densities[index]
        table = _explain(density, rows.values)
        if self.light and (light := self.light[index]).any():
            members = light[density.evaluate(rows, scores=True).labels]
            members &= _highest(table) < _ORDINARY
            table[:, :, members] = _explain(density.only(~light), rows.values[members])
        return table


def _explain(density: Density, values: FloatArray) -> FloatArray:
    """(d, 2, n). A sentinel such as 1e9 drowns the rest of its row, so is redone as a hole."""
    table = _in_chunks(density, values)
    if len(drowned := np.flatnonzero(_highest(table) > _DROWNING)):
        columns, rows = _reasons(table[:, :, drowned]), np.arange(len(drowned))
        without = values[drowned]
        without[rows, columns] = np.nan
        table[columns, EXPECTED, drowned] = _in_chunks(density, without)[columns, EXPECTED, rows]
    return table


def _in_chunks(density: Density, values: FloatArray) -> FloatArray:
    n, d = values.shape
    table = aligned((d, 2, n))
    for rows in chunks(n, len(density.offsets), d):
        conditional = density.family.condition(density.parameters, values[rows])
        _fill(conditional, density.offsets, table[:, :, rows])
    return table


def _fill(conditional: Conditional, offsets: FloatArray, table: FloatArray) -> None:
    """Surprises leave the noise out: to it no cell is odd, and it takes every odd row."""
    joint = conditional.log_density + offsets[:, None]
    surprises(conditional.cells, joint, conditional.means, conditional.sds, table)
    if conditional.noise is not None:
        for i in range(len(table)):
            table[i, EXPECTED] = Numbers.of(conditional, offsets, i).mean


def _highest(table: FloatArray) -> FloatArray:
    return np.fmax.reduce(table[:, SURPRISE], axis=0)


def _reasons(table: FloatArray) -> IntArray:
    return first_highest(table[:, SURPRISE])
