"""From log joint densities to responsibilities, in NumPy."""

from __future__ import annotations

import numpy as np

from daskgmm._types import FloatArray


def softmax(joint: FloatArray, weights: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Each row's log density and -log max r, and the weighted responsibilities.

    These overwrite the (k, n) log joint densities.
    """
    best = joint.max(axis=0)
    joint -= best
    resp = np.exp(joint, out=joint)
    odds = resp.sum(axis=0)
    resp *= weights / odds
    entropy = np.log(odds)
    return best + entropy, entropy, resp
