"""Histories that release 0.3.0 wrote open without loss.

`release_0_3/` holds a SQLite file and a `pg_dump` from that release, each with two cases of the
pydicom-data radiograph, and what its API and its export returned for them. They are immutable.
"""

import gzip
import hashlib
import json
from pathlib import Path

import psycopg
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from lungserve_gateway.history import schema
from lungserve_gateway.history.store import open_history
from support.commands import run_lungserve
from support.http_server import post_file, start_http_server
from support.images import encode_image

FIXTURES = Path(__file__).with_name("release_0_3")


def restore_history(address):
    """Return what release 0.3.0 read from the restored history."""
    if address.startswith("postgresql:"):
        with psycopg.connect(address) as connection:
            connection.execute(gzip.decompress((FIXTURES / "postgresql.sql.gz").read_bytes()))
        return json.loads((FIXTURES / "postgresql.json").read_bytes())
    Path(address).parent.mkdir()
    Path(address).write_bytes(gzip.decompress((FIXTURES / "sqlite.db.gz").read_bytes()))
    return json.loads((FIXTURES / "sqlite.json").read_bytes())


def compute_sha256(data):
    return hashlib.sha256(data).hexdigest()


def test_history_of_release_0_3_opens_without_data_loss(address, xray_image, tmp_path):
    expected = restore_history(address)
    with open_history(address) as history, history.database.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
        # One for each of the two cases and two patients, from that release's export.
        assert len(history.get_splits()) == 4

    with start_http_server("gateway", "--embedded", "--history", address) as api:
        cases = api.get("/v1/cases").json()["cases"]
        for case, old_case in zip(cases, expected["cases"]["cases"], strict=True):
            assert {name: case[name] for name in old_case} == old_case
        images = {url: compute_sha256(api.get(url).content) for url in expected["images"]}
        assert images == expected["images"]
        assert post_file(api, encode_image(xray_image, "PNG")).json()["case"]

    output = tmp_path / "export"
    run_lungserve("history", "export", output, "--with-lettering", "--history", address, expect=0)
    files = {str(path.relative_to(output)): path.read_bytes() for path in output.rglob("*.*")}
    assert {name: compute_sha256(data) for name, data in files.items()} == expected["export"]
