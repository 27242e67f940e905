"""`lungserve train`."""

import shlex
from pathlib import Path
from typing import Annotated

from lungserve_cli.exit_status import ExitStatus, exit_on
from lungserve_cli.parameters import build_integer_range
from lungserve_cli.training_options import Backbone, RecipeName, RecipeOptions, TrainingDataOptions
from lungserve_training.errors import TrainingError


def run_train(
    recipe: RecipeName,
    /,
    *,
    dataset: TrainingDataOptions,
    out: Path | None = None,
    backbone: Backbone = None,
    samples: Annotated[int | None, build_integer_range(2, 2**31)] = None,
    overrides: RecipeOptions = RecipeOptions(),
) -> None:
    """Train a model. The same command resumes an interrupted run.

    Args:
        out: The run directory. Default: runs/RECIPE.
        samples: Train on only this many images.
    """
    from lungserve_cli.terminal import create_progress_bar
    from lungserve_training.fitting.run_directory import RunDirectory

    loaded = overrides.load(recipe, backbone=backbone, samples=samples)
    out = out or Path("runs", loaded.title.replace(" ", "-"))
    with exit_on(TrainingError, OSError, status=ExitStatus.FAILED):
        plan, frames = dataset.load(loaded)
        # Imported here, so that an error in the data is reported before Keras loads.
        from lungserve_training.fitting.card_builder import format_quality, get_training_advice
        from lungserve_training.fitting.training_run import train_model

        with create_progress_bar() as progress:
            try:
                card = train_model(plan, frames, RunDirectory(out), progress, dataset.cache)
            except KeyboardInterrupt:
                progress.print("Interrupted. Repeat the command to resume.")
                raise
    print(format_quality(card))
    if advice := get_training_advice(card):
        print(advice)
    print(f"Trained. Next: lungserve export {shlex.quote(str(out))}")
