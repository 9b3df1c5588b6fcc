"""The screen: an upper bound on each log joint density, from a few numbers in float32.

Let y = Uᵀ(x - μ). A component's marginal on m < d linear combinations of the features, the head,
has a squared distance of at most ‖y‖². For a triangular U the head is the first m features. For a
diagonal one it is the sums of m blocks of neighbours, whose marginal is diagonal too, and which
tell more than single features where neighbours are correlated.

Heads are moved to a common origin and unit in float64, and then rounded. Below, x, μ and U are the
head's. With u float32's unit roundoff, the computed ỹ is off by at most

    E = g (‖x‖ + ‖μ‖),    g = (m + 4) u ‖U‖_F for a triangular U, and 4 u max|U| for a diagonal one.

Now ‖y‖² ≥ (1 - η)‖ỹ‖² - E²/η for any η in (0, 1), and E² ≤ 2g²(‖x‖² + ‖μ‖²), so

    c - ½‖y‖²  ≤  (c + g²‖μ‖²/η)  -  ½(1 - η)‖ỹ‖²  +  (g²/η) ‖x‖².
                     the ceiling                       the gain

Where float32 is too coarse the bound is loose, which costs time and never accuracy.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from daskgmm._kernels.compiled import distances
from daskgmm._kernels.compiled.compiler import block, grouped, kernel, written
from daskgmm._kernels.compiled.layout import (
    Buffers,
    Components,
    Floats1,
    Integers1,
    SingleArray,
    Singles1,
    Singles2,
    Singles4,
)
from daskgmm._kernels.compiled.vectors import (
    SINGLE_WIDTH,
    WIDTH,
    load,
    splat,
    store,
    where_less,
    zeros_for,
)
from daskgmm._kernels.layout import PANEL
from daskgmm._kernels.sweep import DIAGONAL, TRIANGULAR
from daskgmm._types import FloatArray

# Rows of the `marks` buffer: ‖x‖², the least bound that passes, and the guessed component.
NORM, FLOOR, GUESS = range(3)

ROUNDOFF = 2.0**-23  # twice u, which covers second-order terms and the rounding of the gain
_ETA = 2.0**-8  # trades the bound's relative slack against its absolute one
_LARGEST = 1e18  # the squared norm up to which no product overflows; beyond it, all pairs pass


class Screen(NamedTuple):
    """The components' heads. Ceilings are relative to the largest constant."""

    edges: Integers1  # (m + 1,): entry a of a head sums the features from edges[a] to edges[a + 1]
    origin: Floats1  # (edges[m],)
    units: Floats1  # (edges[m],): what a centred feature is multiplied by
    ceilings: Singles1  # (k,)
    gains: Singles1  # (k,)
    means: Singles2  # (k, m)
    panels: Singles4  # as in `Components`
    scales: Singles2


@block
def _fill_triangular(
    components: Components, j: int, shrink: float, screen: Screen
) -> tuple[float, float]:
    """Returns ‖μ‖² and ‖U‖²_F."""
    _, origin, units, _, _, means, panels, _ = screen
    mean_norm = factor_norm = 0.0
    for i in range(len(origin)):
        mean, rescale = (components.means[j, i] - origin[i]) * units[i], shrink / units[i]
        means[j, i] = mean
        mean_norm += mean * mean
        for p in range(i // PANEL, panels.shape[1]):
            squares = 0.0
            for a in range(PANEL):
                entry = components.panels[j, p, i, a] * rescale
                panels[j, p, i, a] = entry
                squares += entry * entry
            factor_norm += squares
    return mean_norm, factor_norm


@block
def _fill_diagonal(
    components: Components, j: int, shrink: float, screen: Screen, spare: FloatArray
) -> tuple[float, float]:
    """Returns ‖μ‖², as if no sum cancelled, and max U²."""
    edges, origin, units, _, _, means, _, scales = screen
    for i in range(len(origin)):
        spare[0, i] = (components.means[j, i] - origin[i]) * units[i]
        spare[1, i] = (units[i] / components.scales[j, i]) ** 2
    mean_norm = 0.0
    for a in range(len(edges) - 1):
        mean = size = variance = 0.0
        for i in range(np.uint64(edges[a]), np.uint64(edges[a + 1])):
            mean, size, variance = (
                mean + spare[0, i],
                size + abs(spare[0, i]),
                variance + spare[1, i],
            )
        means[j, a], spare[2, a] = mean, variance
        mean_norm += size * size
    least = math.inf
    for a in range(len(edges) - 1):
        least = spare[2, a] if spare[2, a] < least else least
    for a in range(len(edges) - 1):
        scales[j, a] = shrink / math.sqrt(spare[2, a])
    return mean_norm, 1 / least


@kernel(grouped(Components), grouped(Screen), written(2))
def fill_screen(components: Components, screen: Screen, spare: FloatArray) -> None:
    """Derive the float32 fields from the first three. `spare` is (3, d)."""
    ceilings, gains, m = screen.ceilings, screen.gains, len(screen.edges) - 1
    # U takes up the 1 - η, and the rounding of the sum of squares.
    shrink = math.sqrt(1 - _ETA - (m + 8) * ROUNDOFF)
    for j in range(len(ceilings)):
        if components.form == TRIANGULAR:
            mean_norm, factor_norm = _fill_triangular(components, j, shrink, screen)
        else:
            mean_norm, factor_norm = _fill_diagonal(components, j, shrink, screen, spare)
        roundings = m + 4 if components.form == TRIANGULAR else 4
        gain = (roundings * ROUNDOFF) ** 2 * factor_norm / _ETA
        constant = components.constants[j] - components.constants[components.origin]  # ≤ 0
        gains[j], ceilings[j] = gain, constant * (1 - 2 * ROUNDOFF) + gain * mean_norm + ROUNDOFF
        if not m * factor_norm + mean_norm < _LARGEST:
            ceilings[j] = math.inf


@block
def narrow(
    buffers: Buffers, n: int, screen: Screen, heads: SingleArray, marks: SingleArray, at: int
) -> None:
    """Round the tile's heads into the columns from `at` on, and keep their squared norms."""
    norms = marks[NORM][at : at + n]
    for t in range(n):
        norms[t] = 0.0
    for a in range(len(heads)):
        for t in range(0, n, WIDTH):
            entry = splat(0.0)
            for i in range(screen.edges[a], screen.edges[a + 1]):
                entry += (load(buffers.tile, i, t) - screen.origin[i]) * screen.units[i]
            store(buffers.spare, 0, t, entry)
        head = heads[a][at : at + n]
        for t in range(n):
            head[t] = buffers.spare[0, t]
            norms[t] += head[t] * head[t]
    for t in range(n):
        norms[t] = norms[t] if norms[t] < _LARGEST else math.inf


@block
def bound(form: int, heads: SingleArray, n: int, screen: Screen, bounds: SingleArray) -> None:
    """The ceiling less ½(1 - η)‖ỹ‖², for each component and row."""
    _, _, _, ceilings, _, means, panels, scales = screen
    if form == TRIANGULAR:
        for j in range(len(means)):
            distances.triangular(heads, n, means[j], panels[j], ceilings[j], bounds, j)
    elif form == DIAGONAL:
        distances.diagonal(heads, n, means, scales, ceilings, bounds)
    else:
        distances.isotropic(heads, n, means, scales, ceilings, bounds)


@block
def guess(bounds: SingleArray, n: int, screen: Screen, d: int, marks: SingleArray) -> None:
    """Each row's likeliest component, if the other features fit as well as the head."""
    stretch = d / screen.means.shape[1]
    for t in range(0, n, SINGLE_WIDTH):
        label = zeros_for(bounds)
        best = label - math.inf
        for j in range(len(bounds)):
            estimate = load(bounds, j, t) * stretch - screen.ceilings[j] * (stretch - 1)
            label = where_less(best, estimate, float(j), label)
            best = where_less(best, estimate, estimate, best)
        store(marks, GUESS, t, label)
