"""Ports, readiness polling and lifetimes of child processes."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

LOOPBACK = "127.0.0.1"


def find_free_ports(count: int) -> list[int]:
    """Return `count` distinct loopback ports that are free at the time of the call."""
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def is_port_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def wait_until(condition: Callable[[], object], timeout_s: float, interval_s: float = 0.02) -> None:
    """Poll until `condition` returns a true value. It may raise to end the wait.

    Raises:
        TimeoutError: It was still false after `timeout_s`.
    """
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            name = getattr(condition, "__qualname__", condition)
            raise TimeoutError(f"{name} was still false after timeout_s={timeout_s}")
        time.sleep(interval_s)


def call_on_parent_exit(callback: Callable[[], object], descriptor: int = 0) -> None:
    """Run `callback` on a thread once `descriptor`, a pipe that the parent holds open, closes.

    The pipe closes even if the parent is killed. The default is standard input.
    """

    def wait_for_end_of_file() -> None:
        while os.read(descriptor, 1):
            pass
        callback()

    threading.Thread(target=wait_for_end_of_file, daemon=True).start()
