"""Out-of-distribution (OOD) detection on features that the trunk already computes.

The novelty score is the largest of three low-rank Mahalanobis distances. `texture` (the pooled
features) detects other kinds of image. `anatomy` (the features on a 4 x 4 grid) detects another
body part. `layout` (the image at 7 x 7) detects a lateral view or inverted grey levels.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from keras import ops
from numpy.typing import NDArray
from sklearn.utils.extmath import randomized_svd

from lungserve.model_card import Quality
from lungserve.utils.atomic_io import open_atomically
from lungserve.utils.types import Array

RANKS = {"texture": 32, "anatomy": 64, "layout": 8}
MAX_NOVELTY = 1.0
# The fractions of images that the cutoffs must accept.
NEW_PATIENT_ACCEPTANCE = 0.98
NEW_SOURCE_ACCEPTANCE = 0.915
# Above this quantile, a few outliers would set the cutoffs.
_MAX_QUANTILE = 0.99
# A smaller source cannot estimate such a quantile.
_MIN_SOURCE_IMAGES = 50

type Descriptors = Mapping[str, Array]
type Mask = NDArray[np.bool_]


def compute_descriptors(image: Any, features: Any) -> dict[str, Any]:
    """Return each descriptor as a `[batch, width]` tensor."""
    return {
        "texture": _pool_to_grid(features, 1),
        "anatomy": pool_anatomy_grid(features),
        "layout": _pool_to_grid(ops.cast(image, "float32"), 7) / 255,
    }


def pool_anatomy_grid(features: Any) -> Any:
    return _pool_to_grid(features, 4)


@dataclass(frozen=True, slots=True)
class OodDetector:
    """A Gaussian per descriptor: its principal axes, and one variance for all other directions."""

    # The keys are the format of a run's `novelty.npz`.
    arrays: dict[str, Array]

    @classmethod
    def fit(cls, views: Sequence[Descriptors], mask: Mask, cutoffs: Array | None = None) -> Self:
        arrays: dict[str, Any] = {"cut_offs": np.ones(len(RANKS)) if cutoffs is None else cutoffs}
        for name, rank in RANKS.items():
            points = np.concatenate([view[name][mask] for view in views])
            count, width = points.shape
            rank = max(1, min(rank, count // 4, width // 2))
            mean = points.mean(axis=0)
            _, singular_values, axes = randomized_svd(points - mean, rank, random_state=0)
            variances = singular_values**2 / count
            unexplained = max(points.var(axis=0).sum() - variances.sum(), 0)
            # If the axes span all the data, rounding errors must not count as distance.
            residual = max(unexplained / max(width - len(axes), 1), 1e-6 * variances.max(), 1e-12)
            arrays |= {
                f"{name}_mean": mean,
                f"{name}_axes": axes.T,
                f"{name}_weights": 1 / np.maximum(variances, residual) / width,
                f"{name}_rest_weight": 1 / residual / width,
            }
        return cls({key: np.asarray(value, np.float32) for key, value in arrays.items()})

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as archive:
            return cls(dict(archive))

    def save(self, path: Path) -> None:
        with open_atomically(path) as stream:
            np.savez(stream, allow_pickle=False, **self.arrays)

    def __call__(self, descriptors: Mapping[str, Any]) -> Any:
        """Return novelty as `[batch, 1]`, where 1 is the cutoff. Takes arrays or tensors."""
        relative = self.compute_distances(descriptors) / self.arrays["cut_offs"]
        return ops.max(relative, 1, keepdims=True)

    def compute_distances(self, descriptors: Mapping[str, Any]) -> Any:
        squares = []
        for name in RANKS:
            mean, axes, weights, residual_weight = (
                self.arrays[f"{name}_{part}"] for part in ("mean", "axes", "weights", "rest_weight")
            )
            centred = descriptors[name] - mean
            projected = ops.square(ops.matmul(centred, axes))
            residual = _sum_rows(ops.square(centred)) - _sum_rows(projected)
            squares.append(_sum_rows(projected * weights) + residual * residual_weight)
        return ops.sqrt(ops.maximum(ops.concatenate(squares, 1), 0))


class _HeldOutGroup(NamedTuple):
    # Of the images that pass input validation.
    distances: Array
    valid_fraction: float
    # The fraction of the valid images that the cutoffs must accept.
    quantile: float


def fit_cutoffs(
    views: Sequence[Descriptors],
    held_out: Sequence[Mask],
    sources: Array,
    is_valid: Mask,
    margin: float = 1,
) -> tuple[Array, Quality, Array]:
    """Find the lowest cutoffs that meet the acceptance targets for unseen patients and sources.

    `views[0]` describes the original images, and the others augmented ones. An image that fails
    input validation (`is_valid`) counts as rejected. The cutoffs are then multiplied by `margin`.

    Returns:
        The cutoffs, the acceptance rates, and the novelty of the accepted held-out images.
    """

    def compute_distances(mask: Mask) -> Array:
        descriptors = {name: views[0][name][mask] for name in RANKS}
        return np.asarray(OodDetector.fit(views, ~mask).compute_distances(descriptors))

    def hold_out(masks: Sequence[Mask], target: float) -> _HeldOutGroup:
        valid = np.concatenate([is_valid[mask] for mask in masks])
        distances = np.concatenate([*map(compute_distances, masks)])[valid | ~valid.any()]
        quantile = target / max(valid.mean(), target / _MAX_QUANTILE)
        return _HeldOutGroup(distances, valid.mean(), quantile)

    groups = {"new_patients": hold_out(held_out, NEW_PATIENT_ACCEPTANCE)}
    for source in np.unique(sources):
        mask = sources == source
        if min(mask.sum(), (~mask).sum()) >= _MIN_SOURCE_IMAGES:
            groups[f"left_out_{source}"] = hold_out([mask], NEW_SOURCE_ACCEPTANCE)

    # Fit a cutoff per distance, then scale all of them until they meet the targets jointly.
    cutoffs = np.max([np.quantile(values, q, axis=0) for values, _, q in groups.values()], axis=0)
    cutoffs *= max(np.quantile((values / cutoffs).max(1), q) for values, _, q in groups.values())
    cutoffs *= margin
    acceptance = {
        name: round(float(valid_fraction * np.mean((values <= cutoffs).all(axis=1))), 4)
        for name, (values, valid_fraction, _) in groups.items()
    }
    method = "fraction accepted by a detector fitted without the group; these set the cutoffs"
    quality = Quality(method=method, cases=len(sources), figures=acceptance)
    novelty = (groups["new_patients"].distances / cutoffs).max(axis=1)
    return cutoffs, quality, novelty[novelty <= max(MAX_NOVELTY, novelty.min())]


def _sum_rows(values: Any) -> Any:
    return ops.sum(values, 1, keepdims=True)


def _pool_to_grid(maps: Any, grid_size: int) -> Any:
    size, channels = maps.shape[1], maps.shape[3]
    grid_size = min(grid_size, size)
    stride = size // grid_size
    pooled = ops.average_pool(maps, size - (grid_size - 1) * stride, stride)
    return ops.reshape(pooled, (-1, grid_size * grid_size * channels))
