"""What one column will be, given the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskgmm._encoding.encoding import Encoding
from daskgmm._kernels.conditionals import FEW_VALUES
from daskgmm._model.density import Density
from daskgmm._questions.chunks import chunks
from daskgmm._questions.distributions import Choices, LogScaled, Numbers
from daskgmm._types import Rows


@dataclass(frozen=True)
class Predictor:
    density: Density
    encoding: Encoding
    feature: int
    quantiles: Sequence[float]

    def __call__(self, rows: Rows) -> list[np.ndarray]:
        """The mean, the sd and each quantile; or the likeliest level, and all probabilities."""
        density, encoding, (n, d) = self.density, self.encoding, rows.values.shape
        levels = encoding.categories.get(self.feature)
        table = np.empty((len(levels) if levels else 2 + len(self.quantiles), n))
        small = n * d * len(density.offsets) <= FEW_VALUES
        for part in chunks(n, len(density.offsets), d):
            conditional = density.condition(rows.values[part])
            if levels:
                table[:, part] = Choices.of(conditional, density, encoding, self.feature).proba
                continue
            own: Numbers | LogScaled
            if self.feature in encoding.log_scaled:
                own = LogScaled.of(conditional, density, encoding, self.feature)
            else:
                own = Numbers.of(conditional, density.offsets, encoding.number_column[self.feature])
            table[:, part] = [own.mean, own.sd, *(own.quantile(p, small) for p in self.quantiles)]
        return [table.argmax(axis=0), table.T] if levels else [table.T]
