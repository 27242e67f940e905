"""`lungserve loadtest` against real Triton."""

import json
import re
import shutil
import signal
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import cv2
import grpc
import psutil
import pytest
from playwright.sync_api import sync_playwright

from lungserve import UnavailableError
from lungserve.client import DEFAULT_MAX_IN_FLIGHT
from lungserve.repository.model_repository import find_shipped_repository
from lungserve_deploy.local.server import LocalTriton
from lungserve_loadtest.config import LoadTestConfig
from lungserve_loadtest.workload.cases import prepare_workload
from lungserve_loadtest.workload.targets import Target
from support.commands import run_lungserve, start_lungserve, wait_until
from support.proxy import create_self_signed_certificate, start_proxy

SIX_REQUESTS = ("--rate", 6, "--duration", 1, "--timeout", 300)


@pytest.fixture(scope="module")
def xray_repository(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    shutil.copytree(find_shipped_repository() / "xray", directory / "xray")
    return directory


def run_loadtest(directory, *arguments, expect, **options):
    process = run_lungserve(
        "loadtest", *arguments, "--json", directory / "out.json", expect=expect, **options
    )
    return process.stdout, json.loads((directory / "out.json").read_text())


def test_ramp_over_two_replicas_writes_a_self_contained_html_report(
    xray_repository, tmp_path, chromium
):
    with LocalTriton(xray_repository) as first, LocalTriton(xray_repository) as second:
        text, report = run_loadtest(
            tmp_path,
            *("--url", f"{first.url},{second.url}"),
            *("--metrics", f"{first.metrics_url},{second.metrics_url}"),
            *("--shape", "ramp", "--rate", 6, "--duration", 2, "--timeout", 300),
            *("--batch", 2, "--html", tmp_path / "out.html"),
            expect=0,
        )
    assert report["total"]["offered"] == report["total"]["answered"] == 6
    assert report["replicas"] == 2
    assert report["triton"]["xray"]["batch_size"] >= 2
    assert text.endswith("Passed.\n")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto((tmp_path / "out.html").as_uri())
        assert page.locator("h1").inner_text() == "Load test passed"
        assert page.locator("svg").count() >= 4
        assert len(requested_urls) == 1


def test_run_uses_tls_and_token_and_detects_an_error_regression(triton, tmp_path):
    cert, key = create_self_signed_certificate(tmp_path, "server")
    tls = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())])
    env = {"LUNGSERVE_TOKEN": "secret", "LUNGSERVE_CA": str(cert)}
    with start_proxy(triton.url, tls=tls, token="secret") as proxy:
        _, report = run_loadtest(tmp_path, "--url", proxy.url, *SIX_REQUESTS, expect=0, env=env)
        assert list(report["settings"]["mix"]) == ["ct", "ultrasound", "xray"]
        assert report["replicas"] == 1
        run_lungserve("loadtest", "--url", proxy.url, expect=3, env=env | {"LUNGSERVE_TOKEN": "no"})
    # All but the last six requests came before the load.
    setup_request_count = len(proxy.requests) - 6

    def refuse_last_three(context):
        if len(proxy.requests) > setup_request_count + 3:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many calls")

    baseline = shutil.copy(tmp_path / "out.json", tmp_path / "baseline.json")
    with start_proxy(triton.url, before_infer=refuse_last_three) as proxy:
        options = ("--allow-overload", "--baseline", baseline)
        text, report = run_loadtest(tmp_path, "--url", proxy.url, *SIX_REQUESTS, *options, expect=1)
    assert set(report["total"]["errors"]) == {"overloaded"}
    assert re.search(r"FAIL  errors: .*, baseline 0.00%", text)


def test_client_target_with_a_remote_worker_reports_no_file_names(triton, xray_image, tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    cv2.imwrite(str(directory / "Doe_Jane.png"), xray_image)
    (directory / "Roe_John.png").write_bytes((directory / "Doe_Jane.png").read_bytes()[:500])
    common = ("loadtest", directory, "--target", "client", "--url", triton.url, *SIX_REQUESTS)
    out = tmp_path / "out.json"
    with start_lungserve(*common, "--expect-workers", 1, "--p99", 0.001, "--json", out) as master:
        port = re.search(r"port (\d+)", master.stderr.readline())[1]
        run_lungserve(*common, "--join", port, expect=0)
        assert master.wait(300) == 1
        text = master.stdout.read()
    report = json.loads(out.read_text())
    assert (report["generator"]["workers"], report["total"]["answered"]) == (2, 6)
    assert re.findall(r"FAIL  (\w+)", text) == ["p99"]
    assert "1 of 2 inputs got no label" in text
    assert not re.search("Doe|Roe", text + out.read_text())


def test_master_rejects_a_worker_with_other_options(triton):
    common = ("loadtest", "--url", triton.url, "--mix", "xray", *SIX_REQUESTS)
    with start_lungserve(*common, "--processes", 0, "--expect-workers", 1) as master:
        port = re.search(r"port (\d+)", master.stderr.readline())[1]
        with start_lungserve(*common, "--batch", 2, "--join", port):
            assert master.wait(300) == 1
        assert re.search("joined with .* --batch 2 .* needs .* --batch 1", master.stderr.read())


def test_http_400_from_a_proxy_is_a_server_error():
    class BadRequestHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(400, "The plain HTTP request was sent to HTTPS port")

    with HTTPServer(("127.0.0.1", 0), BadRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        target = Target("http", f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(UnavailableError, match="status 400"):
            prepare_workload(target, LoadTestConfig())


def test_http_target_reads_the_token_file(triton, tmp_path):
    env = {"LUNGSERVE_API_TOKEN": "a-long-enough-secret"}
    (token_path := tmp_path / "token").write_text("a-long-enough-secret\n")
    file_env = {"LUNGSERVE_API_TOKEN_FILE": str(token_path)}
    with start_lungserve("gateway", "--port", 0, "--url", triton.url, env=env) as gateway:
        url = re.search(r"http://\S+/", gateway.stdout.readline())[0]
        options = ("--target", "http", "--url", url, *SIX_REQUESTS)
        _, report = run_loadtest(tmp_path, *options, expect=0, env=file_env)
        run_lungserve("loadtest", *options, expect=3)
        token_path.write_text("")
        assert "_FILE" in run_lungserve("loadtest", *options, expect=2, env=file_env).stderr
    assert report["by_model"]["xray"]["answered"] == 6


def test_web_ui_sets_the_rate(triton):
    options = ("--url", triton.url, "--mix", "xray", "--timeout", 300, "--web", 0)
    with start_lungserve("loadtest", *options) as process:
        url = re.search(r"http://127\.0\.0\.1:\d+/", process.stdout.readline())[0]
        (worker,) = psutil.Process(process.pid).children()

        def fetch_path(path, data=None):
            with urllib.request.urlopen(url + path, data) as page:
                return page.read()

        assert b"Locust" in fetch_path("")
        assert json.loads(fetch_path("swarm", b"user_count=5&spawn_rate=5"))["success"]
        wait_until(lambda: json.loads(fetch_path("stats/requests"))["stats"][0]["num_requests"])
        process.send_signal(signal.SIGINT)
        assert process.wait(300) == 0
        assert "Passed." in process.stdout.read()
    assert not worker.is_running()


def test_sweep_serves_each_tuning_and_recommends_one(xray_repository, tmp_path):
    files = {path: path.read_bytes() for path in xray_repository.rglob("*.pbtxt")}
    # A queue delay of 1000 ms always misses the SLO. Short steps keep the search quick.
    text, sweep = run_loadtest(
        tmp_path,
        *("--local", "--model-repository", xray_repository, "--shape", "sweep", "--p99", 1000),
        *("--batch-sizes", 8, "--delays", "1000,0", "--instances", 1),
        *("--rate", 20, "--duration", 0.05, "--timeout", 300, "--html", tmp_path / "out.html"),
        expect=0,
    )
    delayed, immediate = (candidate["report"] for candidate in sweep["candidates"])
    assert delayed["triton"]["xray"]["queue_ms"] > 900
    assert delayed["highest_rate"] is None
    assert immediate["highest_rate"] >= 20
    assert sweep["recommended"] == {"max_batch_size": 8, "queue_delay_ms": 0, "instances": 1}
    assert "max_batch_size: 8\ninstance_group { count: 1 }" in text
    assert "Recommended for this machine" in (tmp_path / "out.html").read_text()
    assert {path: path.read_bytes() for path in xray_repository.rglob("*.pbtxt")} == files


def test_client_target_does_not_report_a_slow_server_as_overloaded(triton, xray_image):
    request_count = DEFAULT_MAX_IN_FLIGHT + 1
    # Longer than a call waits for a slot of the client's in-flight limit.
    release_time = time.monotonic() + 3
    data = cv2.imencode(".png", cv2.resize(xray_image, (280, 300)))[1].tobytes()
    with (
        start_proxy(
            triton.url, before_infer=lambda _: time.sleep(max(0, release_time - time.monotonic()))
        ) as proxy,
        closing(Target("client", proxy.url).open_sender()) as sender,
        ThreadPoolExecutor(request_count) as pool,
    ):
        responses = list(pool.map(lambda _: sender.send(data, "", 300), range(request_count)))
    assert [response.model for response in responses] == ["xray"] * request_count


def test_local_server_without_the_serve_extra_exits_with_3(tmp_path):
    (tmp_path / "uv.py").write_text("raise ModuleNotFoundError(name='uv')")
    process = run_lungserve("loadtest", "--local", expect=3, env={"PYTHONPATH": str(tmp_path)})
    assert "[serve]" in process.stderr


def test_cases_have_distinct_expected_responses(triton):
    workload = prepare_workload(Target("tensor", triton.url), LoadTestConfig())
    for first, *others in workload.cases.values():
        (response,) = first.expected_by_version.values()
        assert first.accepts(response)
        assert not all(other.accepts(response) for other in others)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the server"),
        (["--local", "--shape", "search"], "requires a latency SLO"),
        (["--local", "--shape", "search", "--p99", 9, "--allow-overload"], "refused requests"),
        (["--local", "--batch-sizes", "8,0"], "--batch-sizes"),
        (["--local", "--max-errors", "101%"], "fraction from 0 to 1"),
        (["--url", "localhost:1/path"], "HOST:PORT"),
        (["--local", "--mix", "mri=1"], "xray, ct, ultrasound"),
        (["--local", "--baseline", __file__], "is not a report"),
        (["--local", "--baseline", "last.json", "--json", "./last.json"], "would overwrite"),
        (["--local", "--json", "no/such/directory.json"], "a directory that exists"),
    ],
)
def test_invalid_options_exit_with_2(arguments, message):
    assert message in run_lungserve("loadtest", *arguments, expect=2).stderr
