"""Builds a classifier as a frozen trunk and a trainable top (the neck and the head)."""

from collections.abc import Sequence
from dataclasses import dataclass

import keras
import numpy as np
from keras import layers

from lungserve.utils.types import Array
from lungserve_training.errors import TrainingError
from lungserve_training.networks.backbones import (
    BackboneSpec,
    get_backbone_spec,
    load_pretrained_backbone,
)
from lungserve_training.recipes import Recipe


@dataclass(frozen=True, slots=True)
class Backbone:
    """The frozen `trunk` takes uint8 `[batch, H, W, 1]`. The trainable `neck` follows it."""

    trunk: keras.Model
    # None if the whole backbone is frozen.
    neck: keras.Model | None
    # Set only for the end-to-end trainer, which changes the trunk.
    pretrained_trunk_weights: Sequence[Array] = ()


def build_backbone(recipe: Recipe) -> Backbone:
    spec = get_backbone_spec(recipe.backbone)
    # The end-to-end trainer trains both parts, and the OOD detector reads the boundary.
    is_split = recipe.frozen == "early" or recipe.is_end_to_end
    if recipe.frozen == "early" and not spec.get_trunk_output:
        raise TrainingError(
            f"{recipe.backbone} cannot be partly frozen: set frozen to 'all' or 'none'."
        )
    network = load_pretrained_backbone(recipe)
    for layer in network.layers:
        if isinstance(layer, layers.BatchNormalization):
            # The default of 0.99 lags behind the weights in a run of a few hundred steps.
            layer.momentum = 0.9
    image = keras.Input((recipe.size, recipe.size, 1), dtype="uint8")
    features = _normalize_input(image, spec)

    boundary = network.output if recipe.frozen == "all" else network.input
    if is_split and spec.get_trunk_output:
        boundary = spec.get_trunk_output(network)
    if boundary is not network.input:
        features = keras.Model(network.input, boundary)(features)
    neck = None if recipe.frozen == "all" else keras.Model(boundary, network.output)
    trunk = keras.Model(image, features)
    return Backbone(trunk, neck, trunk.get_weights() if recipe.is_end_to_end else ())


def _normalize_input(image: keras.KerasTensor, spec: BackboneSpec) -> keras.KerasTensor:
    gray = keras.ops.cast(image, "float32")
    scale, offset = 1 / 255 / np.array(spec.std), -np.divide(spec.mean, spec.std)
    if len(scale) == 1:
        # ONNX Runtime broadcasts slowly over a last axis of size 1.
        return keras.ops.expand_dims(keras.ops.squeeze(gray, 3) * scale.item() + offset.item(), 3)
    # A 1x1 convolution replicates and normalizes the channel in one step.
    to_rgb = layers.Conv2D(len(scale), 1, kernel_initializer="zeros")
    channels = to_rgb(gray)
    to_rgb.set_weights([scale.reshape(1, 1, 1, -1), offset])
    return channels


def build_top(recipe: Recipe, base: keras.Model | int, class_count: int) -> keras.Model:
    """Return a model that outputs logits. `base` is a neck to copy, or a pooled feature count."""
    if isinstance(base, int):
        pooled = features = keras.Input((base,))
    else:
        neck = keras.models.clone_model(base)
        neck.set_weights(base.get_weights())
        features = keras.Input(base.input_shape[1:])
        pooled = layers.GlobalAveragePooling2D()(neck(features))
    if recipe.hidden:
        pooled = layers.Dense(recipe.hidden, activation="relu", name="hidden")(pooled)
    if recipe.hidden_batch_norm:
        pooled = layers.BatchNormalization(momentum=0.9, name="hidden_norm")(pooled)
    initializer = "glorot_uniform" if recipe.hidden else "zeros"
    head = layers.Dense(class_count, kernel_initializer=initializer, name="head")
    return keras.Model(features, head(layers.Dropout(recipe.dropout)(pooled)))
