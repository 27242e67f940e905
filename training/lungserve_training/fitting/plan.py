"""A run's plan: its recipe and its split examples, checked for leakage between the splits."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from copy import replace
from typing import Self

import numpy as np
from pydantic import BaseModel

from lungserve.utils.concurrency import map_in_order
from lungserve.utils.types import Array
from lungserve_training.data.dataset import Example
from lungserve_training.data.frames import MAX_LISTED_ERRORS, load_frames
from lungserve_training.data.near_duplicates import compute_descriptor, find_near_duplicates
from lungserve_training.data.splits import assign_folds, assign_splits, validate_class_coverage
from lungserve_training.errors import TrainingError
from lungserve_training.recipes import Recipe
from lungserve_training.recipes.labels import select_examples

# Increase it when earlier checkpoints and cached features can no longer be used.
RUN_FORMAT = 2
_SPLIT_PRIORITY = {"val": 1, "test": 2}


class Plan(BaseModel):
    """All inputs of a run. Only an equal plan can resume it."""

    # Release 0.3.0 wrote no `format`.
    format: int = 1
    recipe: Recipe
    examples: list[Example]
    # The checksum of all downscaled frames, once they are loaded.
    pixels_sha256: str = ""

    @classmethod
    def create(cls, recipe: Recipe, examples: Sequence[Example]) -> Self:
        """Split before selecting classes, so that a patient has one split in every variant."""
        if recipe.cross_validate:
            assigned = assign_folds(
                examples, seed=recipe.seed, replace_split=recipe.folds_replace_split
            )
        else:
            assigned = assign_splits(examples, seed=recipe.seed)
        selected = select_examples(recipe, assigned)
        validate_class_coverage(selected, in_folds=recipe.cross_validate)
        return cls(format=RUN_FORMAT, recipe=recipe, examples=selected)

    def get_partition(self, example: Example) -> str:
        """Return the split or the fold that `example` is held out with."""
        is_in_fold = self.recipe.cross_validate and example.split != "test"
        return f"fold {example.fold}" if is_in_fold else example.split

    def format_summary(self) -> str:
        partitions = defaultdict(list)
        for example in self.examples:
            partitions[self.get_partition(example)].append(example)
        lines = []
        for name, examples in sorted(partitions.items()):
            labels = sorted(Counter(example.label for example in examples).items())
            images = ", ".join(f"{count} {label}" for label, count in labels)
            patient_count = len({example.patient for example in examples})
            lines.append(f"{name}: {patient_count} patients; images: {images}")
        return "\n".join(lines)


def load_training_data(
    recipe: Recipe,
    examples: Sequence[Example],
    *,
    drop_copies: bool = False,
    negatives: Sequence[Example] = (),
) -> tuple[Plan, list[Array]]:
    """Split `examples` by patient and print a summary. Return the plan and its frames."""
    plan = Plan.create(recipe, examples)
    if unused_count := len(examples) - len(plan.examples):
        paths = {example.path for example in plan.examples}
        labels = ", ".join(sorted({item.label for item in examples if item.path not in paths}))
        print(f"Excluded {unused_count} images by the recipe's classes or notes: {labels}.")
    plan, frames = prevent_leakage(plan, all_frames := load_frames(plan.examples), drop_copies)
    if dropped_count := len(all_frames) - len(frames):
        print(
            f"Excluded {dropped_count} images of patients with a near-duplicate in another split."
        )
    plan = replace(plan, examples=[*plan.examples, *negatives])
    frames += load_frames(negatives)
    print(plan.format_summary(), flush=True)
    return replace(plan, pixels_sha256=compute_checksum(frames)), frames


def compute_checksum(frames: Sequence[Array]) -> str:
    digests = (hashlib.sha256(frame.tobytes()).digest() for frame in frames)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def prevent_leakage(
    plan: Plan, frames: Sequence[Array], drop_copies: bool
) -> tuple[Plan, list[Array]]:
    """Raise `TrainingError` for near-duplicates across partitions, or drop their patients.

    Of each pair, the patient nearer to `train` is dropped whole: both IDs are one person, so
    their other images would leak too.
    """
    examples, rows = plan.examples, np.arange(len(frames))
    partitions = [plan.get_partition(example) for example in examples]
    descriptors = list(map_in_order(compute_descriptor, frames))
    image_counts = Counter(example.patient for example in examples)

    def get_priority(row: int) -> tuple[int, int, str]:
        patient = examples[row].patient
        return _SPLIT_PRIORITY.get(partitions[row], 0), image_counts[patient], patient

    # Repeat, because an image's closest copies can mask further ones.
    while found := find_near_duplicates(
        [descriptors[row] for row in rows], [partitions[row] for row in rows]
    ):
        pairs = rows[np.array(found)]
        if not drop_copies:
            lines = (
                " and ".join(f"{examples[row].path} ({partitions[row]})" for row in pair)
                for pair in pairs[:MAX_LISTED_ERRORS]
            )
            heading = (
                f"Identical or near-duplicate images are in two splits (pairs: {len(pairs)}), "
                "which inflates every metric. Keep both in one split, or pass --drop-copies to "
                "exclude the training patient:"
            )
            raise TrainingError("\n  ".join([heading, *lines]))
        dropped = {examples[min(pair, key=get_priority)].patient for pair in pairs}
        rows = rows[[examples[row].patient not in dropped for row in rows]]
    kept = [examples[row] for row in rows]
    before, after = ({(item.split, item.label) for item in subset} for subset in (examples, kept))
    if lost := before - after:
        split, label = min(lost)
        raise TrainingError(f"After --drop-copies, the {split} split has no image of {label}.")
    return replace(plan, examples=kept), [frames[row] for row in rows.tolist()]
