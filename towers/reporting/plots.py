"""Curves and histograms as SVG whose labels stay text."""

from __future__ import annotations

import io
import re
import warnings

import matplotlib as mpl
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from towers.tasks.review import Curves, Histogram

_INK, _GREY = "#1c2430", "#5b6675"
_BINS = 25
_LOG_BEYOND = 30  # A ratio of highest to lowest at which the lowest would vanish on a plain axis.
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A $ in a name is just that.
    "font.size": 9,
    "text.color": _INK,
    "axes.labelcolor": _GREY,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "axes.edgecolor": "#c5ccd6",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#edf0f4",
    "legend.frameon": False,
    # Told apart with any kind of colour blindness.
    "axes.prop_cycle": "cycler(color=['#2a6fb0', '#d9622b', '#2a9d8f', '#8a5fb0', '#5b6675'])",
}


def svg(chart: Curves | Histogram) -> str:
    text = io.StringIO()
    # The salt makes ids repeatable, and different from those of the page's other charts.
    style = {**_STYLE, "svg.hashsalt": chart.title}
    with mpl.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
        figure = Figure(figsize=(3.9, 3.0))
        axes = figure.add_axes((0.16, 0.15, 0.81, 0.72))
        if isinstance(chart, Curves):
            _curves(axes, chart)
        else:
            _histogram(axes, chart)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="upper center", ncols=3, handletextpad=0.4, columnspacing=1)
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=blank)
    element = text.getvalue()[text.getvalue().index("<svg") :]
    return re.sub(r'<g id="[^"]*"', "<g", element)


def _curves(axes: Axes, chart: Curves) -> None:
    for name, (x, y) in chart.lines.items():
        style = "steps-pre" if chart.shares else "default"
        dots = "o" if len(x) <= 20 and not chart.shares else ""
        axes.plot(x, y, label=name, drawstyle=style, marker=dots, markersize=3.5, linewidth=1.6)
    for number, (name, point) in enumerate(chart.points.items()):
        # The first is a dot and the others are rings, so that they show where they coincide.
        fill, size = ("none", 8 + 4 * number) if number else ("full", 6)
        axes.plot(*point, marker="o", linestyle="", label=name, fillstyle=fill, markersize=size)
    axes.set(xlabel=chart.axes[0], ylabel=chart.axes[1])
    heights = np.concatenate([y for _, y in chart.lines.values()])
    if chart.shares:
        axes.set(xlim=(0, 1.04), ylim=(0, 1.05))
    elif 0 < heights.min() * _LOG_BEYOND < heights.max():
        _logarithmic(axes)


def _histogram(axes: Axes, chart: Histogram) -> None:
    groups = [values[np.isfinite(values)] for values in chart.groups.values()]
    joined = np.concatenate(groups).astype(np.float64)
    are_shares = np.all((joined >= 0) & (joined <= 1))
    edges = np.histogram_bin_edges(joined, _BINS, (0, 1) if are_shares else None)
    if chart.marks:  # An edge on the first mark, so that no bar is drawn on its wrong side.
        width = edges[1] - edges[0]
        shift = (next(iter(chart.marks.values())) - edges[0]) % width
        edges = np.append(edges[0] - width, edges) + shift
    counts, _, _ = axes.hist(groups, edges.tolist(), label=list(chart.groups), rwidth=0.9)
    for name, value in chart.marks.items():
        axes.axvline(value, color=_INK, linestyle="--", linewidth=1, label=name)
    axes.set(xlabel=chart.axis, ylabel="samples")
    axes.yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    if np.max(counts) > _LOG_BEYOND:
        _logarithmic(axes)
        axes.set_ylim(bottom=0.6)


def _logarithmic(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.set_ylabel(f"{axes.get_ylabel()} (log scale)")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(ticker.NullFormatter())
