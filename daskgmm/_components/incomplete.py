"""The E-step in NumPy, for rows with missing values."""

from __future__ import annotations

import numpy as np

from daskgmm._components.component import Posterior
from daskgmm._kernels.levels import Lookup
from daskgmm._kernels.softmax import softmax
from daskgmm._types import FloatArray, Rows


def posterior_of(
    log_joint: FloatArray, missing_entropy: FloatArray | float, rows: Rows, lookup: Lookup
) -> Posterior:
    """From (k, n) log joint densities of the numbers that the rows have. It has no statistics.

    `missing_entropy` is what each cluster expects of minus the missing values' log density.
    """
    weights, joint = (
        rows.explicit_weights(),
        log_joint + np.transpose(lookup.log_probs(len(log_joint))),
    )
    labels = joint.argmax(axis=0)
    log_density, entropy, resp = softmax(joint, np.ones(len(rows)))
    unit_offset, proba = (resp * missing_entropy).sum(axis=0), (resp * weights).T
    lookup.add_counts(proba)
    totals = float(weights @ log_density), float(weights @ entropy)
    return Posterior(*totals, None, log_density, labels, proba, unit_offset)
