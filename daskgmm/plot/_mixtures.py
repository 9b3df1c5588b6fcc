"""The picture of a mixture's density over its data."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from daskgmm._components.gaussian.covariance import FULL
from daskgmm._components.gaussian.parameters import GaussianParameters
from daskgmm._estimators.bayesian import BayesianGaussianMixture
from daskgmm._estimators.members import Member
from daskgmm._estimators.mixture import GaussianMixture
from daskgmm._estimators.mixture_base import MixtureEstimator
from daskgmm._estimators.search import GaussianMixtureSearch
from daskgmm._model.codec import with_numeric
from daskgmm._model.mixture import Mixture
from daskgmm._model.model import Model
from daskgmm._model.registry import ModelType
from daskgmm._summaries.sample import Sample
from daskgmm._types import Data, Rows
from daskgmm.plot import _canvas as canvas
from daskgmm.plot import _data as data
from daskgmm.plot import _views as views

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MIXTURES = GaussianMixture, BayesianGaussianMixture, GaussianMixtureSearch

# The share of the mixture inside each contour, and its fill.
_CONTOURS = {0.99: "#E8F1F8", 0.9: "#C9E0F0", 0.75: "#A2CAE6", 0.5: "#74B0D9", 0.25: "#4595C9"}
_LISTED = 10  # the most components that a legend names


def density(
    model: MixtureEstimator,
    X: Data,
    columns: Any = None,
    *,
    bins: int | None = None,
    sample_weight: Data = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the fitted density: curves over a histogram for one feature, contours for two.

    Features that are not drawn are integrated out. Contours are named by the share of the
    mixture inside them, noise aside. A histogram leaves out missing values and extreme outliers.
    A log-scaled column has a log axis, on which the density is that of the rows above 0. A note
    counts the others.

    Args:
        model: A fitted mixture or search.
        X: The rows, of any kind and size.
        columns: One numeric feature or two. None is the model's own or, if it has more than two,
            the first two principal components of the standardised features.
        bins: The number of the histogram's bins, for one feature. None follows the data.
        sample_weight: How often each row counts: values, or the name of a column of X.
        ax: Where to draw. None makes a figure.

    Returns:
        The axes.
    """
    canvas.require("density", model, *MIXTURES)
    chosen = views.chosen_features(model, "density", columns, (1, 2))
    single = chosen is not None and len(chosen) == 1
    if bins is not None:
        data.check_count(bins, "bins")
        if not single:
            raise ValueError("Only one feature gets a histogram: choose it, or leave out `bins`.")
    rows = data.HISTOGRAM_ROWS if single else data.POINTS
    sample = data.read(model, X, rows, sample_weight)[None]
    if chosen and single:
        return _curves(model, sample, chosen[0], bins, ax)
    mixture = Member(model).mixture.numeric_part
    mixture = replace(mixture, sizes=mixture.sizes * views.share_above_zero(model, chosen or ()))
    ax = _contours(mixture, views.Projection.of(model, sample, chosen), ax)
    zeros = data.find_zeros(model, sample.values, chosen or model._encoding.numeric)
    canvas.count_zeros(ax, zeros, sample.weights)
    return ax


def _title(mixture: Mixture, j: int) -> str:
    return f"{j} ({canvas.percent(mixture.shares[j])})"


def _noise_title(mixture: Mixture) -> str:
    return f"noise ({canvas.percent(mixture.parameters.noise)})"


def _curves(
    model: MixtureEstimator, sample: Sample, feature: int, bins: int | None, ax: Axes | None
) -> Axes:
    name: Hashable = model._schema.labels()[feature]
    position, logged = model._encoding.number_column[feature], feature in model._encoding.log_scaled
    mixture, (values, weights) = Member(model).mixture, data.present(sample, position, name)
    edges = data.bin_edges(values, *data.bulk(values, weights), bins, logged)
    means, sds = mixture.means[:, position], np.sqrt(mixture.variances[:, position])
    low, high = data.padded(edges[:, None])[0]
    x = data.ticks(low, high, means, sds, 41)
    above = views.share_above_zero(model, [feature])
    shares = mixture.shares * above / (mixture.weights @ above)
    curves = [w * data.normal(x, m, s) for w, m, s in zip(shares, means, sds, strict=True)]
    if noise := mixture.background:
        left, right = noise.numeric[:, position]
        curves.append(np.where((left <= x) & (x <= right), noise.sizes[0] / (right - left), 0.0))
    bars = data.heights(values, weights, edges)
    x, edges = data.unlogged(x, logged), data.unlogged(edges, logged)

    ax = canvas.axes(ax, name, "density of the logarithm" if logged else "density")
    entries: list[canvas.Entry] = [(ax.stairs(bars, edges, fill=True, color=canvas.GREY), "data")]
    (total,) = ax.plot(x, np.sum(curves, axis=0), color=canvas.INK, linestyle="--", zorder=3)
    entries.append((total, "mixture"))
    if noise:
        entries.append((ax.plot(x, curves[-1], color=canvas.NOISE_GREY)[0], _noise_title(mixture)))
    for i, j in enumerate(Member(model).occupied):
        (line,) = ax.plot(x, curves[j], color=canvas.colour(i), lw=2, ls=canvas.dashes(i))
        entries.append((line, f"component {_title(mixture, j)}"))
    # A spike on one repeated value must not flatten everything else.
    ax.set_ylim(0, min(ax.get_ylim()[1], 2 * bars.max()))
    ax.set_xlim(x[0], x[-1])
    canvas.log_scales(ax, [logged])
    canvas.count_zeros(ax, data.find_zeros(model, sample.values, [feature]), sample.weights)
    canvas.legend(ax, entries if len(entries) <= 2 + _LISTED else entries[:2])
    return ax


def _contours(mixture: Mixture, projection: views.Projection, ax: Axes | None) -> Axes:
    view, points = projection.view, projection.points
    roots = np.array(
        [views.root(covariance) for covariance in mixture.numeric.projected_covariances(view.basis)]
    )
    seen = GaussianParameters.of(FULL, view.points(mixture.means), roots @ roots.mT)
    flat = with_numeric(Model((ModelType("full").component(2),)), mixture.weights, seen)
    # The contour that holds a share of the mixture is a quantile of its own draws' densities.
    rng = np.random.default_rng(data.SEED)
    draws = flat.draw(20_000, rng)[0]
    log_densities = flat.density.log_density(Rows(draws))
    levels = np.quantile(log_densities, 1 - np.array(list(_CONTOURS)))
    limits = data.padded(np.vstack([points, draws[log_densities > levels[0]]]))
    sds, each = np.sqrt(flat.variances), max(500 // len(roots), 3) | 1
    x, y = (
        data.ticks(low, high, flat.means[:, i], sds[:, i], min(each, 41))
        for i, (low, high) in enumerate(limits)
    )
    grid = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
    field = flat.density.log_density(Rows(grid)).reshape(len(y), len(x))
    x, y = data.unlogged(x, view.logged[0]), data.unlogged(y, view.logged[1])

    ax = canvas.axes(ax, *view.labels)
    fills = list(_CONTOURS.values())
    ax.contourf(x, y, field, [*levels, max(field.max(), levels[-1]) + 1], colors=fills)
    ax.contour(x, y, field, levels, colors=canvas.NORMAL, linestyles="-", linewidths=0.6, zorder=3)
    opacity = min(0.6, 12 / len(points) ** 0.5)
    known = data.unlogged(points[~projection.imputed], view.logged)
    canvas.dots(ax, known, 4 * len(points), color=canvas.INK, alpha=opacity)
    canvas.log_scales(ax, view.logged)
    entries = [
        (canvas.swatch(fill, "s", markersize=9), f"{share:.0%}")
        for share, fill in _CONTOURS.items()
    ]
    canvas.legend(ax, entries[::-1], "share inside", beside=True)
    return ax
