"""Launches `tritonserver` on loopback, captures its log, and waits until it is ready."""

import errno
import re
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from lungserve.utils.processes import LOOPBACK, is_port_open, wait_until
from lungserve_deploy.errors import ServeError

# Without a GPU, Triton logs a CudaDriverHelper error on every start.
ERROR_LINE = re.compile(r"(?!.*CudaDriverHelper)(E\d{4} |error)")


class TritonProcess:
    """A child process in a session of its own, which the terminal's Ctrl-C does not reach.

    Args:
        command: `tritonserver` and its options, optionally after a supervisor.
        ports: The port of each protocol to serve: `grpc`, `metrics` and optionally `http`.
        on_log_line: Called on a reader thread with each line of output.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        repository: Path,
        ports: Mapping[str, int],
        environment: Mapping[str, str],
        on_log_line: Callable[[str], None],
    ) -> None:
        self._ports = ports
        self._errors: deque[str] = deque(maxlen=5)
        self.process = subprocess.Popen(
            [
                *command,
                f"--model-repository={repository}",
                "--disable-auto-complete-config",
                f"--allow-http={str('http' in ports).lower()}",
                # Triton has no authentication, so its address is not configurable.
                *(f"--{protocol}-address={LOOPBACK}" for protocol in ports),
                *(f"--{protocol}-port={port}" for protocol, port in ports.items()),
            ],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read_log, args=[on_log_line], daemon=True)
        self._reader.start()

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def wait_until_ready(self, timeout_s: float) -> None:
        """Raise `ServeError` if Triton exits, or has not loaded its models after `timeout_s`."""

        def is_ready() -> bool:
            if not self.is_running:
                raise self.build_error("could not start")
            # Triton opens its ports last, after it has loaded and warmed up every model.
            return all(map(is_port_open, self._ports.values()))

        try:
            wait_until(is_ready, timeout_s)
        except TimeoutError:
            raise self.build_error(f"was not ready after {timeout_s} s") from None

    def build_error(self, event: str) -> ServeError:
        """Describe `event`, with the exit status and the last errors in Triton's log."""
        self._reader.join(1)
        status = "" if self.is_running else f" (status {self.process.returncode})"
        return ServeError("\n  ".join([f"Triton {event}{status}.", *self._errors]))

    def _read_log(self, on_log_line: Callable[[str], None]) -> None:
        for line in map(str.rstrip, self.process.stdout or ()):
            if ERROR_LINE.match(line):
                message = line.partition("] ")[2] or line
                self._errors.append(message.partition(r"\n")[0].strip('"'))
            on_log_line(line)


@contextmanager
def reserve_port(port: int = 0, option: str = "its option") -> Iterator[int]:
    """Yield `port`, or a free port for 0. `option` names the command-line option in errors.

    The socket is bound but not listening, so Triton can bind the port while the kernel assigns it
    to no other process.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((LOOPBACK, port))
        except OSError as error:
            is_in_use = error.errno == errno.EADDRINUSE
            cause = "is taken" if is_in_use else f"cannot be opened ({error.strerror})"
            raise ServeError(
                f"Port {port} {cause}. Stop what uses it, or choose another with {option}."
            ) from error
        yield holder.getsockname()[1]
