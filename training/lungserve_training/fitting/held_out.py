"""Chooses what a run holds out (sites, folds or the validation split), and predicts it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lungserve.model_card import ROUTER
from lungserve.utils.types import Array
from lungserve_export.calibration import build_stages, fit_temperature
from lungserve_export.ood_detector import Mask
from lungserve_training.data.dataset import Example, get_sites
from lungserve_training.data.manifest import normalize_text
from lungserve_training.data.sampling import get_site_masks
from lungserve_training.errors import TrainingError
from lungserve_training.fitting.end_to_end.trainer import EndToEndTrainer
from lungserve_training.fitting.multi_phase_trainer import MultiPhaseTrainer
from lungserve_training.fitting.trainer import FitResult
from lungserve_training.recipes import Recipe
from lungserve_training.recipes.labels import relabel_examples


@dataclass(frozen=True, slots=True)
class HeldOutResult:
    """One network's logits for each held-out image, from a fit that excluded its patient."""

    trainer: MultiPhaseTrainer
    logits: Array
    # `[examples, views, classes]` for the simulated acquisitions, if the recipe calibrates on them.
    shifted_logits: Array | None
    temperature: float
    models: list[FitResult]


def get_held_out_sites(recipe: Recipe, examples: Sequence[Example]) -> dict[str, Mask]:
    """Return the mask of each group of sites, or none if the run cannot calibrate on sites."""
    if names := set(map(normalize_text, recipe.held_out_sites)):
        if missing := names - set(get_sites(examples)):
            raise TrainingError(
                f"held_out_sites names {min(missing)}, but the data has no such site."
            )
        return {"sites": np.isin(get_sites(examples), list(names))}
    if not recipe.leave_sources_out or recipe.members or not all(item.site for item in examples):
        return {}
    labels = np.array([example.label for example in relabel_examples(recipe.classes, examples)])
    patients = np.array([example.patient for example in examples])
    masks = get_site_masks(get_sites(examples), labels, patients, by_class=recipe.name == ROUTER)
    return {f"sites-{index}": mask for index, mask in enumerate(masks)}


def get_held_out_masks(recipe: Recipe, examples: Sequence[Example]) -> dict[str, Mask]:
    """Return the mask of the validation split or of each fold, by checkpoint name."""
    if not recipe.cross_validate:
        return {"validation": np.array([example.split == "val" for example in examples])}
    folds = np.array([example.fold for example in examples])
    return {f"fold-{index}": folds == fold for index, fold in enumerate(np.unique(folds))}


def predict_held_out(trainer: MultiPhaseTrainer, masks: Mapping[str, Mask]) -> HeldOutResult:
    recipe, last_phase = trainer.recipe, trainer.trainers[-1]
    logits = np.zeros((len(trainer.examples), trainer.targets.max() + 1), np.float32)
    patients = np.array([example.patient for example in trainer.examples])
    models, shifted_logits = [], None
    for name, mask in masks.items():
        rows, train = np.flatnonzero(mask), ~np.isin(patients, patients[mask])
        # Folds and sites are the only test, so they must not also select the epoch.
        models.append(trainer.fit(name, train, mask, use_early_stopping=name == "validation"))
        logits[mask] = trainer.compute_logits(models[-1], rows)
        if recipe.cautious.under_shift and isinstance(last_phase, EndToEndTrainer):
            shifted = last_phase.compute_shifted_logits(models[-1].weights, rows)
            if shifted_logits is None:
                shifted_logits = np.zeros((len(logits), *shifted.shape[1:]), np.float32)
            shifted_logits[mask] = shifted
    is_scored = np.any([*masks.values()], axis=0) & (trainer.targets >= 0)
    sites = get_sites(trainer.examples)[is_scored]
    groups = None
    if any(name.startswith("sites") for name in masks) and (
        stages := build_stages(last_phase.classes)
    ):
        # Later stages transfer poorly to new sites, and their loss would flatten the first one too.
        groups = np.isin(last_phase.classes, stages[0].positive).astype(int)
    temperature, _ = fit_temperature(logits[is_scored], trainer.targets[is_scored], sites, groups)
    return HeldOutResult(trainer, logits, shifted_logits, temperature, models)
