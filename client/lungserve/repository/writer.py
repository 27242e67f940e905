"""Adds versions to a model repository atomically, and derives its Triton configs."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock

from lungserve.engines.embedded.onnx_runner import create_session, get_tensor_shapes
from lungserve.model_card import Card
from lungserve.repository import known_answers, triton_config
from lungserve.repository.known_answers import KnownAnswers
from lungserve.repository.model_repository import (
    CARD_FILE,
    GRAPH_FILE,
    ModelRepository,
    RepositoryError,
)
from lungserve.utils.atomic_io import (
    commit_directory,
    create_staging_directory,
    remove_stale_staging_directories,
    write_file_atomically,
)

LOCK_FILE = ".lock"


def add_version(path: Path, card: Card, graph: bytes, version: int | None = None) -> Path:
    """Write `<path>/<card.name>/<version>/`, by default the next free number, and return it.

    Raises:
        RepositoryError: `version` exists, or an existing version is incomplete.
    """
    model_directory = path / card.name
    with _lock_repository(path), _stage_in_repository(path) as staging:
        directories = _get_version_directories(ModelRepository(path), card.name)
        version = version or max(directories, default=0) + 1
        if version in directories:
            raise RepositoryError(
                f"{directories[version]} exists, and a version is never overwritten."
            )
        staged = staging / card.name / str(version)
        write_file_atomically(staged / GRAPH_FILE, graph)
        write_file_atomically(staged / CARD_FILE, card.model_dump_json(indent=2) + "\n")
        _write_known_answers(staged)
        if model_directory.exists():
            _publish_version(staged, model_directory, directories)
        else:
            _write_configs(staged.parent, {version: staged})
            commit_directory(staged.parent, model_directory)
    return model_directory / str(version)


def refresh_repository(path: Path) -> None:
    """Derive the known answers and the configs again from the graphs and the cards."""
    repository = ModelRepository(path)
    names = repository.list_all_versions()
    with _lock_repository(path):
        for name in names:
            directories = _get_version_directories(repository, name)
            for directory in directories.values():
                _write_known_answers(directory)
            _write_configs(path / name, directories)


def generate_configs(name: str, directories: Mapping[int, Path]) -> dict[Path, str]:
    """Return the text of each config variant, by its path relative to the model's directory."""
    shapes = [
        get_tensor_shapes(create_session((directories[version] / GRAPH_FILE).read_bytes()))
        for version in sorted(directories, reverse=True)
    ]
    # Older versions stay loaded for clients that pin them, as long as they fit the one config.
    loaded_count = next(
        (index for index, older in enumerate(shapes) if older != shapes[0]), len(shapes)
    )
    header = "# Written by `lungserve export`, which rewrites it with each new version.\n"
    return {
        path: header
        + triton_config.format_config(
            triton_config.build_config(name, shapes[0], directories, loaded_count, device)
        )
        for path, device in triton_config.CONFIG_VARIANTS.items()
    }


def _write_known_answers(directory: Path) -> None:
    answers = KnownAnswers.record((directory / GRAPH_FILE).read_bytes())
    write_file_atomically(directory / known_answers.FILE, answers.model_dump_json() + "\n")


def _write_configs(model_directory: Path, directories: Mapping[int, Path]) -> None:
    for path, text in generate_configs(model_directory.name, directories).items():
        write_file_atomically(model_directory / path, text)


def _publish_version(staged: Path, model_directory: Path, directories: Mapping[int, Path]) -> None:
    paths = [model_directory / path for path in triton_config.CONFIG_VARIANTS]
    previous = {path: path.read_bytes() for path in paths if path.exists()}
    try:
        # The configs are written first, so that no version is ever served without its card.
        _write_configs(model_directory, {**directories, int(staged.name): staged})
        commit_directory(staged, model_directory / staged.name)
    except BaseException:
        for path in paths:
            if path in previous:
                write_file_atomically(path, previous[path])
            else:
                path.unlink(missing_ok=True)
        raise


def _get_version_directories(repository: ModelRepository, name: str) -> dict[int, Path]:
    directories = {
        version: repository.get_version_directory(name, version)
        for version in repository.list_versions(name)
    }
    for directory in directories.values():
        if not all((directory / file).is_file() for file in (GRAPH_FILE, CARD_FILE)):
            raise RepositoryError(
                f"{directory} lacks {GRAPH_FILE} or {CARD_FILE}. Move it out of the repository."
            )
    return directories


def _stage_in_repository(path: Path) -> AbstractContextManager[Path]:
    # Triton fails on an unknown directory beside the models, but ignores one inside a model's
    # directory. A staging directory that a killed process leaves there is harmless.
    parents = [*(config.parent for config in path.glob("*/config.pbtxt")), path]
    for parent in parents:
        remove_stale_staging_directories(parent)
    return create_staging_directory(parents[0])


def _lock_repository(path: Path) -> FileLock:
    path.mkdir(parents=True, exist_ok=True)
    return FileLock(path / LOCK_FILE)
