"""Pictures of the splitter, the classifier and the detector."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from daskgmm._encoding.encoding import check_not_negative
from daskgmm._engine.errors import plain_errors
from daskgmm._estimators.classifier import GMMClassifier
from daskgmm._estimators.outliers import GMMOutlierDetector
from daskgmm._estimators.splitter import GMMFeatureSplitter
from daskgmm._summaries.sample import Sample
from daskgmm._types import Data, FloatArray, IntArray, Rows
from daskgmm.plot import _canvas as canvas
from daskgmm.plot import _data as data
from daskgmm.plot._views import View

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Contours need finite log-odds, so a class whose prior is 0 is drawn as this far behind.
_FAR_BEHIND = 1e12
_GRID = 200  # cells along each side of a boundary's picture


def split(
    splitter: GMMFeatureSplitter,
    X: Data,
    column: Hashable = None,
    *,
    bins: int | None = None,
    sample_weight: Data = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a column's histogram with its cuts, and below it the parts that they cut it into.

    Each part has its share of the rows, and the normal curve that standardises it. A log feature
    has a log axis. Its zeros belong to part 0, and a note counts them.

    Args:
        splitter: A fitted splitter.
        X: The rows, of any kind and size.
        column: Which of the splitter's columns. It may be None if there is only one.
        bins: The number of bins. None follows the data.
        sample_weight: How often each row counts: values, or the name of a column of X.
        ax: Where to draw. None makes a figure.

    Returns:
        The axes.
    """
    canvas.require("split", splitter, GMMFeatureSplitter)
    names = splitter._schema.labels()
    if column is None and len(names) > 1:
        raise ValueError(f"The splitter has several columns: pass one of {names[:20]}.")
    if bins is not None:
        data.check_count(bins, "bins")
    (position,) = [0] if column is None else data.find_features(splitter, column, (1,))
    if position not in splitter._splits():
        raise ValueError(
            f"Column {names[position]!r} is a flag, which the splitter leaves unsplit."
        )
    sample = data.read(splitter, X, data.HISTOGRAM_ROWS, sample_weight)[None]
    parts, name = splitter._splits()[position], names[position]
    raw, all_weights = data.present(sample, position, name)
    shares = np.bincount(np.searchsorted(parts.cuts, raw, "right"), all_weights, len(parts.means))
    zeros = (raw <= 0) & parts.logged
    if parts.logged:
        if not parts.takes_negatives:
            with plain_errors():
                check_not_negative(name, raw)
        if zeros.all():
            raise ValueError(f"Column {name!r} is 0 in each sampled row, so a log axis shows none.")
    values, weights = parts.scaled(raw[~zeros]), all_weights[~zeros]
    edges = data.bin_edges(values, *data.bulk(values, weights), bins, parts.logged)
    low, high = data.padded(edges[:, None])[0]
    x = data.ticks(low, high, parts.means, parts.sds, 41)
    own_x, own_edges = data.unlogged(x, parts.logged), data.unlogged(edges, parts.logged)

    ax = canvas.axes(ax, name, "")
    bars = data.heights(values, weights, edges)
    ax.stairs(1.5 * bars / bars.max(), own_edges, fill=True, color=canvas.GREY)
    titles, components = ["before"], np.searchsorted(parts.cuts, raw[~zeros], "right")
    for j, (mean, sd) in enumerate(zip(parts.means, parts.sds, strict=True)):
        own, floor, shade = components == j, -1.0 - j, canvas.colour(j)
        bars, curve = data.heights(values[own], weights[own], edges), data.normal(x, mean, sd)
        top = min(max(bars.max(), curve.max()), 2 * bars.max() or np.inf) or 1.0
        ax.stairs(
            floor + 0.85 * bars / top, own_edges, baseline=floor, fill=True, fc=shade, alpha=0.55
        )
        ax.plot(own_x, floor + 0.85 * np.minimum(curve / top, 1), color=shade)
        titles.append(f"part {j}\n{canvas.percent(shares[j] / shares.sum())}")
    cuts = [ax.axvline(cut, color=canvas.INK, linestyle="--", linewidth=1) for cut in parts.cuts]
    if len(titles) > 7:
        titles = [title.replace("\n", ", ") for title in titles]
    ax.set_yticks([0.75, *(-0.6 - np.arange(len(parts.means)))], titles)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    ax.set(xlim=(own_x[0], own_x[-1]), ylim=(-len(parts.means) - 0.08, 1.9))
    canvas.log_scales(ax, [parts.logged])
    canvas.count_zeros(ax, {name: zeros}, all_weights)
    if cuts:
        places = "; ".join(_short(cut, own_x[-1] - own_x[0]) for cut in parts.cuts)
        canvas.legend(ax, [(cuts[0], f"cut at {places}" if len(cuts) <= 4 else "cuts")])
    return ax


def boundary(
    model: GMMClassifier | GMMOutlierDetector,
    X: Data,
    y: Data = None,
    *,
    columns: Any = None,
    max_points: int = data.POINTS,
    ax: Axes | None = None,
) -> Axes:
    """Draw a classifier's or a detector's regions over two features, and the rows on them.

    With more features, the regions are the verdicts on rows of which only these two are known.
    Points are judged by all of theirs, so they may then lie in another verdict's region. Rows
    that lack one of the two are left out. A log feature has a log axis, and its zeros are counted.

    Args:
        model: A fitted classifier or detector, with at least two numeric features.
        X: The rows, of any kind and size.
        y: A classifier's true labels, to colour the rows by: values, or the name of a column of
            X. None colours them by prediction.
        columns: Two numeric features. None is the first two.
        max_points: The most rows to draw.
        ax: Where to draw. None makes a figure.

    Returns:
        The axes.
    """
    canvas.require("boundary", model, GMMClassifier, GMMOutlierDetector)
    data.check_count(max_points, "max_points")
    numeric = data.numeric_features(model, "boundary", 2)
    pair = numeric[:2] if columns is None else data.find_features(model, columns, (2,))
    names: list[Hashable]
    if isinstance(model, GMMClassifier):
        names = list(model.gmms_)
    elif y is None:
        names = ["normal", "outlier"]
    else:
        raise ValueError("A detector has no classes: leave out y, and pass `columns` by name.")
    samples = data.read(model, X, max_points, y=y)
    if y is None:
        values, kinds = samples[None].values, _judge(model, samples[None].rows)[0]
    else:
        names += [label for label in samples if label not in names]
        values, kinds = _pool(samples, names, max_points)
    view, encoding = View.of_features(model, pair), model._encoding
    labels, points = view.labels, values[:, [encoding.number_column[i] for i in pair]]
    whole = ~np.isnan(points).any(axis=1)
    if not whole.any():
        raise ValueError(f"No sampled row has both of {labels}: choose other `columns`.")
    low, high = data.padded(points[whole]).T
    across, up = data.unlogged(np.linspace(low, high, _GRID), view.logged).T
    points, kinds = data.unlogged(points[whole], view.logged), kinds[whole]
    regions, leads = _judge_plane(model, pair, across, up)

    ax, entries = canvas.axes(ax, *labels), []
    for j, name in enumerate(names):
        shade, shape, stress = canvas.colour(j), canvas.marker(j), {}
        if isinstance(model, GMMOutlierDetector) and j:
            shade, shape, stress = canvas.OUTLIER, "X", {"s": 36}
        if (regions == j).any():
            field = np.where(regions == j, leads, -leads)
            ax.contourf(across, up, field, [0, field.max() + 1], colors=[shade], alpha=0.13)
            if (regions != j).any():
                ax.contour(across, up, field, [0], colors=canvas.INK, linewidths=0.7)
        if (own := kinds == j).any():
            canvas.dots(
                ax, points[own], len(points), color=shade, marker=shape, alpha=0.8, **stress
            )
        entries.append((canvas.swatch(shade, shape), name))
    canvas.log_scales(ax, view.logged)
    canvas.count_zeros(ax, data.find_zeros(model, values, pair), np.ones(len(values)))
    canvas.legend(ax, entries, beside=True)
    return ax


def scores(
    detector: GMMOutlierDetector,
    X: Data,
    *,
    bins: int | None = None,
    sample_weight: Data = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the histogram of a detector's scores, with its threshold.

    The counts are on a log scale, where a few outliers still show. Scores that lie far beyond
    the rest are counted in the end bins. Log-odds, which span orders of magnitude, get an axis
    that is logarithmic away from 0. For large data, counts and shares are estimates.

    Args:
        detector: A fitted detector.
        X: The rows, of any kind and size.
        bins: About how many bins: one edge is always on the threshold. None follows the data.
        sample_weight: How often each row counts: values, or the name of a column of X.
        ax: Where to draw. None makes a figure.

    Returns:
        The axes.
    """
    canvas.require("scores", detector, GMMOutlierDetector)
    if bins is not None:
        data.check_count(bins, "bins")
    sample, cut = data.read(detector, X, data.HISTOGRAM_ROWS, sample_weight)[None], detector.offset_
    (values,), weights = detector._verdict().scores(sample.rows), sample.weights
    flagged, odds = values < cut, detector._rule.method == "component"
    if odds:
        edges = np.sinh(_edges_about(np.arcsinh(cut), np.arcsinh(values), weights, bins))
    else:
        edges = _edges_about(cut, values, weights, bins)

    meaning = "log-odds of being normal" if odds else "higher is more normal"
    ax = canvas.axes(ax, f"score ({meaning})", "rows")
    entries: list[canvas.Entry] = []
    if odds:
        canvas.signed_log_x(ax, edges[0], edges[-1])
    else:
        ax.locator_params(axis="x", nbins=6)
    for own, shade, name in (
        (~flagged, canvas.NORMAL, "normal"),
        (flagged, canvas.OUTLIER, "outlier"),
    ):
        counts = np.histogram(values[own].clip(edges[0], edges[-1]), edges, weights=weights[own])[0]
        share = canvas.percent(weights[own].sum() / weights.sum())
        bars = ax.stairs(counts, edges, fill=True, color=shade, alpha=0.8)
        entries.append((bars, f"{name} ({share})" if name == "outlier" else name))
    line = ax.axvline(cut, color=canvas.INK, linestyle="--", linewidth=1)
    entries.append((line, f"threshold ({cut + 0.0:.4g})"))  # adding turns -0 into 0
    canvas.plain_log_y(ax)
    ax.set_ylim(weights.min() / 2, None)
    canvas.legend(ax, entries)
    return ax


def _edges_about(
    cut: float, values: FloatArray, weights: FloatArray, bins: int | None
) -> FloatArray:
    """Equal bins on both sides of a cut."""
    low, high = data.bulk(values, weights)
    below, above = max(cut - low, 0), max(high - cut, 0)
    if above:  # the outliers get up to three quarters of the picture, however far they reach
        below = min(max(cut - values.min(), 0), 3 * above)
    width = (below + above or 1.0) / (bins or data.count_bins(len(values)))
    first, last = (max(np.ceil(reach / width), 1) for reach in (below, above))
    return cut + width * np.arange(-first, last + 1)


def _short(value: float, span: float) -> str:
    """With the digits that matter on an axis of this span."""
    return canvas.number(value, 3 + int(np.log10(max(abs(value) / span, 1))))


def _pool(
    samples: dict[Hashable, Sample], names: Sequence[Hashable], size: int
) -> tuple[FloatArray, IntArray]:
    """At most `size` rows of all classes, in their true proportions, and each row's class."""
    values = np.concatenate([sample.values for sample in samples.values()])
    weights = np.concatenate([sample.weights for sample in samples.values()])
    kinds = np.repeat(list(map(names.index, samples)), list(map(len, samples.values())))
    kept = np.argsort(np.random.default_rng(data.SEED).random(len(weights)) / weights)[:size]
    return values[kept], kinds[kept]


def _judge(model: GMMClassifier | GMMOutlierDetector, rows: Rows) -> tuple[IntArray, FloatArray]:
    """Each row's verdict, and its lead over the next best, which falls to 0 at a boundary."""
    if isinstance(model, GMMOutlierDetector):
        (margins,) = model._verdict().margins(rows)
        return (margins < 0).astype(np.int64), abs(margins)
    joint = model._rule().log_joint(rows)
    ranked = np.sort(np.maximum(joint, joint.max(axis=0) - _FAR_BEHIND), axis=0)
    return joint.argmax(axis=0), ranked[-1] - ranked[-2] if len(joint) > 1 else np.ones(len(rows))


def _judge_plane(
    model: GMMClassifier | GMMOutlierDetector, pair: list[int], x: FloatArray, y: FloatArray
) -> tuple[IntArray, FloatArray]:
    """`_judge` on a grid, in strips, so that many features or classes need little memory."""
    d, judged = len(model._schema.positions), []
    for strip in np.array_split(y, min(1 + (d + len(model.gmms_)) // 50, len(y))):
        values = np.full((len(strip) * len(x), d), np.nan)
        values[:, pair] = np.stack(np.meshgrid(x, strip), axis=-1).reshape(-1, 2)
        judged.append(_judge(model, model._encoding.encode(Rows(values, None, d > 2))))
    verdicts, leads = (
        np.concatenate(part).reshape(len(y), -1) for part in zip(*judged, strict=True)
    )
    return verdicts, leads
