"""Plots as SVG text."""

import io
import math
from collections.abc import Collection, Mapping, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# The Okabe-Ito palette, which is safe for colour blindness.
_COLORS = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9"]
_GRAY = "#9aa3ab"


def plot_lines(
    title: str,
    x_label: str,
    x: Sequence[float],
    series: Mapping[str, Sequence[float | None]],
    slo: float | None = None,
) -> str:
    figure = Figure(figsize=(5.4, 2.9), layout="constrained")
    axes = figure.subplots()
    axes.set_prop_cycle(color=_COLORS)
    for index, (name, values) in enumerate(series.items()):
        y = [math.nan if value is None else value for value in values]
        # Earlier lines are wider, so that overlapping lines stay visible.
        width = 1.2 + 0.9 * min(2, len(series) - 1 - index)
        axes.plot(x, y, label=name, linewidth=width, marker="." if len(x) <= 40 else "")
    # An SLO far above the data would flatten the lines.
    if slo is not None and slo < 3 * axes.get_ylim()[1]:
        axes.axhline(slo, color=_GRAY, linestyle="--", label="SLO")
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.set_xlabel(x_label)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return _render_svg(figure, axes, title)


def plot_bars(
    title: str, unit: str, values: Mapping[str, float], highlighted: Collection[str]
) -> str:
    figure = Figure(figsize=(8, 1.1 + 0.32 * len(values)), layout="constrained")
    axes = figure.subplots()
    colors = [_COLORS[0] if name in highlighted else _GRAY for name in values]
    bars = axes.barh(list(values), list(values.values()), color=colors)
    axes.bar_label(bars, fmt="{:,.1f}", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel(unit)
    return _render_svg(figure, axes, title)


def _render_svg(figure: Figure, axes: Axes, title: str) -> str:
    figure.suptitle(title, x=0.01, ha="left", fontsize=11, fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    svg = io.StringIO()
    # Text elements keep the file small, and a fixed salt makes the output deterministic.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": title}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "<svg" + svg.getvalue().partition("<svg")[2]
