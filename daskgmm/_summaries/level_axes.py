"""A few coordinates for the categorical columns, in which a start can measure distances.

With few levels they are the levels' indicators, so a mismatch counts as one sd in each of two
columns. With many they are the indicators' principal axes, as in correspondence analysis. Those
keep what the columns have in common, and take no dense table of rows by levels.
"""

from __future__ import annotations

import numpy as np

from daskgmm._encoding.slots import Slots
from daskgmm._types import FloatArray

MOST_AXES = 32  # on more principal axes, k-means would see little but noise
POWER_STEPS = 3  # of the iteration that finds them


def level_axes(slots: Slots, codes: FloatArray, weights: FloatArray) -> FloatArray:
    """(slots, m): a row's coordinates are its indicators times these. The strongest come first.

    Each column is centred, so a missing value lies at the origin.
    """

    def centred(axes: FloatArray) -> FloatArray:
        return (axes - slots.totals(axes.T * slots.shares).T) * slots.informative[:, None]

    n_slots, indicators = len(slots.shares), slots.indicators(codes)
    if slots.informative.sum() <= MOST_AXES:
        axes = np.eye(n_slots)[:, slots.informative]
    else:
        axes = np.random.default_rng(0).standard_normal((n_slots, MOST_AXES))
        for _ in range(POWER_STEPS):
            images = indicators.T @ (indicators @ centred(axes) * weights[:, None])
            axes = np.linalg.qr(images - slots.shares[:, None] * slots.totals(images.T).T)[0]
    scores = indicators @ centred(axes)
    turn = np.linalg.eigh(scores.T @ (scores * weights[:, None]))[1]
    return centred(axes) @ turn[:, ::-1]
