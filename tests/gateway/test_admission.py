"""Upload limits, overload and Triton's failures, on a gateway with small limits."""

import http.client
import json
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from support.commands import wait_until
from support.http_server import (
    parse_error,
    post_file,
    scrape_metrics,
    start_http_server,
    sum_samples,
)
from support.proxy import start_proxy

MAX_BYTES, MAX_PENDING = 4_000_000, 4
PART_HEADER = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
MULTIPART = {"Content-Type": "multipart/form-data; boundary=cut"}


@pytest.fixture(scope="module")
def api(triton, tmp_path_factory):
    """`api.hook.before_infer` is called with the gRPC context of each inference."""
    hook, temp_directory = SimpleNamespace(before_infer=None), tmp_path_factory.mktemp("temp")
    limits = ["--max-upload-mb", MAX_BYTES // 10**6, "--max-pending", MAX_PENDING]
    env = {"TMPDIR": str(temp_directory)}

    def call_hook(context):
        if hook.before_infer:
            hook.before_infer(context)

    with (
        start_proxy(triton.url, before_infer=call_hook) as proxy,
        start_http_server("gateway", "--url", proxy.url, *limits, env=env) as http,
    ):
        http.hook, http.temp_directory = hook, temp_directory
        yield http


def connect(api):
    return closing(http.client.HTTPConnection("127.0.0.1", api.base_url.port, timeout=60))


@contextmanager
def start_upload(api, size, *, sent_size):
    """Announce `size` bytes, and send `sent_size` once accepted. `finish` sends the rest."""
    body = (PART_HEADER + bytes(size))[: size - 9] + b"\r\n--cut--"
    with connect(api) as connection:
        headers = MULTIPART | {"Content-Length": str(size), "Expect": "100-continue"}
        connection.request("POST", "/v1/predict", headers=headers)
        assert b"100 Continue" in connection.sock.recv(100)
        connection.send(body[:sent_size])

        def finish():
            connection.send(body[sent_size:])
            response = connection.getresponse()
            return response.status, json.load(response)["error"]["kind"]

        yield SimpleNamespace(
            finish=finish, has_response=lambda: select.select([connection.sock], [], [], 0)[0]
        )


@contextmanager
def block_predictions(api, data, count):
    """Hold `count` predictions in Triton during the block, then check that they succeed."""
    arrivals, release = [], threading.Event()
    api.hook.before_infer = lambda _: (
        len(arrivals) < count and (arrivals.append(1), release.wait(60))
    )
    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(post_file, api, data) for _ in range(count)]
        try:
            wait_until(lambda: len(arrivals) == count)
            yield
        finally:
            release.set()
    assert [future.result().status_code for future in futures] == [200] * count


def test_oversized_body_is_rejected_before_its_end(api):
    assert parse_error(post_file(api, bytes(MAX_BYTES + 1))) == (413, "too_large")
    with connect(api) as connection:
        headers = MULTIPART | {"Transfer-Encoding": "chunked"}
        connection.request("POST", "/v1/predict", headers=headers)
        chunk = PART_HEADER + bytes(MAX_BYTES)
        connection.send(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        assert connection.getresponse().status == 413


def test_stalled_uploads_reserve_neither_memory_nor_slots(api, png):
    with ExitStack() as stack:
        uploads = [
            stack.enter_context(start_upload(api, MAX_BYTES, sent_size=1000))
            for _ in range(2 * MAX_PENDING)
        ]
        assert post_file(api, png).status_code == 200
        assert {upload.finish() for upload in uploads} == {(422, "unreadable")}


def test_stalled_upload_is_evicted_when_memory_is_full(api):
    with (
        start_upload(api, MAX_BYTES, sent_size=3_950_000) as larger,
        start_upload(api, MAX_BYTES, sent_size=3_900_000) as smaller,
    ):
        # The stall grace period, and time for the gateway to read what was sent.
        time.sleep(2)
        # psutil's open_files() omits unlinked files, which is what Starlette would spool to.
        targets = [link.resolve() for link in Path(f"/proc/{api.process.pid}/fd").iterdir()]
        assert api.temp_directory not in {path.parent for path in targets}
        assert parse_error(post_file(api, bytes(300_000))) == (422, "unreadable")
        wait_until(larger.has_response)
        assert larger.finish() == (503, "overloaded")
        assert smaller.finish() == (422, "unreadable")


def test_upload_is_rejected_while_predictions_fill_the_memory(api, png):
    padded = png.ljust(3_900_000, b"\0")
    with block_predictions(api, padded, 2):
        assert parse_error(post_file(api, bytes(300_000))) == (503, "overloaded")
        unannounced = iter([PART_HEADER, bytes(300_000)])
        assert api.post("/v1/predict", content=unannounced, headers=MULTIPART).status_code == 503
    assert parse_error(post_file(api, bytes(300_000))) == (422, "unreadable")


def test_overload_is_a_503_while_probes_answer(api, png):
    before = sum_samples(scrape_metrics(api), "errors_total", kind="overloaded")
    with start_upload(api, 1000, sent_size=0) as earlier, block_predictions(api, png, MAX_PENDING):
        response = post_file(api, png)
        assert earlier.finish() == (503, "overloaded")
        assert api.get("/v1/health/ready").status_code == 200
    assert parse_error(response) == (503, "overloaded")
    assert response.headers["Retry-After"] == "1"
    assert sum_samples(scrape_metrics(api), "errors_total", kind="overloaded") == before + 2


def test_bulk_request_is_rejected_at_half_the_limit(api, png):
    files = [("file", ("a.png", png)), ("file", ("notes.txt", b"hello"))]
    with block_predictions(api, png, MAX_PENDING // 2):
        assert parse_error(api.post("/v1/predict", files=files)) == (503, "overloaded")
        assert parse_error(post_file(api, png, "study.ZIP")) == (503, "overloaded")
        assert post_file(api, png).status_code == 200
    assert api.post("/v1/predict", files=files).status_code == 200


@pytest.mark.parametrize(
    ("code", "status", "kind"),
    [
        ("RESOURCE_EXHAUSTED", 503, "overloaded"),
        ("INTERNAL", 503, "unavailable"),
        ("DEADLINE_EXCEEDED", 504, "timeout"),
        ("UNAUTHENTICATED", 502, "bad_gateway"),
    ],
)
def test_grpc_status_maps_to_http_status(api, png, code, status, kind):
    api.hook.before_infer = lambda context: context.abort(grpc.StatusCode[code], "injected")
    response = post_file(api, png)
    api.hook.before_infer = None
    assert parse_error(response) == (status, kind)
    assert ("Retry-After" in response.headers) == (status == 503)
    assert post_file(api, png).status_code == 200
