"""The failover and ejection policy, on a simulated clock."""

from types import SimpleNamespace

import pytest

from lungserve import DeadlineError, OverloadedError
from lungserve.engines import base
from lungserve.engines.base import RequestContext, RetryableError
from lungserve.engines.triton import load_balancer, retry
from lungserve.engines.triton.load_balancer import LoadBalancer


class Cluster:
    """Replicas `a` and `b`. `faults` maps a replica and a model to the error that a call raises."""

    def __init__(self):
        self.now, self.faults, self.balancer = 0.0, {}, LoadBalancer(["a", "b"])

    def sleep(self, duration_s):
        # Like a real clock, it advances even if `duration_s` is a rounding error.
        self.now += max(duration_s, 1e-6)

    def call(self, model, timeout_s=30):
        def attempt(replica, context):
            error_type = self.faults.get((replica, model))
            if error_type is DeadlineError:
                self.sleep(context.remaining_s)
            if error_type:
                raise error_type(replica)
            return replica

        context = RequestContext(self.now + timeout_s, overload_retry_timeout_s=1)
        return retry.call_with_retry(attempt, self.balancer, model, context)


@pytest.fixture
def cluster(monkeypatch):
    cluster = Cluster()
    clock = SimpleNamespace(monotonic=lambda: cluster.now, sleep=cluster.sleep)
    for module in (base, load_balancer, retry):
        monkeypatch.setattr(module, "time", clock)
    return cluster


def test_ejection_doubles_for_a_hung_model_while_other_models_answer(cluster):
    cluster.faults["a", "xray"] = DeadlineError
    for duration_s in (10, 20, 40):
        assert {cluster.call("router") for _ in range(2)} == {"a", "b"}
        assert {cluster.call("xray") for _ in range(2)} == {"b"}
        cluster.sleep(duration_s - 1)
        assert cluster.balancer.is_ejected("a")
        cluster.sleep(2)


def test_success_resets_the_ejection_time(cluster):
    for _ in range(2):
        cluster.faults = {("a", "xray"): DeadlineError}
        assert {cluster.call("xray") for _ in range(2)} == {"b"}
        cluster.faults = {}
        cluster.sleep(11)
        assert {cluster.call("xray") for _ in range(2)} == {"a", "b"}


def test_call_with_no_time_left_ejects_no_replica(cluster):
    cluster.faults = {(replica, "xray"): DeadlineError for replica in "ab"}
    with pytest.raises(DeadlineError):
        cluster.call("xray", timeout_s=0.01)
    assert not any(map(cluster.balancer.is_ejected, "ab"))


@pytest.mark.parametrize("error_type", [OverloadedError, RetryableError, DeadlineError])
def test_overload_is_reported_within_its_timeout_whatever_the_other_replica_does(
    cluster, error_type
):
    cluster.faults["a", "xray"] = error_type
    assert cluster.call("xray") == "b"
    cluster.faults["b", "xray"] = OverloadedError
    for _ in range(2):
        start = cluster.now
        with pytest.raises(OverloadedError):
            cluster.call("xray")
        assert cluster.now - start <= 1
