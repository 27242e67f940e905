"""The engine that runs a model repository in the caller's process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from lungserve.engines.base import (
    InferenceRequest,
    InferenceResult,
    ModelMetadata,
    ModelNotFoundError,
    RequestContext,
)
from lungserve.engines.embedded.onnx_runner import CpuRunner
from lungserve.errors import DeadlineError, UnavailableError
from lungserve.repository.model_repository import ModelRepository, RepositoryError
from lungserve.utils.concurrency import count_usable_cores


class EmbeddedEngine:
    """Serves the versions that `repository` holds at construction, loading each on first use."""

    def __init__(self, repository: ModelRepository) -> None:
        self._repository = repository
        with _translate_errors():
            self._versions = repository.list_all_versions()
        self._metadata: dict[tuple[str, str], ModelMetadata] = {}
        self._runners: dict[tuple[str, str], CpuRunner] = {}
        self._load_lock = threading.Lock()
        self._core_count = count_usable_cores()

    def wait_until_ready(self, context: RequestContext) -> None:
        for name in self._versions:
            self._load_runner(self.get_model_metadata(name, "", context))

    def get_model_metadata(
        self, name: str, version: str, context: RequestContext, *, refresh: bool = False
    ) -> ModelMetadata:
        versions = self._versions.get(name, [])
        if not versions or (version and int(version) not in versions):
            requested = f"version {version} of model {name}" if version else f"model {name}"
            raise ModelNotFoundError(f"{self._repository.path} has no {requested}.")
        key = name, version or str(versions[-1])
        if key not in self._metadata:
            with _translate_errors():
                card = self._repository.read_card(name, int(key[1]))
            self._metadata[key] = ModelMetadata(*key, card)
        return self._metadata[key]

    def infer(self, request: InferenceRequest, context: RequestContext) -> InferenceResult:
        runner, chunks = self._load_runner(request.model), []
        # A run cannot be interrupted, so the deadline is checked between short ones.
        chunk_size = 2 * self._core_count
        for start in range(0, len(request.images), chunk_size):
            if context.remaining_s <= 0:
                raise DeadlineError(f"Model {request.model.name} did not answer in time.")
            images = request.images[start : start + chunk_size]
            with _translate_errors():
                chunks.append(runner.run(request.output_names, images))
        outputs = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
        return InferenceResult(request.model, outputs)

    def close(self) -> None:
        self._runners.clear()

    def _load_runner(self, model: ModelMetadata) -> CpuRunner:
        key = model.name, model.version
        with self._load_lock, _translate_errors():
            if key not in self._runners:
                graph = self._repository.read_graph(model.name, int(model.version))
                self._runners[key] = CpuRunner(graph, self._core_count)
            return self._runners[key]


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except RepositoryError as error:
        raise UnavailableError(str(error)) from error
    except Exception as error:
        # ONNX Runtime's exceptions have no common base class.
        raise UnavailableError(f"ONNX Runtime failed: {error}") from error
