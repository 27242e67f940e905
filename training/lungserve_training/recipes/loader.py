"""Reads recipe files, and resolves their `base` and `variants`."""

import tomllib
from collections.abc import Mapping
from copy import replace
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import ValidationError

from lungserve_training.data.manifest import normalize_label
from lungserve_training.errors import TrainingError
from lungserve_training.recipes.schema import RANDOM_WEIGHTS, ClassMap, Recipe

type _Table = dict[str, Any]

_BUILT_IN = {file.stem: file for file in sorted(Path(__file__).parent.glob("*.toml"))}
_FILE_LEVEL_KEYS = ("variants", "default_variant")
# `tiny` trains from scratch.
_TINY_DEFAULTS = {"learning_rate": 3e-3, "frozen": "early", "batch_size": 32}
# Replace pydantic's messages, which name Python types.
_TOML_MESSAGES = {
    "extra_forbidden": "no such key",
    "tuple_type": "expected a list, in square brackets",
    "dict_type": "expected a table, as in { name = value }",
}


def load_recipe(source: str, variant: str | None = None, **overrides: Any) -> Recipe:
    """Load the built-in recipe or TOML file `source`. `overrides` apply to its members too.

    Raises:
        TrainingError: The file or `variant` does not exist, or a key or value is invalid.
    """
    table = _read_table(source)
    variants = table.pop("variants", {})
    default_variant = table.pop("default_variant", "")
    if overrides.get("backbone") == "tiny":
        overrides = _TINY_DEFAULTS | overrides

    def resolve_variant(name: str) -> _Table:
        if name and name not in variants:
            choices = f"choose from {', '.join(variants)}" if variants else "it has none"
            raise TrainingError(f"Recipe {source} has no variant {name!r}; {choices}.")
        identity = {"title": f"{Path(source).stem} {name}".strip(), "variant": name}
        return _merge_tables(table, variants.get(name, {})) | overrides | identity

    resolved = resolve_variant(str(variant or default_variant))
    if not isinstance(members := resolved.get("members", []), list):
        raise TrainingError(f"Recipe {source}: members must be a list of its variants' names.")
    resolved["members"] = [resolve_variant(str(name)) | {"members": ()} for name in members]
    try:
        normalized = _normalize_labels(Recipe.model_validate(resolved))
        recipe = Recipe.model_validate(normalized.model_dump())
    except ValidationError as error:
        messages = (
            f"{'.'.join(map(str, detail['loc'])) or 'recipe'}: "
            + _TOML_MESSAGES.get(detail["type"], detail["msg"].removeprefix("Value error, "))
            for detail in error.errors()
        )
        raise TrainingError("\n  ".join([f"Recipe {source} is invalid:", *messages])) from error
    distinct = {m.model_dump_json(exclude={"title", "variant", "paper"}) for m in recipe.members}
    if len(distinct) < len(recipe.members):
        raise TrainingError(f"Recipe {source}: with these settings, two members are the same.")
    return recipe


def format_recipe(base: str, variant: str, overrides: Mapping[str, Any]) -> str:
    """Return a recipe file that is `base` with `overrides`, and is valid in any directory."""
    table = {"base": base, "default_variant": variant, **overrides}
    if base not in _BUILT_IN:
        table["base"] = str(Path(base).resolve())
    if table.get("weights", "") not in ("", RANDOM_WEIGHTS):
        table["weights"] = str(Path(table["weights"]).resolve())
    return tomlkit.dumps(table)


def _read_table(source: str, dependents: tuple[Path, ...] = ()) -> _Table:
    """Return `source` merged over its `base`. `dependents` are the files that led to it."""
    directory = dependents[-1].parent if dependents else Path()
    file = _BUILT_IN.get(source, directory / source).resolve()
    if not file.is_file():
        raise TrainingError(
            f"There is no recipe {source!r}. Name a TOML file, or one of {', '.join(_BUILT_IN)}."
        )
    if file in dependents:
        raise TrainingError(f"Recipe {source} is its own base.")
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise TrainingError(f"{source} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise TrainingError(f"{source} is not valid TOML: {error}.") from error
    variants = table.get("variants", {})
    if not (isinstance(variants, dict) and all(isinstance(v, dict) for v in variants.values())):
        raise TrainingError(f"Recipe {source}: each variant must be a table, [variants.NAME].")
    for name, variant in variants.items():
        # Only the selected variant is validated in full. Report misspelt keys in the others too.
        if unknown := set(variant) - set(Recipe.model_fields):
            raise TrainingError(f"Recipe {source}: variants.{name}.{min(unknown)}: no such key")
    for section in (table, *variants.values()):
        weights = section.get("weights")
        if isinstance(weights, str) and weights not in ("", RANDOM_WEIGHTS):
            section["weights"] = str(file.parent / Path(weights).expanduser())
    if "base" not in table:
        return table
    base = _read_table(str(table.pop("base")), (*dependents, file))
    # A file's top-level keys override its base's variants too.
    top_level = {key: value for key, value in table.items() if key not in _FILE_LEVEL_KEYS}
    base["variants"] = {
        name: _merge_tables(variant, top_level)
        for name, variant in base.get("variants", {}).items()
    }
    return _merge_tables(base, table)


def _normalize_labels(recipe: Recipe) -> Recipe:
    """Normalize labels as manifests do, so that `COVID-19` here matches `covid` there."""
    phases = [
        replace(phase, classes=_normalize_classes(phase.classes)) for phase in recipe.earlier_phases
    ]
    mistakes: dict[str, dict[str, float]] = {}
    for true_class, limits in recipe.cautious.mistakes.items():
        for label, limit in limits.items():
            mistakes.setdefault(normalize_label(true_class), {})[normalize_label(label)] = limit
    return replace(
        recipe,
        cautious=replace(recipe.cautious, mistakes=mistakes),
        classes=_normalize_classes(recipe.classes),
        earlier_phases=tuple(phases),
        members=tuple(map(_normalize_labels, recipe.members)),
    )


def _normalize_classes(classes: ClassMap) -> ClassMap:
    def normalize_parts(label: str) -> str:
        return "/".join(map(normalize_label, label.split("/")))

    return {normalize_label(name): tuple(map(normalize_parts, classes[name])) for name in classes}


def _merge_tables(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> _Table:
    """Merge recursively, except that `classes` is replaced whole."""
    merged = dict(base)
    for key, value in overrides.items():
        is_nested = key != "classes" and isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge_tables(base[key], value) if is_nested else value
    return merged
