"""Draws the report's charts as SVG data URIs."""

import base64
import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from lungserve_training.evaluation.report.schema import Report, format_error_kind, format_fraction

_TEXT_COLOR, _GRAY = "#1c2733", "#8894a0"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MAX_NAME_LENGTH = 24


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    caption: str
    uri: str


def draw_charts(report: Report) -> list[Chart]:
    return [
        Chart(title, caption, _render_data_uri(draw))
        for title, caption, draw in _list_charts(report)
    ]


def _list_charts(report: Report) -> Iterator[tuple[str, str, Callable[[Axes], None]]]:
    yield (
        "Confusion matrix",
        f"The label of every case under {report.operating_point}. Colours are row-normalized.",
        partial(_draw_confusion_matrix, report),
    )
    for stage in report.pooled.roc:
        yield (
            f"ROC, stage {stage}",
            "Answered cases, pooled and within the largest sources that have both classes. "
            "The AUC also counts unanswered cases, as ties.",
            partial(_draw_roc, report, stage),
        )
    if report.curves.reliability["cases"]:
        yield (
            "Reliability",
            "Points under the diagonal are overconfident. Each shows its number of cases.",
            partial(_draw_reliability, report),
        )
        yield (
            "Accuracy against coverage",
            "The most probable class, at each confidence threshold.",
            partial(_draw_coverage, report),
        )
    for stage in report.curves.sweep:
        yield (
            f"Threshold sweep, stage {stage}",
            "Scores from the threshold up are positive. Scores in a grey band abstain.",
            partial(_draw_threshold_sweep, report, stage),
        )
    for kind in sorted(
        {name.rpartition("/")[2].removeprefix("held_out_") for name in report.card.history}
    ):
        history = {name: item for name, item in report.card.history.items() if name.endswith(kind)}
        yield (
            f"Training curves: {kind.replace('_', ' ')}",
            "From the model's card: the fine-tuned network, without any linear probe. "
            "Dashed lines are held-out patients.",
            partial(_draw_history, history),
        )


def _render_data_uri(draw: Callable[[Axes], None]) -> str:
    style: dict[Any, Any] = {
        "font.size": 9,
        "text.color": _TEXT_COLOR,
        "axes.edgecolor": _GRAY,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.prop_cycle": f"cycler(color={_COLORS})",
        "legend.frameon": False,
        "legend.fontsize": 8,
        # Names from the dataset stay text, even with dollar signs, in the browser's fonts.
        "text.parse_math": False,
        "svg.fonttype": "none",
        "svg.hashsalt": "lungserve",
    }
    svg = io.BytesIO()
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(4.0, 3.3), layout="constrained")
        draw(figure.add_subplot())
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _set_unit_axes(axes: Axes, x: str, y: str) -> None:
    axes.set(xlabel=x, ylabel=y, xlim=(-0.02, 1.02), ylim=(-0.02, 1.04))
    axes.grid(color="#e9edf1")
    axes.set_axisbelow(True)


def _draw_diagonal(axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], color=_GRAY, linestyle=":", linewidth=1)


def _draw_confusion_matrix(report: Report, axes: Axes) -> None:
    rows = report.pooled.confusion
    labels = {label for row in rows.values() for label in row}
    undecided = sorted(labels - {*report.card.classes, *report.errors})
    columns = [*report.card.classes, *undecided, *report.errors]
    counts = np.array([[row.get(label, 0) for label in columns] for row in rows.values()])
    fractions = counts / counts.sum(axis=1, keepdims=True)
    axes.pcolormesh(fractions, cmap="Blues", vmin=-0.04, vmax=1, edgecolors="white", linewidth=2)
    for (y, x), count in np.ndenumerate(counts):
        color = "white" if fractions[y, x] > 0.55 else _TEXT_COLOR
        axes.text(x + 0.5, y + 0.5, str(count), ha="center", va="center", color=color)
    names = [format_error_kind(name) for name in columns]
    axes.set_xticks(np.arange(len(columns)) + 0.5, names, rotation=35, ha="right")
    axes.set_yticks(np.arange(len(rows)) + 0.5, list(rows))
    axes.set(xlabel="Predicted label", ylabel="True class", ylim=(len(rows), 0), frame_on=False)
    axes.tick_params(length=0)


def _draw_roc(report: Report, stage: str, axes: Axes) -> None:
    _set_unit_axes(axes, "False positive rate", "Sensitivity")
    _draw_diagonal(axes)
    sources = [
        (name, group)
        for name, group in sorted(report.sources.items(), key=lambda item: -item[1].cases)
        if len(report.sources) > 1 and stage in group.roc and group.auc[stage].low is not None
    ]
    lines: list[Line2D] = []
    names = []
    for name, group in [("pooled", report.pooled), *sources[: len(_COLORS) - 1]]:
        curve = group.roc[stage]
        lines += axes.plot(curve["fpr"], curve["sensitivity"], linewidth=1.2 if lines else 2.2)
        names.append(f"{name[:_MAX_NAME_LENGTH]}, AUC {format_fraction(group.auc[stage].value)}")
    axes.legend(lines, names, loc="lower right")


def _draw_reliability(report: Report, axes: Axes) -> None:
    _set_unit_axes(axes, "Probability of the most probable class", "Accuracy")
    _draw_diagonal(axes)
    bins = report.curves.reliability
    axes.plot(bins["confidence"], bins["accuracy"], marker="o", markersize=4)
    for x, y, cases in zip(bins["confidence"], bins["accuracy"], bins["cases"], strict=True):
        axes.annotate(f"{cases:.0f}", (x, y), (3, -11), textcoords="offset points", fontsize=7)


def _draw_coverage(report: Report, axes: Axes) -> None:
    _set_unit_axes(axes, "Coverage: fraction of cases given a class", "Accuracy")
    curve, answers = report.curves.share_decided, report.pooled.answers
    axes.plot(curve["share"], curve["accuracy"], linewidth=2)
    if "accuracy" in answers:
        point = answers["decided"].value, answers["accuracy"].value
        axes.plot(*point, marker="o", linestyle="", label=report.operating_point)
        axes.legend(loc="lower left")


def _draw_threshold_sweep(report: Report, stage: str, axes: Axes) -> None:
    _set_unit_axes(axes, "Threshold", "")
    curve = report.curves.sweep[stage]
    for name, color in zip(("sensitivity", "specificity"), _COLORS, strict=False):
        if name in curve:
            axes.plot(curve["threshold"], curve[name], label=name, color=color, linewidth=2)
    bands = next((item.bands for item in report.card.stages if item.name == stage), {})
    for point, band in bands.items():
        if band.low < band.high:
            axes.axvspan(band.low, band.high, color=_GRAY, alpha=0.18, linewidth=0, label=point)
        else:
            axes.axvline(band.low, color=_TEXT_COLOR, linestyle="--", linewidth=1, label=point)
    axes.legend(
        loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, columnspacing=0.8, handlelength=1.2
    )


def _draw_history(history: Mapping[str, tuple[float, ...]], axes: Axes) -> None:
    members = sorted({name.rpartition("/")[0] for name in history})
    for name, values in history.items():
        axes.plot(
            range(1, len(values) + 1),
            values,
            color=_COLORS[members.index(name.rpartition("/")[0]) % len(_COLORS)],
            linestyle="--" if "held_out" in name else "-",
            marker=".",
            label=name.replace("_", " "),
        )
    axes.set_xlabel("Epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(color="#e9edf1")
    axes.legend()
