"""For each form of the precision factor: the distances and the moments of a tile of rows.

`log_joint` fills `buffers.joint`. By the time of `add_moments`, it holds the responsibilities.
"""

from __future__ import annotations

from daskgmm._kernels.compiled import distances, scatter
from daskgmm._kernels.compiled.compiler import block
from daskgmm._kernels.compiled.layout import Buffers, Components, Sums
from daskgmm._kernels.compiled.softmax import WEIGHT
from daskgmm._kernels.compiled.vectors import WIDTH, store, width_for, zeros_for
from daskgmm._kernels.layout import PANEL
from daskgmm._kernels.sweep import TRIANGULAR
from daskgmm._types import FloatArray

# Below this share of a component's weight in a tile, a row is lost in the rounding of its sums.
_NEGLIGIBLE = 1e-17
_NEGLIGIBLE_IN_FLOAT32 = 1e-6
# Copying a value takes about as long as so many float64 multiply-adds.
_COPY_COST = 8.0
_LEAST_WIDTH = 12  # features, from which picking rows out can repay looking for them


class Narrow(Components):
    """Triangular factors for one to PANEL features."""

    def log_joint(self, n: int, buffers: Buffers) -> None:
        constants, means, panels, _, _, _, _ = self
        for j in range(len(means)):
            distances.narrow(
                buffers.tile, n, means[j], panels[j, 0], constants[j], buffers.joint[j:]
            )

    def add_moments(self, n: int, buffers: Buffers, sums: Sums) -> None:
        tile, joint, d = buffers.tile, buffers.joint, self.panels.shape[2]
        for j in range(len(joint)):
            sums.weight[j] += scatter.row_sum(joint, n, j)
            scatter.add_narrow(tile, n, d, joint[j:], self.means[j:], sums.first[j], sums.second[j])


class Triangular(Components):
    def log_joint(self, n: int, buffers: Buffers) -> None:
        constants, means, panels, _, _, _, _ = self
        for j in range(len(means)):
            out = buffers.joint[j:]
            distances.triangular(buffers.tile, n, means[j], panels[j], 0, constants[j], out)

    def add_moments(self, n: int, buffers: Buffers, sums: Sums) -> None:
        """Most rows matter to few components, so each component first picks out its own."""
        tile, spare, copy, per_row, joint, kept, places = buffers
        in_float32 = width_for(tile) > WIDTH
        negligible = _NEGLIGIBLE_IN_FLOAT32 if in_float32 else _NEGLIGIBLE
        products = (len(tile) + 2 * PANEL) / (4 if in_float32 else 2)  # for each value of a row
        for j in range(len(joint)):
            share = scatter.row_sum(joint, n, j)
            sums.weight[j] += share
            rows, count, resp, mean = tile, n, joint[j:], self.means[j:]
            if share > 0 and len(tile) >= _LEAST_WIDTH:
                own = scatter.list_significant(resp, n, per_row[WEIGHT:], share, negligible, places)
                if own * (products + _COPY_COST) < n * products:
                    scatter.take_columns(tile, places[:own], copy)
                    for p in range(own):
                        kept[0, p] = joint[j, places[p]]
                    store(kept, 0, own, zeros_for(tile))  # the last vector's rest has no weight
                    rows, count, resp = copy, own, kept
            if share > 0:
                scatter.add_dense(rows, count, resp, mean, spare, sums.first[j], sums.second[j])


class Diagonal(Components):
    """Diagonal or isotropic factors."""

    def log_joint(self, n: int, buffers: Buffers) -> None:
        _scaled_distances(self, buffers.tile, n, buffers.joint)

    def add_moments(self, n: int, buffers: Buffers, sums: Sums) -> None:
        scatter.add_weights(buffers.joint, n, sums.weight)
        scatter.add_diagonal(buffers.tile, n, buffers.joint, self.means, sums.first, sums.second[0])


class SharedOrDiagonal(Components):
    """One dense factor for all, or as above. The start of most fits needs both, in one kernel."""

    def log_joint(self, n: int, buffers: Buffers) -> None:
        rows = buffers.tile
        if len(self.panels):
            distances.whiten(rows, n, self.means[self.origin], self.panels[0], buffers.spare)
            rows = buffers.spare
        _scaled_distances(self, rows, n, buffers.joint)

    def add_moments(self, n: int, buffers: Buffers, sums: Sums) -> None:
        tile, spare, _, _, joint, _, _ = buffers
        first, second = sums.first, sums.second[0]
        scatter.add_weights(joint, n, sums.weight)
        if len(self.panels):
            scatter.add_pooled(tile, n, joint, self.means, self.origin, spare, first, second)
        else:
            scatter.add_diagonal(tile, n, joint, self.means, first, second)


@block
def _scaled_distances(components: Components, rows: FloatArray, n: int, joint: FloatArray) -> None:
    constants, means, _, scales, _, white_means, _ = components
    if len(white_means):
        distances.isotropic(rows, n, white_means, scales, constants, joint)
    else:
        distances.diagonal(rows, n, means, scales, constants, joint)


def class_of(form: int, d: int) -> type[Components]:
    if form == TRIANGULAR:
        return Narrow if 0 < d <= PANEL else Triangular
    return SharedOrDiagonal
