"""Writes a report as JSON, as a self-contained HTML file, and as a text summary."""

import textwrap
import warnings
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from lungserve.utils.atomic_io import write_file_atomically
from lungserve.utils.tables import format_table
from lungserve_training.evaluation import bootstrap
from lungserve_training.evaluation.leave_one_site_out import get_metrics_by_site
from lungserve_training.evaluation.report import schema
from lungserve_training.evaluation.report.charts import draw_charts
from lungserve_training.evaluation.report.schema import Comparison, Report, format_count
from lungserve_training.evaluation.scoring import OCCLUDED_FRACTION

_LEVEL_TITLES = {"distrust": "Do not trust", "caution": "Caution", "fine": "Passed"}


def write_report(report: Report, directory: Path) -> None:
    """Write `report.json` and `report.html` to `directory`."""
    write_file_atomically(directory / "report.json", report.model_dump_json(indent=1))
    write_file_atomically(directory / "report.html", _render_html(report))


def format_summary(report: Report) -> str:
    pooled = report.pooled
    metrics = {
        "correct labels": pooled.answers.get("right"),
        "inconclusive": pooled.answers["inconclusive"],
        "unanswered": pooled.answers["unanswered"],
        "accuracy": pooled.most_probable["accuracy"],
        "macro F1": pooled.most_probable.get("macro_f1"),
        **{f"AUC, {stage}": auc for stage, auc in pooled.auc.items()},
        **{
            f"{rate}, {name}": rates.get(rate)
            for name, rates in pooled.classes.items()
            for rate in ("sensitivity", "specificity")
        },
    }
    sections = [
        f"{report.model} version {report.version}, split {report.split}, {report.operating_point}: "
        f"{format_count(pooled.cases, 'case')} of {format_count(pooled.patients, 'patient')}",
        format_table(["Metric", "Value (95% CI)"], [row for row in metrics.items() if row[1]]),
        "Accuracy, F1, sensitivity and specificity use the most probable class.",
    ]
    for finding in report.findings:
        if finding.level != "fine":
            text = textwrap.indent(textwrap.fill(finding.text, 96, break_on_hyphens=False), "  ")
            sections.append(f"{_LEVEL_TITLES[finding.level]}: {finding.check}\n{text}")
    if report.against:
        sections.append(_format_comparison(report.against))
    return "\n\n".join(sections)


def _format_comparison(comparison: Comparison) -> str:
    rows = (
        [
            f"{change.check} in {change.source}" if change.source else change.check,
            f"{change.old:.3f}",
            f"{change.new:.3f}",
            schema.format_signed(change.harm.value),
            f"{change.level:.1%}: {change.harm.format_interval(schema.format_signed)}",
            "WORSE" if change.worse else "",
        ]
        for change in comparison.changes
    )
    title = f"Against version {comparison.version}"
    return format_table([title, "Old", "New", "Regression", "CI", ""], rows)


def _render_html(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        format_count=format_count,
        format_error_kind=schema.format_error_kind,
        format_fraction=schema.format_fraction,
        format_signed=schema.format_signed,
    )
    # Matplotlib only lays out the text. The browser draws the glyphs that its font lacks.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        charts = draw_charts(report)
    return environment.get_template("report.html.jinja").render(
        report=report,
        charts=charts,
        levels=_LEVEL_TITLES,
        metrics_by_site=get_metrics_by_site(report.card),
        replicate_count=bootstrap.REPLICATE_COUNT,
        min_patients=bootstrap.MIN_PATIENTS,
        occluded_fraction=OCCLUDED_FRACTION,
    )
