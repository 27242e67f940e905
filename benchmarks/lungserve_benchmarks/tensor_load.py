"""Closed-loop load of pre-serialized requests from several processes, at minimal client cost."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from lungserve.utils.types import Array
from lungserve_benchmarks.timing import Round, merge_latencies, run_closed_loop
from lungserve_loadtest.errors import MeasurementError
from lungserve_loadtest.workload.targets import OUTPUT_NAMES, TOLERANCE


class TensorLoad:
    """Sends batches of `images` to the X-ray model, and checks the `expected` probabilities."""

    def __init__(self, process_count: int, images: Array, expected: Array) -> None:
        self._process_count, self._images, self._expected = process_count, images, expected
        context = multiprocessing.get_context("spawn")
        self._pool, self._manager = ProcessPoolExecutor(process_count, context), context.Manager()

    def close(self) -> None:
        self._pool.shutdown()
        self._manager.shutdown()

    def run_round(self, url: str, batch_size: int, concurrency: int, duration_s: float) -> Round:
        process_count = min(self._process_count, concurrency)
        barrier = self._manager.Barrier(process_count)
        arguments = (url, self._images, self._expected, batch_size, duration_s, barrier)
        futures = [
            self._pool.submit(_send_load, *arguments, len(range(index, concurrency, process_count)))
            for index in range(process_count)
        ]
        rounds = [future.result() for future in futures]
        cpu = max(result.generator_cpu for result in rounds)
        return Round(sum(result.rate for result in rounds), merge_latencies(rounds), cpu)


def select_batch(rows: Array, start: int, batch_size: int) -> Array:
    return rows.take(range(start, start + batch_size), axis=0, mode="wrap")


def _send_load(
    url: str,
    images: Array,
    expected: Array,
    batch_size: int,
    duration_s: float,
    barrier: Any,
    concurrency: int,
) -> Round:
    shape = [batch_size, *images.shape[1:]]
    requests = [
        service_pb2.ModelInferRequest(
            model_name="xray",
            inputs=[{"name": "image", "datatype": "UINT8", "shape": shape}],
            outputs=[{"name": name} for name in OUTPUT_NAMES],
            raw_input_contents=[select_batch(images, start, batch_size).tobytes()],
        ).SerializeToString()
        for start in range(len(images))
    ]
    # Each distinct response is checked once, after the measurement.
    responses: set[tuple[int, bytes]] = set()
    with grpc.insecure_channel(url, [("grpc.enable_http_proxy", 0)]) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")

        def send_request(number: int) -> None:
            start = number % len(requests)
            responses.add((start, infer(requests[start], timeout=60)))

        barrier.wait(120)
        start_time, start_cpu_s = time.monotonic(), time.process_time()
        try:
            result = run_closed_loop(send_request, concurrency, duration_s, batch_size)
        except grpc.RpcError as error:
            raise MeasurementError(f"Triton failed a request: {error.details()}") from None
        cpu = (time.process_time() - start_cpu_s) / (time.monotonic() - start_time)
    for start, data in responses:
        response = service_pb2.ModelInferResponse.FromString(data)
        index = [output.name for output in response.outputs].index("probabilities")
        actual = np.frombuffer(response.raw_output_contents[index], np.float32)
        reference = select_batch(expected, start, batch_size).ravel()
        if not np.allclose(actual, reference, atol=3 * TOLERANCE):
            raise MeasurementError("Triton's probabilities differ from the bare model's.")
    return result._replace(generator_cpu=cpu)
