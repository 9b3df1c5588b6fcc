"""Pictures of how a fit went. They read no data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from daskgmm._em.selection import CRITERIA
from daskgmm._estimators.base import Estimator
from daskgmm._estimators.bayesian import BayesianGaussianMixture
from daskgmm._estimators.classifier import GMMClassifier
from daskgmm._estimators.clusterer import GMMClusterer
from daskgmm._estimators.members import Member
from daskgmm._estimators.outliers import GMMOutlierDetector
from daskgmm._estimators.search import GaussianMixtureSearch
from daskgmm._estimators.splitter import GMMFeatureSplitter
from daskgmm.plot import _canvas as canvas
from daskgmm.plot._mixtures import MIXTURES

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DASHES = "-", "--", ":", "-."  # for each setting of `noise`
_HEADROOM = 1.5  # times the range of the winner's curve; more shows poor models, and flattens it


def selection(
    search: GaussianMixtureSearch, criterion: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw a criterion against the number of components, with a line for each covariance type.

    The search's choice is ringed. A candidate that collapsed or stopped early is hollow, and one
    that failed leaves a gap. Values far above the winner's whole curve are cut off.

    Args:
        search: A fitted search.
        criterion: "bic", "aic" or "icl". None is the search's own.
        ax: Where to draw. None makes a figure.

    Returns:
        The axes.
    """
    canvas.require("selection", search, GaussianMixtureSearch)
    criterion = search.criterion if criterion is None else criterion
    if criterion not in CRITERIA:
        raise ValueError(f"criterion must be one of {list(CRITERIA)}, not {criterion!r}.")
    results, best = search.results_, search.best_params_
    k, values, models = results["n_components"], results[criterion], results.apply(_model, axis=1)
    noises = results.apply(_noise, axis=1)
    doubtful = (results["note"] != "") & values.notna()
    winners = (models == _model(best)) & (noises == _noise(best))

    ax = canvas.axes(ax, "number of components", f"{criterion.upper()} (lower is better)")
    top = _top(values, values[winners])
    entries: list[canvas.Entry] = []
    for i, model in enumerate(models.unique()):
        shape = canvas.MARKERS[i % len(canvas.MARKERS)]
        style: dict[str, Any] = {"color": canvas.colour(i), "marker": shape}
        lines = []
        for noise, dashes in zip(noises.unique(), cycle(_DASHES)):
            own = k[(models == model) & (noises == noise)].sort_values().index
            lines += ax.plot(k[own], values[own], markersize=5, lw=1.2, ls=dashes, **style)
        hollow = (models == model) & doubtful
        ax.scatter(k[hollow], values[hollow], 25, facecolors="white", zorder=3, **style)
        entries.append((lines[0], _label(model, values[models == model], top)))
    if noises.nunique() > 1:
        for noise, dashes in zip(noises.unique(), cycle(_DASHES)):
            label = _label(noise or "no noise", values[noises == noise], top)
            entries.append((canvas.stroke(dashes), label))
    if doubtful.any():
        entries.append((canvas.swatch(canvas.INK, mfc="white"), "collapsed or stopped early"))
    chosen = best["n_components"], values[winners & (k == best["n_components"])].iloc[0]
    (ring,) = ax.plot(*chosen, "o", color=canvas.INK, ms=13, mfc="none", zorder=4)
    if top < values.max():
        ax.set_ylim(values.min() - 0.05 * (top - values.min()), top)
    canvas.count_on_x(ax)
    ax.ticklabel_format(axis="y", useOffset=False)
    title = ", ".join(filter(None, [str(best["n_components"]), _model(best), _noise(best)]))
    canvas.legend(ax, [*entries, (ring, f"chosen: {title}")])
    return ax


def _model(settings: Mapping[str, Any]) -> str:
    name, n_factors = settings["covariance_type"], settings.get("n_factors", math.nan)
    return name if math.isnan(n_factors) else f"{name}, q = {n_factors:.0f}"


def _noise(settings: Mapping[str, Any]) -> str:
    noise = settings.get("noise", False)
    if isinstance(noise, bool | np.bool_):
        return "noise" if noise else ""
    return f"noise over {noise:g}"


def _label(name: str, values: pd.Series, top: float) -> str:
    return f"{name} (off the top)" if values.min() > top else name


def _top(values: pd.Series, winners: pd.Series) -> float:
    """Where to cut the picture off, so that hopeless models do not flatten the winner's curve."""
    if winners.count() < 2:
        return math.inf
    return values.min() + _HEADROOM * (winners.max() - values.min())


def convergence(model: Estimator, *, ax: Axes | None = None) -> Axes:
    """Draw the log-likelihood after each EM pass over all rows, or a Bayesian fit's lower bound.

    A default fit does most of its steps on a sample, so its line is short.

    Args:
        model: Any fitted estimator. A search shows its best model, and a classifier, detector or
            splitter has a line for each of its mixtures.
        ax: Where to draw. None makes a figure.

    Returns:
        The axes.
    """
    composites = GMMClassifier, GMMOutlierDetector, GMMFeatureSplitter
    canvas.require("convergence", model, *MIXTURES, GMMClusterer, *composites)
    model = model.gmm_ if isinstance(model, GMMClusterer) else model
    members = model.gmms_ if isinstance(model, composites) else {None: model}
    if not isinstance(members, Mapping):
        members = {f"k = {len(Member(member).mixture.means)}": member for member in members}
    fits: dict[Any, Any] = {
        name: getattr(member, "best_estimator_", member) for name, member in members.items()
    }
    if not all(len(getattr(fit, "lower_bounds_", ())) for fit in fits.values()):
        raise ValueError("The model has no passes to draw: fit it with max_iter of at least 1.")
    bayesian = any(isinstance(fit, BayesianGaussianMixture) for fit in fits.values())

    height = "lower bound" if bayesian else "log-likelihood per row"
    ax, entries = canvas.axes(ax, "EM pass over all rows", height), []
    for i, (name, fit) in enumerate(fits.items()):
        passes = np.arange(len(fit.lower_bounds_)) + 1
        style: dict[str, Any] = {"color": canvas.colour(i), "marker": canvas.marker(i), "ms": 4}
        entries.append((ax.plot(passes, fit.lower_bounds_, **style)[0], name))
    canvas.count_on_x(ax)
    ax.ticklabel_format(axis="y", useOffset=False)
    if isinstance(model, composites):
        canvas.legend(ax, entries)
    return ax
