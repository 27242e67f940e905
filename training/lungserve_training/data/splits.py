"""Patient-level splits and folds."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lungserve_training.data.dataset import Example
from lungserve_training.errors import TrainingError

FOLD_COUNT = 5


def assign_splits(examples: Sequence[Example], *, seed: int) -> list[Example]:
    """Keep the dataset's splits, or assign a fifth of the patients to each of `test` and `val`.

    If the dataset has splits but no `val`, a quarter of the `train` patients become `val`.
    """
    if not _validate_column(examples, "split"):
        return _assign_patients(examples, "split", ("test", "val", *["train"] * 3), seed)
    if any(example.split == "val" for example in examples):
        return list(examples)
    train = [example for example in examples if example.split == "train"]
    test = [example for example in examples if example.split != "train"]
    return _assign_patients(train, "split", ("val", *["train"] * 3), seed) + test


def assign_folds(
    examples: Sequence[Example], *, seed: int, replace_split: bool = False
) -> list[Example]:
    """Keep the dataset's folds, or assign the patients to `FOLD_COUNT` folds.

    A `test` split stays outside the folds, unless `replace_split` and the dataset has folds.
    """
    test = []
    folds_replace_split = replace_split and _validate_column(examples, "fold")
    if not folds_replace_split and _validate_column(examples, "split"):
        test = [example for example in examples if example.split == "test"]
        examples = [example for example in examples if example.split != "test"]
    if not _validate_column(examples, "fold"):
        examples = _assign_patients(examples, "fold", list(map(str, range(FOLD_COUNT))), seed)
    return [replace(example, split="train") for example in examples] + test


def validate_class_coverage(examples: Sequence[Example], *, in_folds: bool) -> None:
    """Raise `TrainingError` unless every training set and the validation set have every class."""
    if in_folds:
        train = [example for example in examples if example.split != "test"]
        subsets = {
            f"the data outside fold {fold}": [example for example in train if example.fold != fold]
            for fold in sorted({example.fold for example in train})
        } or {"the folds": train}
    else:
        subsets = {
            f"the {split} split": [example for example in examples if example.split == split]
            for split in ("train", "val")
        }
    labels = {example.label for example in examples}
    for name, subset in subsets.items():
        if missing := labels - {example.label for example in subset}:
            raise TrainingError(
                f"There is no image of {', '.join(sorted(missing))} in {name}. "
                "Each class needs at least three patients (five if it is a subtype); "
                "check the labels' spelling too."
            )


def _validate_column(examples: Sequence[Example], column: str) -> bool:
    """Return whether `column` is given. If so, each patient must have exactly one value of it."""
    if not any(getattr(example, column) for example in examples):
        return False
    first_by_patient: dict[str, Example] = {}
    for example in examples:
        if not getattr(example, column):
            raise TrainingError(f"{example.path} has no {column}. Give it for all images or none.")
        first = first_by_patient.setdefault(example.patient, example)
        if getattr(first, column) != getattr(example, column):
            raise TrainingError(
                f"One patient is in {column} {getattr(first, column)} ({first.path}) and in "
                f"{column} {getattr(example, column)} ({example.path}). Keep each patient in one."
            )
    return True


def _assign_patients(
    examples: Sequence[Example], column: str, partitions: Sequence[str], seed: int
) -> list[Example]:
    """Set `column` to one of `partitions` per patient, stratified by label and subtype.

    `StratifiedGroupKFold` would assign differently, and move the test patients of existing runs.
    """
    label_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for example in examples:
        label_counts[example.patient][example.label] += 1
    subtypes = {example.patient: example.subtype for example in examples}
    patients = sorted(label_counts)
    np.random.default_rng(seed).shuffle(patients)
    assigned_counts: Counter[str] = Counter()
    assignments = {}
    for patient in sorted(patients, key=subtypes.__getitem__):
        label = label_counts[patient].most_common(1)[0][0]
        assignments[patient] = {column: partitions[assigned_counts[label] % len(partitions)]}
        assigned_counts[label] += 1
    return [replace(example, **assignments[example.patient]) for example in examples]
