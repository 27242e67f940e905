"""Trains one top, with a checkpoint after each epoch."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import keras
import numpy as np
from numpy.typing import NDArray

from lungserve.utils.types import Array
from lungserve_export.calibration import fit_temperature
from lungserve_training.data.dataset import Example
from lungserve_training.errors import TrainingError
from lungserve_training.fitting.compiled_epoch import compile_epoch
from lungserve_training.fitting.feature_cache import FeatureCache, Rows, split_into_batches
from lungserve_training.fitting.run_directory import load_arrays, save_arrays
from lungserve_training.networks.architecture import build_top
from lungserve_training.recipes import Recipe
from lungserve_training.recipes.labels import get_class_names, relabel_examples

HISTORY_COLUMNS = ("loss", "held_out_loss", "held_out_accuracy")


@dataclass(frozen=True, slots=True)
class FitResult:
    weights: list[Array]
    # The epoch that gave `weights`.
    epoch: int
    # `[epochs, HISTORY_COLUMNS]`, with NaN for what was not measured.
    history: Array


class Trainer:
    """Fits one recipe's top on any rows of `examples`, which are in the order of `features`.

    All its fits share one compiled model, since compiling can take longer than training.
    """

    def __init__(self, recipe: Recipe, features: FeatureCache, examples: Sequence[Example]) -> None:
        self.recipe, self.features = recipe, features
        self.classes = get_class_names(recipe.classes, examples)
        self.examples = relabel_examples(recipe.classes, examples)
        # -1 marks an image that only another phase or stage uses.
        index = {name: target for target, name in enumerate(self.classes)}
        self.targets = np.array([index.get(example.label, -1) for example in self.examples])
        self._is_cached = recipe.frozen == "all"

    def fit(
        self,
        train: Rows,
        val: Rows | None = None,
        *,
        use_early_stopping: bool = True,
        epochs: int | None = None,
        initial_weights: Sequence[Array] = (),
        checkpoint: Path | None = None,
    ) -> FitResult:
        """Train on the rows `train`. `initial_weights` sets every layer but the last.

        `val` is scored after each epoch. With `use_early_stopping`, its loss also stops the fit
        and drives the plateau schedule.
        """
        recipe, epochs = self.recipe, epochs or self.recipe.epochs
        top, initial = self._compiled
        variables = _list_variables(top)
        for variable, value in zip(variables, initial, strict=True):
            variable.assign(value)
        if initial_weights:
            top.set_weights([*initial_weights[:-2], *top.get_weights()[-2:]])
        history, best = np.empty((0, len(HISTORY_COLUMNS))), top.get_weights()
        name = " ".join(filter(None, [recipe.title, checkpoint.stem if checkpoint else ""]))
        log = self.features.progress.console.print
        if checkpoint and checkpoint.exists():
            history, *arrays = load_arrays(checkpoint)
            best = arrays[len(variables) :]
            for variable, value in zip(variables, arrays, strict=False):
                variable.assign(value)
            log(f"{name}: resuming after epoch {len(history)}")

        monitored = int(use_early_stopping and val is not None)
        patience = recipe.patience * monitored
        while len(history) < epochs and not 0 < patience <= _count_epochs_since_best(
            history[:, monitored]
        ):
            title = f"{name} fit: epoch {len(history) + 1}/{epochs}"
            row = [self._run_epoch(train, history[:, monitored], epochs, title), np.nan, np.nan]
            if not math.isfinite(row[0]):
                raise TrainingError(f"{title}: the loss is not finite. Lower the learning_rate.")
            message = f"{title}, loss {row[0]:.3f}"
            if val is not None:
                logits, targets = self._predict_logits(val), self.targets[val]
                # Use the loss after temperature scaling, so overconfidence alone does not stop it.
                row[1:] = fit_temperature(logits, targets)[1], np.mean(logits.argmax(1) == targets)
                message += f", held-out loss {row[1]:.3f}"
            history = np.vstack([history, row])
            if not patience or not _count_epochs_since_best(history[:, monitored]):
                best = top.get_weights()
            if checkpoint:
                save_arrays(checkpoint, [history, *(item.numpy() for item in variables), *best])
                log(message)
        epoch = len(history) - (_count_epochs_since_best(history[:, monitored]) if patience else 0)
        return FitResult(best, epoch, history)

    def compute_logits(self, weights: Sequence[Array], rows: Rows) -> Array:
        with self._select_device():
            self._compiled[0].set_weights(weights)
        return self._predict_logits(rows)

    def save(self, weights: Sequence[Array], path: Path) -> None:
        top = self._compiled[0]
        top.set_weights(weights)
        # A new model saves without the optimizer's state.
        keras.Model(top.input, top.output).save(path)

    def get_sample_weights(self, rows: Rows) -> NDArray[np.float32]:
        return compute_sample_weights([self.examples[row] for row in rows], self.recipe.balance)

    @cached_property
    def _compiled(self) -> tuple[keras.Model, list[Array]]:
        """The top, and the value of each variable that every fit starts from."""
        recipe, features = self.recipe, self.features
        base = features.get_pooled(0).shape[1] if self._is_cached else features.backbone.neck
        keras.utils.set_random_seed(recipe.seed)
        with self._select_device():
            top = build_top(recipe, base, len(self.classes))
            decay = recipe.weight_decay or None
            optimizer = (
                keras.optimizers.SGD(recipe.learning_rate, momentum=0.9, weight_decay=decay)
                if recipe.optimizer == "sgd"
                else keras.optimizers.Adam(recipe.learning_rate, weight_decay=decay)
            )
            optimizer.build(top.trainable_variables)
            loss = keras.losses.CategoricalCrossentropy(
                from_logits=True, label_smoothing=recipe.label_smoothing
            )
            top.compile(optimizer, loss)
        return top, [variable.numpy() for variable in _list_variables(top)]

    @cached_property
    def _run_cached_epoch(self) -> Callable[[Array, Array, Array], float]:
        return compile_epoch(self._compiled[0])

    def _select_device(self) -> AbstractContextManager[object]:
        # A head alone trains faster on the CPU than on a GPU.
        return keras.device("cpu") if self._is_cached else nullcontext()

    def _predict_logits(self, rows: Rows) -> Array:
        top = self._compiled[0]
        if self._is_cached:
            pooled = self.features.get_pooled(0)[rows]
            with self._select_device():
                return np.asarray(keras.ops.convert_to_numpy(top(pooled, training=False)))
        stream = self.features.stream_outputs(split_into_batches(rows, self.recipe.batch_size))
        parts = [top.predict_on_batch(outputs["features"]) for outputs in stream]
        return np.asarray(np.concatenate(parts)[: len(rows)])

    def _run_epoch(self, train: Rows, losses: Array, epochs: int, title: str) -> float:
        recipe, top, epoch = self.recipe, self._compiled[0], len(losses)
        order = np.random.default_rng([recipe.seed, epoch]).permutation(len(train))
        batches = split_into_batches(order, min(recipe.batch_size, len(train)))
        rows, weights = train[batches], self.get_sample_weights(train)[batches]
        one_hot = np.eye(len(self.classes), dtype=np.float32)[self.targets[rows]]
        rates = list(_compute_learning_rates(recipe, losses, epochs, len(batches)))
        if self._is_cached:
            pooled = self.features.get_pooled(1 + epoch % recipe.cached_copies)
            with self._select_device():
                top.optimizer.learning_rate = float(np.mean(rates))
                return self._run_cached_epoch(pooled[rows], one_hot, weights)
        progress = self.features.progress
        task = progress.add_task(title, total=len(batches))
        loss = 0.0
        for step, outputs in enumerate(self.features.stream_outputs(rows, view=1 + epoch)):
            top.optimizer.learning_rate = rates[step]
            loss += float(top.train_on_batch(outputs["features"], one_hot[step], weights[step]))
            progress.advance(task)
        progress.remove_task(task)
        return loss / len(batches)


def compute_sample_weights(
    examples: Sequence[Example], balance: str = "patients"
) -> NDArray[np.float32]:
    """Return weights with a mean of 1. `Recipe.balance` describes the modes."""
    weights = np.ones(len(examples))
    if balance in ("sources", "patients"):
        image_counts = Counter(example.patient for example in examples)
        weights = np.array([image_counts[example.patient] ** -0.5 for example in examples])
    if balance == "sources":
        cells = [f"{example.source}/{example.label}" for example in examples]
        _, cell = np.unique(cells, return_inverse=True)
        weights /= np.sqrt(np.bincount(cell, weights))[cell]
    if balance != "images":
        _, classes = np.unique([example.label for example in examples], return_inverse=True)
        weights /= np.bincount(classes, weights)[classes]
    return np.asarray(weights / weights.mean(), np.float32)


def _compute_learning_rates(
    recipe: Recipe, losses: Array, epochs: int, steps: int
) -> Iterator[float]:
    """Yield the next epoch's rate per step. It has no state but `losses`, so resuming is exact."""
    rate = recipe.learning_rate
    if recipe.schedule == "plateau":
        stale_counts = (_count_epochs_since_best(losses[: end + 1]) for end in range(len(losses)))
        rate *= recipe.plateau_factor ** sum(
            w > 0 and w % recipe.plateau_patience == 0 for w in stale_counts
        )
    total = epochs * steps
    warmup_steps = total // 5
    for step in range(len(losses) * steps, (len(losses) + 1) * steps):
        if recipe.schedule != "cosine":
            yield rate
        elif step < warmup_steps:
            yield rate * (1 + 24 * step / warmup_steps) / 25
        else:
            yield (
                rate * (1 + math.cos(math.pi * (step - warmup_steps) / (total - warmup_steps))) / 2
            )


def _count_epochs_since_best(losses: Array) -> int:
    return len(losses) - 1 - int(np.argmin(losses)) if len(losses) else 0


def _list_variables(top: keras.Model) -> list[keras.Variable]:
    """Return all state that a fit changes: weights, dropout seeds and optimizer variables."""
    return [*top.variables, *top.optimizer.variables]
