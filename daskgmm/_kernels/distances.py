"""The E-step's building blocks: cⱼ - ½‖Uⱼᵀ(x - μⱼ)‖² for a tile of rows.

A tile is transposed, `tile[feature, row]`, so that a vector's lanes are rows. Each block writes
component j's row of `joint`. It subtracts the mean first, since the expanded square cancels.
The blocks work in the precision of their arrays.
"""

from __future__ import annotations

from daskgmm._kernels.compiler import block, inlined
from daskgmm._kernels.vectors import Vector, load, store, width_for, zeros_for
from daskgmm._types import FloatArray

PANEL = 4  # features a register block


@inlined
def _whiten_panel(
    tile: FloatArray, t: int, mean: FloatArray, panel: FloatArray, depth: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """Four entries of Uᵀ(x - μ). U is upper triangular, so `depth` features suffice."""
    y0 = y1 = y2 = y3 = zeros_for(tile)
    for i in range(depth):
        centred = load(tile, i, t) - mean[i]
        y0 += centred * panel[i, 0]
        y1 += centred * panel[i, 1]
        y2 += centred * panel[i, 2]
        y3 += centred * panel[i, 3]
    return y0, y1, y2, y3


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
    d = panels.shape[1]
    for t in range(0, n, width_for(tile)):
        square = zeros_for(tile)
        for p in range(len(panels)):
            y0, y1, y2, y3 = _whiten_panel(tile, t, mean, panels[p], min(PANEL * (p + 1), d))
            square = square + y0 * y0 + y1 * y1 + y2 * y2 + y3 * y3
        store(joint, j, t, constant - 0.5 * square)


@block
def whiten(tile: FloatArray, n: int, mean: FloatArray, panels: FloatArray, out: FloatArray) -> None:
    """Uᵀ(x - μ), which components that share U need only once."""
    d = panels.shape[1]
    for t in range(0, n, width_for(tile)):
        for p in range(len(panels)):
            y0, y1, y2, y3 = _whiten_panel(tile, t, mean, panels[p], min(PANEL * (p + 1), d))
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
