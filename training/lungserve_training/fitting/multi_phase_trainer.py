"""Trains one network through all phases of its recipe."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lungserve.utils.atomic_io import sync_paths
from lungserve.utils.types import Array
from lungserve_export.ood_detector import Mask
from lungserve_training.data.dataset import Example
from lungserve_training.errors import TrainingError
from lungserve_training.fitting.end_to_end.trainer import EndToEndTrainer
from lungserve_training.fitting.feature_cache import FeatureCache, Rows
from lungserve_training.fitting.run_directory import (
    TOP_FILE,
    TRUNK_FILE,
    RunDirectory,
)
from lungserve_training.fitting.trainer import FitResult, Trainer
from lungserve_training.recipes import Recipe


@dataclass(frozen=True)
class MultiPhaseTrainer:
    """Masks index `examples`. Each phase uses the masked images of its own classes."""

    recipe: Recipe
    features: FeatureCache
    examples: Sequence[Example]
    # If None, no checkpoint is written.
    run: RunDirectory | None = None

    @cached_property
    def trainers(self) -> list[Trainer | EndToEndTrainer]:
        earlier = [
            replace(self.recipe, classes=phase.classes, epochs=phase.epochs)
            for phase in self.recipe.earlier_phases
        ]
        create = EndToEndTrainer if self.recipe.is_end_to_end else Trainer
        return [create(recipe, self.features, self.examples) for recipe in (*earlier, self.recipe)]

    @property
    def targets(self) -> Array:
        return self.trainers[-1].targets

    def fit(
        self,
        name: str,
        train: Mask,
        val: Mask | None = None,
        *,
        use_early_stopping: bool = True,
        epochs: int | None = None,
    ) -> FitResult:
        """Train every phase, with checkpoints called `name`. See `Trainer.fit` for the options."""
        weights: list[Array] = []
        for number, trainer in enumerate(self.trainers, 1):
            is_last = trainer is self.trainers[-1]
            rows, is_used = self._select_training_rows(trainer, train), trainer.targets >= 0
            checkpoint_name = name if is_last else f"{name}-phase-{number}"
            result = trainer.fit(
                rows,
                np.flatnonzero(val & is_used) if val is not None and any(val & is_used) else None,
                use_early_stopping=use_early_stopping,
                epochs=epochs if is_last else None,
                initial_weights=weights,
                checkpoint=self.run.get_checkpoint_path(checkpoint_name) if self.run else None,
            )
            weights = result.weights
        return result

    def compute_logits(self, model: FitResult, rows: Rows) -> Array:
        return self.trainers[-1].compute_logits(model.weights, rows)

    def save(self, model: FitResult, run: RunDirectory) -> None:
        run.path.mkdir(parents=True, exist_ok=True)
        # The top comes first, because the end-to-end trainer also sets the trunk's weights.
        self.trainers[-1].save(model.weights, run.path / TOP_FILE)
        self.features.backbone.trunk.save(run.path / TRUNK_FILE)
        sync_paths(run.path / TRUNK_FILE, run.path / TOP_FILE, run.path)

    def _select_training_rows(self, trainer: Trainer | EndToEndTrainer, train: Mask) -> Rows:
        rows = np.flatnonzero(train & (trainer.targets >= 0))
        if count := self.recipe.samples:
            rows = sample_balanced_rows(rows, trainer.targets, count, self.recipe.seed)
        if missing := set(trainer.classes) - {trainer.examples[row].label for row in rows}:
            raise TrainingError(f"The training set has no image of {min(missing)}.")
        return rows


def sample_balanced_rows(rows: Rows, targets: Array, count: int, seed: int) -> Rows:
    """Sample `count` of `rows`, round-robin by class. A larger sample contains a smaller one."""
    if count > len(rows):
        raise TrainingError(f"samples is {count}, but there are only {len(rows)} training images.")
    shuffled = np.random.default_rng(seed).permutation(rows)
    rank_in_class = np.empty(len(rows), int)
    for target in np.unique(targets[shuffled]):
        is_in_class = targets[shuffled] == target
        rank_in_class[is_in_class] = np.arange(is_in_class.sum())
    return np.sort(shuffled[np.argsort(rank_in_class, kind="stable")[:count]])
