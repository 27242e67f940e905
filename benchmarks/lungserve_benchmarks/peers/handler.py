"""The computation that all peers share, so that only their serving differs."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel

from lungserve.engines.embedded.onnx_runner import create_session
from lungserve.imaging.decoding import decode
from lungserve.imaging.preprocessing import build_input_tensor
from lungserve.inference.thresholds import DEFAULT_OPERATING_POINT, decide_label, select_bands
from lungserve.repository.model_repository import GRAPH_FILE, ModelRepository
from lungserve.utils.types import Array
from lungserve_benchmarks.baselines.full_size import preprocess_at_full_size

CONFIG_VARIABLE = "LUNGSERVE_PEER"
# The minimum that mosec accepts. Under load, a batch fills while the previous one runs.
BATCH_WAIT_MS = 1


class PeerConfig(BaseModel):
    """`variant` selects the preprocessing. Each worker has a session of `thread_count` threads."""

    variant: Literal["paper", "ours"]
    repository: Path
    version: int
    # Replaces the graph of the X-ray model's `version`.
    custom_graph: Path | None = None
    worker_count: int = 1
    thread_count: int = 1
    batch_size: int = 2
    port: int = 0

    @classmethod
    def from_environment(cls) -> Self:
        return cls.model_validate_json(os.environ[CONFIG_VARIABLE])

    @property
    def graph_path(self) -> Path:
        directory = ModelRepository(self.repository).get_version_directory("xray", self.version)
        return self.custom_graph or directory / GRAPH_FILE


class Handler:
    def __init__(self, config: PeerConfig) -> None:
        self._config = config
        self._card = ModelRepository(config.repository).read_card("xray", config.version)
        self._bands = select_bands(self._card, DEFAULT_OPERATING_POINT)

    def preprocess(self, data: bytes) -> Array:
        if self._config.variant == "paper":
            return preprocess_at_full_size(data, self._card.preprocessing.size)
        return build_input_tensor(decode(data).frames[0].pixels, self._card.preprocessing)

    def infer(self, images: Sequence[Array]) -> list[dict[str, Any]]:
        """Return the main fields of lungserve's JSON prediction for each image."""
        outputs = self._session.run(["probabilities", "novelty"], {"image": np.stack(images)})
        predictions = []
        for row, novelty in zip(*outputs, strict=True):
            probabilities = dict(zip(self._card.classes, row.tolist(), strict=True))
            predictions.append(
                {
                    "label": decide_label(self._card, probabilities, self._bands),
                    "probabilities": probabilities,
                    "novelty": novelty.item(),
                    "model": {"name": self._card.name, "version": str(self._config.version)},
                }
            )
        return predictions

    @cached_property
    def _session(self) -> Any:
        return create_session(self._config.graph_path.read_bytes(), self._config.thread_count)
