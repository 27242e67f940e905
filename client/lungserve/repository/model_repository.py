"""Reads a model repository: `<model>/<version>/` with a graph, a card and known answers."""

import hashlib
import sysconfig
from pathlib import Path

from pydantic import ValidationError

from lungserve.model_card import Card
from lungserve.repository import known_answers
from lungserve.repository.known_answers import KnownAnswers
from lungserve.utils.types import StrPath

GRAPH_FILE = "model.onnx"
CARD_FILE = "card.json"
TUNING_FILE = "tuning.pbtxt"
_INSTALLED_PATH = Path("share", "lungserve", "model_repository")


class RepositoryError(Exception):
    """A model repository is empty, incomplete or damaged. The message names the file."""


class ModelRepository:
    """The repository at `path`, by default the shipped one. Methods raise `RepositoryError`."""

    def __init__(self, path: StrPath | None = None) -> None:
        self.path = (Path(path).expanduser() if path else find_shipped_repository()).absolute()

    def list_versions(self, name: str) -> list[int]:
        """Return the versions of model `name`, ascending. Like Triton, skip leading zeros."""
        directories = (self.path / name).glob("[1-9]*/")
        return sorted(int(entry.name) for entry in directories if entry.name.isdecimal())

    def list_all_versions(self) -> dict[str, list[int]]:
        """Return the versions of every model. There is at least one."""
        versions = {
            directory.name: numbers
            for directory in sorted(self.path.glob("[!.]*/"))
            if (numbers := self.list_versions(directory.name))
        }
        if not versions:
            raise RepositoryError(
                f"{self.path} holds no model. Give a directory that `lungserve export` wrote to."
            )
        return versions

    def get_version_directory(self, name: str, version: int) -> Path:
        return self.path / name / str(version)

    def read_card(self, name: str, version: int) -> Card:
        return _parse_json(Card, self.get_version_directory(name, version) / CARD_FILE)

    def read_graph(self, name: str, version: int) -> bytes:
        """Return the ONNX graph, verified against the checksum in its card."""
        path = self.get_version_directory(name, version) / GRAPH_FILE
        graph = _read_bytes(path)
        if hashlib.sha256(graph).hexdigest() != self.read_card(name, version).sha256:
            raise RepositoryError(f"{path} does not match the checksum in its card.")
        return graph

    def read_known_answers(self, name: str, version: int) -> KnownAnswers:
        """Return the stored known answers, or compute them for a version that has none."""
        path = self.get_version_directory(name, version) / known_answers.FILE
        if path.exists():
            return _parse_json(KnownAnswers, path)
        return KnownAnswers.record(self.read_graph(name, version))

    def read_tuning(self, name: str) -> str:
        """Return the operator's overrides of the model's Triton config, or "" if there are none."""
        path = self.path / name / TUNING_FILE
        try:
            return _read_bytes(path).decode("utf-8-sig") if path.exists() else ""
        except UnicodeError as error:
            raise RepositoryError(f"{path} is not UTF-8 text: {error}") from error


def find_shipped_repository() -> Path:
    """Return the models of the checkout that this runs from, else those of the wheel."""
    module_path = Path(__file__).resolve()
    if module_path.parents[2].name == "client":
        return module_path.parents[3] / "model_repository"
    # The package is below the installation's root, whether that is a venv, --user or --target.
    roots = [*module_path.parents, Path(sysconfig.get_path("data"))]
    candidates = [root / _INSTALLED_PATH for root in roots]
    return next((path for path in candidates if path.is_dir()), candidates[-1])


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise RepositoryError(f"{path} cannot be read: {error.strerror}.") from error


def _parse_json[T: (Card, KnownAnswers)](schema: type[T], path: Path) -> T:
    try:
        return schema.model_validate_json(_read_bytes(path))
    except ValidationError as error:
        detail = error.errors()[0]
        field = ".".join(map(str, detail["loc"])) or "content"
        raise RepositoryError(f"{path} is invalid: {field}: {detail['msg']}.") from error
