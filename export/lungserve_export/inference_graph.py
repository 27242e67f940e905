"""Rewrites a trained top so that one forward pass gives logits and class activation maps."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from lungserve.utils.types import Array
from lungserve_export.ood_detector import pool_anatomy_grid
from lungserve_training.networks.composition import resize_maps


def build_top_function(
    top: keras.Model, probe: Sequence[Array], probe_weight: float, temperature: float
) -> Callable[[Any], tuple[Any, Any]]:
    """Return a function from the trunk's features to calibrated logits and activation maps.

    `probe` is the linear probe's kernel and bias, or is empty.
    """
    neck = next((layer for layer in top.layers if isinstance(layer, keras.Model)), None)
    weights = {layer.name: layer.get_weights() for layer in top.layers if layer is not neck}
    head = [array * np.float32((1 - probe_weight) / temperature) for array in weights["head"]]
    probe = [array * np.float32(probe_weight / temperature) for array in probe]

    def run_top(features: Any) -> tuple[Any, Any]:
        # Linear layers commute with average pooling, and applied before it they give the maps.
        maps = neck(features, training=False) if neck else features
        if "hidden" in weights:
            maps = _apply_relu_to_mean(_apply_dense(maps, *weights["hidden"]))
        if "hidden_norm" in weights:
            scale, shift, mean, variance = weights["hidden_norm"]
            std = np.sqrt(variance + top.get_layer("hidden_norm").epsilon)
            maps = (maps - mean) * (scale / std) + shift
        maps = _apply_dense(maps, *head)
        logits = ops.mean(maps, axis=(1, 2))
        if not probe:
            return logits, maps
        if len(probe[0]) == features.shape[3]:
            probe_maps = _apply_dense(features, *probe)
        else:
            cells = ops.matmul(pool_anatomy_grid(features), probe[0]) + probe[1]
            grid_size = math.isqrt(cells.shape[1] // maps.shape[3])
            probe_maps = ops.reshape(cells, (-1, grid_size, grid_size, maps.shape[3]))
        logits += ops.mean(probe_maps, axis=(1, 2))
        return logits, maps + _resample_maps(probe_maps, maps.shape[1])

    return run_top


def _apply_dense(maps: Any, kernel: Any, bias: Any) -> Any:
    return ops.conv(maps, kernel[None, None]) + bias


def _apply_relu_to_mean(maps: Any) -> Any:
    """Return maps whose mean is the ReLU of the mean of `maps`. An inactive unit's map is 0."""
    mean = ops.mean(maps, axis=(1, 2), keepdims=True)
    deviation = maps - mean
    # Use a ramp: with a step at 0, a rounding error could switch the whole map on or off.
    ramp_width = 0.1 * ops.mean(ops.abs(deviation), axis=(1, 2), keepdims=True) + 1e-3
    return ops.relu(mean) + deviation * ops.clip(mean / ramp_width, 0, 1)


def _resample_maps(maps: Any, size: int) -> Any:
    stride = math.ceil(maps.shape[1] / size)
    pooled = ops.average_pool(maps, stride, stride, padding="same") if stride > 1 else maps
    return resize_maps(pooled, size)
