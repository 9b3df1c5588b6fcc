"""The E-step and moments of many small mixtures, each on its own run of consecutive rows.

The rows are complete. A caller with missing values makes a run for each pattern of them, and gives
that run the marginal distribution of the columns that it has.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from daskgmm._kernels.loader import SMALL_WORK, compiled
from daskgmm._kernels.softmax import softmax
from daskgmm._kernels.vectors import WIDTH
from daskgmm._types import FloatArray, IntArray


class Runs(NamedTuple):
    """n rows, of which R runs are to be scored."""

    numbers: FloatArray  # (d, n)
    slots: IntArray  # (c, n): the coded columns' levels
    weights: FloatArray  # (n,)
    starts: IntArray  # (R,)
    stops: IntArray  # (R,)


class RunComponents(NamedTuple):
    """For each run, the k terms cⱼ - ½‖Uⱼᵀ(x - μⱼ)‖² + Σ log P(level | j)."""

    constants: FloatArray  # (R, k)
    means: FloatArray  # (R, k, d)
    factors: FloatArray  # (R, k, d, d), or (R, k, 1, d) for diagonals
    log_proba: FloatArray  # (R, k, slots)


class RunResults(NamedTuple):
    """Sums about each run's means, and values for each row. What is empty is not wanted."""

    totals: FloatArray  # (R, 2): Σ w log p(x) and -Σ w log max r
    weight: FloatArray  # (R, k)
    first: FloatArray  # (R, k, d)
    second: FloatArray  # shaped as the factors
    counts: FloatArray  # (R, k, slots)
    joint: FloatArray  # (k, n): the terms themselves
    log_density: FloatArray  # (n,)


def sweep_runs(runs: Runs, components: RunComponents, results: RunResults, small: bool) -> None:
    """Fill the results, which must start as zeros. `small` work is done in NumPy."""
    if small:
        _sweep_in_numpy(runs, components, results)
    else:
        compiled().sweep_runs(*map(np.ascontiguousarray, (*runs, *components)), *results)


def regress_runs(
    runs: Runs, centres: FloatArray, slopes: FloatArray, intercepts: FloatArray, out: FloatArray
) -> None:
    """Write b + A(x - c) to the (k, d, n) `out`, with the (k, d) b and c and the A of a row's run.

    The runs ascend. Up to `WIDTH` places after the last one are overwritten, so both `out` and the
    numbers must have them.
    """
    d, n = runs.numbers.shape
    if out.shape[1:] != (d, n) or runs.stops[-1] + WIDTH > n:
        raise ValueError(f"Results of shape {out.shape} leave no room after {runs.stops[-1]} rows.")
    arrays = runs.numbers, runs.starts, runs.stops, centres, slopes, intercepts
    compiled().regress_runs(*map(np.ascontiguousarray, arrays), out)


def is_small(n_rows: int, k: int, d: int) -> bool:
    """Whether work on so many rows would never repay a compilation."""
    return n_rows * k * max(d, 1) ** 2 <= SMALL_WORK


def _sweep_in_numpy(runs: Runs, components: RunComponents, results: RunResults) -> None:
    """Each row gets a copy of its run's parameters. The rows are the last axis of every array."""
    lengths = runs.stops - runs.starts
    firsts = lengths.cumsum() - lengths
    owners = np.arange(len(lengths)).repeat(lengths)
    rows = np.arange(len(owners)) + (runs.starts - firsts)[owners]
    joint, means, factors = (np.moveaxis(a, 0, -1).repeat(lengths, axis=-1) for a in components[:3])
    centred, weights = runs.numbers[:, rows] - means, runs.weights[rows]
    dense = factors.shape[1] == factors.shape[2]
    white = np.einsum("kan,kabn->kbn", centred, factors) if dense else centred * factors[:, 0]
    joint -= np.einsum("kan,kan->kn", white, white) / 2
    for slots in runs.slots[:, rows]:
        joint += components.log_proba[owners, :, slots].T
    log_density, doubt, resp = softmax(joint.copy(), weights)

    def by_run(values: FloatArray) -> FloatArray:
        return np.moveaxis(np.add.reduceat(values, firsts, axis=-1), -1, 0)

    results.totals[:] = by_run(weights * np.array([log_density, doubt]))
    if len(results.joint):
        results.joint[:, rows], results.log_density[rows] = joint, log_density
    if len(results.weight):
        weighted = centred * resp[:, None]
        products = (
            weighted[:, :, None] * centred[:, None] if dense else (weighted * centred)[:, None]
        )
        results.weight[:], results.first[:] = by_run(resp), by_run(weighted)
        results.second[:] = by_run(products)
        for slots in runs.slots[:, rows]:
            np.add.at(results.counts, np.s_[owners, :, slots], resp.T)  # type: ignore[arg-type]
