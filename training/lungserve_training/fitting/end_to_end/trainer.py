"""Connects the end-to-end training loop to a run's examples and checkpoints."""

import math
from collections.abc import Sequence
from copy import replace
from functools import cached_property
from pathlib import Path

import keras
import numpy as np

from lungserve.imaging.preprocessing import build_input_tensor
from lungserve.model_card import REJECT_CLASS, ROUTER
from lungserve.utils.types import Array
from lungserve_export.calibration import build_stages
from lungserve_training.data import sampling
from lungserve_training.data.dataset import Example, get_sites, get_sources
from lungserve_training.errors import TrainingError
from lungserve_training.fitting.end_to_end.training_loop import (
    TrainingLoop,
    TrainingState,
    build_views,
)
from lungserve_training.fitting.feature_cache import FeatureCache, Rows
from lungserve_training.fitting.run_directory import load_arrays, save_arrays
from lungserve_training.fitting.trainer import HISTORY_COLUMNS, FitResult
from lungserve_training.networks.architecture import build_top
from lungserve_training.recipes import Recipe
from lungserve_training.recipes.labels import get_class_names, relabel_examples

# A small dataset gets smaller batches, so that an epoch still has this many steps.
_MIN_STEPS_PER_EPOCH = 12
_MIN_BATCH_SIZE = 8


class EndToEndTrainer:
    """Has the interface of `Trainer`, and also trains the trunk of `features`, in place."""

    def __init__(self, recipe: Recipe, features: FeatureCache, examples: Sequence[Example]) -> None:
        assert recipe.end_to_end
        self.features = features
        self.classes = get_class_names(recipe.classes, examples)
        self.examples = relabel_examples(recipe.classes, examples)
        index = {name: target for target, name in enumerate(self.classes)}
        self.targets = np.array([index.get(example.label, -1) for example in self.examples])
        self._settings = recipe.end_to_end
        if REJECT_CLASS not in self.classes:
            self._settings = replace(self._settings, corrupted_views=0)
        max_batch_size = max(_MIN_BATCH_SIZE, len(examples) // _MIN_STEPS_PER_EPOCH)
        self.recipe = replace(recipe, batch_size=min(recipe.batch_size, max_batch_size))

    def fit(
        self,
        train: Rows,
        val: Rows | None = None,
        *,
        use_early_stopping: bool = False,
        epochs: int | None = None,
        initial_weights: Sequence[Array] = (),
        checkpoint: Path | None = None,
    ) -> FitResult:
        """Train on the rows `train` for a fixed number of epochs; `val` is not used."""
        recipe, loop = replace(self.recipe, epochs=epochs or self.recipe.epochs), self._loop
        name = " ".join(filter(None, [recipe.title, checkpoint.stem if checkpoint else ""]))
        log = self.features.progress.console.print
        state = loop.create_state(initial_weights)
        if checkpoint and checkpoint.exists():
            saved_losses, *arrays = load_arrays(checkpoint)
            count = len(state.variables)
            state = TrainingState(saved_losses.tolist(), arrays[:count], arrays[count:])
            log(f"{name}: resuming after epoch {len(state.losses)}")

        def on_epoch_end(state: TrainingState) -> None:
            title = f"{name} fit: epoch {len(state.losses)}/{recipe.epochs}"
            if not math.isfinite(state.losses[-1]):
                raise TrainingError(f"{title}: the loss is not finite. Lower the learning_rate.")
            if checkpoint:
                save_arrays(checkpoint, [state.losses, *state.variables, *state.averaged_weights])
                log(f"{title}, loss {state.losses[-1]:.3f}")

        targets = np.repeat(self.targets[:, np.newaxis], self._views.shape[1], axis=1)
        if count := self._settings.corrupted_views:
            targets[:, -count:] = self.classes.index(REJECT_CLASS)
        probabilities = np.zeros(len(targets))
        probabilities[train] = self._compute_sampling_probabilities(train)
        losses = loop.fit(recipe, self._views, targets, probabilities, state, on_epoch_end)
        history = np.full((len(losses), len(HISTORY_COLUMNS)), np.nan)
        history[:, 0] = losses
        return FitResult(loop.network.get_weights(), len(losses), history)

    def compute_logits(self, weights: Sequence[Array], rows: Rows) -> Array:
        self._loop.network.set_weights(weights)
        return self._loop.predict_logits(self._views[rows, 0], self.recipe.batch_size)

    def compute_shifted_logits(self, weights: Sequence[Array], rows: Rows) -> Array:
        """Return `[rows, simulated views, classes]`."""
        self._loop.network.set_weights(weights)
        views = self._views[rows, 1 : 1 + self._settings.simulated_views]
        return self._loop.predict_logits(views, self.recipe.batch_size)

    def save(self, weights: Sequence[Array], path: Path) -> None:
        """Load `weights` into the trunk and the top, and save the top."""
        self._loop.network.set_weights(weights)
        self._top.save(path)

    @cached_property
    def _top(self) -> keras.Model:
        neck = self.features.backbone.neck
        keras.utils.set_random_seed(self.recipe.seed)
        return build_top(self.recipe, neck, len(self.classes))

    @cached_property
    def _loop(self) -> TrainingLoop:
        trunk = self.features.backbone.trunk
        # An earlier trainer of the same features may have changed the trunk.
        trunk.set_weights(self.features.backbone.pretrained_trunk_weights)
        return TrainingLoop(keras.Model(trunk.input, self._top(trunk.output)), self.recipe)

    @cached_property
    def _views(self) -> Array:
        config = self.recipe.preprocessing
        return build_views(
            self.features.frames,
            lambda frame: build_input_tensor(frame, config),
            self._settings,
            self.recipe.seed,
        )

    def _compute_sampling_probabilities(self, rows: Rows) -> Array:
        examples = [self.examples[row] for row in rows]
        stages = build_stages(self.classes)
        if self.recipe.name == ROUTER or not stages:
            return sampling.compute_class_balanced_weights(get_sites(examples), self.targets[rows])
        return sampling.compute_source_balanced_weights(
            get_sources(examples),
            np.array([example.label in stages[0].positive for example in examples]),
            np.array([example.patient for example in examples]),
            self._settings.one_sided_weight,
        )
