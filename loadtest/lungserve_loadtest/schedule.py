"""Open-loop schedules: send times do not depend on responses, so a slow server gets full load."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

# A search ends when the lowest failing rate is within this factor of the highest passing rate.
SEARCH_PRECISION = 1.07


class Segment(NamedTuple):
    """An interval in which the rate, in requests per second, changes linearly."""

    duration_s: float
    start_rate: float
    end_rate: float

    @property
    def request_count(self) -> float:
        return self.duration_s * (self.start_rate + self.end_rate) / 2

    def compute_time_s(self, request_count: float) -> float:
        """Return the time at which the integral of the rate reaches `request_count`."""
        slope = (self.end_rate - self.start_rate) / self.duration_s
        rate = math.sqrt(max(0, self.start_rate**2 + 2 * slope * request_count))
        return 2 * request_count / (self.start_rate + rate) if request_count else 0.0


def build_segments(shape: str, rate: float, duration_s: float, peak: float = 0) -> list[Segment]:
    if shape == "ramp":
        return [Segment(duration_s, 0, rate)]
    if shape == "spike":
        base = Segment(0.4 * duration_s, rate, rate)
        return [base, Segment(0.2 * duration_s, peak, peak), base]
    return [Segment(duration_s, rate, rate)]


def generate_send_times(
    segments: Sequence[Segment], worker_index: int = 0, worker_count: int = 1, poisson: bool = False
) -> Iterator[float]:
    """Yield one worker's send times in seconds. Even arrivals interleave across the workers."""
    rng = random.Random(worker_index)
    # Each arrival as a cumulative request count.
    offsets: Iterator[float] = (
        itertools.accumulate(rng.expovariate(1 / worker_count) for _ in itertools.count())
        if poisson
        else itertools.count(worker_index + 0.5, worker_count)
    )
    offset, start_s, start_offset = next(offsets), 0.0, 0.0
    for segment in segments:
        while offset < start_offset + segment.request_count:
            yield start_s + segment.compute_time_s(offset - start_offset)
            offset = next(offsets)
        start_s += segment.duration_s
        start_offset += segment.request_count


def find_max_rate(passes: Callable[[float], bool], start: float, minimum: float) -> float | None:
    """Double or halve the rate from `start` until the limit is bracketed, then bisect."""
    passing, failing, rate = 0.0, math.inf, start
    while failing > SEARCH_PRECISION * passing and rate >= min(minimum, start):
        passing, failing = (rate, failing) if passes(rate) else (passing, rate)
        rate = min(2 * passing, math.sqrt(passing * failing)) if passing else failing / 2
    return passing or None
