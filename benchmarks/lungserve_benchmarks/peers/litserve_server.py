"""The setup that LitServe recommends: batching, several workers per device, and form uploads."""

from typing import Any

import litserve
from fastapi import Request

from lungserve.utils.types import Array
from lungserve_benchmarks.peers.handler import BATCH_WAIT_MS, Handler, PeerConfig

CONFIG = PeerConfig.from_environment()


class Classifier(litserve.LitAPI):  # type: ignore[misc]
    def setup(self, device: str) -> None:
        self._handler = Handler(CONFIG)

    def decode_request(self, request: Request) -> Array:
        return self._handler.preprocess(request["files"].file.read())

    def batch(self, inputs: list[Array]) -> list[Array]:
        return inputs

    def predict(self, x: list[Array]) -> list[dict[str, Any]]:
        return self._handler.infer(x)


if __name__ == "__main__":
    litserve.LitServer(
        Classifier(max_batch_size=CONFIG.batch_size, batch_timeout=BATCH_WAIT_MS / 1000),
        accelerator="cpu",
        workers_per_device=CONFIG.worker_count,
        fast_queue=True,
    ).run(host="127.0.0.1", port=CONFIG.port, log_level="warning", generate_client_file=False)
