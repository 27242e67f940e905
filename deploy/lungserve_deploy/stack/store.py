"""Stages versions as an immutable release. Releases share graphs and plans through hard links."""

import hashlib
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from google.protobuf.text_format import ParseError

from lungserve.repository import known_answers, triton_config
from lungserve.repository.model_repository import (
    CARD_FILE,
    GRAPH_FILE,
    TUNING_FILE,
    ModelRepository,
    RepositoryError,
)
from lungserve.repository.triton_config import Device
from lungserve.utils.atomic_io import (
    commit_directory,
    create_staging_directory,
    remove_stale_staging_directories,
    write_file_atomically,
)
from lungserve_deploy.errors import ServeError
from lungserve_deploy.stack.plans import PlanBuilder
from lungserve_deploy.stack.state import Release, Volumes


class Store:
    """The caller holds the store's lock."""

    def __init__(self, volumes: Volumes, repository: ModelRepository) -> None:
        self._releases, self._repository = volumes.releases, repository
        self._files = volumes.store / "files"
        for directory in (self._releases, self._files):
            directory.mkdir(parents=True, exist_ok=True)

    def stage_release(self, versions: Mapping[str, Sequence[int]], device: Device) -> Release:
        """Stage each model's last version, and the earlier ones that have the same shapes."""
        builder = PlanBuilder(self._files) if device == "gpu" else None
        remove_stale_staging_directories(self._files)
        with create_staging_directory(self._files) as staged:
            loaded = {}
            for name, numbers in sorted(versions.items()):
                try:
                    loaded[name] = self._stage_model(staged / name, numbers, device, builder)
                except (ServeError, RepositoryError, OSError, ValueError, DecodeError) as error:
                    raise ServeError(f"{name} {numbers[-1]} cannot be served: {error}") from error
            release = Release(name=_hash_directory(staged), device=device, versions=loaded)
            if not (self._releases / release.name).exists():
                commit_directory(staged, self._releases / release.name)
        return release

    def discard_release(self, release: Release) -> None:
        """Also remove the plans that only it uses, so that the next attempt rebuilds them."""
        shutil.rmtree(self._releases / release.name)
        for path in self._files.glob("*.*"):
            if path.stat().st_nlink == 1:
                path.unlink()

    def _stage_model(
        self, directory: Path, versions: Sequence[int], device: Device, builder: PlanBuilder | None
    ) -> list[int]:
        name = directory.name
        directories = {version: directory / str(version) for version in versions}
        shapes = {
            version: self._copy_version(name, version, directories[version]) for version in versions
        }
        live_shapes = shapes[versions[-1]]
        for version in versions:
            if shapes[version] != live_shapes:
                shutil.rmtree(directories.pop(version))
        tuning = self._repository.read_tuning(name)
        try:
            config = triton_config.build_config(
                name, live_shapes, directories, len(directories), device, tuning
            )
        except ParseError as error:
            path = self._repository.path / name / TUNING_FILE
            raise ServeError(f"{path} is not part of a Triton config: {error}") from error
        (directory / "config.pbtxt").write_text(triton_config.format_config(config), "utf-8")
        if builder:
            for path in directories.values():
                plan = builder.build(path / GRAPH_FILE, live_shapes["image"], config.max_batch_size)
                (path / "model.plan").hardlink_to(plan)
        return list(directories)

    def _copy_version(self, name: str, version: int, directory: Path) -> triton_config.Shapes:
        source = self._find_source(name, version)
        graph = source.read_graph(name, version)
        shared = self._files / f"{hashlib.sha256(graph).hexdigest()}.onnx"
        if not shared.exists() or shared.read_bytes() != graph:
            write_file_atomically(shared, graph)
        directory.mkdir(parents=True)
        (directory / GRAPH_FILE).hardlink_to(shared)
        card_path = source.get_version_directory(name, version) / CARD_FILE
        shutil.copyfile(card_path, directory / CARD_FILE)
        answers = source.read_known_answers(name, version)
        (directory / known_answers.FILE).write_text(answers.model_dump_json())
        return triton_config.get_graph_shapes(onnx.load_from_string(graph).graph)

    def _find_source(self, name: str, version: int) -> ModelRepository:
        """Prefer the repository. Earlier releases allow a rollback to a version that it dropped."""
        releases = sorted(self._releases.iterdir(), key=os.path.getmtime, reverse=True)
        candidates = [self._repository, *map(ModelRepository, releases)]
        sources = [source for source in candidates if version in source.list_versions(name)]
        if not sources:
            known = {number for source in candidates for number in source.list_versions(name)}
            advice = f"choose from {sorted(known)}" if known else "there is no such model"
            raise ServeError(f"it is not in {self._repository.path} or in a release; {advice}")
        # The case history and DICOM UIDs identify a model by its version number.
        if len({source.read_card(name, version).sha256 for source in sources[:2]}) > 1:
            raise ServeError(
                "this node has served that version with another checksum. Restore the version, "
                "and export the new weights under a new number"
            )
        return sources[0]


def _hash_directory(directory: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(entry for entry in directory.rglob("*") if entry.is_file()):
        digest.update(f"{path.relative_to(directory)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]
