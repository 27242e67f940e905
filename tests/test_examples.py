"""The programs in examples/ and the README's commands run as written."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import ROOT


def run_program(*command, **options):
    return subprocess.check_output(command, text=True, timeout=300, **options)


def find_readme_block(language, substring):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    return next(block for block in blocks if substring in block)


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.stem)
def test_example_prints_a_prediction(example, triton, radiograph_path, tmp_path):
    path = shutil.copy(radiograph_path, tmp_path)
    argument = tmp_path if example.stem == "directory" else path
    assert "xray " in run_program(sys.executable, example, triton.url, argument)


def test_readme_command_prints_a_prediction(tmp_path):
    (tmp_path / ".venv").symlink_to(Path(sys.executable).parents[1])
    output = run_program("bash", "-ec", find_readme_block("sh", "RG1_J2KI"), cwd=tmp_path)
    assert re.search(r"chest\.dcm +xray", output)


def test_readme_python_prints_the_label(client, radiograph_path, tmp_path):
    shutil.copy(radiograph_path, tmp_path / "chest.dcm")
    output = run_program(sys.executable, "-c", find_readme_block("python", "Client"), cwd=tmp_path)
    assert output.split()[0] == client.predict(radiograph_path).label
