"""Pictures of how a fit went. They read no data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from daskgmm._em.selection import CRITERIA
from daskgmm._estimators.base import Estimator
from daskgmm._estimators.bayesian import BayesianGaussianMixture
from daskgmm._estimators.classifier import GMMClassifier
from daskgmm._estimators.members import Member
from daskgmm._estimators.outliers import GMMOutlierDetector
from daskgmm._estimators.search import GaussianMixtureSearch
from daskgmm._estimators.splitter import GMMFeatureSplitter
from daskgmm._families.covariance import COVARIANCE_MODELS
from daskgmm.plot import _canvas as canvas
from daskgmm.plot._mixtures import MIXTURES

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def selection(
    search: GaussianMixtureSearch, criterion: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw a criterion against the number of components, with a line for each covariance type.

    The search's choice is ringed. A candidate that collapsed or stopped early is hollow, and one
    that failed leaves a gap.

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
    results = search.results_.sort_values("n_components")
    doubtful = (results["note"] != "") & results[criterion].notna()

    ax = canvas.axes(ax, "number of components", f"{criterion.upper()} (lower is better)")
    entries: list[canvas.Entry] = []
    for i, name in enumerate(COVARIANCE_MODELS):
        if (own := results["covariance_type"] == name).any():
            style: dict[str, Any] = {"color": canvas.colour(i), "marker": canvas.MARKERS[i]}
            k, value = results["n_components"], results[criterion]
            entries.append((ax.plot(k[own], value[own], markersize=5, **style)[0], name))
            hollow = own & doubtful
            ax.scatter(k[hollow], value[hollow], 25, facecolors="white", zorder=3, **style)
    if doubtful.any():
        entries.append((canvas.swatch(canvas.INK, mfc="white"), "collapsed or stopped early"))
    k, name = search.best_params_["n_components"], search.best_params_["covariance_type"]
    best = results[(results["n_components"] == k) & (results["covariance_type"] == name)]
    (ring,) = ax.plot(k, best[criterion].item(), "o", color=canvas.INK, ms=13, mfc="none")
    canvas.count_on_x(ax)
    ax.ticklabel_format(axis="y", useOffset=False)
    canvas.legend(ax, [*entries, (ring, f"chosen: {k}, {name}")])
    return ax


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
    canvas.require("convergence", model, *MIXTURES, *composites)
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
