"""The files that training writes for export. They hold paths and weights, never images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, BeforeValidator, ValidationError

from lungserve.model_card import Card
from lungserve.utils.atomic_io import open_atomically, write_file_atomically
from lungserve.utils.types import Array
from lungserve_training.errors import TrainingError
from lungserve_training.fitting.plan import Plan
from lungserve_training.recipes import Recipe

PLAN_FILE = "plan.json"
OUTCOME_FILE = "outcome.json"
TRUNK_FILE = "trunk.keras"
TOP_FILE = "top.keras"
PROBE_FILE = "probe.npz"
OOD_DETECTOR_FILE = "novelty.npz"


class Outcome(BaseModel):
    """Written last, so it marks a finished run."""

    card: Card
    # One for each of the recipe's networks. Release 0.1.0 stored a scalar.
    temperature: Annotated[
        tuple[float, ...], BeforeValidator(lambda value: np.atleast_1d(value).tolist())
    ]


@dataclass(frozen=True, slots=True)
class RunDirectory:
    path: Path

    def get_network_directories(self, recipe: Recipe) -> list[RunDirectory]:
        """Return a subdirectory per member, or this directory if the recipe has no members."""
        numbers = range(1, len(recipe.members) + 1)
        return [RunDirectory(self.path / f"member-{number}") for number in numbers] or [self]

    def get_checkpoint_path(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.npz"

    def begin(self, plan: Plan) -> None:
        """Start a run in an empty directory, or check that the stored run has the same plan."""
        if not (self.path / PLAN_FILE).exists():
            if self.path.exists() and any(self.path.iterdir()):
                raise TrainingError(
                    f"{self.path} is not empty and holds no run. Choose another --out."
                )
            write_file_atomically(self.path / PLAN_FILE, plan.model_dump_json())
        elif self._read_json(Plan, PLAN_FILE) != plan:
            raise TrainingError(
                f"{self.path} holds a run with other data or settings, or from an earlier release. "
                "Choose another --out, or delete that directory."
            )

    def finish(self, outcome: Outcome) -> None:
        write_file_atomically(self.path / OUTCOME_FILE, outcome.model_dump_json(indent=2))

    def load(self) -> tuple[Plan, Outcome]:
        if not all((self.path / name).is_file() for name in (PLAN_FILE, OUTCOME_FILE)):
            raise TrainingError(
                f"{self.path} holds no finished run. Start or resume it with `lungserve train`."
            )
        return self._read_json(Plan, PLAN_FILE), self._read_json(Outcome, OUTCOME_FILE)

    def _read_json[T: BaseModel](self, schema: type[T], name: str) -> T:
        try:
            return schema.model_validate_json((self.path / name).read_bytes())
        except ValidationError as error:
            detail = error.errors()[0]
            field = ".".join(map(str, detail["loc"])) or "content"
            raise TrainingError(
                f"{self.path / name} is invalid: {field}: {detail['msg']}."
            ) from error


def save_arrays(path: Path, arrays: Sequence[ArrayLike]) -> None:
    with open_atomically(path) as stream:
        np.savez(stream, *arrays)


def load_arrays(path: Path) -> list[Array]:
    with np.load(path) as archive:
        return list(archive.values())
