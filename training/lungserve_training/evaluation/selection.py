"""Selects the examples to score, and maps their labels to the model's classes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from lungserve.model_card import Card
from lungserve_training.data.dataset import Example, list_examples, normalize_label_map
from lungserve_training.data.manifest import normalize_text
from lungserve_training.errors import TrainingError
from lungserve_training.evaluation.card_metrics import group_rows_by_case
from lungserve_training.fitting.run_directory import PLAN_FILE, RunDirectory
from lungserve_training.recipes.labels import relabel_examples

ALL_SPLITS = "all"
# A card's name for the source of examples that have none.
UNNAMED_SOURCE = "unnamed"


@dataclass(frozen=True, slots=True)
class Selection:
    split: str
    scored: list[Example]
    # The other splits, which only the leakage checks read.
    others: list[Example]
    # The number of skipped examples, by label, where the model lacks that class.
    skipped: Counter[str] = field(default_factory=Counter)

    def group_by_case(self) -> list[list[Example]]:
        return [[self.scored[row] for row in rows] for rows in group_rows_by_case(self.scored)]


def select_split(
    data: Path,
    model: str,
    split: str | None,
    patient_pattern: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> Selection:
    """Select `split`, by default `test`, else `val`, else all. `data` may be a run directory."""
    if (data / PLAN_FILE).is_file():
        examples = _list_run_examples(RunDirectory(data), model, labels)
    else:
        examples = list_examples(data, model, patient_pattern, labels)
    if not examples:
        raise TrainingError(f"{data} has no image for {model}.")
    splits = {example.split for example in examples}
    if split != ALL_SPLITS and "" in splits and len(splits) > 1:
        path = next(example.path for example in examples if not example.split)
        raise TrainingError(f"{path} has no split. Give it for all images or none.")
    split = split or next((name for name in ("test", "val") if name in splits), ALL_SPLITS)
    if split not in (ALL_SPLITS, *splits):
        choices = ", ".join([*sorted(splits - {""}), ALL_SPLITS])
        raise TrainingError(f"{data} has no {split} split for {model}. Choose from: {choices}.")
    return Selection(
        split,
        [example for example in examples if split in (ALL_SPLITS, example.split)],
        [example for example in examples if split not in (ALL_SPLITS, example.split)],
    )


def map_to_classes(card: Card, selection: Selection, *, skip_unknown: bool) -> Selection:
    """Use an example's subtype as its label if only the subtype is a class of the model."""
    examples = [
        replace(example, label=example.subtype)
        if example.label not in card.classes and example.subtype in card.classes
        else example
        for example in selection.scored
    ]
    known = [example for example in examples if example.label in card.classes]
    unknown = [example for example in examples if example.label not in card.classes]
    if unknown and not (skip_unknown and known):
        alternative = f", or skip the {len(unknown)} such rows with --skip-unknown" if known else ""
        raise TrainingError(
            f"Model {card.name} has the classes {', '.join(card.classes)}, but {unknown[0].path} "
            f"is labelled {unknown[0].label}. Map it with --labels {unknown[0].label}=CLASS"
            f"{alternative}."
        )
    return replace(selection, scored=known, skipped=Counter(item.label for item in unknown))


def get_source_name(example: Example) -> str:
    return example.source or UNNAMED_SOURCE


def count_training_patients(card: Card) -> Counter[str]:
    """Return the number of patients that the model was trained on, by source."""
    return Counter({normalize_text(source.name): source.patients for source in card.training_data})


def _list_run_examples(
    run: RunDirectory, model: str, labels: Mapping[str, str] | None
) -> list[Example]:
    """Label by the recipe's classes. An example used only by an earlier phase keeps its label."""
    plan, _ = run.load()
    if plan.recipe.name != model:
        raise TrainingError(f"{run.path} is a run of model {plan.recipe.name}, not of {model}.")
    label_map = normalize_label_map(labels)
    relabelled = relabel_examples(plan.recipe.classes, plan.examples)
    examples = []
    for example, classified in zip(plan.examples, relabelled, strict=True):
        label = classified.label or example.label.removesuffix(f"/{example.subtype}")
        examples.append(replace(example, label=label_map.get(label, label)))
    return examples
