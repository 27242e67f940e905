import socket
import subprocess
import sys
from importlib.metadata import version
from typing import get_args

import pytest

from lungserve import model_card
from lungserve_cli import parameters
from lungserve_cli.app import COMMANDS
from support.commands import parse_json_lines, run_lungserve
from support.images import encode_image


@pytest.fixture
def directory(tmp_path, xray_image):
    (tmp_path / "a.png").write_bytes(encode_image(xray_image, "PNG"))
    (tmp_path / "b.png").write_bytes(b"")
    (tmp_path / "c.png").write_bytes(encode_image(255 - xray_image, "PNG"))
    (tmp_path / "notes.txt").write_text("hello")
    return tmp_path


def test_json_lines_keep_order_and_include_failures(triton, directory):
    process = run_lungserve(
        "predict", directory, "--json", env={"LUNGSERVE_URL": triton.url}, expect=1
    )
    lines = parse_json_lines(process)
    assert [line["path"] for line in lines] == [str(directory / f"{name}.png") for name in "abc"]
    assert [line["error"] and line["error"]["kind"] for line in lines] == [
        None,
        "unreadable",
        "not_applicable",
    ]
    assert [bool(line["label"]) for line in lines] == [True, False, False]
    assert "Skipped 1 file" in process.stderr


def test_table_escapes_file_names(directory):
    name = "[red]\x1b[2J\nx.png"
    (directory / "a.png").rename(directory / name)
    process = run_lungserve("predict", name, cwd=directory, expect=0)
    heading, row, *_ = process.stdout.splitlines()
    assert heading.split() == ["Input", "Modality", "Answer", "Probabilities"]
    assert row.split()[:2] == [r"[red]\x1b[2J\nx.png", "xray"]
    assert not process.stderr


def test_unreachable_server_exits_with_3(directory):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        process = run_lungserve(
            "predict", directory, "--url", f"127.0.0.1:{unused.getsockname()[1]}", expect=3
        )
    assert "cannot be reached" in process.stderr


@pytest.mark.parametrize(
    "arguments", [("--operating-point", "bold"), ("--modality", "mri"), ("--local", "--embedded")]
)
def test_invalid_option_exits_with_2(triton, directory, arguments):
    process = run_lungserve(
        "predict", directory / "a.png", "--url", triton.url, *arguments, expect=2
    )
    assert arguments[0].lstrip("-").replace("-", " ") in process.stderr


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_imports_no_heavy_library(command):
    program = (
        "import sys; from lungserve_cli.main import main; "
        "status = main(sys.argv[1:]); print(status, *sys.modules)"
    )
    arguments = [sys.executable, "-c", program, *command.split(), "--help"]
    output = subprocess.check_output(arguments, text=True)
    status, *modules = output.splitlines()[-1].split()
    assert f"Usage: lungserve {command}" in output
    assert status == "0"
    assert not {"numpy", "lungserve", "grpc"} & set(modules)


def test_cli_knows_every_modality():
    assert get_args(parameters.Modality) == model_card.MODALITIES


def test_version_option_prints_the_installed_version():
    assert run_lungserve("--version", expect=0).stdout == f"lungserve {version('lungserve')}\n"


def test_fractional_value_for_an_integer_is_rejected():
    assert "2.6" in run_lungserve("rollout", "xray", "2.6", expect=2).stderr
