"""The start-up, the logs and the shutdown of `lungserve gateway`."""

import json
import shutil
import socket
from contextlib import ExitStack

import psutil
import pytest

from lungserve.utils.processes import is_port_open
from support.commands import ROOT, run_lungserve, wait_until
from support.http_server import parse_error, post_file, start_http_server
from support.proxy import start_proxy


def test_invalid_options_prevent_the_start():
    assert "--embedded" in run_lungserve("gateway", expect=2).stderr
    exposed = run_lungserve("gateway", "--local", "--host", "0.0.0.0", "--port", 0, expect=2)
    assert "LUNGSERVE_API_TOKEN" in exposed.stderr
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        port = occupant.getsockname()[1]
        assert "--port" in run_lungserve("gateway", "--local", "--port", port, expect=1).stderr


def test_embedded_gateway_exits_if_a_model_does_not_load(tmp_path):
    repository = shutil.copytree(ROOT / "model_repository", tmp_path / "models")
    for graph in (repository / "ultrasound").rglob("*.onnx"):
        graph.write_bytes(b"corrupt")
    arguments = ["--embedded", "--model-repository", repository, "--port", 0]
    assert not run_lungserve("gateway", *arguments, expect=3).stdout


def test_embedded_workers_predict_log_json_and_exit_with_a_killed_parent(client, png, tmp_path):
    env = {"TMPDIR": str(tmp_path), "LUNGSERVE_LOG_FORMAT": "json"}
    with start_http_server("gateway", "--embedded", "--workers", 2, env=env) as api:
        assert api.get("/v1/health/ready").status_code == 200
        expected = client.predict(png).probabilities
        assert post_file(api, png).json()["probabilities"] == pytest.approx(expected, abs=1e-4)
        with socket.create_connection(("127.0.0.1", api.base_url.port)) as connection:
            connection.sendall(b"not HTTP\r\n\r\n")
            record = json.loads(api.process.stderr.readline())
        assert (record["level"], record["logger"]) == ("WARNING", "uvicorn.error")
        api.process.kill()
        wait_until(lambda: not is_port_open(api.base_url.port))


def test_gateway_is_live_but_not_ready_while_triton_is_down(triton, png):
    with ExitStack() as upstream:
        proxy = upstream.enter_context(start_proxy(triton.url))
        with start_http_server("gateway", "--url", proxy.url) as api:
            assert api.get("/v1/health/ready").status_code == 200
            upstream.close()
            assert api.get("/v1/health/live").status_code == 200
            assert api.get("/v1/health/ready").status_code == 503
            assert "lungserve_ready 0.0" in api.get("/metrics").text
            assert parse_error(post_file(api, png)) == (503, "unavailable")


def test_gateway_exits_when_its_private_triton_stops_permanently():
    with start_http_server("gateway", "--local") as api:
        assert api.get("/v1/health/ready").status_code == 200
        (supervisor,) = psutil.Process(api.process.pid).children()
        supervisor.terminate()
        assert api.process.wait(60) == 3
        assert "Triton stopped" in api.process.stderr.read()
