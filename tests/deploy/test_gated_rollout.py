"""`deploy/gated-rollout`, with a `docker` that records its arguments and fails on request."""

import os
import subprocess

import pytest

from support.commands import ROOT
from support.stack import get_command, load_compose, parse_options

FAKE_DOCKER = """#!/bin/sh
echo "$@" >> calls
case ",$FAILING_CALLS," in *",$(wc -l < calls),"*) exit 7;; esac
"""
SERVICES = ["check", "loadtest", "rollout", "loadtest", "rollout"]


def run_script(directory, failing_calls, *arguments):
    (directory / "docker").write_text(FAKE_DOCKER)
    (directory / "docker").chmod(0o755)
    (directory / "calls").touch()
    environment = {"PATH": f"{directory}:{os.environ['PATH']}", "FAILING_CALLS": failing_calls}
    command = [ROOT / "deploy" / "gated-rollout", *arguments]
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True)
    return result.returncode, [line.split() for line in (directory / "calls").open()]


@pytest.mark.parametrize(
    ("failing_calls", "expected_status", "expected_call_count"),
    [("", 0, 4), ("1", 1, 1), ("2", 1, 2), ("3", 1, 3), ("4", 1, 5), ("4,5", 3, 5)],
)
def test_any_failed_step_fails_the_script(
    tmp_path, failing_calls, expected_status, expected_call_count
):
    status, calls = run_script(tmp_path, failing_calls, "xray", "2", "3", "--rate", "50")
    assert (status, len(calls)) == (expected_status, expected_call_count)
    versions = []
    for service, words in zip(SERVICES, calls, strict=False):
        _, *command = get_command(load_compose()[service], *words[words.index(service) + 1 :])
        options = parse_options([word.replace("/reports", str(tmp_path)) for word in command])
        if service == "rollout":
            versions.append(options.version)
    assert versions == [3, 2][: len(versions)]


def test_missing_version_is_a_usage_error(tmp_path):
    assert run_script(tmp_path, "", "xray", "3") == (2, [])
