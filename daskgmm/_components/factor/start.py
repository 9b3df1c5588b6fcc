"""First loadings for groups of rows: principal axes, in the units of the uniquenesses so far.

Unlike EM, each step chooses the q strongest of twice as many axes, which avoids poor optima.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from daskgmm._components.factor.parameters import LEAST_SHARE, Factors, column_squares, positive
from daskgmm._components.gaussian.component import Gaussian
from daskgmm._components.gaussian.covariance import DIAGONAL
from daskgmm._kernels.factors import probed_moments
from daskgmm._summaries.level_axes import POWER_STEPS
from daskgmm._types import FloatArray

# Of subspace iteration for a single group, whose rows are final. EM is about to change those of
# several groups, so they get only a few.
_STEPS_ALONE = 30


def first_factors(values: FloatArray, resp: csr_array, q: int) -> Factors:
    """For complete rows and their (k, n) weighted responsibilities. It is free of units."""
    columns = (
        Gaussian(values.shape[1], DIAGONAL, DIAGONAL.name).statistics(values, resp, None).centred()
    )
    (k, d), weight = columns.centre.shape, columns.weight[:, None, None]
    variances = (columns.second[:, None] / weight).clip(min=0)
    uniquenesses = variances
    directions = np.random.default_rng(0).standard_normal((min(2 * q, d), d))
    directions = directions * np.sqrt(positive(variances))
    for _ in range(POWER_STEPS if k > 1 else _STEPS_ALONE):
        units = np.sqrt(positive(uniquenesses))
        axes = np.linalg.qr((directions / units).mT)[0].mT
        images = probed_moments(values, resp, columns.centre, axes / units)[2] / (weight * units)
        spreads, turns = np.linalg.eigh(images @ axes.mT)
        spreads, turns = spreads[:, ::-1][:, :q, None], turns[:, :, ::-1]
        axes = turns.mT @ (images + LEAST_SHARE * axes)
        directions = axes / np.linalg.norm(axes, axis=2, keepdims=True) * units
        rest = (variances / units**2).sum(axis=2) - spreads.sum(axis=1)
        strengths = np.maximum(spreads - rest[:, None] / max(d - q, 1), LEAST_SHARE)
        loadings = directions[:, :q] * np.sqrt(strengths)
        common = column_squares(loadings)[:, None]
        allowed = np.minimum(common, (1 - LEAST_SHARE) * variances)
        loadings *= np.sqrt(allowed / positive(common))
        uniquenesses = variances - allowed
    return Factors(columns.centre, loadings, uniquenesses[:, 0])
