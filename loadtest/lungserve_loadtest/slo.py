"""Checks of a report against its SLOs, the criteria of its shape, and a baseline."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from lungserve import OverloadedError
from lungserve_loadtest.errors import ConfigError
from lungserve_loadtest.report.schema import (
    Check,
    LoadSettings,
    Metrics,
    Report,
    SecondMetrics,
    Slos,
)
from lungserve_loadtest.statistics import WRONG_ANSWER

_MAX_SOAK_DRIFT = 0.05
# On a large host, a relative limit alone would hide any leak.
_MAX_SOAK_GROWTH_MB = 100
_SOAK_WINDOW_S = 60
# With fewer samples above it, a percentile is too noisy to compare.
_MIN_TAIL_COUNT = 10
_LATENCY_NOISE_MS = 2.0
_ERROR_RATE_NOISE = 0.01
_QUANTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99}


def check_slos(report: Report) -> list[Check]:
    """Check errors and latency, in total and for each model."""
    slos = report.goals
    by_model = {model: _check_metrics(metrics, slos) for model, metrics in report.by_model.items()}
    return [*_check_metrics(report.total, slos), *_select_model_failures(report, by_model)]


def check_run(report: Report) -> list[Check]:
    """Run every check that needs no baseline."""
    checks = check_slos(report)
    if report.steps:
        wrong = sum(step.errors.get(WRONG_ANSWER, 0) for step in report.steps)
        checks.append(
            Check(text=f"{wrong} wrong answers in all steps of the search", passed=not wrong)
        )
    if (minimum := report.goals.min_rate) is not None:
        text = f"rate: {report.rate:.1f}/s, at least {minimum:g}"
        checks.append(Check(text=text, passed=report.rate >= minimum))
    if report.settings.shape == "soak":
        checks += _check_soak(report.seconds)
        # A restart frees leaked memory, and the client's retries can hide it.
        checks.append(Check(text=f"{report.restarts} restarts", passed=not report.restarts))
    if report.settings.shape == "spike":
        checks.append(_check_recovery(report.seconds))
    if report.interrupted and report.settings.shape != "web":
        checks.append(Check(text="the run was interrupted", passed=False))
    return checks


def validate_baseline(baseline: Report, settings: LoadSettings, slos: Slos) -> None:
    """Raise `ConfigError` if `baseline` failed, or was measured under another load."""
    current, saved = dict(settings), dict(baseline.settings)
    del current["duration_s"]
    if settings.shape == "search":
        # The result of a search depends on its SLOs, but not on its starting rate.
        current, saved = current | dict(slos), saved | dict(baseline.goals)
        del current["rate"], current["min_rate"]
    for name, value in current.items():
        if saved[name] != value:
            raise ConfigError(f"the baseline has {name} {saved[name]}, and this run has {value}.")
    if not baseline.passed:
        raise ConfigError("the baseline is from a run that failed. Save one that passes.")


def check_regression(report: Report, baseline: Report, tolerance: float) -> list[Check]:
    """Check that rate, errors and latency are within the fraction `tolerance` of `baseline`."""
    checks = [
        Check(
            text=f"rate: {report.rate:.1f}/s, baseline {baseline.rate:.1f}",
            passed=report.rate >= (1 - tolerance) * baseline.rate,
        )
    ]
    if report.steps:
        # Two searches end at different rates, so their latencies are not comparable.
        return checks
    by_model = {
        model: _compare_metrics(metrics, baseline.by_model[model], tolerance)
        for model, metrics in report.by_model.items()
        if model in baseline.by_model and metrics.offered >= 2 * _MIN_TAIL_COUNT
    }
    checks += _compare_metrics(report.total, baseline.total, tolerance)
    return checks + _select_model_failures(report, by_model)


def _select_model_failures(report: Report, by_model: Mapping[str, Iterator[Check]]) -> list[Check]:
    """A model with a small weight in the mix can fail without affecting the total."""
    return [
        Check(text=f"{model}: {check.text}", passed=False)
        for model, checks in by_model.items()
        for check in checks
        if not check.passed and len(report.by_model) > 1
    ]


def _check_metrics(metrics: Metrics, slos: Slos) -> Iterator[Check]:
    text = f"{metrics.answered} of {metrics.offered} requests succeeded"
    yield Check(text=text, passed=metrics.answered > 0)
    wrong = metrics.errors.get(WRONG_ANSWER, 0)
    yield Check(text=f"{wrong} answers differed from the idle server's", passed=not wrong)
    excluded = OverloadedError.kind if slos.allow_overload else None
    error_rate, limit = metrics.compute_error_rate(excluded), slos.max_error_share
    label = f"errors other than {excluded}" if excluded else "errors"
    yield Check(text=f"{label}: {error_rate:.2%}, at most {limit:.2%}", passed=error_rate <= limit)
    for name in _QUANTILES:
        value, limit = getattr(metrics, f"{name}_ms"), getattr(slos, f"{name}_ms")
        if limit is not None and value is not None:
            yield Check(text=f"{name}: {value:.1f} ms, at most {limit:g}", passed=value <= limit)


def _compare_metrics(current: Metrics, baseline: Metrics, tolerance: float) -> Iterator[Check]:
    value, saved = current.compute_error_rate(), baseline.compute_error_rate()
    yield Check(
        text=f"errors: {value:.2%}, baseline {saved:.2%}",
        passed=value <= (1 + tolerance) * saved + _ERROR_RATE_NOISE,
    )
    for name, quantile in _QUANTILES.items():
        value, saved = getattr(current, f"{name}_ms"), getattr(baseline, f"{name}_ms")
        tail_count = round((1 - quantile) * min(current.answered, baseline.answered))
        if value is not None and (tail_count >= _MIN_TAIL_COUNT or name == "p50"):
            yield Check(
                text=f"{name}: {value:.1f} ms, baseline {saved:.1f}",
                passed=value <= max((1 + tolerance) * saved, saved + _LATENCY_NOISE_MS),
            )


def _check_soak(seconds: Sequence[SecondMetrics]) -> Iterator[Check]:
    window_s = max(1, min(_SOAK_WINDOW_S, len(seconds) // 3))

    def compute_window_means(field: str) -> tuple[float, float]:
        """Return the means of the first and the last window; NaN for one without values."""
        first, last = (
            [value for second in window if (value := getattr(second, field)) is not None]
            for window in (seconds[:window_s], seconds[-window_s:])
        )
        return fmean(first or [math.nan]), fmean(last or [math.nan])

    first_offered, last_offered = compute_window_means("offered")
    # Poisson arrivals can offer fewer requests in the last window.
    offered_ratio = min(1, last_offered / first_offered) if first_offered else 1
    first, last = compute_window_means("achieved_rate")
    yield Check(
        text=f"throughput: {last:.1f}/s in the last {window_s} s, {first:.1f} in the first",
        passed=offered_ratio * first - last <= _MAX_SOAK_DRIFT * first,
    )
    first, last = compute_window_means("memory_mb")
    text = f"memory: {last:.1f} MB in the last {window_s} s, {first:.1f} in the first"
    yield Check(
        text="memory could not be read: pass --metrics" if math.isnan(last - first) else text,
        passed=last - first <= min(_MAX_SOAK_DRIFT * first, _MAX_SOAK_GROWTH_MB),
    )


def _check_recovery(seconds: Sequence[SecondMetrics]) -> Check:
    """Errors may be allowed during a spike, but not in the last fifth of the run."""
    window = seconds[-max(1, len(seconds) // 5) :]
    error_count = sum(sum(second.errors.values()) for second in window)
    return Check(text=f"{error_count} errors in the last {len(window)} s", passed=not error_count)
