"""Metrics of a model's classes and stages, with the client's own aggregation and thresholds."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Self

import numpy as np

from lungserve.inference.aggregation import aggregate_frames, aggregate_members
from lungserve.inference.thresholds import compute_stage_score, decide_label, select_bands
from lungserve.model_card import Card, Quality, Stage
from lungserve.utils.types import Array
from lungserve_training.data.dataset import Example
from lungserve_training.evaluation import metrics
from lungserve_training.evaluation.metrics import Metrics, compute_fraction

# The true class, and the predicted probability of each class.
type Case = tuple[str, dict[str, float]]

# With fewer positives or negatives, a stage's metric is too noisy to report.
MIN_CASES_PER_CLASS = 10


@dataclass(frozen=True, slots=True)
class Scores:
    """Cases as columns. A case without probabilities, such as a rejected one, counts as wrong."""

    card: Card
    truth: Array
    most_probable: Array
    confidence: Array
    by_stage: dict[str, Array]

    @classmethod
    def from_cases(cls, card: Card, cases: Sequence[Case]) -> Self:
        rows = [probabilities for _, probabilities in cases]
        by_stage = {
            stage.name: np.array([compute_stage_score(stage, r) if r else np.nan for r in rows])
            for stage in card.stages
        }
        return cls(
            card,
            np.array([label for label, _ in cases], str),
            np.array([max(row, key=row.__getitem__, default="") for row in rows], str),
            np.array([max(row.values(), default=np.nan) for row in rows]),
            by_stage,
        )

    @property
    def is_scored(self) -> Array:
        return np.asarray(~np.isnan(self.confidence))

    def compute_overall_metrics(self, weights: Array) -> Metrics:
        """Return the multi-class metrics of the most probable class."""
        correct = self.truth == self.most_probable
        result = {"accuracy": compute_fraction(weights, correct)}
        if set(self.truth) == set(self.card.classes):
            by_class = [self.compute_class_metrics(weights, name) for name in self.card.classes]
            for name, rate in (("macro_f1", "f1"), ("balanced_accuracy", "sensitivity")):
                result[name] = np.mean([rates[rate] for rates in by_class], axis=0)
        weights, confidence = weights * self.is_scored, np.nan_to_num(self.confidence)
        return result | {"ece": metrics.compute_calibration_error(weights, confidence, correct)}

    def compute_class_metrics(self, weights: Array, name: str) -> Metrics:
        """Return the one-vs-rest rates of class `name`, by the most probable class."""
        positive, predicted = self.truth == name, self.most_probable == name
        return metrics.compute_binary_rates(
            weights, positive, ~positive, predicted, ~predicted & self.is_scored, ~self.is_scored
        )

    def compute_stage_metrics(
        self, weights: Array, stage: Stage, threshold: float, low: float | None = None
    ) -> Metrics:
        """Return the rates of `stage` alone. Scores from `low` up to `threshold` abstain."""
        scores, masks = self.by_stage[stage.name], get_class_masks(stage, self.truth)
        predicted = scores >= threshold, scores < (threshold if low is None else low)
        return metrics.compute_binary_rates(weights, *masks, *predicted, ~self.is_scored)

    def compute_auc(self, weights: Array, stage: Stage) -> Array:
        masks = get_class_masks(stage, self.truth)
        return metrics.compute_auc(weights, *masks, self.by_stage[stage.name])


def get_class_masks(stage: Stage, truth: Array) -> tuple[Array, Array]:
    """Return the masks of the stage's positive and negative cases."""
    return np.isin(truth, stage.positive), np.isin(truth, stage.negative)


def get_classes_by_label(card: Card) -> dict[str, tuple[str, ...]]:
    """Map each informative label, including `abnormal`, to the classes for which it is correct."""
    partial_labels = {
        stage.undecided: stage.positive + stage.negative
        for stage in card.stages
        if stage.undecided != card.stages[0].undecided
    }
    return {name: (name,) for name in card.classes} | partial_labels


def is_correct(card: Card, truth: Array, labels: Array) -> Array:
    pairs = get_classes_by_label(card).items()
    matches = [(labels == label) & np.isin(truth, classes) for label, classes in pairs]
    return np.asarray(np.any(matches, axis=0))


def is_wrong(card: Card, truth: Array, labels: Array) -> Array:
    """Return the mask of informative but incorrect labels. An abstention is not wrong."""
    return np.isin(labels, list(get_classes_by_label(card))) & ~is_correct(card, truth, labels)


def compute_label_metrics(card: Card, truth: Array, labels: Array, weights: Array) -> Metrics:
    """Return the coverage and the accuracy of the `labels` that an operating point gave."""
    decided, correct = np.isin(labels, card.classes), is_correct(card, truth, labels)
    inconclusive = np.isin(labels, [stage.undecided for stage in card.stages[:1]])
    return {
        "decided": compute_fraction(weights, decided),
        "accuracy": compute_fraction(weights, correct, decided),
        "inconclusive": compute_fraction(weights, inconclusive),
        "right": compute_fraction(weights, correct, np.isin(labels, [*get_classes_by_label(card)])),
    }


def compute_confusion_rates(card: Card, truth: Array, labels: Array, weights: Array) -> Metrics:
    """Return the off-diagonal entries of the row-normalized confusion matrix."""
    return {
        f"{actual}_called_{label}": compute_fraction(weights, labels == label, truth == actual)
        for actual, label in permutations(card.classes, 2)
    }


def round_metrics(values: Metrics) -> dict[str, float]:
    """Convert the metrics of a single replicate to rounded floats, omitting undefined ones."""
    return {name: round(float(x), 4) for name, (x,) in values.items() if not np.isnan(x)}


def group_rows_by_case(examples: Iterable[Example]) -> list[list[int]]:
    """Return the rows of each case: the frames of a clip, or a single image."""
    rows_by_case = defaultdict(list)
    for row, example in enumerate(examples):
        rows_by_case[example.patient, example.label, example.clip or example.path].append(row)
    return list(rows_by_case.values())


def aggregate_cases(card: Card, examples: Sequence[Example], probabilities: Array) -> list[Case]:
    """Aggregate `[examples, classes]` probabilities into one case per clip or single image."""
    return [
        (examples[rows[0]].label, aggregate_frames(card, probabilities[rows])[0])
        for rows in group_rows_by_case(examples)
    ]


def compute_card_metrics(
    card: Card, examples: Sequence[Example], outputs: Mapping[str, Array], name: str, method: str
) -> dict[str, Quality]:
    """Return the pooled metrics as `name`, and each source's as `name/<source>`.

    `outputs` has `probabilities` and, for an ensemble, `members`, with a row per example.
    """
    groups = {name: list(range(len(examples)))}
    if len({example.source for example in examples}) > 1:
        for row, example in enumerate(examples):
            groups.setdefault(f"{name}/{example.source}", []).append(row)
    quality = {}
    for group, rows in groups.items():
        subset = [examples[row] for row in rows]
        cases = aggregate_cases(card, subset, outputs["probabilities"][rows])
        members = outputs["members"][rows] if "members" in outputs else None
        votes = [
            [] if members is None else aggregate_members(card, members[case_rows])
            for case_rows in group_rows_by_case(subset)
        ]
        values = round_metrics(_compute_group_metrics(card, cases, votes))
        quality[group] = Quality(method=method, cases=len(cases), figures=values)
    return quality


def _compute_group_metrics(
    card: Card, cases: Sequence[Case], votes: Sequence[Sequence[dict[str, float]]]
) -> Metrics:
    scores, weights = Scores.from_cases(card, cases), np.ones((1, len(cases)))
    result = scores.compute_overall_metrics(weights)
    for stage in card.stages:
        counts = [mask.sum() for mask in get_class_masks(stage, scores.truth)]
        at_half = scores.compute_stage_metrics(weights, stage, 0.5)
        # Each rate needs only one class, so a single-class source still gets a metric.
        for rate, count in zip(("sensitivity", "specificity"), counts, strict=True):
            if count >= MIN_CASES_PER_CLASS:
                result[f"{stage.name}_{rate}"] = at_half[rate]
        if min(counts) >= MIN_CASES_PER_CLASS:
            result[f"{stage.name}_auc"] = scores.compute_auc(weights, stage)
            screening = scores.compute_stage_metrics(weights, stage, stage.bands["screening"].high)
            for rate in ("sensitivity", "specificity"):
                result[f"{stage.name}_screening_{rate}"] = screening[rate]
    if card.stages:
        bands, pairs = select_bands(card, "cautious"), zip(cases, votes, strict=True)
        labels = np.array([decide_label(card, case[1], bands, members) for case, members in pairs])
        cautious = compute_label_metrics(card, scores.truth, labels, weights)
        result |= {f"cautious_{name}": value for name, value in cautious.items()}
        result |= compute_confusion_rates(card, scores.truth, labels, weights)
    return result
