"""`lungserve loadtest`."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from lungserve_cli.exit_status import CommandError, ExitStatus
from lungserve_cli.measurement import (
    Address,
    BatchSizes,
    Fraction,
    InstanceCounts,
    Mix,
    OutputPath,
    PositiveNumber,
    build_list_parser,
    open_launcher,
)
from lungserve_cli.parameters import Seconds, TritonOptions, build_integer_range, build_range

if TYPE_CHECKING:
    from lungserve_loadtest.report.schema import Report, SweepReport
    from lungserve_loadtest.statistics import RunStatistics

Delays = Annotated[tuple[float, ...], build_list_parser(float, "MS"), build_range(0, 1000)]


def run_loadtest(
    *paths: Path,
    server: TritonOptions = TritonOptions(),
    target: Literal["tensor", "client", "http"] = "tensor",
    shape: Literal["steady", "ramp", "spike", "soak", "search", "sweep"] | None = None,
    rate: PositiveNumber = 10,
    peak: PositiveNumber | None = None,
    duration: Seconds | None = None,
    mix: Mix = None,
    batch: Annotated[int, build_integer_range(1, 1024)] = 1,
    arrivals: Literal["even", "poisson"] = "even",
    timeout: Seconds = 10,
    p50: PositiveNumber | None = None,
    p95: PositiveNumber | None = None,
    p99: PositiveNumber | None = None,
    max_errors: Fraction = 0,
    allow_overload: bool = False,
    min_rate: PositiveNumber | None = None,
    baseline: Path | None = None,
    tolerance: Fraction = 0.2,
    json_path: Annotated[OutputPath, Parameter(name="--json")] = None,
    html_path: Annotated[OutputPath, Parameter(name="--html")] = None,
    metrics: Annotated[tuple[str, ...], build_list_parser(str, "HOST:PORT")] = (),
    processes: Annotated[int, build_integer_range(0, 256)] = 1,
    web: Address = None,
    listen: Address = None,
    expect_workers: Annotated[int, build_integer_range(0, 10_000)] = 0,
    join: Address = None,
    batch_sizes: BatchSizes = (1, 8, 32),
    delays: Delays = (0, 2),
    instances: InstanceCounts = (1, 2),
) -> ExitStatus:
    """Run an open-loop load test, and exit with status 1 if it misses an SLO.

    Args:
        paths: The images to send. Default: the example radiograph and generated tensors.
        target: Preprocessed tensors over gRPC, files through the client, or the HTTP API.
        shape: How the rate changes. Default: steady.
        rate: Requests per second; the starting rate of a search.
        peak: The rate during a spike. Default: 5 times --rate.
        duration: Seconds. Default: 30; 1200 for a soak; per step, 10 for a search, 5 for a sweep.
        mix: The weights of the models, such as xray=6,ct=3,ultrasound=1. Default: equal.
        batch: Images per request, for --target tensor.
        arrivals: The distribution of the intervals between requests.
        timeout: Seconds from a request's scheduled time.
        p50: The maximum median latency, in ms.
        p95: The maximum p95 latency, in ms.
        p99: The maximum p99 latency, in ms.
        max_errors: The maximum error rate, such as 0.01 or 1%.
        allow_overload: Do not count `overloaded` as an error, for a rate above capacity.
        min_rate: The minimum achieved rate, or the minimum result of a search.
        baseline: The --json of an earlier run, to check for regressions.
        tolerance: The regression against the baseline that still passes.
        json_path: Write the report as JSON.
        html_path: Write the report as HTML, with plots.
        metrics: The metrics addresses of all replicas.
        processes: The number of workers on this machine.
        web: Serve Locust's web UI here, and take the rate from it.
        listen: The address that workers join. Default: a free port on loopback.
        expect_workers: The number of remote workers to wait for.
        join: Be a worker of the load test that listens at this address.
        batch_sizes: The maximum batch sizes of a sweep.
        delays: The queue delays of a sweep.
        instances: The instance counts of a sweep.
    """
    from lungserve_cli.terminal import create_progress_bar
    from lungserve_loadtest import runner
    from lungserve_loadtest.config import LoadTestConfig
    from lungserve_loadtest.report.schema import Slos
    from lungserve_loadtest.sweep import build_grid

    if not (server.address or server.local or server.model_repository):
        message = "name the server with --url or LUNGSERVE_URL, or pass --local to start one."
        raise CommandError(message, ExitStatus.USAGE)
    with open_launcher() as launcher:
        config = LoadTestConfig(
            paths=paths,
            url=server.address,
            model_repository=server.model_repository,
            target=target,
            shape=shape,
            rate=rate,
            peak_rate=peak,
            duration_s=duration,
            mix=mix or {},
            batch_size=batch,
            poisson=arrivals == "poisson",
            timeout_s=timeout,
            slos=Slos(
                p50_ms=p50,
                p95_ms=p95,
                p99_ms=p99,
                max_error_share=max_errors,
                allow_overload=allow_overload,
                min_rate=min_rate,
            ),
            baseline_path=baseline,
            tolerance=tolerance,
            json_path=json_path,
            metrics_addresses=metrics,
            local_worker_count=processes,
            remote_worker_count=expect_workers,
            web_address=web,
            listen_address=listen,
            master_address=join,
            tunings=build_grid(batch_sizes, delays, instances),
        )
        if join:
            runner.join_load_test(config)
            return ExitStatus.OK
        with create_progress_bar() as progress:
            task = progress.add_task("Seconds", total=None)

            def show_progress(run: RunStatistics) -> None:
                progress.update(task, total=run.duration_s, completed=len(run.by_scheduled_second))

            if web:
                with closing(runner.run_web_ui(config, launcher, show_progress)) as reports:
                    statuses = [_write_report(report, json_path, html_path) for report in reports]
                return statuses[-1] if statuses else ExitStatus.FAILED
            if shape == "sweep":
                sweep = runner.run_sweep(config, launcher, show_progress)
                return _write_report(sweep, json_path, html_path)
            report = runner.run_load_test(config, launcher, show_progress)
        status = _write_report(report, json_path, html_path)
    return ExitStatus.INTERRUPTED if report.interrupted else status


def _write_report(
    report: Report | SweepReport, json_path: Path | None, html_path: Path | None
) -> ExitStatus:
    from lungserve_loadtest.report.summary import build_summary

    summary = build_summary(report)
    print(summary.to_text(), flush=True)
    if json_path:
        json_path.write_text(report.model_dump_json(indent=1) + "\n", encoding="utf-8")
    if html_path:
        # Importing Matplotlib takes a second.
        from lungserve_loadtest.report.html import render_html

        html_path.write_text(render_html(report), encoding="utf-8")
    return ExitStatus.OK if summary.passed else ExitStatus.FAILED
