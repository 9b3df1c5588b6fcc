"""Pictures that are read as text: what sets clusters apart, and why a row is odd."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from daskgmm._estimators.clusterer import GMMClusterer
from daskgmm._estimators.mixture_base import MixtureEstimator
from daskgmm._estimators.outliers import GMMOutlierDetector
from daskgmm._estimators.segmenting import SegmentingEstimator
from daskgmm._types import NOISE, Data
from daskgmm.plot import _canvas as canvas
from daskgmm.plot import _data as data
from daskgmm.plot._mixtures import MIXTURES

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_CLUSTERS = 12  # more would make a picture too tall for a page
_FAINT = 0.05  # a column that stands out less says nothing of a cluster
_THREE_SD = 4.5  # the surprise of a value three standard deviations from the expected one
_NOTABLY_MISSING = 0.2  # of a cluster's rows
_LONGEST_TEXT = 28  # characters of a name or a level
# The figure's dimensions, in inches.
_WIDTH = 8.0
_LINE_HEIGHT = 0.24
_MARGIN = 1.0


def profile(
    model: SegmentingEstimator,
    X: Data,
    columns: Any = None,
    *,
    top: int = 4,
    sample_weight: Data = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw what sets each cluster apart: a bar for each of the columns that stand out most.

    Beside it are the cluster's median, or a level's share, and that of all rows. Where the medians
    read the same, as for a flag, the means are given. The 12 largest clusters are drawn, largest
    first.

    Args:
        model: A fitted mixture, search or clusterer.
        X: The rows, of any kind and size. All of them count.
        columns: Any columns of X, fitted or not. None is all.
        top: The most columns to show for a cluster.
        sample_weight: How often each row counts: values, or the name of a column of X.
        ax: Where to draw. None makes a figure.

    Returns:
        The axes.
    """
    canvas.require("profile", model, *MIXTURES, GMMClusterer)
    data.check_count(top, "top")
    table = model.profile(X, columns, sample_weight)
    sizes = table.groupby("cluster")["weight"].first().sort_values(ascending=False, kind="stable")
    colours = canvas.cluster_colours(model)
    lines: list[tuple[float, str, float, str]] = []  # each one's place, text, bar and colour
    headings, place = [], 0.0
    for j, weight in sizes.head(_MOST_CLUSTERS).items():
        name = "Noise" if j == NOISE else f"Cluster {j}"
        headings.append(len(lines))
        lines.append((place, f"{name}: {canvas.percent(weight)} of rows", math.nan, colours[j]))
        for text, standout in _traits(table[table["cluster"] == j], top):
            lines.append((place := place + 1, text, standout, colours[j]))
        place += 1.5
    if len(rest := sizes.iloc[_MOST_CLUSTERS:]):
        text = f"and {len(rest)} more, with {canvas.percent(rest.sum())} of rows"
        lines.append((place, text, math.nan, canvas.INK))

    ax = _bars(ax, "how far it stands out from all rows", *zip(*lines, strict=True))
    for index in headings:
        ax.get_yticklabels()[index].set(fontweight="bold", color=canvas.darker(lines[index][3]))
    ax.axvline(0, color=canvas.INK, linewidth=0.8)
    ax.set_xticks([-1, -0.5, 0, 0.5, 1], ["", "lower,\nrarer", "the same", "higher,\ncommoner", ""])
    ax.tick_params(axis="x", labelsize="small")
    return ax


def explanation(
    model: MixtureEstimator | GMMOutlierDetector,
    row: Data,
    *,
    top: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Draw one row's `explain`: each feature's surprise, beside its value and the expected one.

    Args:
        model: A fitted mixture, search or detector.
        row: A table with one row, a pandas Series such as `X.loc[label]`, or a 1-D array.
        top: The most features to show, most surprising first.
        ax: Where to draw. None makes a figure.

    Returns:
        The axes.
    """
    canvas.require("explanation", model, *MIXTURES, GMMOutlierDetector)
    data.check_count(top, "top")
    found, encoding = data.read_row(model, row), model._encoding
    expected, surprises = model._explainer().table(found)[:, :, 0].T
    order, texts = np.argsort(-surprises, kind="stable")[:top], []
    for i in order:
        pair = [found.columns[i].iloc[0], expected[i]]
        if i in encoding.categories:
            value, usual = map(_text, (pair[0], encoding.categories[i].labels[int(pair[1])]))
        else:
            value, usual = _told_apart(*pair)
        texts.append(f"{_text(model._schema.labels()[i])}: {value} (expected {usual})")

    lengths = surprises[order]
    shades = [canvas.OUTLIER if each > _THREE_SD else canvas.NORMAL for each in lengths]
    ax = _bars(ax, "surprise, given the other features", range(len(order)), texts, lengths, shades)
    line = ax.axvline(_THREE_SD, color=canvas.INK, linestyle="--", linewidth=1)
    ax.set_xlim(0, 1.1 * np.fmax.reduce(lengths, initial=_THREE_SD))
    canvas.legend(ax, [(line, "as rare as 3 standard deviations")])
    return ax


def _bars(
    ax: Axes | None,
    xlabel: str,
    places: Sequence[float],
    texts: Sequence[str],
    lengths: Any,
    shades: Sequence[str],
) -> Axes:
    """Lines of text from the top down. A length of NaN is a line without a bar."""
    ax = canvas.axes(ax, xlabel, "", inches=(_WIDTH, _MARGIN + _LINE_HEIGHT * (places[-1] + 1)))
    drawn = ~np.isnan(lengths)
    at, widths, colours = (np.array(each)[drawn] for each in (places, lengths, shades))
    ax.barh(at, widths, 0.7, color=colours.tolist())
    ax.set_yticks(places, texts, **canvas.AS_TYPED)
    ax.set_ylim(places[-1] + 0.7, -0.7)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    return ax


def _traits(lines: pd.DataFrame, top: int) -> list[tuple[str, float]]:
    """The texts and standouts of one cluster's most telling lines, one for each column."""
    lines = lines[lines["standout"].abs() >= _FAINT]
    # A level that a cluster has is easier to picture than one that it lacks.
    telling = lines["standout"].abs() / np.where(lines["share"] < lines["overall_share"], 2, 1)
    lines = lines.loc[telling.sort_values(ascending=False, kind="stable").index]
    chosen = lines.drop_duplicates("column").head(top)
    chosen = chosen.sort_values("standout", key=abs, ascending=False, kind="stable")
    traits = [(_comparison(line) + _caveat(line), line.standout) for line in chosen.itertuples()]
    return traits or [("much like all rows", math.nan)]


def _comparison(line: Any) -> str:
    name = _text(line.column)
    if line.level is not None:
        own, overall = canvas.percent(line.share), canvas.percent(line.overall_share)
        return f"{name} is {_text(line.level)}: {own} (all: {overall})"
    own, overall = _told_apart(line.median, line.overall_median)
    if own != overall:
        return f"median {name}: {own} (all: {overall})"
    own, overall = _told_apart(line.mean, line.overall_mean)
    return f"mean {name}: {own} (all: {overall})"


def _caveat(line: Any) -> str:
    """A median or a share describes only the rows that have a value."""
    is_partial = _NOTABLY_MISSING <= line.missing < 1
    return f", {canvas.percent(line.missing)} missing" if is_partial else ""


def _told_apart(one: Any, other: Any) -> tuple[str, str]:
    """Two numbers or times, with no more detail than shows their difference."""
    if pd.isna(one):
        return "missing", canvas.number(other, 3)
    if isinstance(one, pd.Timestamp):
        form = "%Y-%m-%d" if abs(one - other) > pd.Timedelta(days=2) else "%Y-%m-%d %H:%M:%S"
        return one.strftime(form), other.strftime(form)
    if isinstance(one, pd.Timedelta):
        unit = "s" if abs(one - other) > pd.Timedelta(seconds=2) else "us"
        return str(one.round(unit)).removeprefix("0 days "), str(other.round(unit)).removeprefix(
            "0 days "
        )
    one, other = float(one), float(other)
    ratio = abs(one / (one - other)) if one != other else 1.0
    digits = 2 + int(math.log10(ratio)) if 100 < ratio < math.inf else 3
    return canvas.number(one, digits), canvas.number(other, digits)


def _text(value: object) -> str:
    text = "missing" if pd.isna(value) is True else " ".join(str(value).split()) or '""'
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"
