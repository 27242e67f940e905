"""Compiles a whole epoch on cached features, where per-step overhead would dominate."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from lungserve.utils.types import Array


def compile_epoch(top: keras.Model) -> Callable[[Array, Array, Array], float]:
    """Return a function from features, targets and weights (`[batches, size, ...]`) to the loss."""
    if keras.backend.backend() != "tensorflow":

        def fit_epoch(*batches: Array) -> float:
            x, y, weights = (np.concatenate(array) for array in batches)
            batch_size = batches[0].shape[1]
            history = top.fit(x, y, batch_size, verbose=0, shuffle=False, sample_weight=weights)
            return float(history.history["loss"][0])

        return fit_epoch

    import tensorflow as tf

    def run_step(_loss: Any, batch: tuple[Any, ...]) -> Any:
        # Keras returns the mean loss since the metrics were reset.
        return top.train_step(batch)["loss"]

    loop = tf.function(lambda *batches: tf.foldl(run_step, batches, 0.0), jit_compile=True)

    def run_epoch(*batches: Array) -> float:
        top.reset_metrics()
        return float(loop(*batches))

    return run_epoch
