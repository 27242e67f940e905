"""Training recipes: the TOML files in this directory, or a user's own."""

from lungserve_training.recipes.loader import format_recipe, load_recipe
from lungserve_training.recipes.schema import (
    RANDOM_WEIGHTS,
    AbstentionTargets,
    Augmentation,
    ClassMap,
    PaperProtocol,
    Recipe,
)

__all__ = [
    "RANDOM_WEIGHTS",
    "AbstentionTargets",
    "Augmentation",
    "ClassMap",
    "PaperProtocol",
    "Recipe",
    "format_recipe",
    "load_recipe",
]
