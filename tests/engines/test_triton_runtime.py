"""Creation and caching of the local Triton's private runtime."""

import signal
import socket
from contextlib import contextmanager

import pytest

from lungserve_deploy.errors import ServeError
from lungserve_deploy.local import runtime
from support.commands import run_lungserve, start_lungserve, wait_until


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LUNGSERVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@contextmanager
def start_unresponsive_index(tmp_path):
    """Yield the variables under which uv waits for a package index on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield {
            "UV_DEFAULT_INDEX": f"http://127.0.0.1:{server.getsockname()[1]}/simple",
            "UV_CACHE_DIR": str(tmp_path / "uv"),
            "UV_HTTP_TIMEOUT": "10",
            "UV_HTTP_RETRIES": "0",
        }


def list_directories(cache):
    return [path.name for path in cache.glob("*/")]


def test_failed_installation_leaves_nothing_and_names_the_fix(cache, tmp_path):
    offline = {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(tmp_path / "uv")}
    assert "Check the network" in run_lungserve("serve", env=offline, expect=3).stderr
    assert list_directories(cache) == []


def test_interrupted_creation_is_cleaned_up_and_the_runtime_is_then_cached(
    cache, tmp_path, radiograph_path
):
    arguments = "predict", "--local", radiograph_path
    with start_unresponsive_index(tmp_path) as env:
        for stop_signal, leftover_count in ((signal.SIGINT, 0), (signal.SIGKILL, 1)):
            with start_lungserve(*arguments, env=env) as process:
                while "Using Python" not in (line := process.stderr.readline()):
                    assert line
                process.send_signal(stop_signal)
                wait_until(lambda: process.poll() is not None)
            assert len(list_directories(cache)) == leftover_count

    assert "Creating Triton's cpu runtime" in run_lungserve(*arguments, expect=0).stderr
    assert "Creating" not in run_lungserve(*arguments, expect=0).stderr
    (name,) = list_directories(cache)
    assert name.startswith("triton-cpu-")


def test_missing_interpreter_names_the_fix(cache, monkeypatch):
    monkeypatch.setattr(runtime, "_PYTHON_VERSIONS", ("3.99",))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    with pytest.raises(ServeError, match="apt install"):
        runtime.ensure_runtime()
    assert list_directories(cache) == []


def test_unwritable_cache_names_the_variable(cache):
    cache.touch()
    with pytest.raises(ServeError, match="Set LUNGSERVE_CACHE_DIR"):
        runtime.ensure_runtime()


def test_variable_selects_the_cuda_runtime(cache, tmp_path):
    env = {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(tmp_path / "uv")}
    process = run_lungserve("serve", env=env | {"LUNGSERVE_TRITON_RUNTIME": "cuda"}, expect=3)
    assert "Creating Triton's cuda runtime" in process.stderr
    process = run_lungserve("serve", env={"LUNGSERVE_TRITON_RUNTIME": "tpu"}, expect=3)
    assert "must be cpu or cuda" in process.stderr
