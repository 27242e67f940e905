"""Random search over the multimodal paper's hyperparameters, with KerasTuner. Never uses `test`."""

from collections.abc import Callable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras_tuner
import numpy as np
from rich.progress import Progress
from scipy.special import softmax

from lungserve.utils.tables import format_table
from lungserve.utils.types import Array
from lungserve_export.calibration import fit_temperature
from lungserve_training.data.frames import reload_frames_if_needed
from lungserve_training.errors import TrainingError
from lungserve_training.evaluation.card_metrics import Scores, aggregate_cases
from lungserve_training.fitting.card_builder import build_initial_card
from lungserve_training.fitting.feature_cache import FeatureCache
from lungserve_training.fitting.held_out import get_held_out_masks, predict_held_out
from lungserve_training.fitting.multi_phase_trainer import MultiPhaseTrainer
from lungserve_training.fitting.plan import Plan
from lungserve_training.fitting.run_directory import RunDirectory
from lungserve_training.fitting.training_run import (
    exclude_test_split,
)
from lungserve_training.networks.backbones import find_local_weights
from lungserve_training.recipes import Recipe, format_recipe, load_recipe

SEARCH_SPACE: dict[str, list[float] | list[int]] = {
    "learning_rate": [1e-3, 1e-4, 1e-5, 1e-6],
    "hidden": [4, 8, 16, 32, 64, 96],
    "dropout": [0.1, 0.2],
    "batch_size": [2, 4, 8, 16],
}
# The loss is the objective because, unlike accuracy, it is continuous.
_OBJECTIVE, _OTHER_METRICS = "held_out_loss", ("macro_f1", "balanced_accuracy")


@dataclass(frozen=True, slots=True)
class SearchResult:
    """One backbone's best trial."""

    recipe: Recipe
    trial_count: int
    hyperparameters: dict[str, float]
    metrics: dict[str, float]

    def format_recipe(self, base: str, overrides: Mapping[str, object]) -> str:
        """Return a recipe file that repeats this trial, given the search's `base` recipe."""
        keys = [*overrides, "backbone", "frozen"]
        settings = {key: getattr(self.recipe, key) for key in keys} | self.hyperparameters
        return format_recipe(base, self.recipe.variant, settings)


class _Tuner(keras_tuner.RandomSearch):  # type: ignore[misc]
    """KerasTuner samples and records the trials, and `score_trial` runs them."""

    def __init__(self, score_trial: Callable[..., dict[str, float]], **options: Any) -> None:
        super().__init__(**options)
        self._score_trial = score_trial

    def run_trial(self, trial: Any, **_: Any) -> dict[str, float]:
        try:
            return self._score_trial(trial.hyperparameters.values)
        except TrainingError as error:
            # KerasTuner prints any other exception and continues.
            raise keras_tuner.errors.FatalError(str(error)) from error


def load_candidate_recipes(
    source: str, variant: str | None, overrides: Mapping[str, object], backbones: Sequence[str]
) -> list[Recipe]:
    """Return the recipe once per backbone, or unchanged if `backbones` is empty."""
    recipe = load_recipe(source, variant, **overrides)
    if recipe.members:
        names = " or ".join(member.variant for member in recipe.members)
        raise TrainingError(f"{recipe.title} has several networks. Tune each: --variant {names}.")
    return [
        load_recipe(source, variant, **overrides, backbone=name)
        for name in dict.fromkeys(backbones)
    ] or [recipe]


def search_backbones(
    recipes: Sequence[Recipe],
    plan: Plan,
    frames: Sequence[Array],
    directory: Path,
    trial_count: int,
    progress: Progress,
    cache_directory: Path | None = None,
) -> list[SearchResult]:
    """Search each recipe, or resume its search in `directory`. Return the results, best first."""
    for recipe in recipes:
        # Report a missing file now, not after hours spent on the preceding backbones.
        find_local_weights(recipe)
    examples, frames = exclude_test_split(plan, frames)
    frames = reload_frames_if_needed(plan.recipe.preprocessing, examples, frames)
    results = []
    for recipe in recipes:
        features = FeatureCache(recipe, frames, progress, cache_directory)
        # Load the weights first, so that a failed download leaves no directory.
        _ = features.backbone
        run = RunDirectory(directory / recipe.backbone)
        run.begin(replace(plan, recipe=recipe))
        trainer = MultiPhaseTrainer(recipe, features, examples)
        results.append(_search_hyperparameters(trainer, run.path, trial_count))
    return sorted(results, key=lambda result: result.metrics[_OBJECTIVE])


def format_results(results: Sequence[SearchResult]) -> str:
    rows = (
        [
            result.recipe.backbone,
            result.trial_count,
            *(f"{value:g}" for value in result.hyperparameters.values()),
            *(f"{value:.3f}" for value in result.metrics.values()),
        ]
        for result in results
    )
    return format_table(["backbone", "trials", *SEARCH_SPACE, _OBJECTIVE, *_OTHER_METRICS], rows)


def _search_hyperparameters(
    trainer: MultiPhaseTrainer, directory: Path, trial_count: int
) -> SearchResult:
    space = keras_tuner.HyperParameters()
    for name, values in SEARCH_SPACE.items():
        space.Choice(name, values)
    tuner = _Tuner(
        lambda values: _score_trial(trainer, values),
        objective=keras_tuner.Objective(_OBJECTIVE, "min"),
        max_trials=trial_count,
        # All backbones share the seed, so that they get the same trials.
        seed=trainer.recipe.seed + 1,
        hyperparameters=space,
        directory=directory,
        project_name="trials",
    )
    try:
        tuner.search(verbose=0)
    except keras_tuner.errors.FatalError as error:
        raise TrainingError(str(error)) from error
    (best,) = tuner.oracle.get_best_trials()
    return SearchResult(
        trainer.recipe,
        len(tuner.oracle.trials),
        {name: best.hyperparameters[name] for name in SEARCH_SPACE},
        {name: float(best.metrics.get_last_value(name)) for name in (_OBJECTIVE, *_OTHER_METRICS)},
    )


def _score_trial(base: MultiPhaseTrainer, values: Mapping[str, Any]) -> dict[str, float]:
    trainer = replace(base, recipe=replace(base.recipe, **values))
    card = build_initial_card(trainer.recipe, trainer.examples)
    masks = get_held_out_masks(trainer.recipe, trainer.examples)
    result = predict_held_out(trainer, masks)
    rows = np.flatnonzero(np.any([*masks.values()], axis=0) & (trainer.targets >= 0))
    probabilities = softmax(result.logits[rows] / result.temperature, axis=1)
    cases = aggregate_cases(card, [trainer.trainers[-1].examples[r] for r in rows], probabilities)
    metrics = Scores.from_cases(card, cases).compute_overall_metrics(np.ones((1, len(cases))))
    _, loss = fit_temperature(result.logits[rows], trainer.targets[rows])
    settings = ", ".join(f"{name} {value}" for name, value in values.items())
    trainer.features.progress.print(f"{base.recipe.backbone}: {settings}: held-out loss {loss:.3f}")
    return {_OBJECTIVE: loss} | {name: metrics[name].item() for name in _OTHER_METRICS}
