"""Maps a dataset's labels to a recipe's classes."""

from collections.abc import Container, Sequence
from dataclasses import replace

from lungserve_training.data.dataset import Example
from lungserve_training.data.manifest import normalize_text
from lungserve_training.errors import TrainingError
from lungserve_training.recipes import ClassMap, Recipe

# The built-in recipes set error limits for these, and must also accept data that lacks one.
_BUILT_IN_CLASSES = ("normal", "pneumonia", "covid")


def select_examples(recipe: Recipe, examples: Sequence[Example]) -> list[Example]:
    """Return the examples that any phase uses, labelled `label/subtype` where the recipe is."""
    _validate_error_limits(recipe, get_class_names(recipe.classes, examples))
    excluded_notes = set(map(normalize_text, recipe.excluded_notes))
    examples = [example for example in examples if example.note not in excluded_notes]
    if not recipe.classes:
        return examples
    phases = [phase for network in recipe.networks for phase in network.earlier_phases]
    class_maps = [recipe.classes, *(phase.classes for phase in phases)]
    used = {label for classes in class_maps for labels in classes.values() for label in labels}
    selected = [
        replace(example, label=label)
        for example in examples
        if (label := _match_label(f"{example.label}/{example.subtype}", used))
    ]
    for classes in class_maps:
        present = {example.label for example in relabel_examples(classes, selected)}
        if name := min(set(classes) - present, default=None):
            labels = " or ".join(classes[name])
            hint = " The part after / is the subtype column." if "/" in labels else ""
            raise TrainingError(
                f"The recipe's class {name} needs images labelled {labels}, "
                f"and the data has none.{hint}"
            )
    return selected


def relabel_examples(classes: ClassMap, examples: Sequence[Example]) -> list[Example]:
    """Replace each label with its class, or with "" if `classes` does not use it."""
    if not classes:
        return list(examples)
    class_by_label = {label: name for name, labels in classes.items() for label in labels}
    return [
        replace(example, label=class_by_label.get(_match_label(example.label, class_by_label), ""))
        for example in examples
    ]


def get_class_names(classes: ClassMap, examples: Sequence[Example]) -> tuple[str, ...]:
    """Return the classes in the order of a model's outputs: `normal` first, `covid` last."""
    names = set(classes) or {example.label for example in examples}
    return tuple(sorted(names, key=lambda name: (name != "normal", name == "covid", name)))


def _validate_error_limits(recipe: Recipe, classes: Sequence[str]) -> None:
    """Reject a limit on a misspelt class, which would otherwise have no effect."""
    limits = recipe.cautious.mistakes
    if unknown := set(limits).union(*limits.values()) - {*classes, *_BUILT_IN_CLASSES}:
        raise TrainingError(
            f"The recipe's cautious.mistakes names {min(unknown)}, but the classes are "
            f"{', '.join(classes)}."
        )


def _match_label(label: str, known: Container[str]) -> str:
    """Return `label` if it is known, else `label` without its subtype if that is, else ""."""
    return next((name for name in (label, label.rpartition("/")[0]) if name in known), "")
