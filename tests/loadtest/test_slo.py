"""SLO checks, baselines, notes and the sweep's recommendation, on synthetic runs."""

import json
from collections import Counter
from pathlib import Path

import pytest
from tritonclient.grpc.model_config_pb2 import ModelConfig

from lungserve.repository.triton_config import apply_tuning
from lungserve_loadtest import slo
from lungserve_loadtest.errors import ConfigError
from lungserve_loadtest.monitor import Monitor, Reading
from lungserve_loadtest.report.builder import build_report
from lungserve_loadtest.report.html import render_html
from lungserve_loadtest.report.schema import Candidate, LoadSettings, Report, Slos
from lungserve_loadtest.statistics import RunStatistics, Sample
from lungserve_loadtest.sweep import build_grid, recommend_tuning
from lungserve_loadtest.tuning import Tuning


def make_report(
    shape="steady",
    per_second=(100,) * 30,
    base_latency_s=0.05,
    memory_mb=(500,) * 30,
    slos=None,
    restart_count=0,
    refused_count=0,
    **last_second_fields,
):
    """From second 20 on, `refused_count` requests per second are refused as overloaded."""
    run = RunStatistics(start_time=0, duration_s=len(per_second), worker_count=1)
    for second, count in enumerate(per_second):
        for index in range(count):
            error = "overloaded" if second >= 20 and index < refused_count else None
            sample = Sample(second + 0.5 * index / count, 0, base_latency_s, "xray", error)
            is_last = second == len(per_second) - 1
            run.add_sample(sample._replace(**last_second_fields) if is_last else sample)
    readings = [Reading(second + 1, Counter(), value) for second, value in enumerate(memory_mb)]
    readings.insert(0, Reading(0, Counter(), None, restart_count))
    settings = LoadSettings(target="tensor", shape=shape, rate=100, duration_s=30, mix={"xray": 1})
    report = build_report(settings, slos or Slos(), run, readings, replica_count=1)
    return report.model_copy(update={"checks": slo.check_run(report)})


def list_failures(checks):
    return [check.text for check in checks if not check.passed]


LENIENT, OVERLOAD = Slos(max_error_share=1), Slos(allow_overload=True)
P99_SLO = Slos(max_error_share=0.05, p99_ms=100)


@pytest.mark.parametrize(
    ("options", "failure"),
    [
        ({}, None),
        ({"slos": Slos(p99_ms=51, min_rate=99)}, None),
        ({"slos": Slos(p95_ms=49)}, "p95"),
        ({"slos": Slos(min_rate=101)}, "rate"),
        ({"per_second": [0, 0]}, "0 of 0"),
        ({"error": "timeout"}, "errors"),
        ({"error": "timeout", "slos": LENIENT}, None),
        ({"error": "wrong_answer", "slos": LENIENT}, "100 answers differed"),
        ({"error": "overloaded", "slos": OVERLOAD}, None),
        ({"error": "unavailable", "slos": OVERLOAD}, "errors other than overloaded"),
        ({"error": "timeout", "latency_s": 10, "slos": P99_SLO}, "p99"),
        ({"error": "overloaded", "latency_s": 10, "slos": P99_SLO}, None),
        ({"model": "ct", "latency_s": 1, "slos": Slos(p50_ms=100)}, "ct: p50"),
        ({"model": "ct", "error": "unavailable", "slos": LENIENT}, "ct: 0 of 100"),
        ({"shape": "spike", "error": "overloaded", "slos": OVERLOAD}, "100 errors in the last"),
        ({"shape": "soak", "refused_count": 4, "slos": OVERLOAD}, None),
        ({"shape": "soak", "refused_count": 6, "slos": OVERLOAD}, "throughput"),
        ({"shape": "soak", "per_second": [100] * 20 + [90] * 10}, None),
        ({"shape": "soak", "memory_mb": [500] * 20 + [530] * 10}, "memory"),
        ({"shape": "soak", "memory_mb": [40_000] * 20 + [40_200] * 10}, "memory"),
        ({"shape": "soak", "restart_count": 1}, "1 restarts"),
        ({"shape": "soak", "memory_mb": []}, "memory could not be read"),
    ],
)
def test_run_fails_only_the_expected_check(options, failure):
    failures = list_failures(make_report(**options).checks)
    assert [text[: len(failure)] for text in failures] == ([failure] if failure else [])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"base_latency_s": 0.055}, []),
        ({"base_latency_s": 0.07}, ["p50", "p95", "p99"]),
        ({"per_second": [70] * 30}, ["rate"]),
        ({"error": "overloaded"}, ["errors"]),
    ],
)
def test_regression_against_a_baseline_fails(tmp_path, options, expected):
    # Editors on Windows add a byte order mark.
    (tmp_path / "old.json").write_text(make_report().model_dump_json(), encoding="utf-8-sig")
    checks = slo.check_regression(make_report(**options), Report.load(tmp_path / "old.json"), 0.2)
    assert [text.partition(":")[0] for text in list_failures(checks)] == expected


def test_regression_of_one_model_in_a_mix_fails():
    baseline, report = (
        make_report(per_second=[3000, 20], model="ct", latency_s=value) for value in (0.05, 0.5)
    )
    (failure,) = list_failures(slo.check_regression(report, baseline, 0.2))
    assert failure.startswith("ct: p50")


def test_report_of_release_0_3_0_is_a_valid_baseline():
    path = Path(__file__).with_name("baseline-0.3.0.json")
    baseline = Report.load(path)
    assert json.loads(baseline.model_dump_json()) == json.loads(path.read_text())
    slo.validate_baseline(baseline, baseline.settings, baseline.goals)


def test_failed_run_is_rejected_as_a_baseline():
    with pytest.raises(ConfigError, match="a run that failed"):
        slo.validate_baseline(make_report(slos=Slos(p50_ms=1)), make_report().settings, Slos())


def test_baseline_with_another_shape_is_rejected():
    with pytest.raises(ConfigError, match="shape steady, and this run has ramp"):
        slo.validate_baseline(make_report(), make_report("ramp").settings, Slos())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, None),
        ({"send_delay_s": 0.1}, "The load generator was the bottleneck"),
        ({"send_delay_s": 5, "was_queued": True}, "10 requests waited"),
        ({"slos": OVERLOAD}, "No request was refused"),
        ({"slos": OVERLOAD, "error": "overloaded"}, None),
    ],
)
def test_notes_explain_the_limits_of_a_run(options, expected):
    notes = make_report(per_second=[10, 10], **options).notes
    assert [note[: len(expected)] for note in notes] == ([expected] if expected else [])


@pytest.mark.parametrize(("may_be_balanced", "image_count"), [(False, 7), (True, 0)])
def test_decreasing_counter_means_a_restart_or_a_load_balancer(may_be_balanced, image_count):
    counters = Counter({("xray", "images"): 100})
    monitor = Monitor({"replica": counters.copy}, may_be_balanced=may_be_balanced)
    with monitor.record_readings() as readings:
        counters["xray", "images"] = 7
    assert sum(reading.counters["xray", "images"] for reading in readings) == image_count
    assert sum(reading.restart_count for reading in readings) == (not may_be_balanced)


def make_candidates(rates):
    return [
        Candidate(config=tuning, report=make_report().model_copy(update={"highest_rate": rate}))
        for tuning, rate in zip(build_grid([1, 8], [0, 2], [1, 2]), rates, strict=True)
    ]


def test_sweep_recommends_the_cheapest_of_the_fastest_tunings():
    assert recommend_tuning(make_candidates([101, 100, 104, 60, 105, None])) == Tuning(8, 0, 1)
    assert recommend_tuning(make_candidates([None] * 6)) is None


def test_tuning_overrides_the_triton_config():
    config = ModelConfig(max_batch_size=32, dynamic_batching={"max_queue_delay_microseconds": 9})
    apply_tuning(config, Tuning(8, 0, 1).to_pbtxt())
    expected = ModelConfig(max_batch_size=8, instance_group=[{"count": 1}], dynamic_batching={})
    assert config == expected


def test_html_escapes_text_from_the_server():
    assert "<script>" not in render_html(make_report(model="<script>", error="<script>"))
