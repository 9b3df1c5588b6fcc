"""What categorical columns add to the variational bound.

Levels keep their smoothed probabilities, since the expected log probability of a rare level would
overrule the other columns. The penalty of a Dirichlet prior is subtracted from the bound.
"""

from __future__ import annotations

import numpy as np
from scipy.special import gammaln, xlogy

from daskgmm._encoding.slots import Slots
from daskgmm._types import FloatArray


def dirichlet_penalty(slots: Slots, proba: FloatArray, sizes: FloatArray) -> float:
    """Σ log p(x) under a Dirichlet prior, less that under these probabilities."""
    counts, listed = proba * sizes[:, None] * slots.informative, slots.informative
    prior = slots.shares * slots.totals(listed[None] / 2)[0]  # in all, as heavy as Jeffreys's
    totals = np.add.reduceat(prior, slots.starts[:-1])
    totals = totals[totals > 0]
    by_level = gammaln(prior[listed] + counts[:, listed]) - gammaln(prior[listed])
    by_column = gammaln(totals + sizes[:, None]) - gammaln(totals)
    return float(by_level.sum() - by_column.sum() - xlogy(counts, proba).sum())
