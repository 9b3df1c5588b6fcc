"""Sums by column. They have the same bits for float32 and float64 rows, in any memory order."""

from __future__ import annotations

import numpy as np

from daskgmm._kernels.loader import SMALL_WORK, compiled
from daskgmm._types import FloatArray


def add_power_sums(values: FloatArray, sums: FloatArray) -> None:
    """Add each column's Σ x and Σ x² to the two rows of `sums`."""
    if values.size > SMALL_WORK:
        compiled().add_power_sums(values, sums)
        return
    columns = np.array(values.T, float, order="C")
    with np.errstate(over="ignore", invalid="ignore"):  # callers look for such values in the sums
        sums[0] += columns.sum(axis=1)
        sums[1] += np.einsum("dn,dn->d", columns, columns)


def describe(values: FloatArray, weights: FloatArray, out: FloatArray) -> None:
    """Write each column's weight, mean, scatter, minimum and maximum to `out`, skipping NaN.

    Empty `weights` give each row a weight of 1.
    """
    out[:3], out[3], out[4] = 0.0, np.inf, -np.inf
    if values.size > SMALL_WORK:
        compiled().describe(values, weights, out)
        return
    weight, mean, scatter, low, high = out
    columns = np.array(values.T, float, order="C")
    low[:] = np.fmin.reduce(columns, axis=1, initial=np.inf)
    high[:] = np.fmax.reduce(columns, axis=1, initial=-np.inf)
    missing = np.isnan(columns)
    masses = ~missing * (weights if len(weights) else 1.0)
    columns[missing] = 0.0
    weight[:] = masses.sum(axis=1)
    np.divide(np.einsum("dn,dn->d", masses, columns), weight, out=mean, where=weight > 0)
    np.clip(mean, low, high, out=mean, where=weight > 0)  # a constant column keeps its exact value
    columns -= mean[:, None]
    scatter[:] = np.einsum("dn,dn,dn->d", masses, columns, columns)
