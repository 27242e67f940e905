"""Builds the model card of a training run. Needs no deep learning framework."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from copy import replace
from itertools import groupby

import numpy as np

from lungserve.inference.aggregation import aggregate_frames
from lungserve.model_card import BUCKETS, REJECT_CLASS, ROUTER, Card, Limitation, Quality, Stage
from lungserve.utils.types import Array
from lungserve_export import calibration
from lungserve_training.data import provenance
from lungserve_training.data.dataset import Example, get_sites
from lungserve_training.evaluation import card_metrics
from lungserve_training.evaluation.card_metrics import Case
from lungserve_training.evaluation.leave_one_site_out import SITE_GROUP, list_failed_stages
from lungserve_training.evaluation.router_metrics import compute_router_metrics
from lungserve_training.evaluation.site_metrics import compute_site_metrics
from lungserve_training.recipes import Recipe
from lungserve_training.recipes.labels import get_class_names

_NEAR_CHANCE = "On held-out patients, this model did little better than chance."
_UNCALIBRATED_VOLUMES = Limitation(
    text="The thresholds were fitted on single slices, and not measured on labelled volumes.",
    forms=("volume",),
)
_MIN_VOLUME_SLICES = 5
_MIN_MARGIN_OVER_CHANCE = 0.1
_MAX_INCONCLUSIVE_FRACTION = 0.5


def build_initial_card(recipe: Recipe, examples: Sequence[Example]) -> Card:
    """Return the parts of the card that need no training. Its stages have no bands yet."""
    classes = get_class_names(recipe.classes, examples)
    limitations = provenance.list_known_limitations(recipe.name, examples)
    if recipe.classes:
        text = f"The model knows only {', '.join(classes)}, and calls anything else one of these."
        limitations += (Limitation(text=text, labels=classes),)
    can_reject = recipe.name == ROUTER and REJECT_CLASS in classes
    return Card(
        format=2 if can_reject else 1,
        min_confidence=recipe.min_confidence if can_reject else None,
        name=recipe.name,
        classes=classes,
        preprocessing=recipe.preprocessing,
        stages=tuple(calibration.build_stages(classes)),
        pooled_share=recipe.pooled_share,
        limits=limitations,
        intended_use=provenance.describe_intended_use(recipe.subject),
        training_data=provenance.describe_sources(examples),
    )


def calibrate_card(
    card: Card,
    recipe: Recipe,
    examples: Sequence[Example],
    outputs: Mapping[str, Array],
    *,
    by_site: bool = False,
) -> Card:
    """Add thresholds, curves and metrics, from the model's `outputs` for held-out `examples`.

    `by_site` says that the model had seen no image of an example's site. `outputs["shifted"]`, if
    present, is `[examples, views, classes]` probabilities for simulated acquisitions.
    """
    group = SITE_GROUP if by_site else "folds" if recipe.cross_validate else "validation"
    method = f"{'sites' if by_site else 'patients'} held out from a model of the same recipe"
    probabilities = outputs["probabilities"]
    if card.min_confidence is not None:
        quality = compute_router_metrics(card, examples, probabilities, group, method)
        return replace(card, quality=quality)
    method += "; the thresholds were fitted on them"
    cases = card_metrics.aggregate_cases(card, examples, probabilities)
    case_examples = [examples[rows[0]] for rows in card_metrics.group_rows_by_case(examples)]
    card = replace(card, stages=_fit_stages(card, recipe, cases, case_examples))
    shifted_quality: dict[str, Quality] = {}
    if "shifted" in outputs:
        card, shifted_quality = _calibrate_under_shift(card, recipe, examples, outputs["shifted"])
    if by_site and card.stages:
        quality = compute_site_metrics(card, cases, case_examples, group, method)
        card = replace(card, limits=(*card.limits, *list_failed_stages(card, [quality[group]])))
    else:
        quality = card_metrics.compute_card_metrics(card, examples, outputs, group, method)
        chance = 1 / len(card.classes)
        if quality[group].figures["balanced_accuracy"] < chance + _MIN_MARGIN_OVER_CHANCE:
            labels = (*card.classes, *(stage.undecided for stage in card.stages))
            card = replace(
                card, limits=(*card.limits, Limitation(text=_NEAR_CHANCE, labels=labels))
            )
    scores, sites = card_metrics.Scores.from_cases(card, cases), get_sites(case_examples)
    card = replace(
        card,
        quality=quality | shifted_quality,
        curves={
            stage.name: calibration.compute_threshold_curve(stage, scores, sites)
            for stage in card.stages
            if all(mask.any() for mask in card_metrics.get_class_masks(stage, scores.truth))
        },
        distributions={name: compute_cdf(values) for name, values in scores.by_stage.items()},
    )
    if card.name == "ct" and card.stages and not recipe.members:
        return _calibrate_volumes(card, recipe, examples, probabilities, method)
    return card


def _fit_stages(
    card: Card, recipe: Recipe, cases: Sequence[Case], examples: Sequence[Example]
) -> tuple[Stage, ...]:
    scores, sites = card_metrics.Scores.from_cases(card, cases), get_sites(examples)
    stages = (calibration.fit_bands(stage, scores, sites, recipe.cautious) for stage in card.stages)
    return tuple(map(calibration.require_unanimity, stages) if recipe.is_ensemble else stages)


def _calibrate_under_shift(
    card: Card, recipe: Recipe, examples: Sequence[Example], probabilities: Array
) -> tuple[Card, dict[str, Quality]]:
    """Score each view alone: pooling would average out shifts that a real clip's frames share."""
    repeated = [example for example in examples for _ in range(probabilities.shape[1])]
    rows = probabilities.reshape(-1, len(card.classes)).tolist()
    cases = [
        (example.label, dict(zip(card.classes, row, strict=True)))
        for example, row in zip(repeated, rows, strict=True)
    ]
    shifted_stages = _fit_stages(card, recipe, cases, repeated)
    stages = map(calibration.widen_cautious_band, card.stages, shifted_stages, strict=True)
    card = replace(card, stages=tuple(stages))
    method = "single held-out frames with simulated shifts of gain, zoom, texture and compression"
    return card, {"shifted": compute_site_metrics(card, cases, repeated, "all", method)["all"]}


def _calibrate_volumes(
    card: Card, recipe: Recipe, examples: Sequence[Example], probabilities: Array, method: str
) -> Card:
    """Fit `volume_bands` on each patient's pooled slices, if enough patients have several."""
    rows_by_volume = defaultdict(list)
    for row, example in enumerate(examples):
        rows_by_volume[example.patient, example.clip].append(row)
    volumes = [rows for rows in rows_by_volume.values() if len(rows) >= _MIN_VOLUME_SLICES]
    # A volume has the most severe label of its slices; `card.classes` is in that order.
    cases = [
        (
            max((examples[row].label for row in rows), key=card.classes.index),
            aggregate_frames(card, probabilities[rows])[0],
        )
        for rows in volumes
    ]
    counts = Counter(label for label, _ in cases)
    if min(counts[name] for name in card.classes) < card_metrics.MIN_CASES_PER_CLASS:
        return replace(card, limits=(*card.limits, _UNCALIBRATED_VOLUMES))
    volume_examples = [examples[rows[0]] for rows in volumes]
    fitted = zip(card.stages, _fit_stages(card, recipe, cases, volume_examples), strict=True)
    stages = tuple(replace(stage, volume_bands=pooled.bands) for stage, pooled in fitted)
    card = replace(card, format=2, stages=stages)
    method = f"each patient's slices pooled as one volume; {method}"
    quality = compute_site_metrics(card, cases, volume_examples, "volumes", method, "volume")
    return replace(card, quality=card.quality | quality)


def compute_cdf(values: Array) -> tuple[float, ...]:
    """Return the fraction of `values` at or below each of the card's `BUCKETS`."""
    return tuple(round(float(np.mean(values <= bucket)), 3) for bucket in BUCKETS)


def format_quality(card: Card) -> str:
    """Return the card's metrics as text, grouped by method."""
    lines = []
    for method, groups in groupby(card.quality.items(), lambda item: item[1].method):
        lines.append(f"\nMethod: {method}.")
        for group, quality in groups:
            figures = quality.figures
            values = ", ".join(
                f"{name} {value:.3g}"
                + (
                    f" [{figures[f'{name}_low']}, {figures[f'{name}_high']}]"
                    if f"{name}_low" in figures
                    else ""
                )
                for name, value in figures.items()
                if not name.endswith(("_low", "_high"))
            )
            lines.append(f"  {group} ({quality.cases} cases): {values}")
    return "\n".join(lines) + "\n"


def get_training_advice(card: Card) -> str | None:
    """Return what to change if the trained model is near chance or abstains on most cases."""
    if any(limitation.text == _NEAR_CHANCE for limitation in card.limits):
        return f"{_NEAR_CHANCE} Give it more images or more --epochs, and another --out."
    held_out = next(iter(card.quality.values())).figures
    fraction = held_out.get("cautious_inconclusive", 1 - held_out.get("decided", 1))
    if fraction > _MAX_INCONCLUSIVE_FRACTION:
        return (
            f"Under `cautious`, {fraction:.0%} of the held-out cases are inconclusive. Give it "
            "more images, or lower the targets under [cautious] in the recipe, with another --out."
        )
    return None
