"""Runs an evaluation: scores the selected cases, audits them, and builds the report."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import get_args

from rich.progress import Progress

from lungserve.inference.thresholds import DEFAULT_OPERATING_POINT, select_bands
from lungserve.utils.concurrency import map_in_order
from lungserve_training.errors import TrainingError
from lungserve_training.evaluation.audit import leakage, sample, shortcuts
from lungserve_training.evaluation.group_metrics import (
    build_scores,
    compute_group_metrics,
    estimate_source_only_auc,
)
from lungserve_training.evaluation.regression_check import compare_versions, validate_comparison
from lungserve_training.evaluation.report.curves import compute_curves
from lungserve_training.evaluation.report.schema import CaseRecord, Details, Level, Report
from lungserve_training.evaluation.scoring import CaseResult, PinnedModel, score_case
from lungserve_training.evaluation.selection import Selection, get_source_name, map_to_classes


@dataclass(frozen=True, slots=True)
class EvaluationConfig:
    operating_point: str = DEFAULT_OPERATING_POINT
    skip_unknown: bool = False
    include_details: bool = False
    tolerances: Mapping[str, float] = field(default_factory=dict)


def evaluate_model(
    selection: Selection,
    new: PinnedModel,
    old: PinnedModel | None,
    config: EvaluationConfig,
    progress: Progress,
) -> Report:
    """Score `new`, and compare it with `old` if that is given.

    Raises:
        TrainingError, ValueError: The request is invalid. No image has been sent.
        ServerError: The server is unavailable, or rejects the credentials.
    """
    for model in filter(None, (new, old)):
        select_bands(model.card, config.operating_point)
    if old and (old.version, old.card) == (new.version, new.card):
        raise TrainingError(
            f"Version {new.version} would be compared with itself. Name the new one with --version."
        )
    selection = map_to_classes(new.card, selection, skip_unknown=config.skip_unknown)
    if old:
        labels = {example.label for example in selection.scored}
        validate_comparison(new.card, old.card, labels, config.tolerances)

    cases, results, described = selection.group_by_case(), [], []
    score = partial(score_case, new=new, old=old, operating_point=config.operating_point)
    has_partitions = leakage.has_partitions(selection)
    scored = map_in_order(score, cases)
    for result, frames in progress.track(scored, len(cases), description="Scoring"):
        results.append(result)
        described += frames if has_partitions else []
    others = map_in_order(leakage.describe_file, selection.others)
    for frames in progress.track(others, len(selection.others), description="Checking leakage"):
        described += frames
    leaks = leakage.find_leaks(selection, described)
    return _build_report(selection, new, old, config, results, leaks)


def _build_report(
    selection: Selection,
    new: PinnedModel,
    old: PinnedModel | None,
    config: EvaluationConfig,
    results: Sequence[CaseResult],
    leaks: leakage.Leaks,
) -> Report:
    card = new.card
    by_source = defaultdict(list)
    for result in results:
        by_source[get_source_name(result.example)].append(result)
    pooled = compute_group_metrics(card, results)
    sources = {
        name: pooled if len(by_source) == 1 else compute_group_metrics(card, by_source[name])
        for name in sorted(by_source)
    }
    source_only_auc = estimate_source_only_auc(card, results) if len(sources) > 1 else {}
    is_complete = not any(
        prediction and prediction.is_server_error
        for result in results
        for prediction in (result.prediction, result.baseline, result.occluded)
    )
    leakage_findings = [
        *leakage.check_training_overlap(card, selection),
        *leakage.check_leaks(selection, leaks),
    ]
    findings = [
        *leakage_findings,
        *(leakage.check_baseline_overlap(old.card, old.version, selection) if old else ()),
        *sample.check_unanswered(results, is_complete=is_complete),
        *sample.check_sample(card, selection),
        *sample.check_above_chance(pooled),
        *shortcuts.check_source_baseline(pooled, sources, source_only_auc),
        *shortcuts.check_occlusion(pooled),
        *shortcuts.check_site_validation(card, sources),
        *shortcuts.check_external_sources(card, sources),
    ]
    comparison = None
    if old:
        failed = sorted({item.check for item in leakage_findings if item.level == "distrust"})
        comparison = compare_versions(
            card, old.card, old.version, results, by_source, config.tolerances, failed
        )
    return Report(
        model=new.modality,
        version=new.version,
        operating_point=config.operating_point,
        split=selection.split,
        errors=sample.count_errors(results),
        complete=is_complete,
        trusted=all(finding.level != "distrust" for finding in findings),
        findings=sorted(findings, key=lambda finding: get_args(Level).index(finding.level)),
        pooled=pooled,
        sources=sources,
        source_alone_auc=source_only_auc,
        curves=compute_curves(build_scores(card, results, [item.prediction for item in results])),
        against=comparison,
        card=card,
        details=_build_details(results, leaks) if config.include_details else None,
    )


def _build_details(results: Sequence[CaseResult], leaks: leakage.Leaks) -> Details:
    cases = [
        CaseRecord(
            paths=[example.path for example in result.examples],
            patient=result.example.patient,
            source=get_source_name(result.example),
            truth=result.example.label,
            label=result.prediction.label or None,
            error=result.prediction.error or None,
            probabilities=result.prediction.probabilities,
        )
        for result in results
    ]
    return Details(cases=cases, shared_patients=leaks.patients, copies=leaks.near_duplicates)
