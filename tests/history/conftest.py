import hashlib
import uuid
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from lungserve_gateway.history.cases import Case, NewCase, StoredFrame
from lungserve_gateway.history.store import open_history
from support.postgres import start_postgres


@pytest.fixture(scope="session")
def postgres_server():
    with start_postgres() as (url, data_directory):
        yield url, data_directory


@pytest.fixture(params=["sqlite", "postgresql"])
def address(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        return str(tmp_path / "state" / "history.db")
    (url, _), name = request.getfixturevalue("postgres_server"), f"test_{uuid.uuid4().hex}"
    with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{url}/{name}"


@pytest.fixture
def history(address):
    with open_history(address) as history:
        yield history


@pytest.fixture(scope="session")
def make_case():
    def make(days_ago=0, image=None, frame_count=1, **changes):
        image = image or uuid.uuid4().bytes
        values = {
            "id": uuid.uuid4().hex,
            "time": datetime.now(UTC) - timedelta(days=days_ago),
            "channel": "api",
            "name": "chest.dcm",
            "patient": uuid.uuid4().hex,
            "accession": "",
            "study_uid": "",
            "modality": "xray",
            "label": "abnormal",
            "probabilities": {"normal": 0.125, "pneumonia": 0.5, "covid": 0.375},
            "warnings": [],
            "model_name": "xray",
            "model_version": "1",
            "frames": frame_count,
            "digest": hashlib.sha256(image).hexdigest(),
            "lettered": False,
        }
        frames = [
            StoredFrame(number=number, image=image, heatmap=None if number else b"map")
            for number in range(frame_count)
        ]
        return NewCase(case=Case(**values | changes), frames=frames)

    return make
