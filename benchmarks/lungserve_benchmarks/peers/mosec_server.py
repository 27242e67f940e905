"""The setup that mosec recommends: a preprocessing stage, then a batching inference stage."""

from typing import Any

import mosec

from lungserve.utils.concurrency import count_usable_cores
from lungserve.utils.types import Array
from lungserve_benchmarks.peers.handler import BATCH_WAIT_MS, Handler, PeerConfig

CONFIG = PeerConfig.from_environment()


class Preprocess(mosec.Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._handler = Handler(CONFIG)

    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: bytes) -> Array:
        return self._handler.preprocess(data)


class Inference(mosec.Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._handler = Handler(CONFIG)

    def forward(self, data: list[Array]) -> list[dict[str, Any]]:
        return self._handler.infer(data)


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Preprocess, num=count_usable_cores(), route="/predict")
    server.append_worker(
        Inference,
        num=CONFIG.worker_count,
        max_batch_size=CONFIG.batch_size,
        max_wait_time=BATCH_WAIT_MS,
        route="/predict",
    )
    server.run()
