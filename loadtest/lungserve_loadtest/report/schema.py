"""The JSON report. Saved reports are baselines, so the field names must not change."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, computed_field

from lungserve_loadtest.errors import ConfigError
from lungserve_loadtest.tuning import Tuning


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class LoadSettings(_FrozenModel):
    """The offered load. Rates are in requests per second."""

    target: str
    shape: str
    rate: float
    peak: float = 0
    duration_s: float
    mix: dict[str, float]
    batch: int = 1
    poisson: bool = False


class Slos(_FrozenModel):
    p50_ms: float | None = None
    p95_ms: float | None = None
    p99_ms: float | None = None
    max_error_share: float = 0.0
    allow_overload: bool = False
    min_rate: float | None = None


class Metrics(_FrozenModel):
    """Percentiles cover correct responses and timeouts; `error_p99_ms` covers all errors."""

    offered: int
    answered: int
    offered_rate: float
    achieved_rate: float
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    errors: dict[str, int]
    error_p99_ms: float | None

    def compute_error_rate(self, excluded_kind: str | None = None) -> float:
        error_count = sum(count for kind, count in self.errors.items() if kind != excluded_kind)
        return error_count / max(1, self.offered)


class BatchingMetrics(_FrozenModel):
    """Means from Triton's counters."""

    batch_size: float | None = None
    queue_ms: float | None = None


class SecondMetrics(Metrics, BatchingMetrics):
    """The requests scheduled in one second. `achieved_rate` counts those that completed in it."""

    memory_mb: float | None = None


class GeneratorMetrics(_FrozenModel):
    workers: int
    late_share: float
    worker_cpu: float
    is_limit: bool


class Check(_FrozenModel):
    text: str
    passed: bool


class SearchStep(Metrics):
    """One rate of a search. `held` is whether it met the SLOs."""

    rate: float
    held: bool
    generator_was_limit: bool


class Report(_FrozenModel):
    """After a search, the metrics are those of the highest passing rate."""

    format: Literal[1] = 1
    settings: LoadSettings
    goals: Slos
    total: Metrics
    by_model: dict[str, Metrics]
    triton: dict[str, BatchingMetrics]
    replicas: int
    restarts: int
    generator: GeneratorMetrics
    interrupted: bool
    steps: list[SearchStep] = []
    highest_rate: float | None = None
    checks: list[Check] = []
    notes: list[str] = []
    seconds: list[SecondMetrics]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def rate(self) -> float:
        """The result of a search, or the achieved rate of any other run."""
        return (self.highest_rate or 0) if self.steps else self.total.achieved_rate

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}.") from error
        except (ValidationError, UnicodeError) as error:
            raise ConfigError(f"{path} is not a report of `lungserve loadtest --json`.") from error


class Candidate(_FrozenModel):
    config: Tuning
    report: Report

    @property
    def rate(self) -> float:
        return (self.report.highest_rate or 0) if self.report.passed else 0


class SweepReport(_FrozenModel):
    recommended: Tuning | None
    candidates: list[Candidate]
