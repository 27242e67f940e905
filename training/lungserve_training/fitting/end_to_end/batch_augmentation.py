"""Augmentation of a whole batch inside the compiled training step, so on the GPU if there is one.

The parameters are drawn with NumPy and passed as inputs. A resumed fit therefore draws the same
ones, and other ranges need no new compilation.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from lungserve.utils.types import Array

_PATCH_COUNT = 2
_GAIN_CELLS = 3


def draw_parameters(
    batch_size: int, size: int, strength: float, rng: np.random.Generator
) -> dict[str, Array]:
    """Draw the inputs of `BatchAugmentation` other than `image` and `mixup`."""

    def draw(low: float, high: float, *shape: int) -> Array:
        return strength * rng.uniform(low, high, (batch_size, *(shape or (1, 1, 1))))

    def draw_switch(probability: float) -> Array:
        return rng.random((batch_size, 1, 1, 1)) < probability

    angle = np.radians(draw(-10, 10).ravel())
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    scale = np.exp(draw(-0.22, 0.08, 1) + draw(-0.08, 0.08, 2))
    scale[:, 0] *= rng.choice((-1, 1), batch_size)
    matrix = rotation.transpose(2, 0, 1) * scale[:, np.newaxis]
    center = (size - 1) / 2
    offset = center + size * draw(-0.05, 0.05, 2) - matrix.sum(axis=2) * center
    affine = np.concatenate([matrix, offset[..., np.newaxis]], axis=2).reshape(batch_size, 6)

    corners = rng.uniform(-0.1, 0.95, (batch_size, _PATCH_COUNT, 2))
    extents = draw(0.03, 0.2, _PATCH_COUNT, 2) * (rng.random((batch_size, _PATCH_COUNT, 1)) < 0.35)
    parameters = {
        "transform": np.pad(affine, ((0, 0), (0, 2))),
        "gamma": np.exp(draw(-0.35, 0.35)),
        "gain": np.exp(draw(-0.2, 0.15) + draw(-0.12, 0.12, _GAIN_CELLS, _GAIN_CELLS, 1)),
        "brightness": draw(-0.06, 0.06),
        "sharpness": draw(-1, 1.2) * draw_switch(0.6),
        "noise": draw(0, 0.04) * draw_switch(0.4),
        "patches": size * np.concatenate([corners, corners + extents], axis=2),
        "patch_value": rng.random((batch_size, 1, 1, 1)),
    }
    return {name: values.astype(np.float32) for name, values in parameters.items()}


class BatchAugmentation(keras.layers.Layer):  # type: ignore[misc]
    """Maps `image`, uint8 `[batch, size, size, 1]`, to an augmented batch of the same type."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed_generator = keras.random.SeedGenerator(seed)

    def compute_output_spec(self, inputs: dict[str, Any]) -> keras.KerasTensor:
        return keras.KerasTensor(inputs["image"].shape, "uint8")

    def call(self, inputs: dict[str, Any]) -> Any:
        size = inputs["image"].shape[1]
        image = ops.cast(inputs["image"], "float32") / 255
        image = ops.image.affine_transform(image, inputs["transform"], fill_mode="nearest")
        image += inputs["sharpness"] * (image - ops.average_pool(image, 3, 1, padding="same"))
        image = ops.power(ops.clip(image, 1e-4, 1), inputs["gamma"])
        image = image * ops.image.resize(inputs["gain"], (size, size)) + inputs["brightness"]
        image += inputs["noise"] * keras.random.normal(ops.shape(image), seed=self.seed_generator)

        coordinates = ops.arange(size, dtype="float32")
        x, y = ops.reshape(coordinates, (1, 1, size, 1)), ops.reshape(coordinates, (1, size, 1, 1))
        left, top, right, bottom = (inputs["patches"][:, None, None, :, axis] for axis in range(4))
        inside = (x >= left) & (x < right) & (y >= top) & (y < bottom)
        image = ops.where(ops.any(inside, axis=3, keepdims=True), inputs["patch_value"], image)

        image += inputs["mixup"] * (ops.flip(image, axis=0) - image)
        return ops.cast(ops.round(255 * ops.clip(image, 0, 1)), "uint8")
