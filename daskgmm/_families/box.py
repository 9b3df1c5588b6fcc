"""The box over which a uniform background is spread."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskgmm._summaries.columns import Columns
from daskgmm._types import FloatArray, Rows


@dataclass(frozen=True)
class Box:
    """It sets the background's density, which holds beyond it too: a far new row is noise."""

    low: FloatArray  # (d,)
    high: FloatArray  # (d,)

    @classmethod
    def around(cls, columns: Columns, least_variance: float, volume: float | None) -> Box:
        """The rows' range, stretched about its centre to `volume`, if that is given.

        In a constant column it is as dense as a component of `least_variance`, so favours neither.
        """
        widths = columns.high - columns.low
        wanted = np.where(columns.constant, math.sqrt(math.tau * least_variance), widths)
        if volume is not None:
            wanted *= math.exp((math.log(volume) - np.log(wanted).sum()) / len(wanted))
        low, high = columns.low - (wanted - widths) / 2, columns.high + (wanted - widths) / 2
        return cls(low, np.maximum(high, np.nextafter(low, np.inf)))

    @property
    def centre(self) -> FloatArray:
        return (self.low + self.high) / 2

    @property
    def widths(self) -> FloatArray:
        return self.high - self.low

    @cached_property
    def log_volume(self) -> float:
        return float(np.log(self.widths).sum())

    def hole_entropy(self, rows: Rows) -> FloatArray | float:
        """The log volume of each row's missing columns."""
        if not rows.has_holes:
            return 0.0
        return np.einsum("nd,d->n", np.isnan(rows.values), np.log(self.widths))


@dataclass(frozen=True)
class Background:
    weight: float  # the share of all rows that are noise
    box: Box
