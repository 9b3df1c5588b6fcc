"""Matrices on their way into and out of a sweep, with no temporary copy."""

from __future__ import annotations

from daskgmm._kernels.compiler import ANY_MATRICES, kernel, written
from daskgmm._kernels.distances import PANEL
from daskgmm._types import FloatArray


@kernel(ANY_MATRICES, written(4))
def pack_panels(factors: FloatArray, panels: FloatArray) -> None:
    """Copy upper triangles into zeroed panels of columns."""
    d = factors.shape[1]
    for j in range(len(factors)):
        for p in range(panels.shape[1]):
            for i in range(min(PANEL * (p + 1), d)):
                for a in range(PANEL):
                    if PANEL * p + a < d:
                        panels[j, p, i, a] = factors[j, i, PANEL * p + a]


@kernel(written(3))
def mirror(matrices: FloatArray) -> None:
    """Copy each lower triangle to the upper one."""
    for j in range(len(matrices)):
        for a in range(matrices.shape[1]):
            for b in range(a):
                matrices[j, b, a] = matrices[j, a, b]
