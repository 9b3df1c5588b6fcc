"""A classifier's scores for many rows. Arrays have a column for each row."""

from __future__ import annotations

import numpy as np

from daskgmm._kernels.conditionals import padded
from daskgmm._kernels.loader import compiled
from daskgmm._types import FloatArray, IntArray


def student_mixtures(
    points: FloatArray,
    means: FloatArray,
    panels: FloatArray,
    constants: FloatArray,
    starts: IntArray,
    degrees_of_freedom: int,
) -> FloatArray:
    """(classes, n): log Σⱼ exp(cⱼ) (f + ‖Uⱼᵀ(x - μⱼ)‖²) ^ -(f + d)/2 over each class's components.

    Those of a class are consecutive, from its entry in `starts` on. `panels` holds the upper
    triangular U, and f is the degrees of freedom.
    """
    (d, n), k = points.shape, len(constants)
    bounds = np.append(starts, k)
    if (
        means.shape != (k, d)
        or panels.shape[::2] != (k, d)
        or np.diff(bounds, prepend=-1).min() < 1
    ):
        raise ValueError(f"Points of shape {points.shape} do not fit means of shape {means.shape}.")
    scores, scales = np.empty((len(starts), n)), np.exp(-2 * constants / (degrees_of_freedom + d))
    arrays = map(np.ascontiguousarray, (points, means, panels, scales, bounds))
    compiled().student_mixtures(*arrays, degrees_of_freedom=degrees_of_freedom, scores=scores)
    return scores


def log_softmax(scores: FloatArray, lowest: float) -> FloatArray:
    """(classes, n) scores as log probabilities, which are cut off at the lowest."""
    given = padded(scores)
    log_proba = np.empty(given.shape)
    compiled().log_softmax(given, lowest, log_proba)
    return log_proba[:, : scores.shape[1]]
