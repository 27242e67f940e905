"""Tests whether a new version is worse than an old one, with a paired bootstrap over patients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from pydantic import TypeAdapter, ValidationError

from lungserve.model_card import Card, Probability, Stage
from lungserve.utils.types import Array
from lungserve_training.errors import TrainingError
from lungserve_training.evaluation import card_metrics
from lungserve_training.evaluation.bootstrap import TAIL_PROBABILITY, PatientBootstrap
from lungserve_training.evaluation.card_metrics import Scores, get_class_masks
from lungserve_training.evaluation.group_metrics import build_scores
from lungserve_training.evaluation.metrics import Metrics, compute_fraction
from lungserve_training.evaluation.report.schema import Change, Comparison, Estimate
from lungserve_training.evaluation.scoring import CasePrediction, CaseResult

DEFAULT_TOLERANCE = 0.01
# A regression this far past the tolerance fails even if it is not significant. Otherwise a small
# dataset would pass any version, for lack of statistical power.
MAX_REGRESSION = 0.10
# The same for false negatives, which cost the most: one in 40 passes, and two fail.
MAX_MISS_REGRESSION = 0.03
# Sources are many and small, so some would fail the pooled rule by chance. Within a source, the
# whole interval must lie this far past the tolerance.
SOURCE_MARGIN = 0.05
# Bonferroni-corrected over all checks, except those of false negatives, which stay sensitive.
FAMILYWISE_ALPHA = 0.05
# The key in `tolerances` for checks that have no key of their own.
_ALL_CHECKS = ""


@dataclass(frozen=True, slots=True)
class _Predictions:
    """One version's results. Its methods return one value per row of `weights`."""

    card: Card
    scores: Scores
    labels: Array

    def compute_unanswered_rate(self, weights: Array) -> Array:
        return compute_fraction(weights, self.labels == "")

    def compute_abstention_rate(self, weights: Array) -> Array:
        return compute_fraction(weights, ~np.isin(self.labels, ["", *self.card.classes]))

    def compute_error_rate(self, weights: Array) -> Array:
        is_wrong = card_metrics.is_wrong(self.card, self.scores.truth, self.labels)
        return compute_fraction(weights, is_wrong)

    def compute_accuracy(self, weights: Array) -> Array:
        return compute_fraction(weights, self.scores.truth == self.scores.most_probable)

    def compute_auc(self, weights: Array, stage: Stage) -> Array:
        return self.scores.compute_auc(weights, stage)

    def compute_label_rate(
        self, weights: Array, actual: Sequence[str], predicted: Sequence[str]
    ) -> Array:
        """Return the fraction of the classes `actual` whose label implies one of `predicted`."""
        classes_by_label = card_metrics.get_classes_by_label(self.card)
        labels = [label for label, names in classes_by_label.items() if {*names} <= {*predicted}]
        subset = np.isin(self.scores.truth, actual)
        return compute_fraction(weights, np.isin(self.labels, labels), subset)


@dataclass(frozen=True, slots=True)
class _Check:
    description: str
    compute: Callable[[_Predictions, Array], Array]
    higher_is_better: bool = False
    stage: Stage | None = None
    counts_misses: bool = False


def parse_tolerances(arguments: Iterable[str]) -> dict[str, float]:
    """Parse values of the form `[CHECK=]FRACTION`."""
    tolerances = {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        try:
            tolerances[name] = TypeAdapter(Probability).validate_python(text)
        except ValidationError as error:
            raise TrainingError(f"--tolerance must be from 0 to 1, not {text!r}.") from error
    return tolerances


def validate_comparison(
    new: Card, old: Card, labels: Iterable[str], tolerances: Mapping[str, float]
) -> None:
    if set(new.classes) != set(old.classes):
        raise TrainingError(
            f"The versions cannot be compared: one has the classes {', '.join(new.classes)}, "
            f"and the other {', '.join(old.classes)}."
        )
    if missing := set(new.classes) - set(labels):
        raise TrainingError(
            f"No case of {' or '.join(sorted(missing))} would be scored, so a version that never "
            "predicts it could pass. Compare versions on data with every class."
        )
    names = _build_checks(new)
    if unknown := set(tolerances) - {_ALL_CHECKS, *names}:
        raise TrainingError(f"No check is named {min(unknown)}. Choose from: {', '.join(names)}.")


def compare_versions(
    new: Card,
    old: Card,
    old_version: str,
    results: Sequence[CaseResult],
    results_by_source: Mapping[str, Sequence[CaseResult]],
    tolerances: Mapping[str, float],
    leaks: Sequence[str] = (),
) -> Comparison:
    """Return every pooled change, and the failed checks of each source."""
    changes = _compute_changes(new, old, results, None, tolerances)
    for source, subset in results_by_source.items() if len(results_by_source) > 1 else ():
        changes += [c for c in _compute_changes(new, old, subset, source, tolerances) if c.worse]
    is_worse = any(change.worse for change in changes)
    return Comparison(version=old_version, worse=is_worse, leaks=list(leaks), changes=changes)


def _build_checks(card: Card) -> dict[str, _Check]:
    def check_labels(actual: Sequence[str], predicted: Sequence[str], **options: bool) -> _Check:
        compute = partial(_Predictions.compute_label_rate, actual=actual, predicted=predicted)
        description = f"{' or '.join(actual)} labelled {' or '.join(predicted)}"
        return _Check(description, compute, stage=None, **options)

    checks = {
        "unanswered": _Check("rejected or failed", _Predictions.compute_unanswered_rate),
        "undecided": _Check("abstained", _Predictions.compute_abstention_rate),
        "wrong": _Check("wrong label", _Predictions.compute_error_rate),
        "accuracy": _Check("top-1 accuracy", _Predictions.compute_accuracy, higher_is_better=True),
    }
    # A rare class can turn entirely `inconclusive` without moving any rate over all cases.
    for name in card.classes:
        checks[f"{name}_found"] = check_labels([name], [name], higher_is_better=True)
    for stage in card.stages:
        # A stage's positives can be missed in an earlier stage too.
        others = [name for name in card.classes if name not in stage.positive]
        checks[f"{stage.name}_missed"] = check_labels(stage.positive, others, counts_misses=True)
        checks[f"{stage.name}_false_alarms"] = check_labels(stage.negative, stage.positive)
        checks[f"{stage.name}_auc"] = _Check(
            f"AUC of {' or '.join(stage.positive)} against {' or '.join(stage.negative)}",
            partial(_Predictions.compute_auc, stage=stage),
            higher_is_better=True,
            stage=stage,
        )
    return checks


def _compute_changes(
    new: Card,
    old: Card,
    results: Sequence[CaseResult],
    source: str | None,
    tolerances: Mapping[str, float],
) -> list[Change]:
    def build_predictions(card: Card, predictions: Sequence[CasePrediction]) -> _Predictions:
        # Score both versions on the new card's stages.
        labels = np.array([prediction.label for prediction in predictions])
        return _Predictions(card, build_scores(new, results, predictions), labels)

    before = build_predictions(old, [result.baseline for result in results if result.baseline])
    after = build_predictions(new, [result.prediction for result in results])
    checks = _build_checks(new)
    bootstrap = PatientBootstrap([result.example.patient for result in results])
    unit_weights = np.ones((1, len(results)))

    def compute_regression(name: str, weights: Array) -> Metrics:
        old_value, new_value = (checks[name].compute(item, weights) for item in (before, after))
        is_reversed = checks[name].higher_is_better
        return {name: old_value - new_value if is_reversed else new_value - old_value}

    changes = []
    for name, check in checks.items():
        masks = get_class_masks(check.stage, after.scores.truth) if check.stage else ()
        is_corrected = source is None and not check.counts_misses
        tail = FAMILYWISE_ALPHA / len(checks) if is_corrected else TAIL_PROBABILITY
        tolerance = tolerances.get(name, tolerances.get(_ALL_CHECKS, DEFAULT_TOLERANCE))
        compute = partial(compute_regression, name)
        if regression := bootstrap.estimate(compute, masks, is_fraction=False, tail=tail).get(name):
            changes.append(
                Change(
                    check=name,
                    source=source,
                    meaning=check.description,
                    old=round(check.compute(before, unit_weights).item(), 4),
                    new=round(check.compute(after, unit_weights).item(), 4),
                    harm=regression,
                    level=round(1 - 2 * tail, 4),
                    tolerance=tolerance,
                    worse=_is_worse(check, regression, tolerance, is_pooled=source is None),
                )
            )
    return changes


def _is_worse(check: _Check, regression: Estimate, tolerance: float, *, is_pooled: bool) -> bool:
    lower_bound = regression.low or 0
    if not is_pooled:
        return lower_bound > tolerance + SOURCE_MARGIN
    margin = MAX_MISS_REGRESSION if check.counts_misses else MAX_REGRESSION
    return regression.value > tolerance + (0 if lower_bound > 0 else margin)
