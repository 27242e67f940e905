"""Combines the outputs of a cascade or an ensemble, on arrays or on symbolic tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from lungserve.utils.types import Array
from lungserve_training.recipes import Recipe
from lungserve_training.recipes.labels import get_class_names


def combine_logits(recipe: Recipe, logits: Sequence[Any]) -> dict[str, Any]:
    """Return `probabilities`, and an ensemble's `members`, from each network's scaled logits."""
    if not recipe.members:
        return {"probabilities": ops.softmax(logits[0])}
    if recipe.is_ensemble:
        members = ops.stack([ops.softmax(values) for values in logits], axis=1)
        return {"probabilities": ops.mean(members, axis=1), "members": members}
    # A class's probability is the product of the conditional probabilities of its stages.
    stages = [ops.log_softmax(values) for values in logits]
    return {"probabilities": ops.exp(_sum_over_stages(recipe, stages))}


def combine_activation_maps(recipe: Recipe, maps: Sequence[Any]) -> Any:
    """Return one class activation map per class, at the first network's resolution."""
    maps = [resize_maps(values, maps[0].shape[1]) for values in maps]
    if recipe.members and not recipe.is_ensemble:
        return _sum_over_stages(recipe, maps)
    return sum(maps[1:], maps[0]) / len(maps) if recipe.members else maps[0]


def resize_maps(maps: Any, size: int) -> Any:
    return maps if maps.shape[1] == size else ops.image.resize(maps, (size, size))


def _sum_over_stages(recipe: Recipe, scores: Sequence[Any]) -> Any:
    parts = [
        ops.matmul(score, _build_routing_matrix(recipe, stage))
        for stage, score in zip(recipe.members, scores, strict=True)
    ]
    return sum(parts[1:], parts[0])


def _build_routing_matrix(cascade: Recipe, stage: Recipe) -> Array:
    """Return `[stage classes, cascade classes]`, with 1 where the first contains the second."""
    outer, inner = (
        [set(recipe.classes[name]) for name in get_class_names(recipe.classes, ())]
        for recipe in (stage, cascade)
    )
    return np.array([[subset <= labels for subset in inner] for labels in outer], np.float32)
