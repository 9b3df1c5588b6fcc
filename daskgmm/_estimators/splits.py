"""Where a 1-D mixture cuts its column, and the three forms of the parts."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import logit

from daskgmm._encoding.encoding import check_amounts
from daskgmm._model.density import Density
from daskgmm._questions.distributions import amount_moments
from daskgmm._types import FLOAT, INTEGER, BoolArray, FloatArray, InputError, Rows

_Z_OF_ZERO = -6.0  # of a log feature, in its lowest component: below all ordinary values


def find_cuts(density: Density, threshold: float) -> tuple[FloatArray, bool]:
    """The cuts, and whether each is a true crossing. Between two means the odds only rise."""
    own = density.parameters.blocks[0]
    peaks = density.offsets + own.log_peaks
    means, scales, cuts, found = own.means[:, 0], own.factors[:, 0], [], True
    for low in range(len(means) - 1):
        gap = means[low + 1] - means[low]

        def excess(t: float, low: int = low, gap: float = gap) -> float:
            below, above = t * gap * scales[low], (1 - t) * gap * scales[low + 1]
            log_odds = peaks[low + 1] - peaks[low]
            return log_odds + (below**2 - above**2) / 2 - logit(threshold)

        if excess(0) < 0 < excess(1):
            cuts.append(means[low] + gap * brentq(excess, 0, 1, xtol=1e-15))
        else:
            cuts.append(means[low + (excess(0) < 0)])
            found = False
    return np.array(cuts, float), found


@dataclass(frozen=True)
class Split(ABC):
    """One column's split. Of a log feature, the density and z are those of the logarithm."""

    name: Hashable
    density: Density
    cuts: FloatArray  # in the column's own unit
    logged: bool

    @property
    def means(self) -> FloatArray:
        return self.density.parameters.blocks[0].means[:, 0]

    @property
    def sds(self) -> FloatArray:
        return 1 / self.density.parameters.blocks[0].factors[:, 0]

    def moments(self) -> tuple[FloatArray, FloatArray]:
        """Each component's mean and sd in the column's own unit, without any zeros."""
        if not self.logged:
            return self.means, self.sds
        means, variances = amount_moments(np.zeros_like(self.means), self.means, self.sds)
        return means, np.sqrt(variances)

    def scaled(self, x: FloatArray) -> FloatArray:
        """On the density's scale."""
        if not self.logged:
            return x
        return np.log(x, out=np.full(x.shape, self._scaled_zero), where=x != 0)

    def restored(self, scaled: FloatArray) -> FloatArray:
        if not self.logged:
            return scaled
        return np.where(abs(scaled - self._scaled_zero) < 1e-9 * self.sds[0], 0.0, np.exp(scaled))

    @property
    def _scaled_zero(self) -> float:
        return self.means[0] + _Z_OF_ZERO * self.sds[0]

    @abstractmethod
    def columns(self, holes: bool) -> dict[str, Any]:
        """The suffix and dtype of each result."""

    @abstractmethod
    def split(self, rows: Rows) -> list[np.ndarray]:
        """From the column to the results."""

    @abstractmethod
    def join(self, parts: FloatArray) -> FloatArray:
        """From the results to the column."""


class Soft(Split):
    def columns(self, holes: bool) -> dict[str, Any]:
        return {f"{j}_{part}": FLOAT for j in range(len(self.means)) for part in "pz"}

    def split(self, rows: Rows) -> list[np.ndarray]:
        """A hole gets the prior weights and z = 0: what is expected of it.

        With one component, that is also the split of its mean. So there a hole gets p = 0.
        """
        scaled = self.scaled(rows.values)
        p = self.density.evaluate(replace(rows, values=scaled), proba=True).proba
        if self.logged:
            p[rows.values[:, 0] == 0] = np.arange(len(self.means)) == 0
        if rows.has_holes:
            p[np.isnan(rows.values[:, 0]) & _is_certain(p)] = 0.0
        parts = np.empty((len(self.means), 2, len(rows)))  # NumPy is slow on a short last axis
        parts[:, 0] = p.T
        z = np.subtract(scaled.T, self.means[:, None], out=parts[:, 1])
        z /= self.sds[:, None]
        if rows.has_holes:
            z[np.isnan(z)] = 0.0
        z *= parts[:, 0]
        return [parts.reshape(2 * len(self.means), len(rows)).T]

    def join(self, parts: FloatArray) -> FloatArray:
        p, z = parts[:, ::2], parts[:, 1::2]
        joined = self.restored(parts @ np.column_stack([self.means, self.sds]).ravel())
        maybe = np.flatnonzero((z[:, 0] == 0) & (z[:, -1] == 0))
        joined[maybe[(z[maybe] == 0).all(axis=1) & ~_is_certain(p[maybe])]] = math.nan
        return joined


def _is_certain(proba: FloatArray) -> BoolArray:
    return (proba > 1e-9).sum(axis=1) == 1


class Hard(Split):
    def columns(self, holes: bool) -> dict[str, Any]:
        return {"component": pd.Int64Dtype() if holes else INTEGER, "z": FLOAT}

    def split(self, rows: Rows) -> list[np.ndarray]:
        x = rows.values[:, 0]
        j = np.searchsorted(self.cuts, x, "right")
        z = (self.scaled(x) - self.means[j]) / self.sds[j]
        return [np.where(np.isnan(x), math.nan, j) if rows.has_holes else j, z]

    def join(self, parts: FloatArray) -> FloatArray:
        hole = np.isnan(parts[:, 0])
        if not np.isin(parts[~hole, 0], range(len(self.means))).all():
            raise InputError(f"A component column holds other values than 0 to {len(self.cuts)}.")
        j = np.where(hole, 0, parts[:, 0]).astype(int)
        return np.where(hole, math.nan, self.restored(self.means[j] + parts[:, 1] * self.sds[j]))


class Masked(Split):
    def columns(self, holes: bool) -> dict[str, Any]:
        return {str(j): FLOAT for j in range(len(self.means))}

    def split(self, rows: Rows) -> list[np.ndarray]:
        own = np.searchsorted(self.cuts, rows.values, "right") == np.arange(len(self.means))
        return [np.where(own, rows.values, math.nan)]

    def join(self, parts: FloatArray) -> FloatArray:
        return np.fmax.reduce(parts, axis=1)


SPLITS: dict[str, type[Split]] = {"soft": Soft, "hard": Hard, "masked": Masked}


def split_columns(splits: Sequence[Split], rows: Rows) -> list[np.ndarray]:
    for i, each in enumerate(splits):
        if each.logged:
            check_amounts(each.name, rows.values[:, i])
    columns = (replace(rows, values=rows.values[:, i : i + 1]) for i in range(len(splits)))
    return [
        part for each, column in zip(splits, columns, strict=True) for part in each.split(column)
    ]


def join_columns(splits: Sequence[Split], rows: Rows) -> list[np.ndarray]:
    stops = np.cumsum([len(split.columns(holes=False)) for split in splits])
    parts = np.split(rows.values, stops[:-1], axis=1)
    return [split.join(part) for split, part in zip(splits, parts, strict=True)]
