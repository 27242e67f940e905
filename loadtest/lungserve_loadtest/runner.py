"""Runs a load test: starts the servers and workers, offers the load, and checks the SLOs."""

import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from lungserve.utils.processes import LOOPBACK
from lungserve_loadtest import schedule, slo
from lungserve_loadtest.config import LoadTestConfig
from lungserve_loadtest.generator.master import Master, ProgressCallback
from lungserve_loadtest.generator.worker import run_worker
from lungserve_loadtest.launcher import Launcher, PrivateTriton
from lungserve_loadtest.monitor import Monitor, discover_metrics_sources, open_grpc_sources
from lungserve_loadtest.report.builder import build_report
from lungserve_loadtest.report.schema import (
    Candidate,
    LoadSettings,
    Report,
    SearchStep,
    Slos,
    SweepReport,
)
from lungserve_loadtest.report.summary import format_number
from lungserve_loadtest.sweep import recommend_tuning
from lungserve_loadtest.tuning import copy_with_tuning
from lungserve_loadtest.workload.cases import prepare_workload
from lungserve_loadtest.workload.targets import Target

# A search stops before its steps have too few requests for percentiles.
_MIN_STEP_REQUEST_COUNT = 5


def run_load_test(
    config: LoadTestConfig, launcher: Launcher, on_progress: ProgressCallback
) -> Report:
    """Offer the load of `config.shape`. Ctrl-C ends the run early, with `interrupted` set.

    Raises:
        ConfigError: An input, the baseline, an address or a credential is invalid.
        MeasurementError: No input got a label, or a worker failed.
        ServerError: The idle server did not answer.
    """
    baseline = Report.load(config.baseline_path) if config.baseline_path else None
    with _open_session(config, launcher, on_progress, baseline) as session:
        report = session.run()
    regressions = slo.check_regression(report, baseline, config.tolerance) if baseline else []
    return report.model_copy(update={"checks": report.checks + regressions})


def run_sweep(
    config: LoadTestConfig, launcher: Launcher, on_progress: ProgressCallback
) -> SweepReport:
    """Restart the private Triton with each of `config.tunings`, and search for its highest rate."""
    candidates, rate = [], config.rate
    with _open_session(config, launcher, on_progress) as session:
        initial = session.triton
        assert initial
        session.stop_triton()
        # The ports stay the same, so that the workers and the gateway only have to reconnect.
        ports = {"grpc_port": initial.grpc_port, "metrics_port": initial.metrics_port}
        for tuning in config.tunings:
            print(f"Trying {tuning}.", file=sys.stderr)
            with (
                copy_with_tuning(initial.repository, session.settings.mix, tuning) as repository,
                launcher.start_triton(repository, **ports) as triton,
            ):
                session.master.warm_up_workers()
                settings = session.settings.model_copy(update={"rate": rate})
                report = replace(session, monitor=_monitor_triton(triton), settings=settings).run()
            if report.interrupted:
                raise KeyboardInterrupt
            candidates.append(Candidate(config=tuning, report=report))
            rate = report.highest_rate or rate
    return SweepReport(recommended=recommend_tuning(candidates), candidates=candidates)


def run_web_ui(
    config: LoadTestConfig, launcher: Launcher, on_progress: ProgressCallback
) -> Generator[Report]:
    """Serve Locust's web UI until Ctrl-C, and yield a report for each run from Start to Stop."""
    assert config.web_address
    with _open_session(config, launcher, on_progress) as session, suppress(KeyboardInterrupt):
        url = session.master.locust.start_web_ui(config.web_address)
        usage = "Each user is one request per second. Stop it with Ctrl-C."
        print(f"Locust is at {url}. {usage}", flush=True)
        while True:
            yield (report := session.run())
            if report.interrupted:
                return


def join_load_test(config: LoadTestConfig) -> None:
    """Act as a worker of the master at `config.master_address`, until it exits."""
    assert config.url
    assert config.master_address
    run_worker(prepare_workload(Target(config.target, config.url), config), config.master_address)


@dataclass(frozen=True, slots=True)
class _Session:
    """A server, and the workers that are connected to it."""

    master: Master
    monitor: Monitor
    settings: LoadSettings
    slos: Slos
    notes: list[str]
    triton: PrivateTriton | None
    stop_triton: Callable[[], None]

    def run(self) -> Report:
        is_search = self.settings.shape == "search"
        report = self._search_rate() if is_search else self._offer_load(self.settings.rate)
        update = {"checks": slo.check_run(report), "notes": self.notes + report.notes}
        return report.model_copy(update=update)

    def _offer_load(self, rate: float) -> Report:
        settings = self.settings
        with self.monitor.record_readings() as readings:
            if settings.shape == "web":
                run = self.master.run_from_web_ui()
                readings[:] = [reading for reading in readings if reading.time > run.start_time]
            else:
                run = self.master.run_schedule(
                    schedule.build_segments(
                        settings.shape, rate, settings.duration_s, settings.peak
                    ),
                    poisson=settings.poisson,
                )
        return build_report(settings, self.slos, run, readings, self.monitor.replica_count)

    def _search_rate(self) -> Report:
        steps: list[SearchStep] = []
        reports: dict[float, Report] = {}

        def try_rate(rate: float) -> bool:
            report = reports[rate] = self._offer_load(rate)
            if report.interrupted:
                raise InterruptedError
            passed = all(check.passed for check in slo.check_slos(report))
            metrics, is_limit = dict(report.total), report.generator.is_limit
            steps.append(
                SearchStep(**metrics, rate=rate, held=passed, generator_was_limit=is_limit)
            )
            verdict, p99 = "passed" if passed else "failed", format_number(report.total.p99_ms)
            print(f"{rate:.1f}/s {verdict}: p99 {p99} ms.", file=sys.stderr)
            return passed

        with suppress(InterruptedError):
            min_rate = _MIN_STEP_REQUEST_COUNT / self.settings.duration_s
            schedule.find_max_rate(try_rate, self.settings.rate, min_rate)
        highest_rate = max((step.rate for step in steps if step.held), default=None)
        best = reports[highest_rate or min(reports)]
        notes = list(best.notes)
        failing_rate = min((step.rate for step in steps if not step.held), default=None)
        was_limit = failing_rate and reports[failing_rate].generator.is_limit
        if was_limit and not best.generator.is_limit:
            notes.append(
                f"The load generator was the bottleneck at {failing_rate:.1f}/s, so the server may "
                "sustain more. Add --processes, or workers on other machines."
            )
        interrupted = any(report.interrupted for report in reports.values())
        update = {"steps": steps, "highest_rate": highest_rate, "interrupted": interrupted}
        return best.model_copy(update=update | {"notes": notes})


@contextmanager
def _open_session(
    config: LoadTestConfig,
    launcher: Launcher,
    on_progress: ProgressCallback,
    baseline: Report | None = None,
) -> Iterator[_Session]:
    with ExitStack() as triton_stack, ExitStack() as stack:
        url, triton, gateway_pids = config.url, None, []
        if not url:
            triton = triton_stack.enter_context(launcher.start_triton(config.model_repository))
            url = triton.url
            if config.target == "http":
                url, pid = stack.enter_context(launcher.start_gateway(url, config.timeout_s))
                gateway_pids.append(pid)
        target = Target(config.target, url, is_private=bool(triton))
        workload = prepare_workload(target, config)
        settings = config.build_settings(workload.mix)
        if baseline:
            slo.validate_baseline(baseline, settings, config.slos)
        if triton:
            monitor = _monitor_triton(triton, gateway_pids)
        elif config.metrics_addresses or target.kind == "http":
            monitor = Monitor(discover_metrics_sources(config.metrics_addresses))
        else:
            monitor = Monitor(open_grpc_sources(target), may_be_balanced=True)
        master = Master(config.listen_address or (LOOPBACK, 0), workload, on_progress)
        stack.callback(master.close)
        master.start_workers(config.local_worker_count, config.remote_worker_count)
        yield _Session(
            master, monitor, settings, config.slos, workload.notes, triton, triton_stack.close
        )


def _monitor_triton(triton: PrivateTriton, other_pids: Sequence[int] = ()) -> Monitor:
    sources = discover_metrics_sources([f"{LOOPBACK}:{triton.metrics_port}"])
    return Monitor(sources, [triton.pid, *other_pids])
