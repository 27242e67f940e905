"""The result of an evaluation. Field names are the format of `report.json`."""

from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel

from lungserve.model_card import Card

Level = Literal["distrust", "caution", "fine"]

_ERROR_NAMES = {"not_applicable": "rejected", "too_large": "too large", "timeout": "timed out"}


def format_fraction(value: float) -> str:
    """Format with two decimals, without rounding an inexact value to 0 or 1."""
    return "<0.01" if 0 < value < 0.005 else ">0.99" if 0.995 <= value < 1 else f"{value:.2f}"


def format_signed(value: float) -> str:
    return f"{value:+.3f}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_error_kind(kind: str) -> str:
    return _ERROR_NAMES.get(kind, kind)


class Estimate(BaseModel):
    """A metric, and its confidence interval if there are enough patients."""

    value: float
    low: float | None = None
    high: float | None = None

    def format_interval(self, formatter: Callable[[float], str] = format_fraction) -> str:
        if self.low is None or self.high is None:
            return "too few patients"
        return f"{formatter(self.low)} to {formatter(self.high)}"

    def __str__(self) -> str:
        return f"{format_fraction(self.value)} ({self.format_interval()})"


# An undefined metric is absent.
type Estimates = dict[str, Estimate]
# Columns of equal length, by name.
type Columns = dict[str, list[float]]


class GroupMetrics(BaseModel):
    """The metrics of all cases, or of one source's."""

    cases: int
    patients: int
    # By true class, then by label or error kind.
    confusion: dict[str, dict[str, int]]
    answers: Estimates
    most_probable: Estimates
    classes: dict[str, Estimates]
    # By stage, then by operating point.
    stages: dict[str, dict[str, Estimates]]
    # By stage: on the original images, and with the lungs occluded.
    auc: Estimates
    blacked_out_auc: Estimates
    roc: dict[str, Columns]


class Curves(BaseModel):
    reliability: Columns
    # Accuracy against coverage.
    share_decided: Columns
    sweep: dict[str, Columns]


class Finding(BaseModel):
    check: str
    level: Level
    text: str


class Change(BaseModel):
    """One metric of two versions on the same cases. Positive `harm` is a regression."""

    check: str
    source: str | None
    meaning: str
    old: float
    new: float
    harm: Estimate
    # The confidence level of the interval, such as 0.95.
    level: float
    tolerance: float
    worse: bool


class Comparison(BaseModel):
    version: str
    worse: bool
    # The failed leakage checks. With any, no version passes.
    leaks: list[str]
    changes: list[Change]


class CaseRecord(BaseModel):
    paths: list[str]
    patient: str
    source: str
    truth: str
    label: str | None
    error: str | None
    probabilities: dict[str, float]


class Details(BaseModel):
    """All data that identifies a patient or a file. It is stored only on request."""

    cases: list[CaseRecord]
    shared_patients: list[str]
    copies: list[tuple[str, str]]


class Report(BaseModel):
    format: Literal[1] = 1
    model: str
    version: str
    operating_point: str
    split: str
    # The number of unanswered cases, by error kind.
    errors: dict[str, int]
    # False if the server failed a request to either version.
    complete: bool
    trusted: bool
    findings: list[Finding]
    pooled: GroupMetrics
    sources: dict[str, GroupMetrics]
    source_alone_auc: Estimates
    curves: Curves
    against: Comparison | None
    card: Card
    details: Details | None

    def get_failure_reason(self) -> str | None:
        """Return why this evaluation must block a rollout, or None if it need not."""
        if not self.complete:
            return "the server failed some requests. Evaluate again."
        if self.pooled.answers["unanswered"].value == 1:
            return f"no case was answered. Check that the data's modality is {self.model}."
        if self.against and self.against.worse:
            return f"version {self.version} is worse than version {self.against.version}."
        if self.against and self.against.leaks:
            return (
                f"this data cannot validate version {self.version}, because of data leakage "
                f"({'; '.join(self.against.leaks).lower()}). Compare on unseen patients."
            )
        return None
