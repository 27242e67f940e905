"""`lungserve tune`."""

import shlex
from pathlib import Path
from typing import Annotated

from lungserve_cli.exit_status import ExitStatus, exit_on
from lungserve_cli.parameters import build_integer_range
from lungserve_cli.training_options import RecipeName, RecipeOptions, TrainingDataOptions
from lungserve_training.errors import TrainingError


def run_tune(
    recipe: RecipeName,
    /,
    *,
    dataset: TrainingDataOptions,
    out: Path | None = None,
    trials: Annotated[int, build_integer_range(1, 192)] = 20,
    backbones: str = "",
    overrides: RecipeOptions = RecipeOptions(),
) -> None:
    """Search a recipe's hyperparameters, compare backbones, and write the best recipe.

    Args:
        out: The output directory. Default: runs/tune-RECIPE.
        trials: The number of trials per backbone.
        backbones: Comma-separated backbones to compare. Default: the recipe's.
    """
    from lungserve.utils.atomic_io import write_file_atomically
    from lungserve_cli.terminal import create_progress_bar
    from lungserve_training.fitting import hyperparameter_search as search

    names = [name.strip() for name in backbones.split(",") if name.strip()]
    settings = overrides.get_overrides()
    with exit_on(TrainingError, status=ExitStatus.USAGE):
        recipes = search.load_candidate_recipes(recipe, overrides.variant, settings, names)
    out = out or Path("runs", f"tune-{recipes[0].title.replace(' ', '-')}")
    with exit_on(TrainingError, OSError, status=ExitStatus.FAILED):
        plan, frames = dataset.load(recipes[0])
        with create_progress_bar() as progress:
            results = search.search_backbones(
                recipes, plan, frames, out, trials, progress, dataset.cache
            )
        write_file_atomically(out / "best.toml", results[0].format_recipe(recipe, settings))
    print(f"\n{search.format_results(results)}\n")
    print("These metrics are optimistic, as they selected the settings. `export` scores `test`.")
    arguments = [str(out / "best.toml"), *dataset.format_arguments()]
    print(f"Next: lungserve train {shlex.join(arguments)}")
