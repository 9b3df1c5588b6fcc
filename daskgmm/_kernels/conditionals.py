"""The distribution of each cell, given the other cells of its row.

Arrays have a column for each row. Those with fewer rows than one vector are padded for the kernels.
"""

from __future__ import annotations

import numpy as np

from daskgmm._kernels.layout import aligned, width_of
from daskgmm._kernels.loader import compiled
from daskgmm._kernels.vectors import WIDTH
from daskgmm._types import FloatArray, IntArray

# Up to this many rows × clusters × columns, NumPy takes about a millisecond, which would never
# repay a compilation.
FEW_VALUES = 2**16


def regress(
    cells: FloatArray, centres: FloatArray, panels: FloatArray, variances: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """With g = Λ(x - μ): the (k, d, n) means xᵢ - gᵢ/Λᵢᵢ, and the (k, n) squares gᵀ(x - μ).

    The (d, n) cells are complete. `panels` holds Λ and `variances` 1/Λᵢᵢ, for each or for all.
    """
    (k, d), n = centres.shape, cells.shape[1]
    if len(cells) != d or panels.shape[2] != d or variances.shape != (len(panels), d):
        raise ValueError(f"Cells of shape {cells.shape} do not fit means of shape {(k, d)}.")
    if k * d * n <= FEW_VALUES:
        centred = cells - centres[:, :, None]
        gradients = panels.mT.reshape(len(panels), width_of(d), d)[:, :d] @ centred
        return cells - gradients * variances[:, :, None], np.einsum(
            "kdn,kdn->kn", gradients, centred
        )
    means, squares = aligned((k, d, max(n, WIDTH))), np.empty((k, max(n, WIDTH)))
    compiled().regress(
        padded(cells), *map(np.ascontiguousarray, (centres, panels, variances)), means, squares
    )
    return means[:, :, :n], squares[:, :n]


def surprises(
    cells: FloatArray, joint: FloatArray, means: FloatArray, sds: FloatArray, out: FloatArray
) -> None:
    """Write each cell's expected value and its surprise (NaN if missing) to (d, 2, n) `out`.

    With lⱼ the (k, n) log joint densities and zⱼ a cell's z-scores, aⱼ = lⱼ + zⱼ²/2 is what lⱼ
    would be with the cell at its mean. The surprise is log Σ exp aⱼ - log Σ exp lⱼ, and without the
    cell a component's weight is sdⱼ exp aⱼ. `means` and `sds` are (k, d, n), or (k, d, 1).
    """
    (d, n), k = cells.shape, len(joint)
    shapes = (k, d, n), (k, d, 1)
    if means.shape not in shapes or sds.shape not in shapes or joint.shape != (k, n):
        raise ValueError(f"Cells of shape {cells.shape} do not fit means of shape {means.shape}.")
    if out.shape != (d, 2, n) or (out.size > 2 * d and out.strides[2] != out.itemsize):
        raise ValueError(f"The results need {(d, 2, n)} places, with the rows side by side.")
    if k * d * n <= FEW_VALUES:
        out[:, 0], out[:, 1] = _surprises_in_numpy(cells, joint, means, sds)
        return
    room = out if n >= WIDTH else np.empty((d, 2, WIDTH))
    by_cell = (np.ascontiguousarray(a) if a.shape[2] == 1 else padded(a) for a in (means, sds))
    spare = np.empty((1, max(n, WIDTH))), aligned((k, max(n, WIDTH)))
    compiled().surprises(padded(cells), padded(joint), *by_cell, *spare, room)
    if room is not out:
        out[:] = room[:, :, :n]


def _surprises_in_numpy(
    cells: FloatArray, joint: FloatArray, means: FloatArray, sds: FloatArray
) -> tuple[FloatArray, FloatArray]:
    missing = np.isnan(cells)
    with np.errstate(over="ignore", invalid="ignore"):  # a wild value's square may be infinite
        peaks = joint[:, None] + np.where(missing, 0.0, (cells - means) / sds) ** 2 / 2
        top = np.fmax.reduce(peaks)
        shares = np.exp(np.where(peaks < top, peaks - top, 0.0))
        weights = shares * np.where(missing, 1.0, sds)
        expected = np.einsum("kdn,kdn->dn", weights, means) / weights.sum(axis=0)
        surprise = top + np.log(shares.sum(axis=0)) - np.logaddexp.reduce(joint)
    return expected, np.where(missing, np.nan, np.maximum(surprise, 0.0))


def highest(matrix: FloatArray) -> tuple[FloatArray, IntArray]:
    """`np.nanmax` and `np.nanargmax` along the first axis: -inf and -1 where all is NaN."""
    if matrix.size <= FEW_VALUES:
        known = np.fmax(matrix, -np.inf)
        top = known.max(axis=0)
        return top, np.where(top > -np.inf, known.argmax(axis=0), -1)
    n = matrix.shape[1]
    found = np.empty((2, max(n, WIDTH)))
    compiled().highest(matrix if n >= WIDTH and matrix.strides[1] == 8 else padded(matrix), found)
    return found[0, :n], found[1, :n].astype(np.int64)


def padded(array: FloatArray) -> FloatArray:
    n = array.shape[-1]
    if n >= WIDTH:
        return np.ascontiguousarray(array)
    padded = np.ones((*array.shape[:-1], WIDTH))
    padded[..., :n] = array
    return padded
