"""The setup that BentoML recommends: a batchable endpoint that takes files, on several workers."""

from pathlib import Path
from typing import Any

import bentoml

from lungserve_benchmarks.peers.handler import Handler, PeerConfig

CONFIG = PeerConfig.from_environment()


@bentoml.service(
    workers=CONFIG.worker_count, metrics={"enabled": False}, logging={"access": {"enabled": False}}
)
class Classifier:
    def __init__(self) -> None:
        self._handler = Handler(CONFIG)

    @bentoml.api(batchable=True, max_batch_size=CONFIG.batch_size)  # type: ignore[untyped-decorator]
    def predict(self, files: list[Path]) -> list[dict[str, Any]]:
        return self._handler.infer([self._handler.preprocess(file.read_bytes()) for file in files])
