"""What a new user installs, run outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from support.commands import ROOT, parse_json_lines, run_lungserve, skip_or_fail


def install(directory, *arguments):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    python = directory / "bin" / "python"
    subprocess.run(
        [sys.executable, "-m", "uv", "pip", "install", "-q", "-p", python, *arguments], check=True
    )
    return directory / "bin" / "lungserve"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "uv", "build", "-q", "-o", directory, ROOT], check=True)
    return next(directory.glob("*.whl"))


def test_client_alone_is_thin_and_needs_no_compiler(
    wheel, triton, client, radiograph_path, tmp_path
):
    command = install(tmp_path / "env", wheel, "--only-binary=:all:")
    (site_packages,) = tmp_path.glob("env/lib/*/site-packages")
    installed = " ".join(path.name for path in site_packages.iterdir())
    assert not any(name in installed for name in ("tensorflow", "onnx", "gradio", "libjpeg"))
    assert (site_packages / "lungserve" / "py.typed").exists()

    def run(*arguments, expect):
        return run_lungserve(*arguments, command=command, cwd=tmp_path, expect=expect)

    (record,) = parse_json_lines(
        run("predict", radiograph_path, "--json", "--url", triton.url, expect=0)
    )
    expected = client.predict(radiograph_path).probabilities
    assert record["probabilities"] == pytest.approx(expected, abs=1e-4)
    for arguments, extra, status in (
        (["predict", radiograph_path], "embedded", 3),
        (["predict", radiograph_path, "--local"], "serve", 3),
        (["serve"], "serve", 3),
        (["export", "."], "export", 2),
    ):
        assert f"[{extra}]" in run(*arguments, expect=status).stderr


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installation_serves_the_shipped_models(origin, wheel, client, radiograph_path, tmp_path):
    if origin == "git" and not (shutil.which("git") and (ROOT / ".git").exists()):
        skip_or_fail("git, and a checkout made with it")
    url = wheel.as_uri() if origin == "wheel" else f"git+{ROOT.as_uri()}"
    command = install(tmp_path / "env", f"lungserve[serve] @ {url}", "-c", ROOT / "constraints.txt")
    shutil.copy(radiograph_path, tmp_path / "chest.dcm")
    expected = client.predict(radiograph_path).probabilities
    for engine in ("--embedded", "--local"):
        process = run_lungserve(
            "predict", "chest.dcm", "--json", engine, command=command, cwd=tmp_path, expect=0
        )
        assert parse_json_lines(process)[0]["probabilities"] == pytest.approx(expected, abs=1e-4)
