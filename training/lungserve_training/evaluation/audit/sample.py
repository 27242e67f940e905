"""Audits the sample: unanswered cases, missing classes, and statistical power."""

from collections import Counter
from collections.abc import Iterator, Sequence

from lungserve.model_card import Card
from lungserve_training.evaluation.bootstrap import MIN_PATIENTS
from lungserve_training.evaluation.report.schema import (
    Estimate,
    Finding,
    GroupMetrics,
    format_count,
    format_error_kind,
)
from lungserve_training.evaluation.scoring import CaseResult
from lungserve_training.evaluation.selection import Selection

CHANCE_AUC = 0.5
_MIN_CLASS_PATIENTS = 30
_MAX_UNANSWERED_FRACTION = 0.1


def count_errors(results: Sequence[CaseResult]) -> Counter[str]:
    return Counter(result.prediction.error for result in results if result.prediction.error)


def check_unanswered(results: Sequence[CaseResult], *, is_complete: bool) -> Iterator[Finding]:
    text = "Every case was answered."
    if errors := count_errors(results):
        kinds = ", ".join(f"{n} {format_error_kind(kind)}" for kind, n in errors.most_common())
        text = (
            f"{errors.total():,} of {format_count(len(results), 'case')} got no label ({kinds}). "
            "They count as errors in sensitivity, specificity, FPR, FNR and accuracy, and as "
            "ties in AUC. PPV, NPV, calibration and correct labels exclude them."
        )
    if frame_count := sum(result.excluded_frame_count for result in results):
        text += f" The client excluded {format_count(frame_count, 'frame')} of clips and volumes."
    is_excessive = errors.total() > _MAX_UNANSWERED_FRACTION * len(results)
    yield Finding(
        check="Unanswered cases",
        level="distrust" if is_excessive else "caution" if errors else "fine",
        text=text,
    )
    if not is_complete:
        yield Finding(
            check="The server failed some requests",
            level="distrust",
            text="The metrics depend on its load as well as on the model. Evaluate again.",
        )


def check_sample(card: Card, selection: Selection) -> Iterator[Finding]:
    patients = Counter(label for label, _ in {(e.label, e.patient) for e in selection.scored})
    if selection.skipped:
        rows = ", ".join(f"{count} {label}" for label, count in selection.skipped.items())
        yield Finding(
            check="Skipped rows",
            level="caution",
            text=f"The model lacks these classes, so their rows were not scored: {rows}. "
            "In production, it would give such patients one of its own classes.",
        )
    if missing := [name for name in card.classes if not patients[name]]:
        yield Finding(
            check="Missing classes",
            level="caution",
            text=f"There is no case of {' or '.join(missing)}. Accuracy, PPV and NPV hold only for "
            "this class distribution, and metrics that need the missing classes are omitted.",
        )
    if small := sorted(f"{n} {name}" for name, n in patients.items() if n < _MIN_CLASS_PATIENTS):
        yield Finding(
            check="Few patients",
            level="caution",
            text=f"Some classes have under {_MIN_CLASS_PATIENTS} patients ({', '.join(small)}). "
            "Rely on the confidence intervals, not the point estimates.",
        )


def check_above_chance(pooled: GroupMetrics) -> Iterator[Finding]:
    for stage, auc in pooled.auc.items():
        if auc.low is None:
            yield Finding(
                check=f"Too few patients, stage {stage}",
                level="distrust",
                text=f"It has under {MIN_PATIENTS} positive or negative patients, so its AUC has "
                "no confidence interval.",
            )
        elif not is_above_chance(auc):
            yield Finding(
                check=f"No better than chance, stage {stage}",
                level="distrust",
                text=f"An AUC of {auc} is not significantly above {CHANCE_AUC}. If that is "
                "unexpected, check the labels and --labels.",
            )


def is_above_chance(auc: Estimate) -> bool:
    return auc.low is not None and auc.low > CHANCE_AUC
