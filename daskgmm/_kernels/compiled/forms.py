"""For each form of the precision factor: the distances and the moments of a tile of rows.

`log_joint` fills `buffers.joint`. By the time of `add_moments`, it holds the responsibilities.
"""

from __future__ import annotations

from daskgmm._kernels.compiled import distances, scatter
from daskgmm._kernels.compiled.layout import Buffers, Components, Sums
from daskgmm._kernels.compiled.vectors import WIDTH, store, width_for, zeros_for
from daskgmm._kernels.layout import PANEL
from daskgmm._kernels.sweep import DIAGONAL, ISOTROPIC, SHARED, TRIANGULAR

# Below this share of a component's weight in a tile, a row is lost in the rounding of its sums.
_NEGLIGIBLE = 1e-17
_NEGLIGIBLE_IN_FLOAT32 = 1e-6
# Copying a value takes about as long as so many float64 multiply-adds.
_COPY_COST = 6.0


class Triangular(Components):
    def log_joint(self, n: int, buffers: Buffers) -> None:
        constants, means, panels, _, _, _, _ = self
        for j in range(len(means)):
            out = buffers.joint[j:]
            if panels.shape[1] == 1:
                distances.narrow(buffers.tile, n, means[j], panels[j, 0], constants[j], out)
            else:
                distances.triangular(buffers.tile, n, means[j], panels[j], 0, constants[j], out)

    def add_moments(self, n: int, buffers: Buffers, sums: Sums) -> None:
        """Most rows matter to few components, so each component first picks out its own."""
        tile, spare, copy, _, joint, kept, places = buffers
        d, in_float32 = self.panels.shape[2], width_for(tile) > WIDTH
        negligible = _NEGLIGIBLE_IN_FLOAT32 if in_float32 else _NEGLIGIBLE
        products = (len(tile) + 2 * PANEL) / (4 if in_float32 else 2)  # for each value of a row
        for j in range(len(joint)):
            share = scatter.row_sum(joint, n, j)
            sums.weight[j] += share
            rows, count, resp, mean = tile, n, joint[j:], self.means[j:]
            if len(tile) == PANEL:
                scatter.add_narrow(tile, n, d, resp, mean, sums.first[j], sums.second[j])
            elif share > 0:
                own = scatter.list_above(joint, n, j, negligible * share, places)
                if own * (products + _COPY_COST) < n * products:
                    scatter.take_columns(tile, places[:own], copy)
                    for p in range(own):
                        kept[0, p] = joint[j, places[p]]
                    store(kept, 0, own, zeros_for(tile))  # the last vector's rest has no weight
                    rows, count, resp = copy, own, kept
                scatter.add_dense(rows, count, resp, mean, spare, sums.first[j], sums.second[j])


class Shared(Components):
    def log_joint(self, n: int, buffers: Buffers) -> None:
        constants, means, panels, scales, origin, white_means, _ = self
        distances.whiten(buffers.tile, n, means[origin], panels[0], buffers.spare)
        distances.isotropic(buffers.spare, n, white_means, scales, constants, buffers.joint)

    def add_moments(self, n: int, buffers: Buffers, sums: Sums) -> None:
        tile, spare, _, _, joint, _, _ = buffers
        weight, first, second = sums.weight, sums.first, sums.second[0]
        for j in range(len(joint)):
            weight[j] += scatter.row_sum(joint, n, j)
        scatter.add_pooled(tile, n, joint, self.means, self.origin, spare, first, second)


class Diagonal(Components):
    def log_joint(self, n: int, buffers: Buffers) -> None:
        distances.diagonal(buffers.tile, n, self.means, self.scales, self.constants, buffers.joint)

    def add_moments(self, n: int, buffers: Buffers, sums: Sums) -> None:
        for j in range(len(sums.weight)):
            sums.weight[j] += scatter.row_sum(buffers.joint, n, j)
        scatter.add_diagonal(buffers.tile, n, buffers.joint, self.means, sums.first, sums.second[0])


class Isotropic(Diagonal):
    def log_joint(self, n: int, buffers: Buffers) -> None:
        distances.isotropic(buffers.tile, n, self.means, self.scales, self.constants, buffers.joint)


FORMS: dict[int, type[Components]] = {
    TRIANGULAR: Triangular,
    SHARED: Shared,
    DIAGONAL: Diagonal,
    ISOTROPIC: Isotropic,
}
