"""Fits the temperature and the operating points on held-out patients.

Sources are weighted equally, so that the largest and easiest one cannot set the thresholds.
"""

from bisect import bisect_left
from collections.abc import Sequence
from copy import replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, logsumexp

from lungserve.model_card import Band, Curve, Stage
from lungserve.utils.types import Array
from lungserve_training.evaluation.card_metrics import MIN_CASES_PER_CLASS, Scores, get_class_masks
from lungserve_training.recipes import AbstentionTargets

SCREENING_SENSITIVITY = 0.90
# `cautious` abstains below this probability, however well the validation set separates.
_MIN_CONFIDENCE = 0.7
_DEFAULT_ACCURACY = 0.9
_CURVE_THRESHOLDS = np.linspace(0, 1, 101)


def compute_source_weights(sources: Array, groups: Array) -> Array:
    """Return weights that sum to 1 in each group, divided equally among its sources."""
    weights = np.zeros(len(groups))
    for group in np.unique(groups):
        _, source, counts = np.unique(
            sources[groups == group], return_inverse=True, return_counts=True
        )
        # A source with very few cases gets less than a full weight.
        fractions = 1 / np.maximum(counts[source], MIN_CASES_PER_CLASS)
        weights[groups == group] = fractions / fractions.sum()
    return weights


def fit_temperature(
    logits: Array, targets: Array, sources: Array | None = None, groups: Array | None = None
) -> tuple[float, float]:
    """Return the temperature that minimizes the class-balanced log loss, and that loss.

    `groups` maps each class to a group. Confusing the classes of one group then has no loss.
    """
    groups = np.arange(logits.shape[1]) if groups is None else groups
    targets = groups[targets]
    weights = compute_source_weights(
        np.zeros(len(targets)) if sources is None else sources, targets
    )

    def compute_loss(temperature: float) -> float:
        log_probabilities = log_softmax(logits / temperature, axis=1)
        scores = logsumexp(log_probabilities, axis=1, b=groups == targets[:, np.newaxis])
        return float(-np.average(scores, weights=weights))

    best = minimize_scalar(compute_loss, bounds=(0.5, 10), method="bounded")
    return float(best.x), float(best.fun)


def build_stages(classes: Sequence[str]) -> list[Stage]:
    """Return the stages `ill`, `covid` and `viral`, as far as `classes` allows, without bands."""
    stages: list[Stage] = []
    ill = tuple(name for name in classes if name != "normal")
    if "normal" in classes:
        stages.append(
            Stage(name="ill", positive=ill, negative=("normal",), undecided="inconclusive")
        )
    if "covid" in ill and len(ill) > 1:
        others = tuple(name for name in ill if name != "covid")
        undecided = "abnormal" if stages else "inconclusive"
        stages.append(
            Stage(name="covid", positive=("covid",), negative=others, undecided=undecided)
        )
    if {"bacterial", "viral"} == set(ill) - {"covid"}:
        undecided = "pneumonia" if stages else "inconclusive"
        stages.append(
            Stage(name="viral", positive=("viral",), negative=("bacterial",), undecided=undecided)
        )
    return stages


def fit_bands(stage: Stage, cases: Scores, sources: Array, targets: AbstentionTargets) -> Stage:
    """Return `stage` with the bands of the `cautious` and `screening` operating points."""
    scores, positive, weights = _select_stage_cases(stage, cases, sources)
    candidates = np.sort([0.5, *scores[positive & (scores < 0.5)]])[::-1]

    def meets_sensitivity(threshold: float) -> bool:
        return bool(weights[positive & (scores >= threshold)].sum() >= SCREENING_SENSITIVITY)

    screening = 0.5
    if positive.any():
        screening = candidates[bisect_left(candidates, True, key=meets_sensitivity)]
    error_limits, confidence = targets.error_limits.get(stage.name), _MIN_CONFIDENCE
    if targets.accuracy or not error_limits:
        accuracy = targets.accuracy or _DEFAULT_ACCURACY
        confidence = _find_min_confidence(scores, positive, weights, accuracy)
    low, high = 1 - confidence, confidence
    if error_limits:
        bottom = _find_threshold(scores[positive], weights[positive], error_limits.false_negative)
        top = -_find_threshold(-scores[~positive], weights[~positive], error_limits.false_positive)
        low, high = min(low, bottom), max(high, np.nextafter(top, 1))
    # Without held-out cases of one side, nothing shows how often the other side's label is wrong.
    low, high = low if positive.any() else 0, 1 if positive.all() else high
    for true_class, limits in targets.mistakes.items():
        for label, limit in limits.items():
            for sorted_scores in _sort_scores_by_source(
                cases.by_stage[stage.name], cases.truth == true_class, sources
            ):
                max_errors = int(limit * len(sorted_scores))
                if true_class in stage.positive and label in stage.negative:
                    low = min(low, sorted_scores[max_errors])
                if true_class in stage.negative and label in stage.positive:
                    high = max(high, np.nextafter(sorted_scores[-1 - max_errors], 1))
    bands = {
        "cautious": Band(low=low, high=high),
        "screening": Band(low=screening, high=screening),
    }
    return replace(stage, bands=bands)


def widen_cautious_band(stage: Stage, other: Stage) -> Stage:
    """Return `stage`, abstaining also wherever the `cautious` band of `other` does."""
    bands = stage.bands["cautious"], other.bands["cautious"]
    widest = replace(bands[0], low=min(b.low for b in bands), high=max(b.high for b in bands))
    return replace(stage, bands=stage.bands | {"cautious": widest})


def compute_threshold_curve(stage: Stage, cases: Scores, sources: Array) -> Curve:
    scores, positive, weights = _select_stage_cases(stage, cases, sources)
    predicted = scores >= _CURVE_THRESHOLDS[:, np.newaxis]
    return Curve(
        sensitivity=((predicted & positive) @ weights).round(3).tolist(),
        specificity=((~predicted & ~positive) @ weights).round(3).tolist(),
    )


def require_unanimity(stage: Stage) -> Stage:
    """Make `cautious` abstain if ensemble members disagree. `unanimous` has only that rule."""
    bands = {
        "cautious": replace(stage.bands["cautious"], unanimous=True),
        "unanimous": Band(low=0.5, high=0.5, unanimous=True),
    }
    return replace(stage, bands=stage.bands | bands)


def _select_stage_cases(stage: Stage, cases: Scores, sources: Array) -> tuple[Array, Array, Array]:
    """Return the scores, the positive mask and the weights of the cases in the stage's classes."""
    positive, negative = get_class_masks(stage, cases.truth)
    rows = positive | negative
    weights = compute_source_weights(sources[rows], positive[rows])
    return cases.by_stage[stage.name][rows], positive[rows], weights


def _find_threshold(scores: Array, weights: Array, limit: float) -> float:
    """Return the highest of `scores` that has at most the fraction `limit` of `weights` below."""
    if not len(scores):
        return 0.0
    order = np.argsort(scores)
    below = (np.cumsum(weights[order]) - weights[order]) / weights.sum()
    return float(scores[order][below <= limit][-1])


def _find_min_confidence(scores: Array, positive: Array, weights: Array, accuracy: float) -> float:
    """Return the lowest confidence threshold at which the decided cases reach `accuracy`."""
    confidence = np.maximum(scores, 1 - scores)
    order = np.argsort(-confidence)
    correct = np.cumsum((weights * ((scores >= 0.5) == positive))[order])
    confidence = confidence[order]
    # A threshold cannot separate cases of equal confidence.
    is_boundary = np.append(np.diff(confidence) < 0, True) & (confidence >= _MIN_CONFIDENCE)
    eligible = is_boundary & (correct >= accuracy * np.cumsum(weights[order]))
    undecided = confidence[np.flatnonzero(eligible)[-1] + 1 :] if eligible.any() else confidence
    return float(min(1, max(_MIN_CONFIDENCE, undecided.max(initial=0) + 1e-9)))


def _sort_scores_by_source(scores: Array, rows: Array, sources: Array) -> list[Array]:
    """Return the sorted scores of `rows`: pooled, and for each source with enough cases."""
    parts = [scores[rows & (sources == source)] for source in np.unique(sources)]
    eligible = [part for part in parts if len(part) >= MIN_CASES_PER_CLASS]
    return [np.sort(part) for part in (scores[rows], *eligible) if len(part)]
