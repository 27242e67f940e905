"""Run the installed command as a user would."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from lungserve.utils import processes

ROOT = Path(__file__).parents[2]
COMMAND = Path(sys.executable).with_name("lungserve")


def run_lungserve(*arguments, expect, env=None, command=COMMAND, **options):
    process = subprocess.run(
        [command, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ | (env or {}),
        **options,
    )
    assert process.returncode == expect, process.stderr
    assert "Traceback" not in process.stderr
    return process


@contextmanager
def start_lungserve(*arguments, env=None):
    with subprocess.Popen(
        [COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | (env or {}),
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def parse_json_lines(process):
    return [json.loads(line) for line in process.stdout.splitlines()]


def wait_until(condition, timeout_s=60):
    processes.wait_until(condition, timeout_s, interval_s=0.05)


def skip_or_fail(requirement):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {requirement}")
