"""`lungserve reproduce`."""

import os
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from lungserve_cli.exit_status import ExitStatus, exit_on
from lungserve_cli.training_options import Backbone, RecipeName, RecipeOptions, TrainingDataOptions
from lungserve_training.errors import TrainingError


def run_reproduce(
    recipe: RecipeName,
    /,
    *,
    dataset: TrainingDataOptions,
    split: Literal["paper", "patient"] | None = None,
    json_path: Annotated[Path | None, Parameter(name="--json")] = None,
    backbone: Backbone = None,
    overrides: RecipeOptions = RecipeOptions(),
) -> None:
    """Evaluate a paper's recipe with the paper's own split, and with a patient-level split.

    Args:
        split: Run only this split method. Default: both.
        json_path: Append a JSON line per result to this file.
    """
    from lungserve_cli.terminal import create_progress_bar
    from lungserve_training import reproduction

    loaded = overrides.load(recipe, backbone=backbone)
    with exit_on(TrainingError, status=ExitStatus.USAGE):
        paper = reproduction.get_paper_protocol(loaded)
    methods: list[reproduction.SplitMethod] = [split] if split else ["paper", "patient"]
    results = []
    with (
        exit_on(TrainingError, OSError, status=ExitStatus.FAILED),
        Path(json_path or os.devnull).open("a", encoding="utf-8") as json_lines,
    ):
        plan, frames = dataset.load(loaded)
        print(f"\nThe paper's result, on its own data: {paper.figure or 'none given'}")
        with create_progress_bar() as bar:
            for result in reproduction.reproduce_paper(plan, frames, methods, bar, dataset.cache):
                results.append(result)
                print(f"\n{result.format_summary()}", flush=True)
                print(result.model_dump_json(), file=json_lines, flush=True)
    if best := reproduction.find_smallest_sufficient(results):
        print(
            f"\nSmallest sufficient set on validation patients: {best.samples} samples. "
            f"To train on its {best.learnt_from} images, pass --samples {best.learnt_from}."
        )
    if any(result.leaked for result in results):
        print("\nThe paper's split tests on training patients. Rely on the patient-level split.")
