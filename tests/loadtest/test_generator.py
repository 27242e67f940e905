"""Schedules, percentiles, response checks and the pacer, without a server."""

import math
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lungserve import OverloadedError
from lungserve_loadtest.generator import pacer
from lungserve_loadtest.schedule import (
    SEARCH_PRECISION,
    build_segments,
    find_max_rate,
    generate_send_times,
)
from lungserve_loadtest.statistics import Histogram
from lungserve_loadtest.workload.cases import Case, Workload
from lungserve_loadtest.workload.targets import Response, Target

RATES = st.floats(0.5, 200)
RESPONSE = Response("xray", "1", [0.2, 0.8], [0.5], "covid")


@given(st.sampled_from(["steady", "ramp", "spike"]), RATES, st.floats(1, 10), st.integers(1, 5))
def test_workers_partition_the_schedule(shape, rate, duration_s, worker_count):
    segments = build_segments(shape, rate, duration_s, peak=3 * rate)
    expected = list(generate_send_times(segments))
    parts = [generate_send_times(segments, index, worker_count) for index in range(worker_count)]
    assert sorted(time_s for part in parts for time_s in part) == expected
    assert all(0 <= time_s <= duration_s + 1e-9 for time_s in expected)
    mean_factor = {"steady": 1, "ramp": 0.5, "spike": 1.4}[shape]
    assert len(expected) == pytest.approx(mean_factor * rate * duration_s, abs=0.51)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [("ramp", [20, 60, 100, 140, 180]), ("spike", [200, 200, 600, 200, 200])],
)
def test_shape_sets_the_requests_per_second(shape, expected):
    send_times = generate_send_times(build_segments(shape, 200, 5, peak=600))
    assert list(Counter(map(int, send_times)).values()) == expected


def test_poisson_intervals_are_exponential():
    segments = build_segments("steady", 100, 100)
    intervals = np.diff(list(generate_send_times(segments, 0, 2, poisson=True)))
    assert intervals.mean() == pytest.approx(0.02, rel=0.05)
    assert intervals.std() == pytest.approx(0.02, rel=0.1)


@given(st.floats(2, 50_000), RATES)
def test_search_ends_just_below_capacity(capacity, start):
    rate = find_max_rate(lambda rate: rate <= capacity, start, minimum=1)
    assert capacity / SEARCH_PRECISION <= rate <= capacity


def test_search_returns_none_if_no_rate_passes():
    assert find_max_rate(lambda _: False, 10, minimum=1) is None


@given(st.lists(st.floats(1e-3, 100), min_size=1), st.sampled_from([0.5, 0.95, 0.99]))
def test_quantile_rounds_up_by_at_most_one_percent(durations_s, quantile):
    histogram = Histogram()
    for duration_s in durations_s:
        histogram.add_duration(duration_s)
    exact_ms = 1000 * sorted(durations_s)[math.ceil(quantile * len(durations_s)) - 1]
    assert exact_ms - 1e-3 <= histogram.compute_quantile_ms(quantile) <= 1.011 * exact_ms


@pytest.mark.parametrize(
    ("changes", "is_accepted"),
    [
        ({"probabilities": [0.204, 0.796]}, True),
        ({"probabilities": [0.8, 0.2]}, False),
        ({"probabilities": [math.nan, 0.8]}, False),
        ({"probabilities": [0.2]}, False),
        ({"novelty": [0.6]}, False),
        ({"label": "normal"}, False),
        ({"model": "ct", "version": "2"}, False),
        ({"version": "2", "probabilities": [0.8, 0.2]}, True),
        ({"version": "2", "probabilities": [8.0, 0.2]}, False),
    ],
)
def test_case_accepts_only_matching_responses(changes, is_accepted):
    assert Case("xray", b"", {"1": RESPONSE}).accepts(RESPONSE._replace(**changes)) == is_accepted


def run_pacer(send, send_times):
    cases = {"xray": [Case("xray", b"", {"1": RESPONSE})]}
    workload = Workload(Target("tensor", ""), cases, {"xray": 1}, timeout_s=600)
    thread = pacer.Pacer(workload, SimpleNamespace(send=lambda *_: send()), send_times, 0)
    thread.run()
    return sorted(thread.drain_samples())


def test_pacer_sends_while_earlier_requests_are_in_flight():
    all_sent = threading.Barrier(5)

    def send_request():
        all_sent.wait(60)
        return RESPONSE

    samples = run_pacer(send_request, [0, 0.05, 0.1, 0.15, 0.2])
    assert [sample.error for sample in samples] == [None] * 5
    assert all(sample.scheduled_s + sample.latency_s >= 0.199 for sample in samples)


def test_pacer_marks_requests_beyond_the_in_flight_limit(monkeypatch):
    monkeypatch.setattr(pacer, "MAX_IN_FLIGHT", 2)
    all_scheduled = threading.Event()

    def generate_times():
        yield from (-3, -2, -1)
        all_scheduled.set()

    samples = run_pacer(lambda: all_scheduled.wait(60) and RESPONSE, generate_times())
    assert [sample.was_queued for sample in samples] == [False, False, True]


def test_latency_counts_from_the_scheduled_time():
    expired, late = run_pacer(lambda: RESPONSE, [-1000, -5])
    assert (expired.error, late.error) == ("not_sent", None)
    assert late.latency_s >= late.send_delay_s >= 5


@pytest.mark.parametrize(
    ("error", "kind"), [(OverloadedError, "overloaded"), (KeyError, "KeyError")]
)
def test_pacer_counts_every_exception(error, kind):
    def raise_error():
        raise error

    assert [sample.error for sample in run_pacer(raise_error, [0])] == [kind]
