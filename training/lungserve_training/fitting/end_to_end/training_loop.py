"""Train every layer of a network on sampled, augmented batches, and average its last weights."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import keras
import numpy as np

from lungserve.utils.concurrency import map_in_order
from lungserve.utils.types import Array
from lungserve_training.fitting.end_to_end.batch_augmentation import (
    BatchAugmentation,
    draw_parameters,
)
from lungserve_training.fitting.end_to_end.views import corrupt, simulate_acquisition
from lungserve_training.recipes import Recipe
from lungserve_training.recipes.schema import EndToEnd

_WARMUP_FRACTION = 0.1


@dataclass(frozen=True, slots=True)
class TrainingState:
    """All that resumes a fit after `len(losses)` epochs."""

    losses: list[float]
    # The network's, the optimizer's and the random generators' variables.
    variables: list[Array]
    averaged_weights: list[Array]


def build_views(
    frames: Sequence[Array], preprocess: Callable[[Array], Array], settings: EndToEnd, seed: int
) -> Array:
    """Return uint8 `[images, views, size, size, 1]`: the original, simulated, then corrupted."""
    view_count = 1 + settings.simulated_views + settings.corrupted_views
    views = np.empty((len(frames), view_count, *preprocess(frames[0]).shape), np.uint8)

    def fill_row(row: int) -> None:
        rng = np.random.default_rng([seed, row])
        views[row, 0] = preprocess(frames[row])
        for index in range(1, view_count):
            frame = frames[row] if index <= settings.simulated_views else corrupt(frames[row], rng)
            views[row, index] = preprocess(simulate_acquisition(frame, settings.strength, rng))

    list(map_in_order(fill_row, range(len(frames))))
    return views


class TrainingLoop:
    """Fits `network`, which maps uint8 images to logits. All fits share one compiled step."""

    def __init__(self, network: keras.Model, recipe: Recipe) -> None:
        self.network = network
        parameters = draw_parameters(1, recipe.size, 0, np.random.default_rng(0))
        inputs = {key: keras.Input(value.shape[1:], name=key) for key, value in parameters.items()}
        inputs["mixup"] = keras.Input((1, 1, 1), name="mixup")
        inputs["image"] = keras.Input(network.input_shape[1:], dtype="uint8", name="image")
        self._model = keras.Model(inputs, network(BatchAugmentation(recipe.seed)(inputs)))
        optimizer = keras.optimizers.Adam(recipe.learning_rate, weight_decay=recipe.weight_decay)
        optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
        optimizer.build(self._model.trainable_variables)
        # TensorFlow's XLA has no kernel for the affine transform.
        self._model.compile(
            optimizer,
            keras.losses.CategoricalCrossentropy(from_logits=True),
            jit_compile=keras.backend.backend() == "jax",
        )
        self._variables = [*self._model.variables, *optimizer.variables]
        self._initial_variables = self._read_variables()

    def create_state(self, initial_weights: Sequence[Array] = ()) -> TrainingState:
        """Return the state before epoch 1. `initial_weights` sets all but the last layer."""
        self._write_variables(self._initial_variables)
        if initial_weights:
            self.network.set_weights([*initial_weights[:-2], *self.network.get_weights()[-2:]])
        return TrainingState([], self._read_variables(), self.network.get_weights())

    def fit(
        self,
        recipe: Recipe,
        views: Array,
        targets: Array,
        probabilities: Array,
        state: TrainingState,
        on_epoch_end: Callable[[TrainingState], None],
    ) -> list[float]:
        """Leave the averaged weights in `network`, and return each epoch's loss.

        `targets` is `[images, views]`. Images are sampled with `probabilities`, and an epoch has
        as many samples as there are images with a probability above 0.
        """
        assert recipe.end_to_end
        self._write_variables(state.variables)
        losses, averaged = list(state.losses), state.averaged_weights
        step_count = math.ceil(np.count_nonzero(probabilities) / recipe.batch_size)
        averaged_epochs = max(1, round(recipe.end_to_end.averaged_fraction * recipe.epochs))
        for epoch in range(len(losses), recipe.epochs):
            self._model.optimizer.learning_rate = compute_learning_rate(recipe, epoch)
            batches = self._generate_batches(recipe, views, targets, probabilities, epoch)
            history = self._model.fit(batches, steps_per_epoch=step_count, shuffle=False, verbose=0)
            losses.append(float(history.history["loss"][0]))
            if (count := epoch + 1 - (recipe.epochs - averaged_epochs)) > 0:
                pairs = zip(averaged, self.network.get_weights(), strict=True)
                averaged = [mean + (weights - mean) / count for mean, weights in pairs]
            on_epoch_end(TrainingState(losses, self._read_variables(), averaged))
        self.network.set_weights(averaged)
        return losses

    def predict_logits(self, images: Array, batch_size: int) -> Array:
        """Map `[..., size, size, 1]` to `[..., classes]`."""
        flat = images.reshape(-1, *images.shape[-3:])
        # The last batch is padded, because JAX compiles once for each shape.
        rows = np.resize(np.arange(len(flat)), (math.ceil(len(flat) / batch_size), batch_size))
        batches = ((flat[batch],) for batch in rows)
        logits = self.network.predict(batches, steps=len(rows), verbose=0)
        return np.asarray(logits[: len(flat)].reshape(*images.shape[:-3], -1))

    def _read_variables(self) -> list[Array]:
        return [variable.numpy() for variable in self._variables]

    def _write_variables(self, values: Sequence[Array]) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)

    def _generate_batches(
        self, recipe: Recipe, views: Array, targets: Array, probabilities: Array, epoch: int
    ) -> Iterator[tuple[dict[str, Array], Array]]:
        assert recipe.end_to_end
        settings, batch_size = recipe.end_to_end, recipe.batch_size
        class_count, smoothing = self.network.output_shape[1], recipe.label_smoothing
        smoothed = np.eye(class_count) * (1 - smoothing) + smoothing / class_count
        rng = np.random.default_rng([recipe.seed, epoch])
        while True:
            rows = rng.choice(len(views), batch_size, p=probabilities)
            view_indices = rng.integers(views.shape[1], size=batch_size)
            mixup = np.zeros((batch_size, 1), np.float32)
            if settings.mixup_alpha:
                mixup[:] = rng.beta(settings.mixup_alpha, settings.mixup_alpha, mixup.shape)
            labels = smoothed[targets[rows, view_indices]]
            inputs = draw_parameters(batch_size, recipe.size, settings.strength, rng)
            inputs |= {"image": views[rows, view_indices], "mixup": mixup[..., None, None]}
            yield inputs, (labels + mixup * (labels[::-1] - labels)).astype(np.float32)


def compute_learning_rate(recipe: Recipe, epoch: int) -> float:
    """Linear warm-up, then cosine decay, evaluated at the middle of `epoch`."""
    progress = (epoch + 0.5) / recipe.epochs
    warmup = min(1, progress / _WARMUP_FRACTION)
    return recipe.learning_rate * warmup * (1 + math.cos(math.pi * progress)) / 2
