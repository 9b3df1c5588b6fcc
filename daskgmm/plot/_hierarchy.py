"""The picture of a clusterer's tree. It reads no data."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from scipy.cluster.hierarchy import leaves_list

from daskgmm._estimators.clusterer import GMMClusterer
from daskgmm._types import FloatArray
from daskgmm.plot import _canvas as canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The leaves stand at this strength. Weaker valleys are all chance, and are drawn just above it.
_BASE = 0.5
# Each join is drawn at least this many times as high as the one before, so that all can be seen.
_LEAST_RISE = 1.004
# Besides the present cut, this many of the next best are drawn.
_OTHER_CUTS = 3
# With more clusters, their numbers need a smaller font.
_MANY_CLUSTERS = 25


def hierarchy(model: GMMClusterer, *, ax: Axes | None = None) -> Axes:
    """Draw the tree in which a clusterer joins its components, with the best cuts through it.

    Each leaf is a component, in its cluster's colour. A join is as high as the valley between its
    two sides is strong, so a cut through long branches is a clear one. The present cut is a solid
    line, and the next best in `cuts_` are dashed.

    Args:
        model: A fitted clusterer.
        ax: Where to draw. None makes a figure.

    Returns:
        The axes.
    """
    canvas.require("hierarchy", model, GMMClusterer)
    from matplotlib.collections import LineCollection

    linkage, k = model.linkage_, len(model.component_clusters_)
    rises = _LEAST_RISE ** np.arange(1, k)
    joins = np.maximum.accumulate(np.maximum(linkage[:, 2] / rises, 1.2 * _BASE)) * rises
    # Each node's place, height and cluster. A node above the cut has no cluster.
    places = np.argsort(leaves_list(linkage) if k > 1 else [0]).tolist()
    heights, clusters = [*[_BASE] * k, *joins], model.component_clusters_.tolist()
    branches, shades = [], []
    for node, (a, b) in enumerate(linkage[:, :2].astype(int), k):
        places.append((places[a] + places[b]) / 2)
        clusters.append(clusters[a] if clusters[a] == clusters[b] else None)
        for child in a, b:
            corner = places[child], heights[node]
            branches.append(
                [(places[child], heights[child]), corner, (places[node], heights[node])]
            )
            shades.append(canvas.INK if clusters[child] is None else canvas.colour(clusters[child]))
    top = 2 * heights[-1]
    branches.append([(places[-1], heights[-1]), (places[-1], top)])
    shades.append(canvas.INK if clusters[-1] is None else canvas.colour(0))

    ax = canvas.axes(ax, "cluster", "strength of the valley")
    ax.add_collection(LineCollection(branches, colors=shades, linewidths=1.5))
    canvas.plain_log_y(ax)
    ax.set(xlim=(-1, k), ylim=(_BASE, top))
    middles = np.bincount(model.component_clusters_, places[:k]) / np.bincount(clusters[:k])
    names = [str(j) for j in range(model.n_clusters_)]
    ax.set_xticks(middles, names, fontsize="small" if len(names) <= _MANY_CLUSTERS else "xx-small")
    ax.tick_params(axis="x", length=0)
    _draw_cuts(ax, model, np.r_[top, joins[::-1], _BASE])
    return ax


def _draw_cuts(ax: Axes, model: GMMClusterer, bounds: FloatArray) -> None:
    """The cut into n clusters lies between `bounds[n - 1]` and `bounds[n]`."""
    strengths = dict(zip(model.cuts_["n_clusters"], model.cuts_["strength"], strict=True))
    others = [n for n in strengths if n != model.n_clusters_ and n < len(bounds)][:_OTHER_CUTS]
    entries: list[canvas.Entry] = []
    for n in sorted([model.n_clusters_, *others]):
        shade, style = canvas.INK, "-"
        if n in others:
            shade, style = canvas.NOISE_GREY, ("--", "-.", ":")[others.index(n)]
        line = ax.axhline(np.sqrt(bounds[n - 1] * bounds[n]), color=shade, ls=style, lw=1, zorder=1)
        name = "1 cluster" if n == 1 else f"{n} clusters"
        entries.append((line, f"{name} ({strengths[n]:.2f})" if n in strengths else name))
    canvas.legend(ax, entries, "cut (and its strength)", beside=True)
