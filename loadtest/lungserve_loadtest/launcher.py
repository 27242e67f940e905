"""Starts the private servers of a measurement."""

import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from lungserve import UnavailableError
from lungserve.utils.processes import LOOPBACK, find_free_ports, is_port_open, wait_until

_GATEWAY_START_TIMEOUT_S = 120


class PrivateTriton(Protocol):
    """The part of `lungserve_deploy`'s `LocalTriton` that measurements use."""

    repository: Path
    device: str
    grpc_port: int
    metrics_port: int

    @property
    def url(self) -> str: ...

    @property
    def pid(self) -> int: ...


@dataclass(frozen=True, slots=True)
class Launcher:
    """The CLI supplies it, as only the CLI may import the servers' packages."""

    # Takes a repository, and optionally `grpc_port` and `metrics_port`.
    start_triton: Callable[..., AbstractContextManager[PrivateTriton]]
    # The arguments that run `lungserve`.
    command: Sequence[str]

    @contextmanager
    def start_gateway(self, triton_url: str, timeout_s: float) -> Iterator[tuple[str, int]]:
        """Yield the URL and the process ID of an HTTP gateway that requires no credentials."""
        (port,) = find_free_ports(1)
        options = ["--port", str(port), "--url", triton_url, "--timeout", str(timeout_s)]
        with subprocess.Popen(
            [*self.command, "gateway", *options],
            env=build_private_environment(),
            stdout=subprocess.DEVNULL,
            # Ctrl-C must not stop it while requests are in flight.
            process_group=0,
        ) as process:

            def is_listening() -> bool:
                if process.poll() is not None:
                    raise UnavailableError(f"The gateway exited with status {process.returncode}.")
                return is_port_open(port)

            try:
                wait_until(is_listening, _GATEWAY_START_TIMEOUT_S)
                yield f"http://{LOOPBACK}:{port}", process.pid
            finally:
                process.terminate()


def build_private_environment() -> dict[str, str]:
    """Return the environment without `LUNGSERVE_*`, which configures the user's own servers."""
    return {name: value for name, value in os.environ.items() if not name.startswith("LUNGSERVE_")}
