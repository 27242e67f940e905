"""Evaluates a paper's recipe with the paper's image-level split, and with a patient-level split.

An image-level split leaks patients, so this reports metrics only and saves no model.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel
from rich.progress import Progress

from lungserve.inference.thresholds import decide_label
from lungserve.model_card import Band, Card
from lungserve.utils.types import Array
from lungserve_export.ood_detector import Mask
from lungserve_training.data.dataset import Example
from lungserve_training.data.frames import reload_frames_if_needed
from lungserve_training.errors import TrainingError
from lungserve_training.evaluation.card_metrics import Scores, compute_label_metrics, round_metrics
from lungserve_training.fitting.card_builder import build_initial_card
from lungserve_training.fitting.feature_cache import FeatureCache
from lungserve_training.fitting.held_out import get_held_out_masks
from lungserve_training.fitting.multi_phase_trainer import MultiPhaseTrainer, sample_balanced_rows
from lungserve_training.fitting.plan import Plan
from lungserve_training.fitting.training_run import combine_outputs
from lungserve_training.recipes import PaperProtocol, Recipe
from lungserve_training.recipes.labels import relabel_examples

type SplitMethod = Literal["paper", "patient"]

# A sample size is sufficient if its validation accuracy is within this of the best size's.
_SUFFICIENT_MARGIN = 0.02


class ReproductionResult(BaseModel):
    """A line of `reproduce --json`. As in the papers, each image gets its most probable class."""

    recipe: str
    backbone: str
    split: SplitMethod
    # In a sample size sweep: the size of the whole dataset, including the test fraction.
    samples: int | None = None
    # The numbers of training and test images.
    learnt_from: int
    scored: int
    # The fraction of the test images whose patient is also in the training set.
    leaked: float
    figures: dict[str, float]
    # By stage, then by the paper's threshold, which applies to the negative class's score.
    thresholds: dict[str, dict[float, dict[str, float]]] = {}

    def format_summary(self) -> str:
        title = "The paper's split, by image" if self.split == "paper" else "Split by patient"
        size = f", {self.samples} samples" if self.samples else ""
        lines = [
            f"{title}{size}: trained on {self.learnt_from} images and tested on {self.scored}, "
            f"{self.leaked:.0%} of them from training patients",
            ", ".join(f"{name} {value:.3f}" for name, value in self.figures.items()),
        ]
        for stage, sweep in self.thresholds.items():
            for threshold, rates in sweep.items():
                values = (
                    f"{key} {rates[key]:.3f}" for key in ("sensitivity", "ppv") if key in rates
                )
                lines.append(f"{stage} at threshold {threshold:.2f}: {', '.join(values)}")
        return "\n  ".join(lines)


class _Split(NamedTuple):
    train: Mask
    val: Mask
    test: Mask


def reproduce_paper(
    plan: Plan,
    frames: Sequence[Array],
    methods: Sequence[SplitMethod],
    progress: Progress,
    cache_directory: Path | None = None,
) -> Iterator[ReproductionResult]:
    """Yield a result for each split method and each of the paper's sample sizes."""
    recipe, examples = plan.recipe, plan.examples
    paper = get_paper_protocol(recipe)
    frames = reload_frames_if_needed(recipe.preprocessing, examples, frames)
    features = FeatureCache(recipe.networks[0], frames, progress, cache_directory)
    experiment = _Experiment(
        recipe,
        build_initial_card(recipe, examples),
        relabel_examples(recipe.classes, examples),
        [MultiPhaseTrainer(item, features.adapt_to(item), examples) for item in recipe.networks],
    )
    labels = np.array([example.label for example in examples])

    def subsample(mask: Mask, count: int) -> Mask:
        rows = sample_balanced_rows(np.flatnonzero(mask), labels, count, recipe.seed)
        return np.isin(np.arange(len(mask)), rows)

    all_rows = np.ones(len(examples), bool)
    for method in methods:
        if method == "paper":
            splits = [_split_by_image(labels, all_rows, paper, recipe.seed)]
        else:
            splits = _split_by_patient(recipe, paper, examples)
        if not paper.samples:
            yield experiment.run(method, splits)
        for size in paper.samples:
            train_count = round(size * (1 - paper.test_share))
            if method == "paper" and size <= len(examples):
                split = _split_by_image(labels, subsample(all_rows, size), paper, recipe.seed)
                yield experiment.run(method, [split], size)
            if method == "patient" and all(train_count <= split.train.sum() for split in splits):
                smaller = [s._replace(train=subsample(s.train, train_count)) for s in splits]
                yield experiment.run(method, smaller, size)


def get_paper_protocol(recipe: Recipe) -> PaperProtocol:
    if not recipe.paper:
        raise TrainingError(f"Recipe {recipe.title} has no [paper] table to reproduce.")
    return recipe.paper


def find_smallest_sufficient(results: Sequence[ReproductionResult]) -> ReproductionResult | None:
    """Select by validation accuracy, so that the result's test metrics stay unbiased."""
    key = "validation_accuracy"
    swept = [result for result in results if result.samples and key in result.figures]
    best = max((result.figures[key] for result in swept), default=0)
    sufficient = [result for result in swept if result.figures[key] >= best - _SUFFICIENT_MARGIN]
    return min(sufficient, key=lambda result: result.learnt_from, default=None)


def _split_by_image(labels: Array, mask: Mask, paper: PaperProtocol, seed: int) -> _Split:
    """Split the masked images at random by the paper's fractions, stratified by label."""
    quantiles = np.full(len(labels), np.nan)
    rng = np.random.default_rng(seed)
    for label in np.unique(labels[mask]):
        rows = np.flatnonzero(mask & (labels == label))
        quantiles[rows] = (rng.permutation(len(rows)) + 0.5) / len(rows)
    test, held_out = quantiles < paper.test_share, quantiles < paper.test_share + paper.val_share
    return _Split(mask & ~held_out, held_out & ~test, test)


def _split_by_patient(
    recipe: Recipe, paper: PaperProtocol, examples: Sequence[Example]
) -> list[_Split]:
    val, test = (np.array([item.split == name for item in examples]) for name in ("val", "test"))
    empty = np.zeros_like(val)
    if test.any():
        # Validation patients are trained on too, unless they must select an epoch or a size.
        val = val if paper.val_share or paper.samples else empty
        return [_Split(~val & ~test, val, test)]
    if not recipe.cross_validate:
        raise TrainingError("The data has no test split. Give it one, or pass --cross-validate.")
    return [_Split(~fold, empty, fold) for fold in get_held_out_masks(recipe, examples).values()]


@dataclass(frozen=True, slots=True)
class _Experiment:
    recipe: Recipe
    card: Card
    examples: Sequence[Example]
    trainers: Sequence[MultiPhaseTrainer]

    def run(
        self, method: SplitMethod, splits: Sequence[_Split], samples: int | None = None
    ) -> ReproductionResult:
        labels = np.array([example.label for example in self.examples])
        patients = np.array([example.patient for example in self.examples])
        logits = [np.zeros((len(labels), item.targets.max() + 1), "f4") for item in self.trainers]
        is_leaked = np.zeros(len(labels), bool)
        for train, val, test in splits:
            is_leaked[test] = np.isin(patients[test], patients[train])
            rows = np.flatnonzero(val | test)
            for trainer, values in zip(self.trainers, logits, strict=True):
                values[rows] = trainer.compute_logits(trainer.fit(method, train, val), rows)
        outputs = combine_outputs(self.recipe, logits)

        def get_scores(mask: Mask) -> Scores:
            probabilities = map(self._map_to_classes, outputs["probabilities"][mask])
            return Scores.from_cases(self.card, [*zip(labels[mask], probabilities, strict=True)])

        train, val, test = np.any(splits, axis=0) & (labels != "")
        scores, weights = get_scores(test), np.ones((1, test.sum()))
        metrics = scores.compute_overall_metrics(weights)
        for name in self.card.classes:
            metrics[f"{name}_f1"] = scores.compute_class_metrics(weights, name)["f1"]
        for stage in self.card.stages:
            metrics[f"{stage.name}_auc"] = scores.compute_auc(weights, stage)
        if samples and val.any():
            validation = get_scores(val).compute_overall_metrics(np.ones((1, val.sum())))
            metrics["validation_accuracy"] = validation["accuracy"]
        if "members" in outputs:
            pairs = zip(outputs["probabilities"][test], outputs["members"][test], strict=True)
            predicted = np.array([self._decide_unanimously(*pair) for pair in pairs])
            agreed = compute_label_metrics(self.card, scores.truth, predicted, weights)
            metrics |= {f"unanimous_{name}": agreed[name] for name in ("decided", "accuracy")}
        thresholds = get_paper_protocol(self.recipe).thresholds
        return ReproductionResult(
            recipe=self.recipe.title,
            backbone=", ".join(dict.fromkeys(item.backbone for item in self.recipe.networks)),
            split=method,
            samples=samples,
            learnt_from=int((splits[0].train & train).sum()),
            scored=int(test.sum()),
            leaked=round(float(is_leaked[test].mean()), 4),
            figures=round_metrics(metrics),
            thresholds={
                stage.name: {
                    value: round_metrics(scores.compute_stage_metrics(weights, stage, 1 - value))
                    for value in thresholds
                }
                for stage in self.card.stages
                if thresholds
            },
        )

    def _decide_unanimously(self, probabilities: Array, members: Array) -> str:
        bands = {stage.name: Band(low=0.5, high=0.5, unanimous=True) for stage in self.card.stages}
        votes = [self._map_to_classes(member) for member in members]
        return decide_label(self.card, self._map_to_classes(probabilities), bands, votes)

    def _map_to_classes(self, probabilities: Array) -> dict[str, float]:
        return dict(zip(self.card.classes, probabilities.tolist(), strict=True))
