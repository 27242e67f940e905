"""The grid of batching settings that a sweep tries, and the choice among its results."""

import itertools
from collections.abc import Sequence

from lungserve_loadtest.report.schema import Candidate
from lungserve_loadtest.schedule import SEARCH_PRECISION
from lungserve_loadtest.tuning import Tuning


def build_grid(
    batch_sizes: Sequence[int], delays_ms: Sequence[float], instance_counts: Sequence[int]
) -> list[Tuning]:
    """Return the distinct combinations. A queue delay has no effect on a batch size of 1."""
    grid = itertools.product(instance_counts, batch_sizes, delays_ms)
    tunings = (Tuning(size, delay if size > 1 else 0, count) for count, size, delay in grid)
    return list(dict.fromkeys(tunings))


def recommend_tuning(candidates: Sequence[Candidate]) -> Tuning | None:
    """Return the cheapest tuning whose rate is within the search's precision of the highest."""
    min_rate = max(candidate.rate for candidate in candidates) / SEARCH_PRECISION
    return min(
        (candidate.config for candidate in candidates if candidate.rate >= min_rate > 0),
        # Instances cost memory, a queue delay adds latency at low load, and a small batch size
        # splits clips and volumes.
        key=lambda tuning: (tuning.instances, tuning.queue_delay_ms, -(tuning.max_batch_size or 0)),
        default=None,
    )
