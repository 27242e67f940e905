"""Request statistics, in memory that does not grow with the number of requests."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from lungserve import DeadlineError

WRONG_ANSWER = "wrong_answer"
NOT_SENT = "not_sent"
# A request that is sent later than this counts against the load generator.
MAX_SEND_DELAY_S = 0.025

_BUCKET_RATIO = 1.01


class Sample(NamedTuple):
    """One request. `send_delay_s` and `latency_s` both count from `scheduled_s`."""

    scheduled_s: float
    send_delay_s: float
    latency_s: float
    model: str
    error: str | None
    # It waited for an in-flight slot, so the server may have caused its send delay.
    was_queued: bool = False


class Histogram(Counter[int]):
    """Durations in logarithmic buckets, which round up by at most 1%."""

    def add_duration(self, duration_s: float) -> None:
        self[math.ceil(math.log(max(duration_s, 1e-6), _BUCKET_RATIO))] += 1

    def compute_quantile_ms(self, quantile: float) -> float | None:
        remaining = math.ceil(quantile * self.total())
        for bucket in sorted(self):
            remaining -= self[bucket]
            if remaining <= 0:
                return round(1000 * _BUCKET_RATIO**bucket, 3)
        return None


@dataclass(slots=True)
class RequestStatistics:
    latencies: Histogram = field(default_factory=Histogram)
    error_latencies: Histogram = field(default_factory=Histogram)
    errors: Counter[str] = field(default_factory=Counter)
    success_count: int = 0
    late_count: int = 0
    queued_count: int = 0

    @property
    def request_count(self) -> int:
        return self.success_count + self.errors.total()

    def add_sample(self, sample: Sample) -> None:
        self.queued_count += sample.was_queued
        self.late_count += sample.send_delay_s > MAX_SEND_DELAY_S and not sample.was_queued
        # Omitting timeouts, or including quick refusals, would understate the latency.
        if sample.error in (None, DeadlineError.kind, NOT_SENT):
            self.latencies.add_duration(sample.latency_s)
        if sample.error:
            self.error_latencies.add_duration(sample.latency_s)
            self.errors[sample.error] += 1
        else:
            self.success_count += 1


@dataclass(slots=True)
class RunStatistics:
    """`start_time` is a `time.monotonic()` value, and all other times count from it."""

    start_time: float
    duration_s: float = 0.0
    worker_count: int = 0
    interrupted: bool = False
    last_success_s: float = 0.0
    # The mean CPU use of the busiest worker, in cores.
    worker_cpu: float = 0.0
    total: RequestStatistics = field(default_factory=RequestStatistics)
    by_model: dict[str, RequestStatistics] = field(
        default_factory=lambda: defaultdict(RequestStatistics)
    )
    by_scheduled_second: dict[int, RequestStatistics] = field(
        default_factory=lambda: defaultdict(RequestStatistics)
    )
    successes_by_second: Counter[int] = field(default_factory=Counter)

    def add_sample(self, sample: Sample) -> None:
        self.total.add_sample(sample)
        self.by_model[sample.model].add_sample(sample)
        self.by_scheduled_second[int(sample.scheduled_s)].add_sample(sample)
        if not sample.error:
            end_s = sample.scheduled_s + sample.latency_s
            self.successes_by_second[int(end_s)] += 1
            self.last_success_s = max(self.last_success_s, end_s)
