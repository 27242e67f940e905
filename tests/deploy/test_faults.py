"""The local Triton under process deaths, overlapping calls and malformed requests."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import psutil
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from lungserve import Client, OverloadedError, ServerError
from lungserve.repository import triton_config
from lungserve.repository.known_answers import generate_image
from lungserve.repository.model_repository import find_shipped_repository
from lungserve_deploy.errors import ServeError
from lungserve_deploy.local.server import LocalTriton
from lungserve_deploy.local.supervisor import MAX_RESTARTS
from support.commands import wait_until
from support.proxy import start_proxy
from support.repositories import RELEASE_0_3_REPOSITORY

TRITON, MODEL = "tritonserver", "triton_python_b"


def copy_model(model, directory):
    return shutil.copytree(find_shipped_repository() / model, directory / model).parent


def find_process(triton, name):
    descendants = psutil.Process(triton.pid).children(recursive=True)
    return next(process for process in descendants if process.name().startswith(name))


def send_request(stub, model, pixels, output="probabilities", **changes):
    tensor = {"name": "image", "datatype": "UINT8", "shape": pixels.shape} | changes
    request = service_pb2.ModelInferRequest(
        model_name=model,
        inputs=[tensor],
        outputs=[{"name": output}],
        raw_input_contents=[pixels.tobytes()],
    )
    return stub.ModelInfer.future(request, timeout=120)


def generate_batch(url, model, count):
    with Client(url) as client:
        size = client.card(model).preprocessing.size
    return np.stack([generate_image(seed, size) for seed in range(count)])


@contextmanager
def call_repeatedly(call, thread_count):
    """Each thread calls with its own index until the block ends. Yields the outcomes so far."""
    outcomes, stop = [], threading.Event()

    def run_loop(index):
        while not stop.is_set():
            try:
                outcomes.append(call(index))
            except ServerError as error:
                outcomes.append(error.kind)
                stop.wait(0.05)

    with ThreadPoolExecutor(thread_count) as pool:
        futures = [pool.submit(run_loop, index) for index in range(thread_count)]
        try:
            yield outcomes
        finally:
            stop.set()
    for future in futures:
        future.result()


def detect_stalls(triton, pair_count):
    """For each pair of overlapping calls, yield whether one waited beside an idle model.

    Triton's own statistics give the time in the queue less the time of computation, so a busy
    machine that delays the caller or the model does not count. The batcher's stall is 500 ms.
    """
    images = generate_batch(triton.url, "xray", 32)
    with grpc.insecure_channel(triton.url) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)

        def read_statistics():
            models = stub.ModelStatistics(service_pb2.ModelStatisticsRequest()).model_stats
            durations = [model.inference_stats for model in models]
            compute_ns = sum(duration.compute_infer.ns for duration in durations)
            queue_ns = sum(duration.queue.ns for duration in durations)
            return np.array([queue_ns, compute_ns]) / 1e9

        before, compute_s = read_statistics(), 0
        for index in range(pair_count):
            first = send_request(stub, "xray", images)
            # The second call arrives at a varying point of the first one's computation.
            time.sleep(min(compute_s, 0.05) * (index % 8) / 8)
            second = send_request(stub, "xray", images[:1])
            first.result(), second.result()
            after = read_statistics()
            (queue_s, compute_s), before = after - before, after
            yield queue_s - compute_s > 0.4


def test_no_overlapping_call_stalls_despite_stored_queue_policies(tmp_path, caplog):
    repository = shutil.copytree(RELEASE_0_3_REPOSITORY, tmp_path / "models")
    tuning = "dynamic_batching { default_queue_policy { max_queue_size: 8 } }"
    (repository / "xray" / "tuning.pbtxt").write_text(tuning)
    with LocalTriton(repository) as triton:
        assert list(detect_stalls(triton, 200)) == [False] * 200
    assert "Ignoring default_queue_policy in xray/tuning.pbtxt" in caplog.text


def test_stall_is_detected_if_queue_policies_are_kept(monkeypatch):
    monkeypatch.setattr(triton_config, "remove_queue_policies", lambda config: None)
    with LocalTriton(RELEASE_0_3_REPOSITORY) as triton:
        assert any(detect_stalls(triton, 200))


def test_calls_survive_the_death_of_triton_or_a_model_process(tmp_path, xray_image, caplog):
    images = [xray_image[margin:, margin:] for margin in (0, 15, 30, 45)]
    repository = copy_model("xray", tmp_path)
    with LocalTriton(repository) as triton, Client(triton.url, timeout_s=300) as client:

        def predict(index):
            probabilities = client.predict(images[index], modality="xray").probabilities
            return np.log(list(probabilities.values()))

        expected = [predict(index) for index in range(4)]
        assert not np.allclose(expected[0], expected[1], atol=1e-3)

        def is_correct(index):
            return np.allclose(predict(index), expected[index], atol=1e-3)

        with call_repeatedly(is_correct, 4) as outcomes:
            for name in (MODEL, TRITON):
                wait_until(lambda: outcomes[-8:] == [True] * 8)
                descendants = psutil.Process(triton.pid).children(recursive=True)
                find_process(triton, name).kill()
                assert not psutil.wait_procs(descendants, 60)[1]
                start = len(outcomes)
                wait_until(lambda start=start: outcomes[start:].count(True) > 8)
    assert set(outcomes) == {True}
    assert caplog.text.count("Restarting") == 2


def test_restarts_are_bounded(tmp_path, caplog):
    with LocalTriton(copy_model("router", tmp_path)) as triton:
        shutil.rmtree(tmp_path)
        find_process(triton, TRITON).kill()
        with pytest.raises(ServeError, match="Triton stopped"):
            triton.wait()
    assert caplog.text.count("Restarting") == MAX_RESTARTS
    assert "Giving up" in caplog.text


def test_overloaded_call_fails_long_before_its_deadline(triton, xray_image):
    def reject(context):
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many calls in flight")

    with start_proxy(triton.url, before_infer=reject) as proxy, Client(proxy.url) as client:
        with pytest.raises(OverloadedError):
            client.predict(xray_image, modality="xray", timeout_s=60)
        # Retrying until the deadline would take over 60 requests.
        assert len(proxy.requests) < 12


def test_malformed_request_does_not_fail_its_batch(tmp_path):
    tuning = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 600000000 }"
    (copy_model("router", tmp_path) / "router" / "tuning.pbtxt").write_text(tuning)
    with LocalTriton(tmp_path) as triton, grpc.insecure_channel(triton.url) as channel:
        images = generate_batch(triton.url, "router", 4)
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)

        def send(pixels, **changes):
            return send_request(stub, "router", pixels, **changes)

        def read_output(future):
            return np.frombuffer(future.result().raw_output_contents[0], np.float32)

        expected, single = read_output(send(images)), images[:1]
        # These wait for a batch of four, which a malformed request would complete if accepted.
        valid = [send(images[row : row + 1]) for row in range(3)]
        for malformed in [
            send(single[:, :-1]),
            send(single[:, :-1], shape=single.shape),
            send(images[:2], shape=single.shape),
            send(single.astype(np.float32), datatype="FP32"),
            send(single, name="unknown"),
            send(single, output="unknown"),
            send(single[0]),
            send(images[:0]),
        ]:
            assert malformed.exception().code() == grpc.StatusCode.INVALID_ARGUMENT
        valid.append(send(images[3:]))
        actual = np.concatenate(list(map(read_output, valid)))
        np.testing.assert_allclose(actual, expected, atol=1e-3)
