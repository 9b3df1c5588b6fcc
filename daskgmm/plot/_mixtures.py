"""Pictures of a mixture over its data."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from daskgmm._components.gaussian.covariance import FULL
from daskgmm._components.gaussian.parameters import GaussianParameters
from daskgmm._encoding.encoding import POSITIVE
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
from daskgmm._types import NOISE, BoolArray, Data, FloatArray, Rows
from daskgmm.plot import _canvas as canvas
from daskgmm.plot import _data as data
from daskgmm.plot._data import View

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MIXTURES = GaussianMixture, BayesianGaussianMixture, GaussianMixtureSearch

_ELLIPSES = (0.5, 0.95)  # the share of a component inside each
# The share of the mixture inside each contour, and its fill.
_CONTOURS = {0.99: "#E8F1F8", 0.9: "#C9E0F0", 0.75: "#A2CAE6", 0.5: "#74B0D9", 0.25: "#4595C9"}
_NOISE_LOOK = canvas.NOISE_GREY, "."
_LISTED = 10  # the most components that a legend names
_FEW_POSITIVE = 0.01  # a component with a smaller share above 0 has no shape on a log axis


def clusters(
    model: MixtureEstimator,
    X: Data,
    columns: Any = None,
    *,
    max_points: int = data.POINTS,
    ax: Axes | None = None,
) -> Axes:
    """Draw rows in their cluster's colour, faded by doubt, with each component's ellipses.

    The ellipses hold 50% and 95% of a component. A row that lacks a drawn value is hollow, and
    lies at its conditional mean. Components that a Bayesian fit has emptied are left out. Noise
    is grey. A log feature has a log axis, and a note counts its zeros.

    Args:
        model: A fitted mixture or search, with at least two numeric features.
        X: The rows, of any kind and size.
        columns: Two numeric features. None is the model's two or, if it has more, the first two
            principal components of the standardised features.
        max_points: The most rows to draw.
        ax: Where to draw. None makes a figure.

    Returns:
        The axes.
    """
    canvas.require("clusters", model, *MIXTURES)
    data.check_count(max_points, "max_points")
    chosen = _choose(model, "clusters", columns, (2,))
    sample = data.read(model, X, max_points)[None]
    seen = _Projection.of(model, sample, chosen)
    view, imputed = seen.view, seen.imputed
    points = data.unlogged(seen.points, view.logged)
    found = Member(model).density.evaluate(replace(seen.rows, weights=None), proba=True)
    labels, mixture, shown = found.labels, Member(model).mixture, Member(model).occupied
    surety = np.maximum(found.proba.max(axis=1), 0 if found.noise is None else found.noise)
    # A toss-up between two components is the faintest.
    alpha = 0.15 + 0.7 * np.clip(2 * surety - 1, 0, 1) ** 2

    from matplotlib.colors import to_rgba

    ax, looks = canvas.axes(ax, *view.labels), canvas.cluster_looks(model)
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
    means, covariances = (
        view.points(mixture.means),
        mixture.numeric.projected_covariances(view.basis),
    )
    for j in shown[_above_zero(model, chosen or ())[shown] >= _FEW_POSITIVE]:
        _draw_component(ax, j, canvas.colour(looks[j]), means[j], covariances[j], view.logged)
    canvas.log_scales(ax, view.logged)
    canvas.count_zeros(ax, data.find_zeros(model, sample.values, chosen or ()), sample.weights)

    entries: list[canvas.Entry] = [
        (canvas.swatch(canvas.colour(i), canvas.marker(i)), _title(mixture, j))
        for i, j in enumerate(shown)
    ]
    entries = entries if len(entries) <= _LISTED else []  # the numbers at the means say enough
    if mixture.background:
        entries.append((canvas.swatch(*_NOISE_LOOK), _noise_title(mixture)))
    if imputed.any():
        name = "lacks an amount" if chosen is None and model._encoding.amounts else "imputed"
        entries.append((canvas.swatch(canvas.INK, markerfacecolor="none"), name))
    if entries:
        canvas.legend(ax, entries, "cluster")
    return ax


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
    mixture inside them, noise aside. A histogram leaves out missing values, and its range far
    strays. A log feature has a log axis, on which the density is that of the rows above 0. A
    note counts the others.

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
    chosen = _choose(model, "density", columns, (1, 2))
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
    mixture = replace(mixture, sizes=mixture.sizes * _above_zero(model, chosen or ()))
    ax = _contours(mixture, _Projection.of(model, sample, chosen), ax)
    zeros = data.find_zeros(model, sample.values, chosen or model._encoding.numeric)
    canvas.count_zeros(ax, zeros, sample.weights)
    return ax


def _choose(
    model: MixtureEstimator, function: str, columns: Any, counts: tuple[int, ...]
) -> list[int] | None:
    """The features to draw, or None for principal components."""
    numeric = data.numeric_features(model, function, min(counts))
    if columns is not None:
        return data.find_features(model, columns, counts)
    return numeric if len(numeric) <= 2 else None


@dataclass(frozen=True)
class _Projection:
    """The rows that have a place in a view."""

    view: View
    rows: Rows
    points: FloatArray
    imputed: BoolArray  # which owe their place to imputation

    @classmethod
    def of(cls, model: MixtureEstimator, sample: Sample, chosen: list[int] | None) -> _Projection:
        """Among principal components, the logarithm of a 0 is imputed as a hole is."""
        encoding, kept = model._encoding, np.ones(len(sample), bool)
        for zeros in data.find_zeros(model, sample.values, chosen or ()).values():
            kept &= ~zeros
        if not kept.any():
            raise ValueError("Each sampled row has a 0 on a log axis: choose other `columns`.")
        rows = sample.rows[kept]
        values = Member(model).density.impute(rows)[:, : encoding.n_numeric]
        holes = np.isnan(rows.values[:, : encoding.n_numeric])
        if chosen is None:
            view = View.principal(values, rows.explicit_weights())
        else:
            view = View.of_features(model, chosen)
            holes = holes[:, [encoding.number_column[i] for i in chosen]]
        return cls(view, rows, view.points(values), holes.sum(axis=1) > 0)


def _above_zero(model: MixtureEstimator, features: Sequence[int]) -> FloatArray:
    """(k,): the share of each component in which no amount among these features is 0."""
    mixture, encoding = Member(model).mixture, model._encoding
    shares = np.ones(mixture.k)
    for i in set(features) & set(encoding.amounts):
        shares *= mixture.level_proba[:, encoding.slots(i).start + POSITIVE]
    return shares


def _title(mixture: Mixture, j: int) -> str:
    return f"{j} ({canvas.percent(mixture.shares[j])})"


def _noise_title(mixture: Mixture) -> str:
    return f"noise ({canvas.percent(mixture.parameters.noise)})"


def _root(covariance: FloatArray) -> FloatArray:
    """R with R Rᵀ = Σ, found on the correlations so that neither unit drowns the other."""
    sds = np.sqrt(np.diag(covariance))
    sds = np.where(sds > 0, sds, 1)
    variances, directions = np.linalg.eigh(covariance / np.outer(sds, sds))
    return sds[:, None] * directions * np.sqrt(np.maximum(variances, 1e-12))


def _draw_component(
    ax: Axes, j: int, shade: str, mean: FloatArray, covariance: FloatArray, logged: Sequence[bool]
) -> None:
    angles = np.linspace(0, math.tau, 121)
    unit = np.column_stack([np.cos(angles), np.sin(angles)]) @ _root(covariance).T
    for share, width in zip(_ELLIPSES, (1.3, 0.9), strict=True):
        ring = data.unlogged(mean + math.sqrt(-2 * math.log(1 - share)) * unit, logged)
        ax.plot(*ring.T, color=canvas.darker(shade), linewidth=width, zorder=3)
    badge = {"boxstyle": "circle,pad=0.2", "facecolor": "white", "edgecolor": shade}
    centred: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": "small", "zorder": 4}
    ax.annotate(str(j), tuple(data.unlogged(mean, logged)), color=canvas.INK, bbox=badge, **centred)


def _curves(
    model: MixtureEstimator, sample: Sample, feature: int, bins: int | None, ax: Axes | None
) -> Axes:
    name: Hashable = model._schema.labels()[feature]
    position, logged = model._encoding.number_column[feature], feature in model._encoding.amounts
    mixture, (values, weights) = Member(model).mixture, data.present(sample, position, name)
    edges = data.bin_edges(values, *data.bulk(values, weights), bins, logged)
    means, sds = mixture.means[:, position], np.sqrt(mixture.variances[:, position])
    low, high = data.padded(edges[:, None])[0]
    x = data.ticks(low, high, means, sds, 41)
    above = _above_zero(model, [feature])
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


def _contours(mixture: Mixture, projection: _Projection, ax: Axes | None) -> Axes:
    view, points = projection.view, projection.points
    roots = np.array(
        [_root(covariance) for covariance in mixture.numeric.projected_covariances(view.basis)]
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
    canvas.legend(ax, entries[::-1], "share inside")
    return ax
