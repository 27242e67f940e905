import json
import logging
import stat
import subprocess
import sys

import pytest

from lungserve.utils.atomic_io import (
    commit_directory,
    create_staging_directory,
    open_atomically,
    write_file_atomically,
)
from lungserve.utils.concurrency import map_in_order
from lungserve.utils.tables import format_table


def test_map_in_order_keeps_order_and_bounds_its_read_ahead():
    consumed = []
    results = map_in_order(abs, (consumed.append(n) or -n for n in range(10**6)))
    assert [next(results) for _ in range(100)] == list(range(100))
    assert len(consumed) <= 100 + 64


def test_map_in_order_yields_earlier_results_before_an_iteration_error():
    results = map_in_order(abs, (1 // n for n in (1, 2, 0)))
    assert [next(results), next(results)] == [1, 0]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_failed_atomic_write_keeps_the_old_content(tmp_path):
    path = tmp_path / "file"
    write_file_atomically(path, "old", 0o640)
    with pytest.raises(TypeError), open_atomically(path) as stream:
        stream.writelines([b"new", None])
    assert list(tmp_path.iterdir()) == [path]
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("old", 0o640)


def test_only_a_committed_staging_directory_remains(tmp_path):
    with create_staging_directory(tmp_path) as first, create_staging_directory(tmp_path) as second:
        for staged in (first, second):
            (staged / "file").touch()
        commit_directory(first, tmp_path / "result")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "result"]


def test_table_aligns_columns_and_ignores_markup():
    assert format_table(["Name", "N"], [["[red]long", 1]]) == "Name       N\n[red]long  1"


def test_json_log_omits_exception_messages(monkeypatch):
    monkeypatch.setenv("LUNGSERVE_LOG_FORMAT", "json")
    program = (
        "import logging, sys\n"
        "from lungserve.utils.logging import configure_logging\n"
        "configure_logging()\n"
        "try: raise ValueError(sys.argv[1])\n"
        "except ValueError: logging.getLogger('uvicorn').exception('failed')"
    )
    command = [sys.executable, "-c", program, "DOE^JANE"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    record = json.loads(log)
    assert (record["level"], record["message"]) == (logging.getLevelName(logging.ERROR), "failed")
    assert record["exception"].startswith("ValueError in")
    assert "DOE" not in log
