from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lungserve import Client
from lungserve_gateway.outputs.dicom_writer import OBJECT_KINDS
from lungserve_gateway.pacs import storage_scp, work_queue
from lungserve_gateway.pacs.service import start_pacs_service
from lungserve_gateway.pacs.settings import Destination, PacsSettings
from support.commands import wait_until
from support.hospital import list_spool_entries, start_archive


@pytest.fixture(scope="session")
def client():
    with Client.embedded() as embedded:
        yield embedded


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "spool"


@pytest.fixture
def archive():
    with start_archive() as started:
        yield started


@pytest.fixture
def start_service(client, spool, archive, monkeypatch):
    """Starts the PACS service in this process, which saves the time of its imports."""
    monkeypatch.setattr(work_queue, "INITIAL_BACKOFF_S", 0.02)
    # On a busy machine, a delay between two slices must not count as a failed transfer.
    monkeypatch.setattr(storage_scp, "_UNFINISHED_QUIET_PERIODS", 10**6)

    @contextmanager
    def start_with_overrides(*, client=client, history=None, send_to=archive.port, **overrides):
        defaults = {
            "ae_title": "LUNGSERVE",
            "host": "127.0.0.1",
            "port": 0,
            "allow_list": (),
            "destination": Destination("ARCHIVE", "127.0.0.1", send_to),
            "tls": None,
            "spool_directory": spool,
            "spool_limit_bytes": 10**9,
            "quiet_period_s": 0.1,
            "operating_point": "cautious",
            "object_kinds": OBJECT_KINDS,
            "metrics_port": 0,
        }
        settings = PacsSettings(**defaults | overrides)
        with start_pacs_service(settings, client, history) as ports:
            yield SimpleNamespace(
                port=ports.dicom,
                get_metric=partial(get_metric, ports.metrics),
                wait_until_idle=partial(wait_until_idle, settings.spool_directory),
            )

    return start_with_overrides


def get_metric(port, name, *labels):
    with urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"lungserve_{name}" and {*labels} <= {*sample.labels.values()}
    )


def wait_until_idle(spool):
    wait_until(lambda: not list_spool_entries(spool, "waiting", "staged", "outbox", "cases"))
