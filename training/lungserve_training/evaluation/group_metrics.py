"""All metrics of one group of cases, with confidence intervals."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from copy import replace
from functools import partial

import numpy as np

from lungserve.model_card import Card, Stage
from lungserve.utils.types import Array
from lungserve_training.evaluation import card_metrics
from lungserve_training.evaluation.bootstrap import PatientBootstrap
from lungserve_training.evaluation.card_metrics import Scores, get_class_masks
from lungserve_training.evaluation.metrics import Metrics, compute_fraction
from lungserve_training.evaluation.report.curves import compute_roc_curves
from lungserve_training.evaluation.report.schema import Estimates, GroupMetrics
from lungserve_training.evaluation.scoring import CasePrediction, CaseResult


def build_scores(
    card: Card, results: Sequence[CaseResult], predictions: Sequence[CasePrediction]
) -> Scores:
    """A model without stages gets a one-vs-rest stage per class."""
    pairs = zip(results, predictions, strict=True)
    cases = [(result.example.label, prediction.probabilities) for result, prediction in pairs]
    return Scores.from_cases(card if card.stages else _use_one_vs_rest_stages(card), cases)


def compute_group_metrics(card: Card, results: Sequence[CaseResult]) -> GroupMetrics:
    bootstrap = PatientBootstrap([result.example.patient for result in results])
    predictions = [result.prediction for result in results]
    scores = build_scores(card, results, predictions)
    occluded_scores = build_scores(card, results, [result.occluded for result in results])
    labels = np.array([prediction.label for prediction in predictions])
    confusion: dict[str, Counter[str]] = defaultdict(Counter)
    for result in results:
        confusion[result.example.label][result.prediction.label or result.prediction.error] += 1
    classes = [name for name in card.classes if name in confusion]
    stage_auc = _estimate_auc(bootstrap, scores)
    one_vs_rest_scores = build_scores(_use_one_vs_rest_stages(card), results, predictions)
    class_auc = _estimate_auc(bootstrap, one_vs_rest_scores)

    def estimate_rates(compute: partial[Metrics], name: str, aucs: Estimates) -> Estimates:
        return bootstrap.estimate(compute) | ({"auc": aucs[name]} if name in aucs else {})

    return GroupMetrics(
        cases=len(results),
        patients=bootstrap.patient_count,
        confusion={name: dict(confusion[name]) for name in classes},
        answers=bootstrap.estimate(partial(_compute_served_metrics, card, scores.truth, labels)),
        most_probable=bootstrap.estimate(
            scores.compute_overall_metrics, [scores.truth == name for name in classes]
        ),
        classes={
            name: estimate_rates(partial(scores.compute_class_metrics, name=name), name, class_auc)
            for name in classes
        },
        stages={
            stage.name: {
                point: estimate_rates(
                    partial(
                        scores.compute_stage_metrics, stage=stage, threshold=band.high, low=band.low
                    ),
                    stage.name,
                    stage_auc,
                )
                for point, band in stage.bands.items()
            }
            for stage in card.stages
            if np.any(get_class_masks(stage, scores.truth))
        },
        auc=stage_auc,
        blacked_out_auc=_estimate_auc(bootstrap, occluded_scores),
        roc=compute_roc_curves(scores),
    )


def estimate_source_only_auc(card: Card, results: Sequence[CaseResult]) -> Estimates:
    """Return the AUC of a baseline that predicts each source's class frequencies."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for result in results:
        counts[result.example.source][result.example.label] += 1
    priors = {
        source: CasePrediction(probabilities={n: count[n] / count.total() for n in card.classes})
        for source, count in counts.items()
    }
    scores = build_scores(card, results, [priors[result.example.source] for result in results])
    return _estimate_auc(PatientBootstrap([result.example.patient for result in results]), scores)


def _compute_served_metrics(card: Card, truth: Array, labels: Array, weights: Array) -> Metrics:
    """Return the metrics of the labels that users get. An empty label is a rejection or error."""
    return {
        **card_metrics.compute_label_metrics(card, truth, labels, weights),
        "wrong": compute_fraction(weights, card_metrics.is_wrong(card, truth, labels)),
        "unanswered": compute_fraction(weights, labels == ""),
        **card_metrics.compute_confusion_rates(card, truth, labels, weights),
    }


def _estimate_auc(bootstrap: PatientBootstrap, scores: Scores) -> Estimates:
    """Return the AUC of each stage that has both positives and negatives."""

    def compute_auc(stage: Stage, weights: Array) -> Metrics:
        return {"auc": scores.compute_auc(weights, stage)}

    return {
        stage.name: estimate
        for stage in scores.card.stages
        for estimate in bootstrap.estimate(
            partial(compute_auc, stage), get_class_masks(stage, scores.truth)
        ).values()
    }


def _use_one_vs_rest_stages(card: Card) -> Card:
    stages = tuple(
        Stage(
            name=name,
            positive=(name,),
            negative=tuple(n for n in card.classes if n != name),
            undecided="",
        )
        for name in card.classes
    )
    return replace(card, stages=stages)
