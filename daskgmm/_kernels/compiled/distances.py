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
def narrow(
    tile: FloatArray, n: int, mean: FloatArray, panel: FloatArray, constant: float, out: FloatArray
) -> None:
    """`triangular` for a single panel, with the formulas written out. Its padding is zeros."""
    d = len(panel)
    b, c, e = min(1, d - 1), min(2, d - 1), min(3, d - 1)
    m0, m1, m2, m3 = mean[0], mean[1], mean[2], mean[3]
    u00, u01, u02, u03 = panel[0, 0], panel[0, 1], panel[0, 2], panel[0, 3]
    u11, u12, u13 = panel[b, 1], panel[b, 2], panel[b, 3]
    u22, u23, u33 = panel[c, 2], panel[c, 3], panel[e, 3]
    for t in range(0, n, width_for(tile)):
        x0, x1 = load(tile, 0, t) - m0, load(tile, 1, t) - m1
        y0, y1 = x0 * u00, x0 * u01 + x1 * u11
        square = y0 * y0 + y1 * y1
        if d > 2:
            x2 = load(tile, 2, t) - m2
            y2 = x0 * u02 + x1 * u12 + x2 * u22
            square += y2 * y2
            if d > 3:
                y3 = x0 * u03 + x1 * u13 + x2 * u23 + (load(tile, 3, t) - m3) * u33
                square += y3 * y3
        store(out, 0, t, constant - 0.5 * square)


@block
def triangular(
    tile: FloatArray,
    n: int,
    mean: FloatArray,
    panels: FloatArray,
    first: int,
    constant: float,
    out: FloatArray,
) -> None:
    """Write c - ½‖y‖² to the first row of `out`, with y = Uᵀ(x - μ).

    `panels[p]` holds the columns 4p to 4p + 3 of U. The panels before `first` are left out of y.
    """
    for t in range(0, n, width_for(tile)):
        square = zeros_for(tile)
        for p in range(first, len(panels)):
            y0, y1, y2, y3 = _whiten_panel(tile, t, mean, panels[p], PANEL * p)
            square = square + y0 * y0 + y1 * y1 + y2 * y2 + y3 * y3
        store(out, 0, t, constant - 0.5 * square)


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
