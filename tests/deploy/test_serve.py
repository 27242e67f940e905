import re
import shutil
import signal
import socket
import urllib.request
from pathlib import Path

import psutil
import pytest

from lungserve import Client
from lungserve.engines.triton.connection import open_connection
from lungserve.engines.triton.credentials import Credentials
from lungserve.repository.model_repository import find_shipped_repository
from lungserve_deploy.errors import ServeError
from lungserve_deploy.local.server import LocalTriton
from support.commands import run_lungserve, start_lungserve, wait_until

FREE_PORTS = ("--grpc-port", 0, "--metrics-port", 0)


@pytest.fixture
def small_repository(tmp_path):
    return shutil.copytree(
        find_shipped_repository() / "router", tmp_path / "models" / "router"
    ).parent


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_serve_listens_on_loopback_and_prints_its_device(xray_image):
    with start_lungserve("serve", *FREE_PORTS) as process:
        url, device = re.search(r"ready at (\S+), on (\w+)", process.stdout.readline()).groups()
        metrics = re.search(r"http\S+metrics", process.stdout.readline()).group()
        assert device in ("CPU", "CUDA")

        def read_inference_count():
            with urllib.request.urlopen(metrics) as page:
                return int(re.search(rb'nv_inference_count{model="xray".*} (\d+)', page.read())[1])

        after_warm_up = read_inference_count()
        with Client(url) as client:
            client.predict(xray_image)
        wait_until(lambda: read_inference_count() == after_warm_up + 1)
        listening = {
            connection.laddr.ip.removeprefix("::ffff:")
            for child in psutil.Process(process.pid).children(recursive=True)
            for connection in child.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
        assert listening == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("target", "number", "status"),
    [
        ("command", signal.SIGINT, 0),
        ("command", signal.SIGTERM, 0),
        ("command", signal.SIGKILL, -9),
        ("supervisor", signal.SIGTERM, 3),
    ],
)
def test_exit_leaves_no_process_or_shared_memory(
    small_repository, tmp_path, target, number, status
):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with start_lungserve(
        "serve", *FREE_PORTS, "--model-repository", small_repository, env={"TMPDIR": str(scratch)}
    ) as process:
        assert "ready" in process.stdout.readline()
        descendants = psutil.Process(process.pid).children(recursive=True)
        (directory,) = scratch.glob("lungserve-*")
        regions = list(Path("/dev/shm").glob(f"{directory.name}*"))
        assert regions
        (descendants[0] if target == "supervisor" else process).send_signal(number)
        assert process.wait(60) == status
        wait_until(lambda: all(map(has_exited, descendants)))
    assert not any(path.exists() for path in (directory, *regions))


def test_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_lungserve("serve", "--grpc-port", port, "--metrics-port", 0, expect=3)
    assert f"Port {port} is taken" in result.stderr
    assert "--grpc-port" in result.stderr


def test_damaged_weights_are_not_served(small_repository):
    with max(small_repository.glob("router/*/model.onnx")).open("r+b") as weights:
        weights.seek(30_000)
        weights.write(b"damage")
    with (
        pytest.raises(ServeError, match="does not match the checksum"),
        LocalTriton(small_repository),
    ):
        pass


def test_tuning_is_applied_and_invalid_tuning_is_reported(small_repository):
    (model,) = small_repository.iterdir()
    before = (model / "config.pbtxt").read_text()
    # As Notepad would save it.
    (model / "tuning.pbtxt").write_text("\ufeffmax_batch_size: 2\r\ninstance_group { count: 2 }")
    with LocalTriton(small_repository) as triton:
        server = open_connection(triton.url, Credentials())
        config = server.get_model_config(model.name).config
    assert (config.max_batch_size, [group.count for group in config.instance_group]) == (2, [2])
    assert (model / "config.pbtxt").read_text() == before
    (model / "tuning.pbtxt").write_text("max_batch: 2")
    with pytest.raises(ServeError, match=r"tuning\.pbtxt.*max_batch"):
        LocalTriton(small_repository).__enter__()


def test_directory_without_models_is_rejected(tmp_path):
    assert (
        "holds no model" in run_lungserve("serve", "--model-repository", tmp_path, expect=3).stderr
    )


def test_shipped_repository_stays_small():
    assert sum(file.stat().st_size for file in find_shipped_repository().rglob("*")) < 32e6
