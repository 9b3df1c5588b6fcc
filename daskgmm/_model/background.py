"""The background of `noise=True`: numbers are uniform over a box, and levels are as in all rows."""

from __future__ import annotations

import math

import numpy as np

from daskgmm._components.prior import CONSTANT_VARIANCE, Prior
from daskgmm._components.uniform import Uniform
from daskgmm._model.model import Background, Model
from daskgmm._model.values import ModelParameters
from daskgmm._summaries.heaps import HEAP_SHARE
from daskgmm._summaries.sample import FEWEST_ROWS
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FloatArray


def background_of(model: Model, box: FloatArray, volume: float | None = None) -> Background:
    """For a model's columns, from the (2, d) low and high ends of the numeric ones."""
    components, blocks = [Uniform(model.n_numeric)], [box]
    if not model.encoding.is_plain:
        components.append(model.components[-1])  # type: ignore[arg-type]
        blocks.append(model.encoding.slot_table.shares[None])
    own = Model(tuple(components), model.encoding)
    return Background(own, ModelParameters(tuple(blocks)), volume)


def box_around(summary: DataSummary, prior: Prior, volume: float | None) -> FloatArray:
    """(2, d): the range of the rows, stretched about its centre to `volume` if that is given.

    A uniform distribution fits a few evenly used levels better than any Gaussian can. So in a
    discrete or constant column the box is widened until it is no likelier than one Gaussian.
    """
    numeric = summary.whole.numeric  # classes share one box, or its volume would tell them apart
    columns, types = numeric.columns, numeric.types
    ends = np.array([_bulk_range(numeric, i) for i in range(numeric.d)]).reshape(-1, 2).T
    widths = ends[1] - ends[0]
    variances = np.maximum(numeric.bulk_variance, types.resolution_at(columns.mean[None]) ** 2)
    gaussian = np.sqrt(math.tau * math.e * variances.ravel())
    wanted = np.where(types.is_discrete, np.maximum(widths + types.step, gaussian), widths)
    constant = math.sqrt(
        math.tau * (np.max(prior.ridge * types.constant, initial=0) or CONSTANT_VARIANCE)
    )
    wanted[types.constant] = constant
    if volume is not None and len(wanted):
        wanted *= math.exp((math.log(volume) - np.log(wanted).sum()) / len(wanted))
    low, high = ends[0] - (wanted - widths) / 2, ends[1] + (wanted - widths) / 2
    return np.array([low, np.maximum(high, np.nextafter(low, np.inf))])


def _bulk_range(numeric: DataSummary, i: int) -> tuple[float, float]:
    """A column's range without the few values that lie further off than all others are wide.

    One such value would thin the background so much that it took no other row.
    """
    column = numeric.drawn.values[:, i]
    values = np.unique(
        np.r_[column[~np.isnan(column)], numeric.columns.low[i], numeric.columns.high[i]]
    )
    n_far = math.ceil(HEAP_SHARE * len(values))  # more would be a group of their own
    if len(values) < FEWEST_ROWS:
        return values[0], values[-1]
    low, high = n_far, len(values) - 1 - n_far
    while True:
        width = values[high] - values[low]
        wider = np.searchsorted(values, [values[low] - width, values[high] + width], "right") - [
            0,
            1,
        ]
        if (wider[0], wider[1]) == (low, high):
            return values[low], values[high]
        low, high = min(wider[0], low), wider[1]
