"""The headline, tables and checks that both the terminal and the HTML report show."""

from dataclasses import dataclass

from lungserve.utils.tables import format_table
from lungserve_loadtest.report.schema import BatchingMetrics, Check, Metrics, Report, SweepReport

_METRIC_HEADERS = ["Offered/s", "Achieved/s", "p50 ms", "p95 ms", "p99 ms", "Errors"]
_TARGET_NAMES = {"tensor": "preprocessed tensors", "client": "the client", "http": "the HTTP API"}


@dataclass(frozen=True, slots=True)
class Summary:
    headline: str
    # The first row of a table is its header.
    tables: list[list[list[str]]]
    checks: list[Check]
    notes: list[str]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def to_text(self) -> str:
        tables = [format_table(header, rows) for header, *rows in self.tables]
        checks = [f"{'ok  ' if check.passed else 'FAIL'}  {check.text}" for check in self.checks]
        verdict = "Passed." if self.passed else "Failed."
        return "\n\n".join([self.headline, *tables, *self.notes, "\n".join(checks), verdict])


def build_summary(report: Report | SweepReport) -> Summary:
    return _summarize_run(report) if isinstance(report, Report) else _summarize_sweep(report)


def format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def _summarize_run(report: Report) -> Summary:
    settings, total, notes = report.settings, report.total, list(report.notes)
    rows = [["Model", *_METRIC_HEADERS, "Batch size", "Queue ms"]]
    for name, metrics in report.by_model.items():
        batching = dict(report.triton.get(name, BatchingMetrics()))
        rows.append([name, *_format_metrics(metrics), *map(format_number, batching.values())])
    if len(report.by_model) > 1:
        rows.append(["all", *_format_metrics(total), "", ""])
    tables = [rows]
    if total.errors:
        rows = [
            [kind, str(count), f"{count / total.offered:.2%}"]
            for kind, count in total.errors.items()
        ]
        tables.append([["Error", "Requests", "Fraction"], *rows])
        notes.insert(0, f"The p99 latency of errors was {format_number(total.error_p99_ms)} ms.")
    outcome = f"{total.offered} requests in {len(report.seconds)} s"
    if report.steps:
        rows = [
            [format_number(step.rate), *_format_metrics(step), "yes" if step.held else "no"]
            for step in sorted(report.steps, key=lambda step: step.rate)
        ]
        tables.append([["Rate", *_METRIC_HEADERS, "Passed"], *rows])
        rate = f"{report.rate:.1f} requests per second" if report.rate else "no rate"
        outcome = f"{rate} met the SLOs"
    if report.replicas > 1:
        notes.append(f"Batch size and queue time are means over {report.replicas} replicas.")
    headline = f"{settings.shape.capitalize()} on {_TARGET_NAMES[settings.target]}: {outcome}."
    return Summary(headline, tables, report.checks, notes)


def _summarize_sweep(sweep: SweepReport) -> Summary:
    rows, limited_count = [["Config", "Highest rate/s", "p50 ms", "p99 ms", "Batch size"]], 0
    for candidate in sweep.candidates:
        report, total = candidate.report, candidate.report.total
        sizes = [
            batching.batch_size or 0
            for name, batching in report.triton.items()
            if name in report.by_model
        ]
        values = [report.highest_rate, total.p50_ms, total.p99_ms, max(sizes, default=0)]
        rows.append([str(candidate.config), *map(format_number, values)])
        limited_count += any(step.generator_was_limit for step in report.steps if step.held)
    headline, notes = "No config met the SLOs.", []
    if limited_count:
        notes.append(f"The load generator limited {limited_count} configs. Add --processes.")
    if best := sweep.recommended:
        headline = f"Recommended for this machine: {best}."
        models = ", ".join(sweep.candidates[0].report.settings.mix)
        notes.append(f"On this machine, for the tuning.pbtxt of {models}:\n{best.to_pbtxt()}")
    check = Check(text="a config met the SLOs", passed=best is not None)
    return Summary(headline, [rows], [check], notes)


def _format_metrics(metrics: Metrics) -> list[str]:
    rates = (metrics.offered_rate, metrics.achieved_rate)
    latencies = (metrics.p50_ms, metrics.p95_ms, metrics.p99_ms)
    return [*map(format_number, (*rates, *latencies)), str(sum(metrics.errors.values()))]
