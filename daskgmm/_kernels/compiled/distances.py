"""The E-step's building blocks: cⱼ - ½‖Uⱼᵀ(x - μⱼ)‖² for a tile of rows.

A tile is transposed, `tile[feature, row]`, so that a vector's lanes are rows. Each block writes
component j's row of `joint`. It subtracts the mean first, since the expanded square cancels.
The blocks work in the precision of their arrays.
"""

from __future__ import annotations

from daskgmm._kernels.compiled.compiler import block, inlined
from daskgmm._kernels.compiled.vectors import Vector, load, store, width_for, zeros_for
from daskgmm._kernels.layout import PANEL
from daskgmm._types import FloatArray

NARROW = 2  # up to so many features, a block is mostly padding, and the formulas are written out


@inlined
def _whiten_panel(
    tile: FloatArray, t: int, mean: FloatArray, panel: FloatArray, first: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """Four entries of Uᵀ(x - μ), from `first` on. U is upper triangular."""
    y0 = y1 = y2 = y3 = zeros_for(tile)
    for i in range(first + 1):
        centred = load(tile, i, t) - mean[i]
        y0 += centred * panel[i, 0]
        y1 += centred * panel[i, 1]
        y2 += centred * panel[i, 2]
        y3 += centred * panel[i, 3]
    i = first + 1
    if i < len(panel):
        centred = load(tile, i, t) - mean[i]
        y1 += centred * panel[i, 1]
        y2 += centred * panel[i, 2]
        y3 += centred * panel[i, 3]
    i = first + 2
    if i < len(panel):
        centred = load(tile, i, t) - mean[i]
        y2 += centred * panel[i, 2]
        y3 += centred * panel[i, 3]
    i = first + 3
    if i < len(panel):
        y3 += (load(tile, i, t) - mean[i]) * panel[i, 3]
    return y0, y1, y2, y3


@block
def _narrow(
    tile: FloatArray,
    n: int,
    mean: FloatArray,
    panel: FloatArray,
    constant: float,
    joint: FloatArray,
    j: int,
) -> None:
    """`triangular` for one or two features. With one, U's second column is 0."""
    last = len(panel) - 1
    mean0, mean1, u00, u01, u11 = mean[0], mean[last], panel[0, 0], panel[0, 1], panel[last, 1]
    for t in range(0, n, width_for(tile)):
        x0, x1 = load(tile, 0, t) - mean0, load(tile, last, t) - mean1
        y0, y1 = x0 * u00, x0 * u01 + x1 * u11
        store(joint, j, t, constant - 0.5 * (y0 * y0 + y1 * y1))


@block
def triangular(
    tile: FloatArray,
    n: int,
    mean: FloatArray,
    panels: FloatArray,
    constant: float,
    joint: FloatArray,
    j: int,
) -> None:
    """c - ½‖Uᵀ(x - μ)‖², with `panels[p]` the columns 4p to 4p + 3 of U."""
    if 0 < panels.shape[1] <= NARROW:
        _narrow(tile, n, mean, panels[0], constant, joint, j)
        return
    for t in range(0, n, width_for(tile)):
        square = zeros_for(tile)
        for p in range(len(panels)):
            y0, y1, y2, y3 = _whiten_panel(tile, t, mean, panels[p], PANEL * p)
            square = square + y0 * y0 + y1 * y1 + y2 * y2 + y3 * y3
        store(joint, j, t, constant - 0.5 * square)


@block
def whiten(tile: FloatArray, n: int, mean: FloatArray, panels: FloatArray, out: FloatArray) -> None:
    """Uᵀ(x - μ), which components that share U need only once."""
    for t in range(0, n, width_for(tile)):
        for p in range(len(panels)):
            y0, y1, y2, y3 = _whiten_panel(tile, t, mean, panels[p], PANEL * p)
            store(out, PANEL * p, t, y0)
            store(out, PANEL * p + 1, t, y1)
            store(out, PANEL * p + 2, t, y2)
            store(out, PANEL * p + 3, t, y3)


@block
def diagonal(
    tile: FloatArray,
    n: int,
    means: FloatArray,
    scales: FloatArray,
    constants: FloatArray,
    joint: FloatArray,
) -> None:
    """cⱼ - ½ Σ (uⱼᵢ (xᵢ - μⱼᵢ))² for all j, in pairs that share each load."""
    for t in range(0, n, width_for(tile)):
        for a in range(0, len(means), 2):
            b = min(a + 1, len(means) - 1)
            square_a = square_b = zeros_for(tile)
            for i in range(len(tile)):
                x = load(tile, i, t)
                ya, yb = (x - means[a, i]) * scales[a, i], (x - means[b, i]) * scales[b, i]
                square_a += ya * ya
                square_b += yb * yb
            store(joint, a, t, constants[a] - 0.5 * square_a)
            store(joint, b, t, constants[b] - 0.5 * square_b)


@block
def isotropic(
    tile: FloatArray,
    n: int,
    means: FloatArray,
    scales: FloatArray,
    constants: FloatArray,
    joint: FloatArray,
) -> None:
    """cⱼ - ½ uⱼ² ‖x - μⱼ‖² for all j, in pairs."""
    for t in range(0, n, width_for(tile)):
        for a in range(0, len(means), 2):
            b = min(a + 1, len(means) - 1)
            square_a = square_b = zeros_for(tile)
            for i in range(len(tile)):
                x = load(tile, i, t)
                ya, yb = x - means[a, i], x - means[b, i]
                square_a += ya * ya
                square_b += yb * yb
            store(joint, a, t, constants[a] - 0.5 * scales[a, 0] * scales[a, 0] * square_a)
            store(joint, b, t, constants[b] - 0.5 * scales[b, 0] * scales[b, 0] * square_b)
