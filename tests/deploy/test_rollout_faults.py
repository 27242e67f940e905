"""A fault at each step of a rollout, with a node in this process, real nginx and real Triton."""

import json
import shutil
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from lungserve import Client
from lungserve.repository.known_answers import generate_image
from lungserve.repository.model_repository import ModelRepository
from lungserve_deploy.errors import ServeError
from lungserve_deploy.stack import replica, rollout
from lungserve_deploy.stack.node import Node
from lungserve_deploy.stack.proxy import Proxy, ProxyConfig
from lungserve_deploy.stack.replica import Replica, reserve_ports
from lungserve_deploy.stack.rollout import roll_out_version
from lungserve_deploy.stack.state import SwitchRequest, Volumes
from lungserve_deploy.stack.store import Store
from lungserve_deploy.triton_process import TritonProcess
from support.repositories import RELEASE_0_3_REPOSITORY
from support.stack import Stack

TOKEN = "0123456789abcdef"
REPOSITORY = ModelRepository(RELEASE_0_3_REPOSITORY)


@pytest.fixture(scope="module")
def deployment(triton):
    """A node with two replicas that serves version 1, and a thread that answers rollouts."""
    with ExitStack() as cleanup, pytest.MonkeyPatch.context() as patch:
        stack = cleanup.enter_context(Stack({}, None, triton))
        patch.setenv("PATH", stack.path)
        volumes = Volumes(stack.root)
        release = Store(volumes, REPOSITORY).stage_release({"xray": [1]}, "cpu")
        groups = [[cleanup.enter_context(reserve_ports()) for _ in range(2)] for _ in range(2)]
        port, tls_port, status_port = cleanup.enter_context(reserve_ports())
        config = ProxyConfig(
            host="127.0.0.1",
            port=port,
            tls_port=tls_port,
            status_port=status_port,
            certificate=None,
            token=TOKEN,
        )
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        proxy = Proxy(config, directory, groups, "cpu")
        node = Node(volumes, proxy, release, 1, hang_timeout_s=60)
        cleanup.callback(node.stop)
        node.switch_release(SwitchRequest(release=release))
        proxy.start()
        address = str(volumes.control_socket)
        control = cleanup.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        control.settimeout(0.05)
        stop = threading.Event()

        def answer_rollouts():
            while not stop.is_set():
                try:
                    node.handle_request(control.accept()[0])
                except TimeoutError:
                    continue

        future = cleanup.enter_context(ThreadPoolExecutor()).submit(answer_rollouts)
        cleanup.callback(stop.set)
        client = cleanup.enter_context(Client(f"127.0.0.1:{port}", token=TOKEN, retry_s=0))
        yield SimpleNamespace(node=node, volumes=volumes, client=client, release=release)
    future.result()


def get_served_version(deployment):
    deployment.client.raw_probabilities("xray", [generate_image(0, 64)[..., 0]])
    (model,) = deployment.client.cards()
    return int(model.version)


def list_tritons():
    children = psutil.Process().children()
    return {child.pid for child in children if child.name() == "tritonserver"}


def inject_fault(monkeypatch, owner, name, error, call_numbers=(1,), *, after_call=False):
    original, calls = getattr(owner, name), []

    def replacement(*arguments, **options):
        calls.append(name)
        if len(calls) not in call_numbers:
            return original(*arguments, **options)
        if after_call:
            original(*arguments, **options)
        raise error

    monkeypatch.setattr(owner, name, replacement)


def roll_out(deployment, version):
    return roll_out_version(deployment.volumes, REPOSITORY, "xray", version, try_example=False)


@pytest.mark.parametrize(
    ("owner", "name", "error", "call_number", "after_call"),
    [
        pytest.param(Store, "_copy_version", OSError("injected"), 2, True, id="stage"),
        pytest.param(TritonProcess, "__init__", OSError("injected"), 1, False, id="launch"),
        pytest.param(TritonProcess, "wait_until_ready", ServeError("injected"), 1, True, id="load"),
        pytest.param(Replica, "_verify_models", KeyError("injected"), 2, False, id="second"),
        pytest.param(Volumes, "write_live_release", OSError("injected"), 1, False, id="record"),
        pytest.param(Volumes, "write_live_release", OSError("injected"), 1, True, id="fsync"),
        pytest.param(Proxy, "switch_to", TimeoutError("injected"), 1, False, id="switch"),
    ],
)
def test_failed_step_leaves_the_old_version_serving(
    deployment, monkeypatch, owner, name, error, call_number, after_call
):
    before = list_tritons(), set(deployment.volumes.releases.iterdir())
    inject_fault(monkeypatch, owner, name, error, [call_number], after_call=after_call)
    with pytest.raises(ServeError, match="injected"):
        roll_out(deployment, 2)
    assert get_served_version(deployment) == 1
    assert deployment.volumes.read_live_release() == deployment.release
    assert (list_tritons(), set(deployment.volumes.releases.iterdir())) == before


def test_state_is_restored_once_the_disk_recovers(deployment, monkeypatch):
    inject_fault(monkeypatch, Proxy, "switch_to", OSError("injected"))
    inject_fault(monkeypatch, Volumes, "write_live_release", OSError("disk full"), [2, 3])
    with pytest.raises(ServeError, match="injected"):
        roll_out(deployment, 2)
    assert get_served_version(deployment) == 1
    deployment.node.recover()
    assert deployment.volumes.read_live_release() != deployment.release
    deployment.node.recover()
    assert deployment.volumes.read_live_release() == deployment.release


@pytest.mark.parametrize("message", [b"", b"{", b"\xff\n", b"{}\n"])
def test_incomplete_or_malformed_request_gets_an_error(deployment, message):
    with socket.socket(socket.AF_UNIX) as control:
        control.settimeout(60)
        control.connect(str(deployment.volumes.control_socket))
        control.sendall(message)
        assert control.recv(4096) not in (b"", b"done")
    assert get_served_version(deployment) == 1


def test_release_with_queue_policies_is_not_served(deployment):
    shutil.copytree(RELEASE_0_3_REPOSITORY, deployment.volumes.releases / "030")
    variant = deployment.volumes.releases / "030" / "xray" / "configs" / "cpu.pbtxt"
    variant.replace(variant.parents[1] / "config.pbtxt")
    # As 0.3.0 recorded it.
    stored = {"name": "030", "device": "cpu", "versions": {"xray": [1, 2]}}
    request = SwitchRequest.model_validate_json(json.dumps({"release": stored}))
    with pytest.raises(ServeError, match=r"priority_levels.*docker compose run --rm plans"):
        deployment.node.switch_release(request)
    assert get_served_version(deployment) == 1


def test_node_that_starts_during_a_rollout_serves_the_recorded_release(deployment, monkeypatch):
    address = deployment.volumes.control_socket
    hidden = address.rename(address.with_name("hidden.sock"))

    def verify_while_node_starts(*arguments):
        hidden.rename(address)
        return SimpleNamespace(kill=lambda: None)

    monkeypatch.setattr(rollout, "Replica", verify_while_node_starts)
    assert roll_out(deployment, 2) == deployment.volumes.read_live_release()
    assert get_served_version(deployment) == 2
    assert roll_out(deployment, 1) == deployment.release


def test_rollout_succeeds_after_failures_even_if_draining_fails(deployment, monkeypatch):
    old_tritons = list_tritons()
    inject_fault(monkeypatch, replica, "fetch_text", OSError("injected"), range(10**6))
    assert roll_out(deployment, 2) == deployment.volumes.read_live_release()
    assert get_served_version(deployment) == 2
    assert len(list_tritons()) == 2
    assert not list_tritons() & old_tritons
