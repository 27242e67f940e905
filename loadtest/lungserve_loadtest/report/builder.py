"""Combines a run's request statistics and server readings into a report."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from lungserve import OverloadedError
from lungserve.model_card import ROUTER
from lungserve.utils.concurrency import count_usable_cores
from lungserve_loadtest.monitor import Counters, Reading
from lungserve_loadtest.report.schema import (
    BatchingMetrics,
    GeneratorMetrics,
    LoadSettings,
    Metrics,
    Report,
    SecondMetrics,
    Slos,
)
from lungserve_loadtest.statistics import MAX_SEND_DELAY_S, RequestStatistics, RunStatistics
from lungserve_loadtest.workload.targets import MAX_IN_FLIGHT

_MAX_LATE_FRACTION = 0.05
_MAX_WORKER_CPU = 0.9


def build_report(
    settings: LoadSettings,
    slos: Slos,
    run: RunStatistics,
    readings: Sequence[Reading],
    replica_count: int,
) -> Report:
    """Return a report without checks."""
    duration_s = max(run.duration_s, 1e-3)

    def compute_run_metrics(requests: RequestStatistics) -> Metrics:
        # Responses after the end of the schedule extend the time that they are averaged over.
        rate = requests.success_count / max(duration_s, run.last_success_s)
        return _compute_metrics(requests, duration_s, rate)

    counters: Counters = sum((reading.counters for reading in readings), Counter())
    late_fraction = run.total.late_count / max(1, run.total.request_count)
    # The GIL limits a worker to one core, except that the client decodes on several.
    is_parallel = settings.target == "client"
    cores = max(1, count_usable_cores() / max(1, run.worker_count)) if is_parallel else 1
    generator = GeneratorMetrics(
        workers=run.worker_count,
        late_share=round(late_fraction, 4),
        worker_cpu=round(run.worker_cpu, 2),
        is_limit=late_fraction > _MAX_LATE_FRACTION or run.worker_cpu > _MAX_WORKER_CPU * cores,
    )
    return Report(
        settings=settings,
        goals=slos,
        total=compute_run_metrics(run.total),
        by_model={name: compute_run_metrics(run.by_model[name]) for name in sorted(run.by_model)},
        triton={name: _compute_batching(counters, [name]) for name, _ in sorted(counters)},
        replicas=replica_count,
        restarts=sum(reading.restart_count for reading in readings),
        generator=generator,
        interrupted=run.interrupted,
        notes=list(_generate_notes(run.total, generator, slos, replica_count)),
        seconds=list(_compute_second_metrics(run, readings)),
    )


def _generate_notes(
    total: RequestStatistics, generator: GeneratorMetrics, slos: Slos, replica_count: int
) -> Iterator[str]:
    if generator.is_limit:
        yield (
            f"The load generator was the bottleneck: {generator.late_share:.0%} of requests were "
            f"sent over {1000 * MAX_SEND_DELAY_S:.0f} ms late, and its busiest worker used "
            f"{generator.worker_cpu:.1f} cores. Add --processes, or workers on other machines."
        )
    if total.queued_count:
        yield (
            f"{total.queued_count} requests waited because a worker had {MAX_IN_FLIGHT} in flight. "
            "Unless the server stalled or was over capacity, add --processes."
        )
    if slos.allow_overload and OverloadedError.kind not in total.errors:
        yield (
            "No request was refused as overloaded. Triton itself queues without a limit: "
            "admission control is in the stack's proxy and in the HTTP API (--target http)."
        )
    if not replica_count:
        yield "For Triton's batch size and queue time, name every replica with --metrics."


def _compute_metrics(requests: RequestStatistics, duration_s: float, rate: float) -> Metrics:
    return Metrics(
        offered=requests.request_count,
        answered=requests.success_count,
        offered_rate=round(requests.request_count / duration_s, 3),
        achieved_rate=round(rate, 3),
        p50_ms=requests.latencies.compute_quantile_ms(0.5),
        p95_ms=requests.latencies.compute_quantile_ms(0.95),
        p99_ms=requests.latencies.compute_quantile_ms(0.99),
        errors=dict(requests.errors.most_common()),
        error_p99_ms=requests.error_latencies.compute_quantile_ms(0.99),
    )


def _compute_batching(counters: Counters, models: Collection[str]) -> BatchingMetrics:
    images, batches, requests, queue_us = (
        sum(counters[model, name] for model in models)
        for name in ("images", "batches", "requests", "queue_us")
    )
    if not (batches and requests):
        return BatchingMetrics()
    return BatchingMetrics(
        batch_size=round(images / batches, 2), queue_ms=round(queue_us / requests / 1000, 3)
    )


def _compute_second_metrics(
    run: RunStatistics, readings: Sequence[Reading]
) -> Iterator[SecondMetrics]:
    counters: dict[int, Counters] = defaultdict(Counter)
    memory_mb = {}
    for reading in readings:
        # A reading covers the preceding second.
        second = max(0, round(reading.time - run.start_time) - 1)
        counters[second] += reading.counters
        memory_mb[second] = reading.memory_mb
    # A final partial second is omitted, as its counts would look like a drop.
    for second in range(max(1, math.floor(run.duration_s))):
        requests = run.by_scheduled_second.get(second, RequestStatistics())
        models = {model for model, _ in counters[second]} - {ROUTER}
        yield SecondMetrics(
            **dict(_compute_metrics(requests, 1, run.successes_by_second[second])),
            **dict(_compute_batching(counters[second], models)),
            memory_mb=memory_mb.get(second),
        )
