"""The store, on SQLite and on PostgreSQL alike."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import psycopg
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from lungserve.utils.processes import find_free_ports
from lungserve_gateway.history import database, schema, store
from lungserve_gateway.history.cases import CaseSearch, CaseUpdate
from lungserve_gateway.history.database import Database
from lungserve_gateway.history.errors import CaseNotFoundError, DiagnosisError, HistoryError
from lungserve_gateway.history.store import open_history
from support.commands import run_lungserve, wait_until
from support.postgres import PASSWORD


def count_frames(history):
    with history.database.connect() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(schema.frames))


def test_case_round_trips_and_is_stored_once(history, make_case):
    new_case = make_case(frame_count=3, patient="王'; DROP TABLE cases;--", warnings=["é"])
    history.save_case(new_case)
    history.save_case(make_case(id=new_case.case.id, digest=new_case.case.digest, label="normal"))
    assert history.find_cases(CaseSearch(patient=new_case.case.patient)).cases == [new_case.case]
    assert list(history.get_case(new_case.case.id).probabilities) == [
        "normal",
        "pneumonia",
        "covid",
    ]
    assert history.get_frames(new_case.case.id) == new_case.frames
    assert history.get_frames(new_case.case.id, key_frame_only=True) == new_case.frames[:1]


def test_newer_prediction_replaces_older_and_keeps_review(history, make_case):
    history.save_case(older := make_case(days_ago=1, frame_count=3))
    reviewed = history.update_case(older.case.id, CaseUpdate(diagnosis="covid", patient="7"))
    for new_case in (newer := make_case(id=older.case.id, frame_count=2, label="covid"), older):
        history.save_case(new_case)
    kept = reviewed.model_dump(include={"diagnosis", "patient", "confirmed"})
    assert history.find_cases(CaseSearch()).cases == [newer.case.model_copy(update=kept)]
    assert history.get_frames(older.case.id) == newer.frames


def test_write_to_locked_database_times_out(address, make_case, monkeypatch):
    monkeypatch.setattr(database, "_LOCK_TIMEOUT_S", 1)
    with open_history(address) as history:
        with history.database.begin_write() as holder:
            if not history.database.is_sqlite:
                holder.exec_driver_sql("LOCK TABLE cases")
            with pytest.raises(HistoryError, match="lock"):
                history.save_case(make_case())
        history.save_case(make_case())
        assert history.find_cases(CaseSearch()).total == 1


def test_server_down_at_start_is_migrated_on_first_use(postgres_server, make_case):
    with open_history(f"{postgres_server[0]}/late", retention_days=1, may_be_down=True) as history:
        with pytest.raises(HistoryError, match="does not exist"):
            history.save_case(make_case())
        with psycopg.connect(f"{postgres_server[0]}/postgres", autocommit=True) as connection:
            connection.execute("CREATE DATABASE late")
        history.save_case(make_case())
        assert history.find_cases(CaseSearch()).total == 1


@pytest.mark.parametrize("word", ["off", "False", "0", "NO ", "1", "true"])
def test_boolean_word_is_rejected_as_file_name(word, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(HistoryError, match="To store nothing"):
        Database(word, may_be_down=True)
    assert not any(tmp_path.iterdir())


def test_search_filters_and_paginates(history, make_case):
    days = [datetime(2026, 3, day, 23, 59, tzinfo=UTC) for day in (3, 2, 1)]
    new_cases = [
        make_case(time=days[0], modality="ct", accession="A7"),
        make_case(time=days[1], label="covid", diagnosis="normal", channel="pacs"),
        make_case(time=days[2], model_version="2"),
    ]
    for new_case in new_cases:
        history.save_case(new_case)
    for search, indices in [
        ({}, [0, 1, 2]),
        ({"modality": "ct"}, [0]),
        ({"patient": " A7 "}, [0]),
        ({"patient": "%"}, []),
        ({"label": "covid", "diagnosis": "normal", "channel": "pacs", "confirmed": True}, [1]),
        ({"confirmed": False}, [0, 2]),
        ({"model_version": "2"}, [2]),
        ({"since": "2026-03-02", "until": "2026-03-02"}, [1]),
        ({"since": "0001-01-01", "until": "9999-12-31", "label": "\0"}, [0, 1, 2]),
    ]:
        expected = [new_cases[index].case for index in indices]
        assert history.find_cases(CaseSearch(**search)).cases == expected, search
    page = history.find_cases(CaseSearch(limit=1, offset=1))
    assert (page.total, page.cases) == (3, [new_cases[1].case])


def test_update_changes_only_given_fields(history, make_case):
    history.save_case(new_case := make_case())
    confirmed = history.update_case(new_case.case.id, CaseUpdate(diagnosis="covid"))
    assert (confirmed.diagnosis, confirmed.patient) == ("covid", new_case.case.patient)
    assert confirmed.confirmed >= new_case.case.time
    renamed = history.update_case(new_case.case.id, CaseUpdate(patient="7"))
    assert renamed == confirmed.model_copy(update={"patient": "7"})
    assert history.update_case(new_case.case.id, CaseUpdate(diagnosis="covid")) == renamed
    assert history.get_case(new_case.case.id) == renamed
    with pytest.raises(DiagnosisError, match="normal, pneumonia, covid"):
        history.update_case(new_case.case.id, CaseUpdate(diagnosis="abnormal"))
    assert history.update_case(new_case.case.id, CaseUpdate(diagnosis=None)).confirmed is None
    with pytest.raises(CaseNotFoundError):
        history.update_case("\0", CaseUpdate())


def test_deletion_removes_bytes_from_disk(address, history, make_case, request, tmp_path):
    secret, name = os.urandom(20_000), f"patient-{os.urandom(8).hex()}"
    history.save_case(kept := make_case())
    history.save_case(deleted := make_case(image=secret, patient=name))
    history.update_case(deleted.case.id, CaseUpdate(diagnosis="covid"))
    directory = tmp_path
    if not history.database.is_sqlite:
        with history.database.connect() as connection:
            path = connection.scalar(sa.select(sa.func.pg_relation_filepath("cases")))
        directory = (request.getfixturevalue("postgres_server")[1] / path).parent

    def find_traces():
        if not history.database.is_sqlite:
            with history.database.connect() as connection:
                connection.exec_driver_sql("CHECKPOINT")
        stored = b"".join(file.read_bytes() for file in directory.rglob("*") if file.is_file())
        return name.encode() in stored, any(
            secret[offset : offset + 16] in stored for offset in (500, 15_000)
        )

    assert find_traces() == (True, True)
    history.delete_case(deleted.case.id)
    if not history.database.is_sqlite:
        run_lungserve("history", "compact", "--history", address, expect=0)
    assert find_traces() == (False, False)
    assert history.get_frames(kept.case.id) == kept.frames
    with pytest.raises(CaseNotFoundError):
        history.delete_case(deleted.case.id)


def test_expired_cases_are_deleted_at_start_and_periodically(
    address, history, make_case, monkeypatch
):
    monkeypatch.setattr(store, "_EXPIRY_BATCH_SIZE", 2)
    monkeypatch.setattr(store, "_EXPIRY_INTERVAL_S", 0.05)
    for days_ago in (31, 32, 33, 29):
        history.save_case(make_case(days_ago, frame_count=2))
    assert history.delete_expired_cases() == 0
    with open_history(address, retention_days=30):
        assert (history.find_cases(CaseSearch()).total, count_frames(history)) == (1, 2)
        history.save_case(make_case(40))
        wait_until(lambda: count_frames(history) == 2)


def test_concurrent_migrations_and_writes_succeed(address, make_case):
    script = (
        "import sys; from lungserve_gateway.history.database import Database; "
        "print(flush=True); input(); Database(sys.argv[1])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [
        subprocess.Popen([sys.executable, "-c", script, address], **pipes) for _ in range(2)
    ]
    for process in processes:
        process.stdout.readline()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda process: process.communicate(b"\n"), processes))
        assert [process.returncode for process in processes] == [0, 0]
        with open_history(address) as history:
            list(pool.map(history.save_case, [make_case() for _ in range(24)]))
            assert history.find_cases(CaseSearch()).total == 24


def test_sqlite_writers_queue_without_polling(tmp_path, make_case):
    """With SQLite's own wait disabled, any two overlapping writers would fail."""
    with open_history(str(tmp_path / "history.db")) as history, ThreadPoolExecutor(48) as pool:
        engine = history.database.engine
        sa.event.listen(engine, "checkout", lambda raw, *_: raw.execute("PRAGMA busy_timeout = 0"))
        list(pool.map(history.save_case, [make_case() for _ in range(96)]))
        assert history.find_cases(CaseSearch()).total == 96


def test_access_token_is_generated_once_until_rotated(address, history):
    with ThreadPoolExecutor(4) as pool:
        (token,) = set(pool.map(lambda _: history.get_access_token(), range(4)))
    rotated = run_lungserve("history", "token", "--rotate", "--history", address, expect=0).stdout
    assert rotated.strip() == history.get_access_token() != token


def test_migrations_produce_current_schema(history):
    with history.database.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_unknown_revision_is_rejected(address, history):
    with history.database.begin_write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = 'lungserve_999'")
    with pytest.raises(HistoryError, match="newer lungserve"):
        Database(address)


def test_new_file_is_private_and_created_only_on_request(tmp_path):
    file = tmp_path / "new" / "history.db"
    with pytest.raises(HistoryError, match="No such file"):
        Database(str(file), create=False)
    with open_history(f"sqlite:///{file}"):
        assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    (tmp_path / "notes.txt").write_text("no database " * 100)
    with pytest.raises(HistoryError, match="not a database"):
        Database(str(tmp_path / "notes.txt"))


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://me:{}@127.0.0.1:{}/db",
        "postgresql://127.0.0.1:{1}/db?password={0}",
        "postgresql://me:a@{}@127.0.0.1:{}/db",
        "postgresql://me:{}@127.0.0.1:port{}/db",
        "mysql://me:{}@127.0.0.1:{}/db",
        "postgresql:/me:{}@127.0.0.1:{}/db",
        "me:{}@127.0.0.1:{}/db",
    ],
)
def test_error_message_omits_password(template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(HistoryError) as failure:
        Database(template.format(PASSWORD, *find_free_ports(1)))
    assert PASSWORD not in str(failure.value)
    assert not any(tmp_path.iterdir())


def test_error_message_omits_row_values(history, make_case):
    row = make_case().case.model_dump() | {"patient": "Lovelace", "label": None}
    with pytest.raises(HistoryError) as failure, history.database.begin_write() as connection:
        connection.execute(schema.cases.insert(), row)
    assert str(failure.value).endswith(("IntegrityError", "NotNullViolation"))


def test_password_is_read_from_file(postgres_server, tmp_path, monkeypatch):
    address = f"{postgres_server[0]}/postgres".replace(f":{PASSWORD}", "")
    with pytest.raises(HistoryError, match="password"):
        Database(address)
    (tmp_path / "secret").write_text(f"{PASSWORD}\n")
    monkeypatch.setenv("LUNGSERVE_HISTORY_PASSWORD_FILE", str(tmp_path / "secret"))
    with open_history(address) as history:
        assert history.find_cases(CaseSearch()).total == 0
