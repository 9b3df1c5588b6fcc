"""A quantile of each row's own mixture of normals."""

from __future__ import annotations

import numpy as np

from daskgmm._kernels.conditionals import padded
from daskgmm._kernels.loader import compiled
from daskgmm._kernels.newton import search_in_numpy
from daskgmm._kernels.vectors import WIDTH
from daskgmm._types import FloatArray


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
        return search_in_numpy(weights, means, sds, ends_in_uniform, table)
    found, n_normals = np.empty((1, max(len(tails), WIDTH))), len(weights) - ends_in_uniform
    arrays = map(padded, (weights, means, 1 / sds, table))
    compiled().search_quantiles(*arrays, n_normals=n_normals, found=found)
    return found[0, : len(tails)]
