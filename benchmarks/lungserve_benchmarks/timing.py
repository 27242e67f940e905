"""Sequential timing, and closed-loop load for measuring peak throughput."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

from lungserve_benchmarks.results import Measurement
from lungserve_loadtest.statistics import Histogram

# An unmeasured warm-up of this fraction of its duration precedes each round.
_WARM_UP_FRACTION = 0.2


class Round(NamedTuple):
    """`rate` is in images per second. `generator_cpu` is in cores, where it is measured."""

    rate: float
    latencies: Histogram
    generator_cpu: float = 0.0


def time_interleaved(variants: Mapping[str, Callable[[], object]], count: int) -> dict[str, float]:
    """Return each variant's median seconds over `count` calls, after one warm-up call.

    The variants are interleaved, so that background load affects them equally.
    """
    durations: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(count + 1):
        for name, call in variants.items():
            start = time.perf_counter()
            call()
            durations[name].append(time.perf_counter() - start)
    return {name: median(values[1:]) for name, values in durations.items()}


def run_closed_loop(
    call: Callable[[int], object], concurrency: int, duration_s: float, batch_size: int = 1
) -> Round:
    """Run `call` back to back on `concurrency` threads. It receives a sequence number."""
    numbers = itertools.count()
    window_start = time.monotonic() + _WARM_UP_FRACTION * duration_s
    window_end = window_start + duration_s

    def repeat_call(_: int) -> list[tuple[float, float]]:
        spans: list[tuple[float, float]] = []
        while (start := time.monotonic()) < window_end or not spans:
            call(next(numbers))
            spans.append((start, time.monotonic()))
        return spans

    call_count, latencies = 0.0, Histogram()
    with ThreadPoolExecutor(concurrency) as pool:
        spans_by_thread = list(pool.map(repeat_call, range(concurrency)))
    for start, end in itertools.chain(*spans_by_thread):
        # A call counts by its fraction inside the window, which avoids a bias for large batches.
        call_count += max(0, min(end, window_end) - max(start, window_start)) / (end - start)
        if end > window_start:
            latencies.add_duration(end - start)
    return Round(batch_size * call_count / duration_s, latencies)


def merge_latencies(rounds: Sequence[Round]) -> Histogram:
    merged = Histogram()
    for result in rounds:
        merged.update(result.latencies)
    return merged


def summarize_rounds(name: str, rounds: Sequence[Round], detail: str = "") -> Measurement:
    """Return the median rate, and the p99 latency of all calls."""
    if any(result.generator_cpu > 0.9 for result in rounds):
        detail += "; THE LOAD GENERATOR WAS THE BOTTLENECK: add --processes"
    return Measurement(
        name=name,
        value=median(result.rate for result in rounds),
        is_ours=name.startswith(("lungserve", "Triton")),
        p99_ms=merge_latencies(rounds).compute_quantile_ms(0.99),
        detail=detail,
    )
