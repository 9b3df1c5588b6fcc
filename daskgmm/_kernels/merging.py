"""How much components overlap, which decides what merging two of them costs."""

from __future__ import annotations

import numpy as np

from daskgmm._types import FloatArray, IntArray


def add_overlaps(rows: IntArray, components: IntArray, resp: FloatArray, out: FloatArray) -> None:
    """out[a, b] += Σ H(rₐ, r_b) for a < b, over responsibilities sorted by row and component.

    H(p, q) = (p + q) log(p + q) - p log p - q log q.
    """
    own_terms, cells = resp * np.log(resp), np.zeros(out.size)
    continues = np.append(rows[1:] == rows[:-1], False)
    # Each turn pairs every entry with the next one of its row that it has not met yet.
    first = second = np.flatnonzero(continues)
    while len(first):
        second = second + 1
        both = resp[first] + resp[second]
        entropies = both * np.log(both) - own_terms[first] - own_terms[second]
        np.add.at(cells, components[first] * len(out) + components[second], entropies)
        unfinished = np.flatnonzero(continues[second])
        first, second = first[unfinished], second[unfinished]
    out += cells.reshape(out.shape)
