"""The pipeline of Horry et al., IEEE Access 8, 2020, as the baseline for speed.

Its weights are untrained, which does not affect its speed.
"""

from pathlib import Path

import cv2
import keras
import numpy as np

from lungserve.utils.types import Array
from lungserve_benchmarks.baselines.full_size import preprocess_at_full_size

_SIZE = 224


class PaperPipeline:
    def __init__(self) -> None:
        self._stages = [_build_vgg19(), _build_vgg19()]

    def predict(self, path: Path, stage_count: int) -> list[Array]:
        """Apply N-CLAHE at full size, then run one VGG19 for each of `stage_count` stages."""
        rgb = cv2.cvtColor(preprocess_at_full_size(path.read_bytes(), _SIZE), cv2.COLOR_GRAY2RGB)
        batch = rgb[np.newaxis].astype(np.float32) / 255
        # The fastest way to call Keras: `predict` would add overhead to the baseline.
        return [model.predict_on_batch(batch) for model in self._stages[:stage_count]]


def _build_vgg19() -> keras.Model:
    return keras.Sequential(
        [
            keras.applications.VGG19(
                include_top=False, weights=None, input_shape=(_SIZE, _SIZE, 3)
            ),
            keras.layers.AveragePooling2D(4),
            keras.layers.Flatten(),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(2, activation="softmax"),
        ]
    )
