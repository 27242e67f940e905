"""The watchdog of one real Triton, with a stuck queue or failing calls simulated."""

import time

import pytest

from lungserve import Client, UnavailableError
from lungserve.repository.model_repository import ModelRepository
from lungserve_deploy.stack import replica
from lungserve_deploy.stack.replica import Replica, reserve_ports
from lungserve_deploy.stack.state import SwitchRequest, Volumes
from lungserve_deploy.stack.store import Store
from support.commands import wait_until
from support.repositories import RELEASE_0_3_REPOSITORY
from support.stack import Stack


@pytest.fixture
def triton_replica(triton, monkeypatch):
    monkeypatch.setattr(replica, "_WATCHDOG_INTERVAL_S", 0.05)
    monkeypatch.setattr(replica, "_PROBE_INTERVAL_S", 0.05)
    with Stack({}, None, triton) as stack, reserve_ports() as ports:
        monkeypatch.setenv("PATH", stack.path)
        volumes = Volumes(stack.root)
        store = Store(volumes, ModelRepository(RELEASE_0_3_REPOSITORY))
        request = SwitchRequest(release=store.stage_release({"xray": [2]}, "cpu"))
        triton_replica = Replica(volumes, request, ports)
        stack.callback(triton_replica.kill)
        yield triton_replica


def test_queue_is_a_fault_only_without_completed_requests(triton_replica, monkeypatch, caplog):
    read_counts = triton_replica._read_request_counts

    def read_counts_with_queue(timeout_s):
        pending, completed = read_counts(60)
        pending["xray"] += 1
        return pending, completed

    assert [list(counts) for counts in read_counts(60)] == [["xray"], ["xray"]]
    monkeypatch.setattr(triton_replica, "_read_request_counts", read_counts_with_queue)
    triton_replica.start_watchdog(hang_timeout_s=3)
    # The watchdog's own probes are the requests that complete.
    time.sleep(3.5)
    assert triton_replica.is_running
    monkeypatch.setattr(Client, "raw_probabilities", lambda *arguments: None)
    wait_until(lambda: not triton_replica.is_running)
    assert "made no progress" in caplog.text


def test_replica_that_fails_every_call_of_one_model_is_killed(triton_replica, monkeypatch, caplog):
    def fail_xray(client, model, frames):
        if model == "xray":
            raise UnavailableError("CUDA error")

    monkeypatch.setattr(Client, "raw_probabilities", fail_xray)
    monkeypatch.setitem(triton_replica._release.versions, "router", [1])
    triton_replica.start_watchdog(hang_timeout_s=600)
    wait_until(lambda: not triton_replica.is_running)
    assert "cannot run xray: CUDA error" in caplog.text
