"""Axes, colours and text. matplotlib is imported only when something is drawn."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from daskgmm._estimators.segmenting import SegmentingEstimator
from daskgmm._types import NOISE, BoolArray, FloatArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colour-blind-safe palette, without black, and without yellow, which white hides.
_SAFE = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
# Not everyone can tell these from the first six, so they come with other markers.
_FURTHER = "#332288", "#999933", "#882255", "#8C510A", "#AA44CC", "#005F5F", "#77CC44", "#EE3377"
PALETTE = _SAFE + _FURTHER
MARKERS = "os^DvP*"
INK = "#222222"
GREY = "#C8C8C8"
NORMAL = PALETTE[0]
OUTLIER = PALETTE[3]
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}
NOISE_GREY = "#8C8C8C"

_ENTRIES_INSIDE = 8  # A longer legend would hide the picture.
_LEGEND_ROWS = 20
_LEGEND_ENTRIES = 24
_FINE_DECADES = 2.7  # on a longer log axis, only powers of ten have room

Entry = tuple[Any, object]  # of a legend: an artist and its label


def require(function: str, model: Any, *kinds: type) -> None:
    """Refuse what cannot be drawn, before any scan or figure."""
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise ImportError(
            f"daskgmm.plot.{function} needs matplotlib: pip install matplotlib."
        ) from error
    if not isinstance(model, kinds):
        names, given = " or ".join(kind.__name__ for kind in kinds), type(model)
        cure = " Draw one group, with model_for(key)." if hasattr(model, "model_for") else ""
        raise TypeError(
            f"plot.{function} draws daskgmm's {names}, not {given.__module__}.{given.__name__}."
            + cure
        )
    check_is_fitted(model)


def axes(
    ax: Axes | None, xlabel: object, ylabel: object, *, inches: tuple[float, float] | None = None
) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=inches, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel(str(xlabel), **AS_TYPED)
    ax.set_ylabel(str(ylabel), **AS_TYPED)
    return ax


def colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def cluster_looks(model: SegmentingEstimator) -> list[int]:
    """Each cluster's place in the palette. Empty ones come last, so they use up no colours."""
    emptied = ~np.isin(np.arange(model._segments().k), model._occupied())
    return emptied.argsort(kind="stable").argsort().tolist()


def cluster_colours(model: SegmentingEstimator) -> dict[int, str]:
    return dict(enumerate(map(colour, cluster_looks(model)))) | {NOISE: NOISE_GREY}


def darker(shade: str) -> tuple[float, ...]:
    """For lines that must show on points of this colour."""
    from matplotlib.colors import to_rgb

    return tuple(0.62 * part for part in to_rgb(shade))


def marker(index: int) -> str:
    """Another shape for each six colours."""
    return MARKERS[index // len(_SAFE) % len(MARKERS)]


def dashes(index: int) -> str:
    """The same for lines."""
    return ("-", "-.", ":")[index // len(_SAFE) % 3]


def dots(ax: Axes, points: FloatArray, among: int, **style: Any) -> None:
    """Some of `among` points, which are smaller the more they are."""
    size = min(max(600 / among**0.55, 5), 28)
    style = {"s": size, "linewidths": 0, "zorder": 2, **style}
    ax.scatter(points[:, 0], points[:, 1], **style)


def swatch(shade: str, shape: str = "o", **style: Any) -> Any:
    """An opaque marker for a legend, whose points may be faint or tiny."""
    from matplotlib.lines import Line2D

    return Line2D([], [], color=shade, marker=shape, linestyle="", **style)


def stroke(style: Any) -> Any:
    """A line for a legend."""
    from matplotlib.lines import Line2D

    return Line2D([], [], color=INK, linestyle=style)


def shortened(entries: Sequence[Entry], reserved: int = 0) -> Sequence[Entry]:
    """As many as a legend has room for, besides `reserved` others."""
    if len(entries) + reserved <= _LEGEND_ENTRIES:
        return entries
    kept = _LEGEND_ENTRIES - reserved - 1
    return [*entries[:kept], (swatch("none"), f"and {len(entries) - kept} more")]


def legend(
    ax: Axes, entries: Sequence[Entry], title: str | None = None, beside: bool = False
) -> None:
    """It stands `beside` the axes if they are full of points, or if it is long."""
    entries = shortened(entries)
    beside = beside or len(entries) > _ENTRIES_INSIDE
    # The labels go in afterwards, since matplotlib drops those that start with an underscore.
    box = ax.legend(
        [artist for artist, _ in entries],
        ["label"] * len(entries),
        title=title,
        loc="upper left" if beside else "best",
        bbox_to_anchor=(1, 1) if beside else None,
        ncols=1 + (len(entries) > _LEGEND_ROWS),
        fontsize="small",
        title_fontsize="small",
        edgecolor="none",
    )
    for text, (_, label) in zip(box.get_texts(), entries, strict=True):
        text.set(text=str(label), **AS_TYPED)


def count_on_x(ax: Axes) -> None:
    from matplotlib.ticker import MaxNLocator

    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def plain_log_y(ax: Axes) -> None:
    """A log scale that reads 1, 10, 100."""
    from matplotlib.ticker import NullFormatter

    ax.set_yscale("log")
    ax.yaxis.set_major_formatter("{x:,.12g}")
    ax.yaxis.set_minor_formatter(NullFormatter())


def log_scales(ax: Axes, logged: Sequence[bool]) -> None:
    """For x, and then y, once all is drawn. They read 100, 200, 500, 1,000 if there is room."""
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

    for name, axis, is_logged in zip("xy", (ax.xaxis, ax.yaxis), logged, strict=False):
        if is_logged:
            ax.set(**{f"{name}scale": "log"})
            decades = np.ptp(np.log10(axis.get_view_interval()))
            steps = (1.0, 2.0, 5.0) if decades < _FINE_DECADES else (1.0,)
            axis.set_major_locator(LogLocator(subs=steps) if decades > 1 else MaxNLocator(5))
            axis.set_major_formatter("{x:,.8g}")
            axis.set_minor_formatter(NullFormatter())


def count_zeros(ax: Axes, zeros: Mapping[Hashable, BoolArray], weights: FloatArray) -> None:
    """Above the picture, the share of rows that a log scale has no place for in some column."""
    if names := [str(name) for name, own in zeros.items() if own.any()]:
        share = percent(np.average(np.any(list(zeros.values()), axis=0), weights=weights))
        subject = " or ".join(names) if len(names) <= 2 else "a log-scaled column"
        text = f"not drawn: {share} of rows, with {subject} ≤ 0"
        ax.set_title(text, loc="right", fontsize="small", **AS_TYPED)


def signed_log_x(ax: Axes, low: float, high: float) -> None:
    """An asinh scale, with a few powers of ten on each side of 0."""
    ax.set_xscale("asinh", subs=())
    step = 1 + int((math.asinh(high) - math.asinh(low)) / 20)
    powers = 10.0 ** np.arange(step, 300, step)
    ticks = [tick for tick in (*-powers[::-1], 0.0, *powers) if low <= tick <= high]
    ax.set_xticks(ticks, [f"{tick:g}".replace("-", "−") for tick in ticks])


def number(value: float, digits: int) -> str:
    """With so many significant digits, but a large one in full.

    Four digits get no comma, since they may be a year or a time of day.
    """
    comma = "," if abs(value) >= 9999.5 else ""
    form = ".0f" if 10 ** (digits - 1) <= abs(value) < 1e15 else f".{digits}g"
    return f"{value + 0.0:{comma}{form}}".replace("-", "−")


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else f"{100 * share:.2g}%"
