"""The report as one self-contained HTML file."""

from collections.abc import Iterator

import jinja2

from lungserve_loadtest.report.plots import plot_bars, plot_lines
from lungserve_loadtest.report.schema import Report, SweepReport
from lungserve_loadtest.report.summary import build_summary

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
_LATENCY_FIELDS = {"p50": "p50_ms", "p95": "p95_ms", "p99": "p99_ms"}
_TIME_SERIES = {
    "Requests per second": {"offered": "offered_rate", "achieved": "achieved_rate"},
    "Latency from the scheduled time, ms": _LATENCY_FIELDS,
    "Triton's mean batch size": {"images": "batch_size"},
    "Mean time in Triton's queue, ms": {"queued": "queue_ms"},
    "Server memory, MB": {"in use": "memory_mb"},
}


def render_html(report: Report | SweepReport) -> str:
    if isinstance(report, Report):
        plots, settings = list(_plot_run(report)), report.settings
    else:
        rates = {str(candidate.config): candidate.rate for candidate in report.candidates}
        title = "Highest rate that met the SLOs"
        plots = [plot_bars(title, "requests/s", rates, [str(report.recommended)])]
        settings = report.candidates[0].report.settings
    template = _TEMPLATES.get_template("template.html")
    return template.render(summary=build_summary(report), plots=plots, settings=settings)


def _plot_run(report: Report) -> Iterator[str]:
    if steps := sorted(report.steps, key=lambda step: step.rate):
        rates = [step.rate for step in steps]
        series = {
            name: [getattr(step, key) for step in steps] for name, key in _LATENCY_FIELDS.items()
        }
        yield plot_lines("Latency by rate, ms", "requests/s", rates, series, report.goals.p99_ms)
    seconds = report.seconds
    times = range(1, len(seconds) + 1)
    for title, fields in _TIME_SERIES.items():
        series = {name: [getattr(row, key) for row in seconds] for name, key in fields.items()}
        if any(value is not None for values in series.values() for value in values):
            slo = report.goals.p99_ms if fields is _LATENCY_FIELDS else None
            yield plot_lines(title, "seconds", times, series, slo)
    if kinds := report.total.errors:
        series = {kind: [second.errors.get(kind, 0) for second in seconds] for kind in kinds}
        yield plot_lines("Errors per second", "seconds", times, series)
