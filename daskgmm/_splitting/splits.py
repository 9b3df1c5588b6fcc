"""Where a 1-D mixture cuts its column, and the three forms of the parts."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import logit

from daskgmm._encoding.encoding import check_not_negative
from daskgmm._model.density import SMALL_WORK, Density
from daskgmm._questions.distributions import unlogged_moments
from daskgmm._summaries.sample import Sample
from daskgmm._types import FLOAT, INTEGER, BoolArray, FloatArray, InputError, Rows

# A 0 in a log-scaled column gets this z in the lowest component, below all ordinary values.
_Z_OF_ZERO = -6.0
# If the z of a component's own rows has a lower root mean square, it sits on a single value.
_LEAST_SPREAD = 0.1


def find_single_values(density: Density, sample: Sample) -> FloatArray:
    """(3, m): each component that sits on a single value, that value, and the column's sd.

    The width of such a component is arbitrary. Its own rows have z = 0 and all others have a
    probability of next to 0, so the product would be a column of numbers such as 1e-69. A scaler
    would magnify those, and a new row that is slightly nearer would then be a gross outlier.
    """
    own, x = density.parameters.blocks[0], sample.values[:, 0]
    z = (x - own.means) * own.factors
    weights = density.responsibilities(sample.rows) ** 2 * sample.weights
    narrow = (weights * z**2).sum(axis=1) < _LEAST_SPREAD**2 * weights.sum(axis=1)
    components = np.flatnonzero(narrow & (len(x) > 1))
    sd = np.sqrt(np.cov(x, aweights=sample.weights, bias=True)) if len(components) else 0.0
    return np.array(
        [components, x[abs(z[components]).argmin(axis=1)], np.full(len(components), sd)]
    )


def find_cuts(density: Density, threshold: float) -> tuple[FloatArray, bool]:
    """The cuts, and whether each is a true crossing.

    Between two neighbouring means the odds of the upper one only rise, so they cross at most once.
    """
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
    """One column's split. For a log-scaled column, the density and z are those of the logarithm."""

    name: Hashable
    density: Density
    cuts: FloatArray  # in the column's own unit
    logged: bool
    takes_negatives: bool  # whether a log-scaled column's negative values count as 0, or fail
    single_values: FloatArray  # from `find_single_values`

    @property
    def means(self) -> FloatArray:
        return self.density.parameters.blocks[0].means[:, 0]

    @property
    def sds(self) -> FloatArray:
        return 1 / self.density.parameters.blocks[0].factors[:, 0]

    @cached_property
    def standardization(self) -> tuple[FloatArray, FloatArray]:
        """For each component, the value that has z = 0, and the distance that adds 1 to z."""
        origins, units, (components, values, sds) = self.means.copy(), self.sds, self.single_values
        origins[components.astype(int)], units[components.astype(int)] = values, sds
        return origins, units

    @cached_property
    def compiled(self) -> Split:
        """For work that is large in all columns together, though it may be small in each."""
        model = replace(self.density.model, small=False)
        return replace(self, density=replace(self.density, model=model))

    def moments(self) -> tuple[FloatArray, FloatArray]:
        """Each component's mean and sd in the column's own unit, without any zeros."""
        if not self.logged:
            return self.means, self.sds
        means, variances = unlogged_moments(np.zeros_like(self.means), self.means, self.sds)
        return means, np.sqrt(variances)

    def scaled(self, x: FloatArray) -> FloatArray:
        """On the density's scale."""
        if not self.logged:
            return x
        return np.log(x, out=np.full(x.shape, self._scaled_zero), where=~(x <= 0))

    def restored(self, scaled: FloatArray) -> FloatArray:
        if not self.logged:
            return scaled
        is_zero = abs(scaled - self._scaled_zero) < 1e-9 * self.standardization[1][0]
        return np.where(is_zero, 0.0, np.exp(scaled))

    @property
    def _scaled_zero(self) -> float:
        origins, units = self.standardization
        return origins[0] + _Z_OF_ZERO * units[0]

    @abstractmethod
    def columns(self, missing: bool) -> dict[str, Any]:
        """The suffix and dtype of each result."""

    @abstractmethod
    def split(self, rows: Rows) -> list[np.ndarray]:
        """From the column to the results."""

    @abstractmethod
    def join(self, parts: FloatArray) -> FloatArray:
        """From the results to the column."""


class Soft(Split):
    @cached_property
    def standardization(self) -> tuple[FloatArray, FloatArray]:
        """A single value gets z = 1, so that its column of z times p is as well scaled as p."""
        (origins, units), components = super().standardization, self.single_values[0].astype(int)
        origins[components] -= units[components]
        return origins, units

    def columns(self, missing: bool) -> dict[str, Any]:
        return {f"{j}_{part}": FLOAT for j in range(len(self.means)) for part in "pz"}

    def split(self, rows: Rows) -> list[np.ndarray]:
        """A missing value gets the components' weights as its probabilities, and z = 0.

        With one component, the mean would be split alike, so a missing value then gets p = 0.
        """
        scaled, (origins, units) = self.scaled(rows.values), self.standardization
        p = self.density.evaluate(replace(rows, values=scaled), proba=True).proba
        if self.logged:
            p[rows.values[:, 0] <= 0] = np.arange(len(self.means)) == 0
        if rows.has_missing:
            p[np.isnan(rows.values[:, 0]) & _is_certain(p)] = 0.0
        parts = np.empty((len(self.means), 2, len(rows)))  # NumPy is slow on a short last axis
        parts[:, 0] = p.T
        z = np.subtract(scaled.T, origins[:, None], out=parts[:, 1])
        z /= units[:, None]
        if rows.has_missing:
            z[np.isnan(z)] = 0.0
        z *= parts[:, 0]
        return [parts.reshape(2 * len(self.means), len(rows)).T]

    def join(self, parts: FloatArray) -> FloatArray:
        p, z = parts[:, ::2], parts[:, 1::2]
        joined = self.restored(parts @ np.column_stack(self.standardization).ravel())
        maybe = np.flatnonzero((z[:, 0] == 0) & (z[:, -1] == 0))
        joined[maybe[(z[maybe] == 0).all(axis=1) & ~_is_certain(p[maybe])]] = math.nan
        return joined


def _is_certain(proba: FloatArray) -> BoolArray:
    return (proba > 1e-9).sum(axis=1) == 1


class Hard(Split):
    def columns(self, missing: bool) -> dict[str, Any]:
        return {"component": pd.Int64Dtype() if missing else INTEGER, "z": FLOAT}

    def split(self, rows: Rows) -> list[np.ndarray]:
        x, (origins, units) = rows.values[:, 0], self.standardization
        j = np.searchsorted(self.cuts, x, "right")
        z = (self.scaled(x) - origins[j]) / units[j]
        return [np.where(np.isnan(x), math.nan, j) if rows.has_missing else j, z]

    def join(self, parts: FloatArray) -> FloatArray:
        missing, (origins, units) = np.isnan(parts[:, 0]), self.standardization
        if not np.isin(parts[~missing, 0], range(len(self.means))).all():
            raise InputError(f"A component column holds other values than 0 to {len(self.cuts)}.")
        j = np.where(missing, 0, parts[:, 0]).astype(int)
        return np.where(missing, math.nan, self.restored(origins[j] + parts[:, 1] * units[j]))


class Masked(Split):
    def columns(self, missing: bool) -> dict[str, Any]:
        return {str(j): FLOAT for j in range(len(self.means))}

    def split(self, rows: Rows) -> list[np.ndarray]:
        own = np.searchsorted(self.cuts, rows.values, "right") == np.arange(len(self.means))
        return [np.where(own, rows.values, math.nan)]

    def join(self, parts: FloatArray) -> FloatArray:
        return np.fmax.reduce(parts, axis=1)


SPLITS: dict[str, type[Split]] = {"soft": Soft, "hard": Hard, "masked": Masked}


def split_columns(splits: Mapping[int, Split], rows: Rows) -> list[np.ndarray]:
    """The results of all splits, which are keyed by their features' places in the rows."""
    results = []
    is_large = len(rows) * sum(len(each.means) for each in splits.values()) > SMALL_WORK
    for i, each in splits.items():
        if each.logged and not each.takes_negatives:
            check_not_negative(each.name, rows.values[:, i])
        own = each.compiled if is_large else each
        results += own.split(replace(rows, values=rows.values[:, i : i + 1]))
    return results or [np.empty((len(rows), 0))]


def join_columns(splits: Sequence[Split], rows: Rows) -> list[np.ndarray]:
    if not splits:
        return [np.empty((len(rows), 0))]
    stops = np.cumsum([len(split.columns(missing=False)) for split in splits])
    parts = np.split(rows.values, stops[:-1], axis=1)
    return [split.join(part) for split, part in zip(splits, parts, strict=True)]
