"""Computes and caches the frozen trunk's outputs for a run's original and augmented images."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from numpy.typing import NDArray
from rich.progress import Progress

from lungserve.imaging.preprocessing import build_input_batch
from lungserve.utils.concurrency import map_in_order
from lungserve.utils.types import Array
from lungserve_export import ood_detector
from lungserve_training.fitting.augmentation import augment_frame
from lungserve_training.fitting.plan import RUN_FORMAT
from lungserve_training.fitting.run_directory import load_arrays, save_arrays
from lungserve_training.networks.architecture import Backbone, build_backbone
from lungserve_training.networks.backbones import find_local_weights
from lungserve_training.recipes import Augmentation, Recipe

type Rows = NDArray[np.intp]

# Every batch is padded to one size, because JAX compiles once per shape.
_FROZEN_BATCH_SIZE = 32
# The recipe keys that determine the trunk's weights, and those that determine its outputs.
TRUNK_KEYS = frozenset({"backbone", "weights", "frozen", "size", "seed"})
_FEATURE_KEYS = TRUNK_KEYS | {"crop_to_body", "contrast", "augment"}
_NO_AUGMENTATION = Augmentation(
    rotate_degrees=0, shift=0, zoom=(1, 1), flip_horizontal=False, vary_storage=False
)


def split_into_batches(rows: Rows, batch_size: int) -> Rows:
    """Return `[batches, batch_size]`. The last batch is padded by repeating the first rows."""
    return np.resize(rows, (math.ceil(len(rows) / batch_size), batch_size))


@dataclass(frozen=True)
class FeatureCache:
    """View 0 of an image is the original. Every other view is one seeded augmentation."""

    recipe: Recipe
    frames: Sequence[Array]
    progress: Progress
    # Stores pooled features for later runs. If None, they are kept in memory only.
    directory: Path | None = None
    _pooled: dict[int, Array] = field(default_factory=dict)

    def adapt_to(self, recipe: Recipe) -> Self:
        """Return this cache if `recipe` has the same features, else an empty one for `recipe`."""
        is_same = all(getattr(recipe, key) == getattr(self.recipe, key) for key in _FEATURE_KEYS)
        if recipe is self.recipe or (is_same and not recipe.is_end_to_end):
            return self
        return type(self)(recipe, self.frames, self.progress, self.directory)

    def select_rows(self, rows: Rows) -> Self:
        """Return an empty cache of the frames `rows`, on this backbone as it is now."""
        selected = type(self)(self.recipe, [self.frames[row] for row in rows], self.progress)
        vars(selected)["backbone"] = self.backbone
        return selected

    @cached_property
    def backbone(self) -> Backbone:
        keras.utils.set_random_seed(self.recipe.seed)
        return build_backbone(self.recipe)

    @cached_property
    def descriptors(self) -> list[dict[str, Array]]:
        """The OOD descriptors of every image, for views 0 and 1."""
        return [self._compute_descriptors(view, list(ood_detector.RANKS)) for view in (0, 1)]

    def build_inputs(self, rows: Iterable[int], view: int = 0) -> Array:
        """Return the input tensors. For view 0, they equal what the client sends."""

        def get_frame(row: int) -> Array:
            if not view:
                return self.frames[row]
            rng = np.random.default_rng([self.recipe.seed, view, row])
            return augment_frame(self.frames[row], self.recipe.augment, rng)

        return build_input_batch([get_frame(row) for row in rows], self.recipe.preprocessing)

    def stream_outputs(self, batches: Rows, view: int = 0) -> Iterator[dict[str, Array]]:
        """Yield the trunk's outputs for each batch, while threads prefetch the next inputs."""
        inputs = map_in_order(lambda rows: self.build_inputs(rows, view), batches)
        return map(self._run_trunk, inputs)

    def get_pooled(self, view: int) -> Array:
        """Return the trunk's globally pooled features, `[images, channels]`."""
        view = 0 if self.recipe.augment == _NO_AUGMENTATION else view
        if view not in self._pooled:
            file = self.directory and self.directory / f"{self._cache_key}-{view}.npz"
            if file and file.exists():
                (self._pooled[view],) = load_arrays(file)
            else:
                self._compute_descriptors(view, ["texture"])
                if file:
                    save_arrays(file, [self._pooled[view]])
        return self._pooled[view]

    def _compute_descriptors(self, view: int, names: Sequence[str]) -> dict[str, Array]:
        count = len(self.frames)
        batch_size = _FROZEN_BATCH_SIZE if self.recipe.frozen == "all" else self.recipe.batch_size
        batches = split_into_batches(np.arange(count), batch_size)
        task = self.progress.add_task(f"{self.recipe.backbone}, view {view}", total=len(batches))
        parts = []
        for outputs in self.stream_outputs(batches, view):
            parts.append({name: outputs[name] for name in names})
            self.progress.advance(task)
        self.progress.remove_task(task)
        joined = {name: np.concatenate([part[name] for part in parts])[:count] for name in names}
        self._pooled[view] = joined["texture"]
        return joined

    @cached_property
    def _run_trunk(self) -> Callable[[Any], dict[str, Array]]:
        trunk = self.backbone.trunk

        def compute_outputs(image: Any) -> dict[str, Any]:
            features = trunk(image)
            maps = {"features": features} if self.backbone.neck else {}
            return maps | ood_detector.compute_descriptors(image, features)

        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            from lungserve_export.onnx_conversion import GraphRunner, convert_to_onnx

            if not tf.config.list_physical_devices("GPU"):
                # On a CPU, ONNX Runtime is several times faster than TensorFlow.
                return GraphRunner(convert_to_onnx(compute_outputs, self.recipe.size))
        image = keras.Input(trunk.input_shape[1:], dtype="uint8")
        predict: Callable[[Any], dict[str, Array]]
        predict = keras.Model(image, compute_outputs(image)).predict_on_batch
        return predict

    @cached_property
    def _cache_key(self) -> str:
        settings = self.recipe.model_dump_json(include=set(_FEATURE_KEYS))
        digest = hashlib.sha256(f"{RUN_FORMAT}{settings}".encode())
        if file := find_local_weights(self.recipe):
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        for frame in self.frames:
            digest.update(repr(frame.shape).encode() + frame.tobytes())
        return digest.hexdigest()[:32]
