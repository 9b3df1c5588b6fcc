"""What one column will be, given the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskgmm._families.family import Density
from daskgmm._questions.chunks import chunks
from daskgmm._questions.distributions import Numbers
from daskgmm._types import Rows


@dataclass(frozen=True)
class Predictor:
    density: Density
    column: int  # among the features
    quantiles: Sequence[float]

    def __call__(self, others: Rows) -> list[np.ndarray]:
        """The mean, the sd and each quantile, from rows of the other features."""
        density, (n, d) = self.density, others.values.shape
        table = np.empty((2 + len(self.quantiles), n))
        for rows in chunks(n, len(density.offsets), d + 1):
            values = np.insert(others.values[rows], self.column, np.nan, axis=1)
            conditional = density.family.condition(density.parameters, values)
            own = Numbers.of(conditional, density.offsets, self.column)
            table[:, rows] = [own.mean, own.sd, *map(own.quantile, self.quantiles)]
        return [table.T]
