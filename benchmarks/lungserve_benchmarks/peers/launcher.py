"""Installs the peers into their own environment, and runs one at a time on loopback."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import urllib3

import lungserve
import lungserve_benchmarks
from lungserve.utils.processes import LOOPBACK, find_free_ports, wait_until
from lungserve_benchmarks.peers.handler import CONFIG_VARIABLE, PeerConfig
from lungserve_loadtest.errors import MeasurementError

# The arguments of `python -m`.
COMMANDS = {
    "BentoML": "bentoml serve {package}.bentoml_server:Classifier --host 127.0.0.1 --port {port}",
    "LitServe": "{package}.litserve_server",
    "mosec": "{package}.mosec_server --address 127.0.0.1 --port {port} --path {directory}/mosec "
    "--timeout 60000 --log-level warning --max-request-size 1000000000",
}
_START_TIMEOUT_S = 180


def install_peers(directory: Path) -> Path:
    """Create or update the environment in `directory`, and return its Python executable."""
    python, marker = directory.absolute() / "bin" / "python", directory / "lungserve-peers.txt"
    requirements = _list_requirements()
    if not marker.exists() and any(directory.glob("*")):
        raise MeasurementError(f"--peers {directory} contains other files. Give a new directory.")
    if not marker.exists() or marker.read_text().split() != requirements:
        print(f"Installing BentoML, LitServe and mosec into {directory}.", file=sys.stderr)
        directory.mkdir(parents=True, exist_ok=True)
        marker.write_text("")
        for arguments in (
            ["venv", "--allow-existing", "--python", sys.executable, str(directory.absolute())],
            ["pip", "install", "--python", str(python), *requirements],
        ):
            command = [sys.executable, "-m", "uv", *arguments]
            process = subprocess.run(command, capture_output=True, text=True)
            if process.returncode:
                raise MeasurementError(f"cannot install the peers:\n{process.stderr[-2000:]}")
        marker.write_text("\n".join(requirements))
    return python


@contextmanager
def start_peer(
    python: Path, peer: str, config: PeerConfig, probe: bytes
) -> Iterator[Callable[[bytes], dict[str, Any]]]:
    """Yield a function from a file's bytes to a prediction, once `peer` has classified `probe`."""
    (port,) = find_free_ports(1)
    pool = urllib3.HTTPConnectionPool(LOOPBACK, port, maxsize=1024, retries=False, timeout=120)
    with pool, tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as log:
        # Only lungserve's own packages: its dependencies' versions conflict with the peers'.
        for package in (lungserve, lungserve_benchmarks):
            Path(directory, package.__name__).symlink_to(package.__path__[0])
        arguments = [
            argument.format(package=__package__, port=port, directory=directory)
            for argument in COMMANDS[peer].split()
        ]
        environment = os.environ | {
            CONFIG_VARIABLE: config.model_copy(update={"port": port}).model_dump_json(),
            "PYTHONPATH": directory,
            "BENTOML_DO_NOT_TRACK": "True",
            "BENTOML_HOME": directory,
            # The uploads that a peer spools are removed with `directory`.
            "TMPDIR": directory,
        }
        process = psutil.Popen(
            [python, "-m", *arguments], cwd=directory, env=environment, stdout=log, stderr=log
        )

        def is_ready() -> bool:
            if process.poll() is not None:
                raise ChildProcessError
            with suppress(MeasurementError):
                return bool(_post_file(pool, peer, probe))
            return False

        try:
            try:
                wait_until(is_ready, _START_TIMEOUT_S, interval_s=0.2)
            except ChildProcessError, TimeoutError:
                log.seek(0)
                raise MeasurementError(f"{peer} could not start:\n{log.read()[-2000:]}") from None
            yield partial(_post_file, pool, peer)
        finally:
            _kill_process_tree(process)


def _list_requirements() -> list[str]:
    """Return the peers' pins, and the installed versions of the client's dependencies."""
    lines = Path(__file__).with_name("requirements.txt").read_text().splitlines()
    pins = {line.partition("==")[0]: line for line in lines if not line.startswith("#")}
    for requirement in ["onnxruntime", *(metadata.requires("lungserve") or ())]:
        if "extra ==" not in requirement:
            name = re.split("[<>=~!;]", requirement)[0]
            pins.setdefault(name, f"{name}=={metadata.version(name.partition('[')[0])}")
    return list(pins.values())


def _post_file(pool: urllib3.HTTPConnectionPool, peer: str, data: bytes) -> dict[str, Any]:
    upload: Any = {"body": data} if peer == "mosec" else {"fields": {"files": ("image", data)}}
    try:
        response = pool.request("POST", "/predict", **upload)
    except urllib3.exceptions.HTTPError as error:
        raise MeasurementError(f"{peer} cannot be reached: {error}") from error
    if response.status != 200:
        raise MeasurementError(f"{peer} returned status {response.status}: {response.data[:200]!r}")
    return dict(response.json()[0] if peer == "BentoML" else response.json())


def _kill_process_tree(process: Any) -> None:
    with suppress(psutil.Error):
        # It is stopped first, or it would replace the killed workers.
        process.send_signal(signal.SIGSTOP)
        for child in process.children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        process.kill()
    process.wait()
