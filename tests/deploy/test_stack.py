"""The stack for a node with no GPU, opened to the network: real nginx before two real Tritons."""

import hashlib
import json
import re
import shutil
import ssl
import threading
import time
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import cv2
import httpx
import numpy as np
import onnx
import psutil
import pytest
import yaml
from tritonclient.grpc import InferInput
from tritonclient.utils import InferenceServerException

from lungserve import Card, Client, ServerError, UnauthorizedError
from lungserve.engines.triton.connection import open_connection
from lungserve.engines.triton.credentials import Credentials
from lungserve.engines.triton.replica import BULK_HEADER
from lungserve.repository.known_answers import generate_image
from lungserve.repository.writer import add_version
from support.commands import ROOT, wait_until
from support.stack import CPU, NETWORK, Stack, find_tool, load_compose

MAX_IN_FLIGHT = 12


@pytest.fixture(scope="module")
def stack(triton, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    shutil.copytree(triton.repository / "xray", models / "xray")
    # The router is as version 0.1.0 stored it.
    newer = shutil.ignore_patterns("configs", "known_answers.json")
    shutil.copytree(triton.repository / "router", models / "router", ignore=newer)
    variables = {"LUNGSERVE_HOST": "node", "LUNGSERVE_REPLICAS": "2", "LUNGSERVE_WORKERS": "1"}
    variables["LUNGSERVE_MAX_IN_FLIGHT"] = str(MAX_IN_FLIGHT)
    with Stack(load_compose(CPU, NETWORK, **variables), models, triton) as stack:
        stack.token, stack.ca = stack.read_secret("token"), stack.root / "ca.pem"
        stack.ca.write_text(stack.read_secret("certificate"))
        stack.first_plans = stack.run("plans")
        stack.serving = stack.enter_context(ExitStack())
        stack.node = stack.serving.enter_context(stack.start_service("triton"))
        yield stack


def open_tls_client(stack, **options):
    return Client(stack.get_address(8443), **{"token": stack.token, "ca": stack.ca} | options)


@contextmanager
def open_raw_client(stack, token=None):
    """Triton's own client, which never retries."""
    credentials = Credentials.load(token or stack.token, stack.ca, "", "")
    with open_connection(stack.get_address(8443), credentials) as triton:
        yield triton, {"headers": credentials.headers, "client_timeout": 60}


def infer(triton, options, images):
    tensor = InferInput("image", images.shape, "UINT8").set_data_from_numpy(images)
    return triton.infer("xray", [tensor], **options).as_numpy("probabilities")


def list_tritons(stack):
    return [child for child in stack.node.children() if child.name() == "tritonserver"]


def get_newest_version(stack):
    return max((stack.models / "xray").glob("[0-9]*"), key=lambda directory: int(directory.name))


def generate_batch(stack, count):
    with open_tls_client(stack) as client:
        return np.stack([generate_image(1, client.card("xray").preprocessing.size)] * count)


def read_rejection_counts(stack):
    page = httpx.get(f"http://{stack.get_address(8002)}/metrics/proxy").text
    pattern = r'lungserve_admission_rejections_total{priority="%s"} (\S+)'
    return np.array([float(re.search(pattern % name, page)[1]) for name in ("bulk", "interactive")])


def count_starts(stack):
    return (stack.root / "triton.log").read_text().count(" Serving ")


def wait_for_replacement(stack, start_count):
    wait_until(lambda: count_starts(stack) > start_count)
    wait_until(lambda: len(list_tritons(stack)) == 2)


@contextmanager
def send_traffic(stack, xray_image):
    """Calls from both clients that must all succeed. Yields the versions that answered."""
    versions, stop = [], threading.Event()
    with (
        open_tls_client(stack) as client,
        open_raw_client(stack) as raw,
        ThreadPoolExecutor() as pool,
    ):
        expected = client.predict(xray_image).probabilities
        images = np.stack([generate_image(1, client.card("xray").preprocessing.size)] * 2)
        expected_raw = infer(*raw, images)

        def predict():
            while not stop.wait(0.1):
                prediction = client.predict(xray_image)
                assert prediction.probabilities == pytest.approx(expected, abs=1e-4)
                versions.append(prediction.model.version)

        def send():
            while not stop.wait(0.1):
                np.testing.assert_allclose(infer(*raw, images), expected_raw, atol=1e-4)

        callers = [pool.submit(predict), pool.submit(send)]
        try:
            yield versions
        finally:
            stop.set()
        for caller in callers:
            caller.result()


def test_check_reports_device_and_version_mismatches(stack):
    report = stack.run("check")
    assert report.count("onnxruntime on CPU; known answers within") == 2
    assert "ok     example radiograph" in report
    assert "ok     example radiograph" in stack.first_plans
    report = stack.run("check", "--device=gpu", "--expect=xray=99", "--no-example", expect=1)
    assert "expected tensorrt on GPU" in report
    assert "not 99" in report


def test_calls_need_tls_and_the_token(stack, client, xray_image):
    with open_tls_client(stack) as good:
        expected = client.predict(xray_image).probabilities
        assert good.predict(xray_image).probabilities == pytest.approx(expected, abs=1e-4)
    for token in ("", stack.token[:-1], stack.token + "0", stack.token.upper()):
        with open_tls_client(stack, token=token) as bad, pytest.raises(UnauthorizedError):
            bad.predict(xray_image)
    with Client(stack.get_address(8001)) as bad, pytest.raises(UnauthorizedError):
        bad.predict(xray_image)
    plain = Client(f"grpc://{stack.get_address(8443)}", token=stack.token, timeout_s=0.5)
    with plain, pytest.raises(ServerError):
        plain.predict(xray_image)


def test_admin_calls_and_large_messages_are_refused(stack):
    with open_raw_client(stack) as (triton, options):
        for name, *arguments in [
            ("get_model_repository_index",),
            ("load_model", "xray"),
            ("unload_model", "xray"),
            ("get_log_settings",),
            ("update_trace_settings",),
            ("get_system_shared_memory_status",),
            ("unregister_cuda_shared_memory",),
        ]:
            with pytest.raises(InferenceServerException, match="PERMISSION_DENIED"):
                getattr(triton, name)(*arguments, **options)
        with pytest.raises(InferenceServerException, match="over 8 MB"):
            infer(triton, options, np.zeros((64, 384, 384, 1), np.uint8))
        # The largest valid message gets as far as Triton.
        with pytest.raises(InferenceServerException, match="unexpected shape"):
            infer(triton, options, np.zeros((32, 384, 383, 1), np.uint8))
    for path in ("/v2/repository/index", "/ready/../v2/logging", "/metrics/0/x"):
        assert httpx.get(f"http://{stack.get_address(8002)}{path}").status_code == 404
    listening = {
        connection.laddr.ip.removeprefix("::ffff:")
        for triton in list_tritons(stack)
        for connection in triton.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening == {"127.0.0.1"}


def test_excess_calls_are_rejected_and_bulk_calls_leave_room(stack, xray_image):
    """The replicas are suspended, so every admitted call stays in flight until they resume."""
    images, before = generate_batch(stack, 1), read_rejection_counts(stack)
    with (
        open_raw_client(stack) as (triton, options),
        open_tls_client(stack, retry_s=0) as client,
        ThreadPoolExecutor(6 * MAX_IN_FLIGHT) as pool,
        ExitStack() as cleanup,
    ):
        expected = infer(triton, options, images)

        def send_calls(count, headers, expected_admitted):
            arguments = triton, options | {"headers": options["headers"] | headers}, images
            calls = [pool.submit(infer, *arguments) for _ in range(count)]
            wait_until(lambda: sum(call.done() for call in calls) == count - expected_admitted)
            statuses = {call.exception().status() for call in calls if call.done()}
            assert statuses == {"StatusCode.RESOURCE_EXHAUSTED"}
            return [call for call in calls if not call.done()]

        for process in list_tritons(stack):
            process.suspend()
            cleanup.callback(process.resume)
        admitted = send_calls(3 * MAX_IN_FLIGHT, BULK_HEADER, MAX_IN_FLIGHT // 2)
        admitted += send_calls(3 * MAX_IN_FLIGHT, {}, MAX_IN_FLIGHT // 2)
        cleanup.close()
        for call in admitted:
            np.testing.assert_allclose(call.result(), expected, atol=1e-4)
        rejected_count = 3 * MAX_IN_FLIGHT - MAX_IN_FLIGHT // 2
        wait_until(lambda: (read_rejection_counts(stack) - before == rejected_count).all())
        assert client.predict(xray_image).model.version


def test_interactive_calls_are_answered_beside_bulk_overload(stack, xray_image):
    images, before, stop = generate_batch(stack, 8), read_rejection_counts(stack), threading.Event()
    with (
        open_raw_client(stack) as (triton, options),
        open_tls_client(stack, retry_s=0) as client,
        ThreadPoolExecutor(3 * MAX_IN_FLIGHT) as pool,
        ExitStack() as cleanup,
    ):
        cleanup.callback(stop.set)
        options["headers"] |= BULK_HEADER

        def send_bulk_calls():
            while not stop.wait(0.05):
                with suppress(InferenceServerException):
                    infer(triton, options, images)

        for _ in range(3 * MAX_IN_FLIGHT):
            pool.submit(send_bulk_calls)
        wait_until(lambda: read_rejection_counts(stack)[0] > before[0])
        assert len({client.predict(xray_image).label for _ in range(5)}) == 1
    assert read_rejection_counts(stack)[1] == before[1]


def test_prometheus_has_data_for_every_panel(stack, xray_image):
    find_tool("prometheus")
    file = stack.get_file("prometheus", "/etc/prometheus/prometheus.yml")
    config = yaml.safe_load(file.read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    # Only Docker's DNS knows the listener's name.
    config["scrape_configs"] = [j for j in config["scrape_configs"] if "dns_sd_configs" not in j]
    file.write_text(yaml.safe_dump(config))
    rules = file.with_name("alerts.yml")
    rules.write_text(rules.read_text().replace("interval: 1m", "interval: 500ms"))
    dashboard = json.loads((ROOT / "deploy/grafana/dashboards/lungserve.json").read_bytes())
    queries = {
        target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])
    }
    waiting = {query for query in queries if "nv_gpu" not in query}

    def run_query(query):
        text = urllib.parse.urlencode({"query": query.replace("$__rate_interval", "1m")})
        with urllib.request.urlopen(
            f"http://{stack.get_address(9090)}/api/v1/query?{text}"
        ) as page:
            values = [series["value"][1] for series in json.load(page)["data"]["result"]]
        return [float(value) for value in values if value != "NaN"]

    def is_ready():
        with suppress(OSError):
            return run_query("1 * vector(1)")

    https = httpx.Client(
        base_url=f"https://{stack.get_address(7443)}",
        verify=ssl.create_default_context(cafile=stack.ca),
        timeout=60,
    )
    upload = {"file": ("chest.png", cv2.imencode(".png", xray_image)[1].tobytes())}
    login = tuple(stack.read_secret("login").split(":"))
    with (
        stack.start_service("prometheus", is_ready),
        stack.start_service("gateway"),
        stack.start_service("demo"),
        stack.start_service("https"),
    ):
        assert [https.get(path).status_code for path in ("/", "/v1/models")] == [401, 401]
        assert https.get("/config", auth=login).json()["root"] == str(https.base_url).rstrip("/")
        assert (
            httpx.get(f"http://{stack.get_address(7443)}/v1/models", auth=login).status_code == 400
        )

        def all_have_data():
            assert https.post("/v1/predict", files=upload, auth=login).is_success
            time.sleep(0.5)
            waiting.difference_update([query for query in waiting if run_query(query)])
            return not waiting

        wait_until(all_have_data)
        wait_until(lambda: run_query("up") == [1, 1, 1, 1, 1])
        for query in queries:
            run_query(query)
    # Prometheus 3 refuses metrics that come with no type.
    page = httpx.get(f"http://{stack.get_address(8002)}/metrics/1")
    assert page.headers["content-type"].startswith("text/plain")


def test_both_replicas_serve_and_killing_one_loses_no_request(stack, xray_image):
    def read_success_counts():
        pages = [httpx.get(f"http://{stack.get_address(8002)}/metrics/{n}").text for n in (0, 1)]
        name = 'nv_inference_request_success{model="xray"'
        return np.array([int(page.split(name)[1].split()[1]) for page in pages])

    before, start_count = read_success_counts(), count_starts(stack)
    images = generate_batch(stack, 16)
    with open_raw_client(stack) as raw, ThreadPoolExecutor() as pool:
        expected = infer(*raw, images[:1])
        wait_until(lambda: infer(*raw, images[:1]).any() and (read_success_counts() > before).all())
        target = list_tritons(stack)[0]
        # Frozen first, so that it dies with calls in flight.
        target.suspend()
        calls = [pool.submit(infer, *raw, images) for _ in range(3)]
        wait_until(lambda: any(call.done() for call in calls))
        assert not all(call.done() for call in calls)
        target.kill()
        for call in calls:
            np.testing.assert_allclose(call.result()[-1:], expected, atol=1e-4)
    with send_traffic(stack, xray_image):
        wait_for_replacement(stack, start_count)


def test_calls_to_a_frozen_replica_are_answered_by_the_other(stack):
    start_count = count_starts(stack)
    with open_raw_client(stack) as raw, ThreadPoolExecutor(4) as pool:
        images = generate_batch(stack, 16)
        expected = infer(*raw, images)
        frozen, _ = list_tritons(stack)
        frozen.suspend()
        calls = [pool.submit(infer, *raw, images) for _ in range(4)]
        for call in calls:
            np.testing.assert_allclose(call.result(), expected, atol=1e-4)
    log = (stack.root / "triton.log").read_text()
    assert log.count("Killing a Triton") == log.count("made no progress") == 1
    wait_until(lambda: not frozen.is_running())
    wait_for_replacement(stack, start_count)


def test_rollout_rollback_and_restart(stack, xray_image):
    old = get_newest_version(stack)
    card = Card.model_validate_json((old / "card.json").read_bytes())
    releases = stack.root / "volumes" / "store" / "releases"
    earlier = set(releases.iterdir())
    new = add_version(stack.models, card, (old / "model.onnx").read_bytes())
    with send_traffic(stack, xray_image) as versions:
        stack.run("rollout", "xray", new.name)
        wait_until(lambda: versions[-1] == new.name)
        with open_tls_client(stack, model_versions={"xray": old.name}) as pinned:
            assert pinned.predict(xray_image).model.version == old.name
        # A rollback needs no copy in the repository, even after an attempt that failed.
        shutil.rmtree(old)
        wrapper = stack.bin / "tritonserver"
        script = wrapper.read_text()
        wrapper.write_text("#!/bin/sh\nfalse")
        assert "could not start" in stack.run("rollout", "xray", old.name, expect=1)
        assert set(releases.iterdir()) > earlier
        wrapper.write_text(script)
        stack.run("rollout", "xray", old.name)
        wait_until(lambda: versions[-1] == old.name)
    assert len(list_tritons(stack)) == 2

    stack.serving.close()
    assert stack.node.returncode == 0
    assert f"stays at {old.name}" in stack.run("plans")
    stack.node = stack.serving.enter_context(stack.start_service("triton"))
    with open_tls_client(stack) as client:
        assert client.predict(xray_image).model.version == old.name


@pytest.mark.parametrize("fault", ["known answers", "other outputs", "checksum", "example"])
def test_broken_version_takes_no_traffic(stack, xray_image, fault):
    source = get_newest_version(stack)
    card = Card.model_validate_json((source / "card.json").read_bytes())
    broken = shutil.copytree(source, source.with_name("50"))
    if fault == "example":
        card = card.model_copy(update={"gate": card.gate.model_copy(update={"max_novelty": 0})})
    elif fault == "other outputs":
        answers = broken / "known_answers.json"
        answers.write_text(answers.read_text().replace('"novelty"', '"absent"'))
    else:
        model = onnx.load(source / "model.onnx")
        kernel = [weight for weight in model.graph.initializer if len(weight.dims) == 4][-1]
        values = onnx.numpy_helper.to_array(kernel)
        kernel.CopyFrom(onnx.numpy_helper.from_array(-values, kernel.name))
        onnx.save(model, broken / "model.onnx")
    if fault == "known answers":
        checksum = hashlib.sha256((broken / "model.onnx").read_bytes()).hexdigest()
        card = card.model_copy(update={"sha256": checksum})
    (broken / "card.json").write_text(card.model_dump_json())
    before = list_tritons(stack), sorted((stack.root / "volumes" / "store").rglob("*"))
    with send_traffic(stack, xray_image) as versions:
        message = stack.run("rollout", "xray", "50", expect=1)
    shutil.rmtree(broken)
    assert fault in message
    assert "50" not in versions
    assert (list_tritons(stack), sorted((stack.root / "volumes" / "store").rglob("*"))) == before
