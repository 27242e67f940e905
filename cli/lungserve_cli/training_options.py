"""Option groups of the commands that read labelled images or a recipe."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from lungserve_cli.exit_status import CommandError, ExitStatus, exit_on
from lungserve_cli.parameters import build_integer_range
from lungserve_training.errors import TrainingError

if TYPE_CHECKING:
    from lungserve.utils.types import Array
    from lungserve_training.fitting.plan import Plan
    from lungserve_training.recipes import Recipe

RecipeName = Annotated[
    str,
    Parameter(
        help="xray, ct, ultrasound, router, multimodal-vgg19, xray-few-samples, ct-densenet, "
        "res-covnet, or a TOML file."
    ),
]
Backbone = Annotated[str | None, Parameter(help="Such as efficientnet_b0 or vgg19.")]
Version = Annotated[int | None, build_integer_range(1, 2**31)]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class DatasetOptions:
    """Selects labelled images.

    Args:
        data: A CSV manifest, or a directory with a subdirectory per class.
        patient_pattern: A regular expression that matches the patient ID in a file name.
        labels: Maps the dataset's labels to classes, as in 0=covid,1=pneumonia,2=normal.
    """

    data: Path
    patient_pattern: str | None = None
    labels: str | None = None

    def __post_init__(self) -> None:
        self.parse_labels()
        try:
            re.compile(self.patient_pattern or "")
        except re.PatternError as error:
            message = f"--patient-pattern is not a regular expression: {error}."
            raise CommandError(message, ExitStatus.USAGE) from error

    def parse_labels(self) -> dict[str, str]:
        mapping: dict[str, str] = {}
        for pair in [] if self.labels is None else self.labels.split(","):
            old, _, new = (part.strip() for part in pair.partition("="))
            if not old or not new or "=" in new:
                message = f"--labels: expected OLD=NEW, as in 0=covid, not {pair!r}."
                raise CommandError(message, ExitStatus.USAGE)
            if mapping.setdefault(old.casefold(), new) != new:
                raise CommandError(f"--labels maps {old} to two classes.", ExitStatus.USAGE)
        return mapping


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TrainingDataOptions(DatasetOptions):
    """Selects labelled images to train on."""

    drop_copies: Annotated[
        bool, Parameter(help="If an image is in two splits, exclude the training patient.")
    ] = False
    cache: Annotated[
        Path | None, Parameter(help="Store a frozen backbone's features in this directory.")
    ] = None

    negatives: Annotated[
        Path | None, Parameter(help="For the router: a manifest of images to reject.")
    ] = None

    def load(self, recipe: Recipe) -> tuple[Plan, list[Array]]:
        from lungserve.model_card import ROUTER
        from lungserve_training.data.dataset import load_examples
        from lungserve_training.data.negatives import load_negatives
        from lungserve_training.fitting.plan import load_training_data

        if self.negatives and recipe.name != ROUTER:
            raise CommandError(
                f"--negatives is for the router, not {recipe.name}.", ExitStatus.USAGE
            )
        negatives = load_negatives(self.negatives) if self.negatives else []
        examples = load_examples(self.data, recipe.name, self.patient_pattern, self.parse_labels())
        return load_training_data(
            recipe, examples, drop_copies=self.drop_copies, negatives=negatives
        )

    def format_arguments(self) -> list[str]:
        """Return the command-line arguments that give these options."""
        flags = {f"--{name.replace('_', '-')}": value for name, value in asdict(self).items()}
        return [f if value is True else f"{f}={value}" for f, value in flags.items() if value]


@Parameter(name="*", group="Recipe overrides")
@dataclass(frozen=True, kw_only=True)
class RecipeOptions:
    """Overrides a recipe's settings.

    Args:
        variant: One of the recipe's experiments.
        weights: Pretrained weights: a file, or a directory of BACKBONE.safetensors or BACKBONE.h5.
        size: The input size in pixels.
        epochs: The maximum number of epochs.
        seed: Seeds the split, the initial weights and the augmentation.
        cross_validate: Hold out each of five folds in turn, then train on all.
    """

    variant: str | None = None
    weights: str | None = None
    size: Annotated[int | None, build_integer_range(32, 384)] = None
    epochs: Annotated[int | None, build_integer_range(1, 10_000)] = None
    seed: Annotated[int | None, build_integer_range(0, 2**31)] = None
    cross_validate: Annotated[bool | None, Parameter(negative="--no-cross-validate")] = None

    def get_overrides(self, **extra: object) -> dict[str, object]:
        values = asdict(self) | extra | {"variant": None}
        return {name: value for name, value in values.items() if value is not None}

    def load(self, source: str, **extra: object) -> Recipe:
        from lungserve_training.recipes import load_recipe

        with exit_on(TrainingError, status=ExitStatus.USAGE):
            return load_recipe(source, self.variant, **self.get_overrides(**extra))
