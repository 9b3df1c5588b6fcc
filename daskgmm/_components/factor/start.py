"""First loadings for groups of rows: principal axes, in the units of the uniquenesses so far.

Unlike EM, each step chooses the q strongest of several more axes, which avoids poor optima.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from daskgmm._components.factor.parameters import Factors, column_squares, positive
from daskgmm._components.gaussian.component import Gaussian
from daskgmm._components.gaussian.covariance import DIAGONAL
from daskgmm._kernels.factors import probed_moments
from daskgmm._types import FloatArray

# Steps of subspace iteration, and axes beyond q. Several groups are about to change their rows,
# which would waste more; a lone one is final.
_EFFORT, _EFFORT_ALONE = (3, 2), (30, 10)
_WEAKEST_FACTOR = 0.01  # in uniquenesses, since EM never leaves loadings of 0
_LEAST_UNIQUE = 0.001  # of a column's variance, since EM is slow to leave a smaller one


def first_factors(values: FloatArray, resp: csr_array, q: int) -> Factors:
    """For complete rows and their (k, n) weighted responsibilities. It is free of units."""
    columns = (
        Gaussian(values.shape[1], DIAGONAL, DIAGONAL.name).statistics(values, resp, None).centred()
    )
    (k, d), weight = columns.centre.shape, columns.weight[:, None, None]
    variances = (columns.second[:, None] / weight).clip(min=0)
    n_steps, n_spare = _EFFORT if k > 1 else _EFFORT_ALONE
    uniquenesses = variances
    directions = np.random.default_rng(0).standard_normal((min(q + n_spare, d), d))
    directions = directions * np.sqrt(positive(variances))
    for _ in range(n_steps):
        units = np.sqrt(positive(uniquenesses))
        axes = np.linalg.qr((directions / units).mT)[0].mT
        images = probed_moments(values, resp, columns.centre, axes / units)[2] / (weight * units)
        spreads, turns = np.linalg.eigh(images @ axes.mT)
        spreads, turns = spreads[:, ::-1][:, :q, None], turns[:, :, ::-1]
        axes = turns.mT @ (images + _WEAKEST_FACTOR * axes)
        directions = axes / np.linalg.norm(axes, axis=2, keepdims=True) * units
        rest = (variances / units**2).sum(axis=2) - spreads.sum(axis=1)
        strengths = np.maximum(spreads - rest[:, None] / max(d - q, 1), _WEAKEST_FACTOR)
        loadings = directions[:, :q] * np.sqrt(strengths)
        common = column_squares(loadings)[:, None]
        allowed = np.minimum(common, (1 - _LEAST_UNIQUE) * variances)
        loadings *= np.sqrt(allowed / positive(common))
        uniquenesses = variances - allowed
    return Factors(columns.centre, loadings, uniquenesses[:, 0])
