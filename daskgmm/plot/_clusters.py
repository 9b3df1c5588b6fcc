"""The picture of rows in the colours of their clusters."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.spatial import KDTree

from daskgmm._estimators.clusterer import GMMClusterer
from daskgmm._estimators.segmenting import SegmentingEstimator
from daskgmm._summaries.sample import Sample
from daskgmm._types import NOISE, BoolArray, Data, FloatArray, IntArray
from daskgmm.plot import _canvas as canvas
from daskgmm.plot import _data as data
from daskgmm.plot import _views as views
from daskgmm.plot._mixtures import MIXTURES

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The share of a component inside each of its ellipses, and the width of that line.
_ELLIPSES = {0.5: 1.3, 0.95: 0.9}
# With more clusters than this, the outer ellipses would be a tangle, and are left out.
_FEW_CLUSTERS = 4
# A component with a smaller share of rows above 0 has no shape on a log axis.
_FEW_POSITIVE = 0.01
# The centres of two clusters' numbers are at least this many points apart.
_NUMBER_SPACING = 22
# A number that has to move is tried at this many places on a spiral.
_SPIRAL_PLACES = 2000
# A cluster of any shape has its number on the row that has this many neighbours closest.
_NEIGHBOURS = 20
_NOISE_LOOK = canvas.NOISE_GREY, "."


def clusters(
    model: SegmentingEstimator,
    X: Data,
    columns: Any = None,
    *,
    max_points: int = data.POINTS,
    sample_weight: Data = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw rows in their cluster's colour, and fainter the less sure their cluster is.

    The legend gives each cluster's share of all rows of X, as `profile` does. A mixture's
    components get an ellipse that holds 50% of each and, if there are at most four, one that holds
    95%. A row that lacks a drawn value is hollow, and lies where the model expects it. Noise is
    grey. A log-scaled column has a log axis, and a note counts its zeros.

    Args:
        model: A fitted mixture, search or clusterer, with at least two numeric features.
        X: The rows, of any kind and size.
        columns: Two numeric features. None takes the view that parts the clusters best: two
            features if they do nearly as well as any mix of features, and else two such mixes.
        max_points: The most rows to draw.
        sample_weight: How often each row counts: values, or the name of a column of X.
        ax: Where to draw. None makes a figure.

    Returns:
        The axes.
    """
    canvas.require("clusters", model, *MIXTURES, GMMClusterer)
    data.check_count(max_points, "max_points")
    given = views.chosen_features(model, "clusters", columns, (2,))
    sample, shares = data.read_with_sizes(model, X, max_points, sample_weight)
    chosen = given or _best_view(model, sample)
    features = chosen if isinstance(chosen, list) else []
    seen = views.Projection.of(model, sample, chosen)
    found = model._segments().evaluate(replace(seen.rows, weights=None))
    surety = np.maximum(found.proba.max(axis=1), 0 if found.noise is None else found.noise)

    ax, looks = canvas.axes(ax, *seen.view.labels), canvas.cluster_looks(model)
    _draw_rows(
        ax, data.unlogged(seen.points, seen.view.logged), found.labels, surety, seen.imputed, looks
    )
    if isinstance(model, GMMClusterer):
        places = _densest_places(seen.points, found.labels)
    else:
        places = _draw_ellipses(ax, model, seen.view, features)
    canvas.log_scales(ax, seen.view.logged)
    canvas.count_zeros(ax, data.find_zeros(model, sample.values, features), sample.weights)

    entries: list[canvas.Entry] = [
        (canvas.swatch(canvas.colour(i), canvas.marker(i)), f"{j} ({canvas.percent(shares[j])})")
        for i, j in enumerate(model._occupied())
    ]
    others: list[canvas.Entry] = []
    if found.noise is not None:
        others.append((canvas.swatch(*_NOISE_LOOK), f"noise ({canvas.percent(shares[NOISE])})"))
    if seen.imputed.any():
        name = "a 0 or missing value" if not features and model._encoding.log_scaled else "imputed"
        others.append((canvas.swatch(canvas.INK, markerfacecolor="none"), name))
    canvas.legend(ax, [*canvas.shortened(entries, len(others)), *others], "cluster", beside=True)
    _draw_numbers(ax, {j: data.unlogged(at, seen.view.logged) for j, at in places.items()}, looks)
    return ax


def _best_view(model: SegmentingEstimator, sample: Sample) -> list[int] | views.View | None:
    encoding, labels = model._encoding, model._segments().labels(sample.rows)
    values = model._density().impute(sample.rows)[:, : encoding.n_numeric]
    return views.parting_view(
        model, values, labels, ~np.isnan(sample.values[:, : encoding.n_numeric])
    )


def _draw_rows(
    ax: Axes,
    points: FloatArray,
    labels: IntArray,
    surety: FloatArray,
    imputed: BoolArray,
    looks: Sequence[int],
) -> None:
    from matplotlib.colors import to_rgba

    # A toss-up between two clusters is the faintest.
    alpha = 0.15 + 0.7 * np.clip(2 * surety - 1, 0, 1) ** 2
    for j in np.unique(labels):
        shade, shape = canvas.colour(looks[j]), canvas.marker(looks[j])
        if j == NOISE:
            shade, shape = _NOISE_LOOK
        if (own := (labels == j) & ~imputed).any():
            canvas.dots(ax, points[own], len(points), marker=shape, color=shade, alpha=alpha[own])
        if (own := (labels == j) & imputed).any():
            rims = [to_rgba(shade, each) for each in alpha[own]]
            hollow: dict[str, Any] = {"facecolors": "none", "edgecolors": rims, "linewidths": 0.7}
            canvas.dots(ax, points[own], len(points), marker=shape, **hollow)


def _draw_ellipses(
    ax: Axes, model: SegmentingEstimator, view: views.View, features: Sequence[int]
) -> dict[int, FloatArray]:
    """Returns the mean of each component that was drawn."""
    mixture, shown, looks = model._mixture(), model._occupied(), canvas.cluster_looks(model)
    shown = shown[views.share_above_zero(model, features)[shown] >= _FEW_POSITIVE]
    means, covariances = (
        view.points(mixture.means),
        mixture.numeric.projected_covariances(view.basis),
    )
    angles = np.linspace(0, math.tau, 121)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    for j in shown:
        for share, width in list(_ELLIPSES.items())[: 2 if len(shown) <= _FEW_CLUSTERS else 1]:
            ring = (
                means[j]
                + math.sqrt(-2 * math.log(1 - share)) * circle @ views.root(covariances[j]).T
            )
            shade = canvas.darker(canvas.colour(looks[j]))
            ax.plot(*data.unlogged(ring, view.logged).T, color=shade, linewidth=width, zorder=3)
    return {j: means[j] for j in shown}


def _densest_places(points: FloatArray, labels: IntArray) -> dict[int, FloatArray]:
    """A row of each cluster. The mean of a ring or a crescent would lie outside it."""
    places, scaled = {}, points / (points.std(axis=0) + np.finfo(float).tiny)
    for j in np.unique(labels[labels != NOISE]):
        own = scaled[labels == j]
        radii = KDTree(own).query(own, [min(_NEIGHBOURS, len(own))])[0]
        places[j] = points[labels == j][radii.argmin()]
    return places


def _draw_numbers(ax: Axes, places: Mapping[int, FloatArray], looks: Sequence[int]) -> None:
    """Each at its place or, if it would hide another there, at the end of a line from it."""
    figure: Any = ax.figure
    figure.canvas.figure.draw_without_rendering()  # This settles the layout.
    turns = np.arange(_SPIRAL_PLACES)
    # Successive places are the golden angle apart, so they cover the plane evenly.
    spiral = _NUMBER_SPACING / 3 * np.sqrt(turns) * np.exp(1j * math.pi * (3 - 5**0.5) * turns)
    taken = np.empty(0, complex)
    for j, place in places.items():
        tried = complex(*ax.transData.transform(place)) * 72 / figure.dpi + spiral
        best = (abs(tried[:, None] - taken) >= _NUMBER_SPACING).all(axis=1).argmax()
        taken, shade = np.append(taken, tried[best]), canvas.colour(looks[j])
        line = {"arrowstyle": "-", "color": canvas.INK, "linewidth": 0.7, "shrinkB": 0}
        ax.annotate(
            str(j),
            tuple(place),
            (spiral[best].real, spiral[best].imag),
            textcoords="offset points",
            arrowprops=line if best else None,
            bbox={"boxstyle": "circle,pad=0.2", "facecolor": "white", "edgecolor": shade},
            color=canvas.INK,
            ha="center",
            va="center",
            fontsize="small",
            zorder=4,
        )
