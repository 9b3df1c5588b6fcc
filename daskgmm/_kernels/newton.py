"""The search for quantiles in NumPy, and the settings that the compiled search shares."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import ndtr

from daskgmm._types import FloatArray

MOST_STEPS = 200  # bisection alone would end long before
SETTLED = 1e-13  # the error in a quantile's probability, as a share of it
# The highest density of a normal and of a uniform distribution, with an sd of 1.
PEAK = 1 / math.sqrt(math.tau)
UNIFORM_PEAK = 1 / math.sqrt(12)


def search_in_numpy(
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
