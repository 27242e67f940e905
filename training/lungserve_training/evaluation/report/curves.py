"""Computes the points of the report's charts."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import roc_curve

from lungserve.imaging.limits import sample_indices
from lungserve.model_card import Stage
from lungserve.utils.types import Array
from lungserve_training.evaluation.card_metrics import Scores, get_class_masks
from lungserve_training.evaluation.metrics import assign_confidence_bins
from lungserve_training.evaluation.report.schema import Columns, Curves

_MAX_POINTS = 200
_THRESHOLDS = np.linspace(0, 1, 101)


def compute_curves(scores: Scores) -> Curves:
    correct = (scores.truth == scores.most_probable)[scores.is_scored]
    confidence = scores.confidence[scores.is_scored]
    return Curves(
        reliability=_compute_reliability(confidence, correct),
        share_decided=_compute_coverage(confidence, correct, len(scores.truth)),
        sweep={
            stage.name: _sweep_thresholds(scores, stage)
            for stage in scores.card.stages
            if np.any(get_class_masks(stage, scores.truth))
        },
    )


def compute_roc_curves(scores: Scores) -> dict[str, Columns]:
    """Return the ROC curve of the answered cases, for each stage with positives and negatives."""
    curves = {}
    for stage in scores.card.stages:
        positive, negative = np.array(get_class_masks(stage, scores.truth)) & scores.is_scored
        if positive.any() and negative.any():
            included = positive | negative
            fpr, tpr, _ = roc_curve(positive[included], scores.by_stage[stage.name][included])
            points = _sample_points(len(fpr))
            curves[stage.name] = _to_columns(fpr=fpr[points], sensitivity=tpr[points])
    return curves


def _sweep_thresholds(scores: Scores, stage: Stage) -> Columns:
    weights = np.ones((1, len(scores.truth)))
    points = [scores.compute_stage_metrics(weights, stage, threshold) for threshold in _THRESHOLDS]
    defined = [name for name in ("sensitivity", "specificity") if not np.isnan(points[0][name][0])]
    columns = {name: [point[name][0] for point in points] for name in defined}
    return _to_columns(threshold=_THRESHOLDS, **columns)


def _compute_reliability(confidence: Array, correct: Array) -> Columns:
    bins = assign_confidence_bins(confidence).astype(float)
    bins = bins[:, bins.any(axis=0)]
    counts = bins.sum(axis=0)
    return _to_columns(
        confidence=confidence @ bins / counts, accuracy=correct @ bins / counts, cases=counts
    )


def _compute_coverage(confidence: Array, correct: Array, case_count: int) -> Columns:
    """Return the accuracy and the coverage at each distinct confidence threshold."""
    order = np.argsort(-confidence)
    ends = np.flatnonzero(np.diff(confidence[order], append=-1))
    ends = ends[_sample_points(len(ends))]
    accuracy = np.cumsum(correct[order])[ends] / (ends + 1)
    return _to_columns(share=(ends + 1) / case_count, accuracy=accuracy)


def _sample_points(count: int) -> list[int]:
    """Return about `_MAX_POINTS` indices of a curve's points, including both ends."""
    return sorted({0, *sample_indices(count, _MAX_POINTS), count - 1}) if count else []


def _to_columns(**columns: ArrayLike) -> Columns:
    return {name: np.asarray(values, float).round(4).tolist() for name, values in columns.items()}
