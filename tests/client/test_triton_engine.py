"""Credentials, batching, failover, retries and admission, against real Triton."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import psutil
import pytest
from tritonclient.grpc import InferenceServerClient

from lungserve import Client, DeadlineError, OverloadedError, UnauthorizedError, UnavailableError
from lungserve_deploy.local.server import LocalTriton
from support.commands import wait_until
from support.predictions import make_crops
from support.proxy import create_self_signed_certificate, start_proxy
from support.repositories import RELEASE_0_3_REPOSITORY


@pytest.fixture
def closed_url():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


@contextmanager
def start_blocking_proxy(upstream):
    """Yield a proxy that holds every inference request until its `release` event is set."""
    release = threading.Event()
    with start_proxy(upstream, before_infer=lambda _: release.wait(120)) as proxy:
        proxy.release = release
        try:
            yield proxy
        finally:
            release.set()


def get_xray_requests(proxy):
    return [request for request in proxy.requests if request.model_name == "xray"]


@pytest.mark.parametrize("url", ["", "host:port", "ftp://host:1", "host:1/v2", ":8001"])
def test_invalid_address_is_rejected(url):
    with pytest.raises(ValueError, match="address"):
        Client(url)


def test_empty_token_file_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "token").touch()
    monkeypatch.setenv("LUNGSERVE_TOKEN_FILE", str(tmp_path / "token"))
    with pytest.raises(ValueError, match="LUNGSERVE_TOKEN_FILE"):
        Client("127.0.0.1:1")


def test_tls_with_token(triton, xray_image, tmp_path, monkeypatch):
    cert, key = create_self_signed_certificate(tmp_path, "server")
    other_cert, _ = create_self_signed_certificate(tmp_path, "other")
    tls = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())])
    with start_proxy(triton.url, tls=tls, token="secret") as proxy:
        for credentials in (
            {"ca": cert},
            {"ca": cert, "token": "guess"},
            {"ca": other_cert, "token": "secret"},
        ):
            with Client(proxy.url, **credentials) as client, pytest.raises(UnauthorizedError):
                client.predict(xray_image)
        monkeypatch.setenv("LUNGSERVE_URL", proxy.url)
        monkeypatch.setenv("LUNGSERVE_CA", str(cert))
        monkeypatch.setenv("LUNGSERVE_TOKEN", "secret\n")
        with Client() as client:
            assert client.predict(xray_image).modality == "xray"


def test_mutual_tls(triton, xray_image, tmp_path):
    ca, server_key = create_self_signed_certificate(tmp_path, "server")
    cert, key = create_self_signed_certificate(tmp_path, "app")
    tls = grpc.ssl_server_credentials(
        [(server_key.read_bytes(), ca.read_bytes())], cert.read_bytes(), require_client_auth=True
    )
    with start_proxy(triton.url, tls=tls) as proxy:
        with Client(proxy.url, ca=ca, cert=cert, key=key) as client:
            assert client.predict(xray_image).modality == "xray"
        # Under TLS 1.3 the server may just close the connection, which looks like an outage.
        with (
            Client(proxy.url, ca=ca, timeout_s=1) as client,
            pytest.raises((UnauthorizedError, UnavailableError), match="cert"),
        ):
            client.predict(xray_image)


def test_concurrent_calls_are_batched_and_sent_exactly_once(triton, xray_image):
    images = make_crops(xray_image, 24)

    def read_counters():
        with InferenceServerClient(triton.url) as raw:
            (statistics,) = raw.get_inference_statistics("xray").model_stats
        return np.array([statistics.inference_count, statistics.execution_count])

    # The proxy releases all requests at once, however long the client took to build them.
    barrier, before = threading.Barrier(len(images)), read_counters()
    with (
        start_proxy(triton.url, before_infer=lambda _: barrier.wait(60)) as proxy,
        Client(proxy.url) as client,
        ThreadPoolExecutor(len(images)) as executor,
    ):
        list(executor.map(lambda image: client.raw_probabilities("xray", [image]), images))
    image_count, batch_count = read_counters() - before
    assert image_count == len(images)
    assert batch_count < image_count


def test_replicas_are_used_in_turn_and_a_closed_one_is_skipped(triton, xray_image, closed_url):
    with start_proxy(triton.url) as first, start_proxy(triton.url) as second:
        with Client([first.url, second.url]) as client:
            for _ in range(4):
                client.predict(xray_image)
        assert [len(get_xray_requests(proxy)) for proxy in (first, second)] == [2, 2]
        with Client(f"{closed_url}, {first.url}") as client:
            assert all(client.predict(xray_image).label for _ in range(3))


def test_replica_without_the_model_is_skipped(triton, xray_image):
    def abort(context):
        context.abort(grpc.StatusCode.NOT_FOUND, "Request for unknown model")

    with (
        start_proxy(triton.url, before_infer=abort) as proxy,
        Client([proxy.url, triton.url]) as client,
    ):
        assert all(client.predict(xray_image).label for _ in range(2))


def test_replica_with_a_hung_model_is_ejected(triton, xray_image, monkeypatch):
    monkeypatch.setattr("lungserve.engines.triton.load_balancer._MIN_EJECTION_S", 300)
    with (
        start_blocking_proxy(triton.url) as hung,
        Client([hung.url, triton.url], timeout_s=6) as client,
    ):
        assert all(client.predict(xray_image).label for _ in range(6))
    assert len(hung.requests) == 1


def test_frozen_server_is_failed_over(triton, xray_image):
    with (
        LocalTriton(RELEASE_0_3_REPOSITORY) as frozen,
        Client([frozen.url, triton.url], timeout_s=10) as client,
    ):
        for _ in range(2):
            client.card("xray")
        (server,) = psutil.Process(frozen.pid).children()
        server.suspend()
        assert all(client.predict(xray_image, modality="xray").label for _ in range(4))


def test_only_bulk_calls_carry_the_priority_header(triton, xray_image):
    priorities = []

    def record_priority(context):
        priorities.append(dict(context.invocation_metadata()).get("lungserve-priority"))

    with (
        start_proxy(triton.url, before_infer=record_priority) as proxy,
        Client(proxy.url) as client,
    ):
        client.predict(xray_image, modality="xray")
        assert set(priorities) == {None}
        priorities.clear()
        list(client.predict_many([xray_image], modality="xray"))
        assert set(priorities) == {"bulk"}


def test_clip_is_sent_in_chunks_to_one_version(triton, xray_image):
    with start_proxy(triton.url) as proxy, Client(proxy.url) as client:
        version = client.predict(np.stack([xray_image] * 20), modality="xray").model.version
    chunks = [(item.inputs[0].shape[0], item.model_version) for item in get_xray_requests(proxy)]
    assert chunks == [(8, ""), (8, version), (4, version)]


def test_overload_repeats_only_the_refused_chunk(triton, xray_image):
    def refuse_second_chunk(context):
        if len(get_xray_requests(proxy)) == 2:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many calls")

    with (
        start_proxy(triton.url, before_infer=refuse_second_chunk) as proxy,
        Client(proxy.url) as client,
    ):
        assert client.predict(np.stack([xray_image] * 12), modality="xray").frames == 12
    assert [request.inputs[0].shape[0] for request in get_xray_requests(proxy)] == [8, 4, 4]


def test_max_in_flight_bounds_calls_and_reserves_slots_for_interactive_ones(triton, xray_image):
    with (
        ThreadPoolExecutor(8) as executor,
        start_blocking_proxy(triton.url) as proxy,
        Client(proxy.url, max_in_flight=4, timeout_s=120) as client,
    ):
        calls = [executor.submit(client.raw_probabilities, "xray", [xray_image]) for _ in range(5)]
        wait_until(lambda: len(proxy.requests) == 2)
        calls += [executor.submit(client.predict, xray_image) for _ in range(2)]
        wait_until(lambda: len(proxy.requests) == 4)
        with pytest.raises(OverloadedError, match="max_in_flight=4"):
            client.predict(xray_image)
        assert [request.model_name for request in proxy.requests] == ["xray"] * 2 + ["router"] * 2
        proxy.release.set()
        assert [call.exception() for call in calls] == [None] * 7


@pytest.mark.parametrize(
    ("code", "details", "error", "is_retried"),
    [
        (grpc.StatusCode.RESOURCE_EXHAUSTED, "too many calls", OverloadedError, True),
        (grpc.StatusCode.UNAVAILABLE, "Exceeds maximum queue size", OverloadedError, True),
        (grpc.StatusCode.UNAVAILABLE, "Server not ready", UnavailableError, True),
        (grpc.StatusCode.UNAVAILABLE, "This protocol is restricted", UnauthorizedError, False),
        (grpc.StatusCode.INTERNAL, "out of memory", UnavailableError, False),
        (grpc.StatusCode.INVALID_ARGUMENT, "unexpected shape", UnavailableError, False),
    ],
)
def test_only_overload_and_outage_are_retried(triton, xray_image, code, details, error, is_retried):
    with (
        start_proxy(triton.url, before_infer=lambda context: context.abort(code, details)) as proxy,
        Client(proxy.url, retry_s=1) as client,
        pytest.raises(error),
    ):
        client.predict(xray_image, modality="xray")
    assert 1 < len(proxy.requests) < 12 if is_retried else len(proxy.requests) == 1


def test_only_replica_times_out_at_the_deadline(triton, xray_image):
    with (
        start_blocking_proxy(triton.url) as proxy,
        Client(proxy.url, timeout_s=0.5) as client,
        pytest.raises(DeadlineError),
    ):
        client.predict(xray_image)


def test_closed_port_is_unavailable(xray_image, closed_url):
    with Client(closed_url, timeout_s=0.3) as client:
        with pytest.raises(UnavailableError, match=closed_url):
            client.wait_until_ready()
        results = client.predict_many([xray_image] * 30)
        assert {result.error.kind for result in results} == {"unavailable"}
