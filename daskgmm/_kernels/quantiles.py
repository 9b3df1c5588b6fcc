"""A quantile of each row's own mixture of normals."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import ndtr

from daskgmm._kernels.conditionals import padded
from daskgmm._kernels.loader import compiled
from daskgmm._kernels.vectors import WIDTH
from daskgmm._types import FloatArray

MOST_STEPS = 200  # bisection alone would end long before
SETTLED = 1e-13  # the error in a quantile's probability, as a share of it
# The highest density of a normal and of a uniform distribution, with an sd of 1.
PEAK = 1 / math.sqrt(math.tau)
UNIFORM_PEAK = 1 / math.sqrt(12)


def lower_quantiles(
    weights: FloatArray,
    means: FloatArray,
    sds: FloatArray,
    ends_in_uniform: bool,
    tails: FloatArray,
    own: FloatArray,
    small: bool,
) -> FloatArray:
    """Where each of n mixtures reaches its probability in `tails`, which is at most a half.

    The other arrays are (k, n). `own` has each component's quantile, and these bracket the result.
    `small` work is done in NumPy.
    """
    if not weights.shape == means.shape == sds.shape == own.shape == (len(own), len(tails)):
        raise ValueError(f"Weights of shape {weights.shape} do not fit {len(tails)} mixtures.")
    table = np.array([tails, own.min(axis=0), own.max(axis=0), (weights * own).sum(axis=0)])
    if small:
        return _search_in_numpy(weights, means, sds, ends_in_uniform, table)
    found, n_normals = np.empty((1, max(len(tails), WIDTH))), len(weights) - ends_in_uniform
    arrays = map(padded, (weights, means, 1 / sds, table))
    compiled().search_quantiles(*arrays, n_normals=n_normals, found=found)
    return found[0, : len(tails)]


def _search_in_numpy(
    weights: FloatArray,
    means: FloatArray,
    sds: FloatArray,
    ends_in_uniform: bool,
    table: FloatArray,
) -> FloatArray:
    """Newton's method. A step that leaves the bracket, or shrinks too slowly, bisects instead."""
    tails, low, high, x = table
    move, heights = high - low, weights / sds
    with np.errstate(all="ignore"):  # a step that is not finite bisects too
        for _ in range(MOST_STEPS):
            z = (x - means) / sds
            below, density = ndtr(z), PEAK * np.exp(-z * z / 2)
            if ends_in_uniform:
                below[-1] = np.clip(z[-1] * UNIFORM_PEAK + 0.5, 0, 1)
                density[-1] = UNIFORM_PEAK * (abs(below[-1] - 0.5) < 0.5)
            excess = (weights * below).sum(axis=0) - tails
            unsettled = (move > 0) & (abs(excess) > SETTLED * tails)
            if not unsettled.any():
                break
            low, high = np.where(excess < 0, x, low), np.where(excess < 0, high, x)
            newton = x - excess / (heights * density).sum(axis=0)
            sound = (low <= newton) & (newton <= high) & (abs(newton - x) <= move / 2)
            after = np.where(unsettled, np.where(sound, newton, (low + high) / 2), x)
            x, move = after, abs(after - x)
    return x
