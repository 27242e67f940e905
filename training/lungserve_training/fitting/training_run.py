"""A training run: predict held-out patients, calibrate, validate by site, then refit."""

from collections.abc import Mapping, Sequence
from copy import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import Progress
from scipy.special import softmax

from lungserve.inference.input_validation import get_rejection_reason
from lungserve.model_card import Card, OodFilter
from lungserve.utils.types import Array
from lungserve_export import ood_detector
from lungserve_export.ood_detector import Mask, OodDetector
from lungserve_training.data.dataset import Example, get_sources
from lungserve_training.data.frames import reload_frames_if_needed
from lungserve_training.evaluation.leave_one_site_out import validate_by_site
from lungserve_training.fitting.card_builder import build_initial_card, calibrate_card, compute_cdf
from lungserve_training.fitting.feature_cache import FeatureCache, Rows
from lungserve_training.fitting.held_out import (
    HeldOutResult,
    get_held_out_masks,
    get_held_out_sites,
    predict_held_out,
)
from lungserve_training.fitting.multi_phase_trainer import MultiPhaseTrainer
from lungserve_training.fitting.plan import Plan
from lungserve_training.fitting.run_directory import OOD_DETECTOR_FILE, Outcome, RunDirectory
from lungserve_training.fitting.trainer import HISTORY_COLUMNS
from lungserve_training.networks.backbones import get_backbone_spec
from lungserve_training.networks.composition import combine_logits
from lungserve_training.recipes import RANDOM_WEIGHTS, Recipe
from lungserve_training.recipes.labels import relabel_examples

_CARD_RECIPE_KEYS = (
    *("backbone", "frozen", "hidden", "dropout", "batch_size", "learning_rate"),
    *("samples", "seed"),
)
# The OOD detector of an end-to-end network needs a pass of its own, over this many images a source.
_OOD_IMAGES_PER_SOURCE = 400


def train_model(
    plan: Plan,
    frames: Sequence[Array],
    run: RunDirectory,
    progress: Progress,
    cache_directory: Path | None = None,
) -> Card:
    """Train, or resume from checkpoints. `plan` and `frames` come from `load_training_data`."""
    recipe = plan.recipe
    examples, frames = exclude_test_split(plan, frames)
    inputs = reload_frames_if_needed(recipe.preprocessing, examples, frames)
    features = FeatureCache(recipe.networks[0], inputs, progress, cache_directory)
    directories = run.get_network_directories(recipe)
    trainers = [
        MultiPhaseTrainer(network, features.adapt_to(network), examples, directory)
        for network, directory in zip(recipe.networks, directories, strict=True)
    ]
    site_masks = get_held_out_sites(recipe, examples)
    # Load the weights first, so that missing ones cost no training and leave no directory.
    _ = [trainer.features.backbone for trainer in trainers]
    run.begin(plan)
    if not trainers[0].recipe.is_end_to_end:
        # The descriptors include the pooled features, so computing them first saves a pass.
        _ = features.descriptors

    patient_masks = get_held_out_masks(recipe, examples)
    masks = site_masks or patient_masks
    results = [predict_held_out(trainer, masks) for trainer in trainers]
    labelled = relabel_examples(recipe.classes, examples)
    rows = np.flatnonzero(np.any([*masks.values()], axis=0) & [bool(e.label) for e in labelled])
    outputs = combine_outputs(recipe, [item.logits[rows] / item.temperature for item in results])
    if not recipe.members and (shifted := results[0].shifted_logits) is not None:
        outputs["shifted"] = softmax(shifted[rows] / results[0].temperature, axis=2)
    card = build_initial_card(recipe, examples)
    held_out = [labelled[row] for row in rows]
    card = calibrate_card(card, recipe, held_out, outputs, by_site=bool(site_masks))
    if recipe.leave_sources_out and card.stages and not site_masks:
        card = validate_by_site(card, labelled, partial(_fit_and_predict, recipe, results))
    card = replace(card, recipe={"recipe": recipe.title})
    for result, directory in zip(results, directories, strict=True):
        card = _save_final_model(card, recipe, result, directory)
    card, detector = _fit_ood_filter(card, recipe, examples, frames, features, patient_masks)
    detector.save(run.path / OOD_DETECTOR_FILE)
    run.finish(Outcome(card=card, temperature=tuple(result.temperature for result in results)))
    return card


def exclude_test_split(plan: Plan, frames: Sequence[Array]) -> tuple[list[Example], list[Array]]:
    rows = [row for row, example in enumerate(plan.examples) if example.split != "test"]
    return [plan.examples[row] for row in rows], [frames[row] for row in rows]


def combine_outputs(recipe: Recipe, logits: Sequence[Array]) -> dict[str, Array]:
    return {name: np.asarray(values) for name, values in combine_logits(recipe, logits).items()}


def _fit_and_predict(
    recipe: Recipe, results: Sequence[HeldOutResult], name: str, train: Mask, rows: Rows
) -> dict[str, Array]:
    logits = []
    for result in results:
        model = result.trainer.fit(name, train, epochs=result.models[-1].epoch)
        logits.append(result.trainer.compute_logits(model, rows) / result.temperature)
    return combine_outputs(recipe, logits)


def _fit_ood_filter(
    card: Card,
    recipe: Recipe,
    examples: Sequence[Example],
    frames: Sequence[Array],
    features: FeatureCache,
    masks: Mapping[str, Mask],
) -> tuple[Card, OodDetector]:
    if features.recipe.is_end_to_end:
        rows = _sample_rows_by_source(examples)
        examples, frames = [examples[row] for row in rows], [frames[row] for row in rows]
        features = features.select_rows(rows)
        masks = {name: mask[rows] for name, mask in masks.items() if mask[rows].any()}
    cutoffs = None
    if recipe.subject:
        is_valid = np.array([not get_rejection_reason(frame, recipe.name) for frame in frames])
        cutoffs, quality, novelty = ood_detector.fit_cutoffs(
            features.descriptors,
            list(masks.values()),
            get_sources(examples),
            is_valid,
            recipe.novelty_margin,
        )
        card = replace(
            card,
            gate=OodFilter(subject=recipe.subject, max_novelty=ood_detector.MAX_NOVELTY),
            quality=card.quality | {"gate": quality},
            distributions=card.distributions | {"novelty": compute_cdf(novelty)},
        )
    return card, OodDetector.fit(features.descriptors, np.ones(len(examples), bool), cutoffs)


def _sample_rows_by_source(examples: Sequence[Example]) -> Rows:
    sources, rng = get_sources(examples), np.random.default_rng(0)
    groups = [rng.permutation(np.flatnonzero(sources == source)) for source in np.unique(sources)]
    limit = _OOD_IMAGES_PER_SOURCE * max(1, 5 // len(groups))
    return np.sort(np.concatenate([rows[:limit] for rows in groups]))


def _save_final_model(
    card: Card, recipe: Recipe, result: HeldOutResult, directory: RunDirectory
) -> Card:
    """Refit one network on all examples if its recipe says so, save it, and record it."""
    trainer, network, model = result.trainer, result.trainer.recipe, result.models[-1]
    if network.refit or len(result.models) > 1:
        model = trainer.fit("final", np.ones(len(trainer.examples), bool), epochs=model.epoch)
    trainer.save(model, directory)
    prefix = f"{network.variant}/" if recipe.members else ""
    settings: dict[str, Any] = {key: getattr(network, key) for key in _CARD_RECIPE_KEYS}
    settings |= {"weights": _describe_weights(network), "epochs": model.epoch}
    settings |= (
        network.end_to_end.model_dump()
        if network.is_end_to_end and network.end_to_end
        else {"balance": network.balance}
    )
    curves = np.mean([fit.history for fit in result.models], axis=0).round(4).T.tolist()
    history = zip(HISTORY_COLUMNS, curves, strict=True)
    return replace(
        card,
        recipe=card.recipe | {prefix + key: value for key, value in settings.items()},
        history=card.history
        | {prefix + name: tuple(values) for name, values in history if np.isfinite(values).all()},
    )


def _describe_weights(recipe: Recipe) -> str:
    """Name the origin of the initial weights. A card is published, so it holds no local path."""
    hub = get_backbone_spec(recipe.backbone).hub
    if not hub or recipe.weights == RANDOM_WEIGHTS:
        return RANDOM_WEIGHTS
    return "a local file" if recipe.weights else hub
