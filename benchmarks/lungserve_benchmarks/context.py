"""The options of a benchmark, and the server and inputs that its scenarios share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2

from lungserve import Client, Prediction, find_inputs
from lungserve.repository.model_repository import ModelRepository
from lungserve.utils.concurrency import count_usable_cores
from lungserve_loadtest.errors import MeasurementError
from lungserve_loadtest.launcher import Launcher, PrivateTriton
from lungserve_loadtest.workload import examples


@dataclass(frozen=True, slots=True, kw_only=True)
class BenchmarkConfig:
    """The flags of `lungserve benchmark`. An empty or None value selects the default."""

    paths: Sequence[Path]
    url: str | None
    model_repository: Path | None
    scenarios: Sequence[str]
    round_count: int
    round_duration_s: float
    json_path: Path | None
    plot_directory: Path | None
    peers_directory: Path | None
    fp32_model: Path | None
    batch_sizes: Sequence[int]
    instance_counts: Sequence[int]
    process_count: int | None
    file_count: int


@dataclass(frozen=True)
class Context:
    config: BenchmarkConfig
    launcher: Launcher
    client: Client
    temporary_directory: Path
    private_triton: PrivateTriton | None

    @property
    def triton(self) -> PrivateTriton:
        assert self.private_triton
        return self.private_triton

    @property
    def cuda(self) -> bool:
        return "CUDA" in self.triton.device

    @cached_property
    def xray_version(self) -> int:
        """The version that the private Triton serves."""
        for model in self.client.cards():
            if model.name == "xray":
                return int(model.version)
        raise MeasurementError(f"{self.triton.repository} has no xray model.")

    def read_xray_graph(self) -> bytes:
        return ModelRepository(self.triton.repository).read_graph("xray", self.xray_version)

    @cached_property
    def stage_counts(self) -> dict[Path, int]:
        """By chest X-ray among the inputs, how many of the paper's two stages it reaches."""
        inputs = find_inputs(self.config.paths or self._write_default_inputs()).inputs
        paths = [source for source in inputs if isinstance(source, Path)]
        results = self.client.predict_many(paths, operating_point="screening")
        counts = {
            path: 1 if result.label == "normal" else 2
            for path, result in zip(paths, results, strict=True)
            if isinstance(result, Prediction) and result.modality == "xray" and result.frames == 1
        }
        if not counts:
            raise MeasurementError("none of the inputs was classified as a chest X-ray.")
        print(
            f"{len(counts)} of {len(inputs)} inputs are chest X-rays, and "
            f"{list(counts.values()).count(2)} reach the second stage. "
            f"{count_usable_cores()} cores.",
            flush=True,
        )
        return counts

    def _write_default_inputs(self) -> list[Path]:
        paths = [self.temporary_directory / name for name in ("chest.jpg", "chest.png")]
        for path in paths:
            cv2.imwrite(str(path), examples.load_radiograph())
        return [*paths, examples.find_radiograph_path()]
