"""Restarts Triton until standard input closes, then removes its processes and files.

It is a separate process because a killed parent cannot clean up, but its pipe still closes. It
runs without site-packages, so it can import only the standard library.

Usage: supervisor.py DIRECTORY GRACE_S COMMAND...
"""

import ctypes
import itertools
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

# Starts each line that the parent passes on to the user.
NOTICE_PREFIX = "supervisor: "
# The parent creates this file in DIRECTORY once Triton has first become ready.
READY_FILE = "ready"
MAX_RESTARTS, RESTART_WINDOW_S = 5, 300

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL_INTERVAL_S, _POLLS_PER_SCAN = 0.1, 10

_has_received_signal = threading.Event()


def supervise(directory: Path, grace_s: float, command: list[str]) -> int:
    """Return the exit status of the last Triton."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: _has_received_signal.set())
    prctl = ctypes.CDLL(None).prctl
    # Adopt the models' processes if Triton dies, so that they can be reaped.
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    ready_file = directory / READY_FILE
    restart_times: list[float] = []
    while True:
        triton = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            # If this process is killed too, Triton shuts down.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        fault = _wait_for_fault(triton, ready_file)
        status = _stop_triton(triton, 0 if fault else grace_s, directory.name)
        # The cause of a failed first start, such as a damaged model, would recur.
        if not fault or not ready_file.exists():
            break
        now = time.monotonic()
        restart_times = [start for start in restart_times if start > now - RESTART_WINDOW_S]
        if len(restart_times) == MAX_RESTARTS:
            _notify(f"{fault}, after {MAX_RESTARTS} restarts in {RESTART_WINDOW_S} s. Giving up.")
            break
        _notify(f"{fault}. Restarting it on the same ports.")
        restart_times.append(now)
    shutil.rmtree(directory, ignore_errors=True)
    return status


def _wait_for_fault(triton: subprocess.Popen[bytes], ready_file: Path) -> str | None:
    """Return a description of the fault, or None if a stop was requested."""
    for poll_index in itertools.count():
        # Standard input becomes readable only at end of file.
        if select.select([sys.stdin], [], [], _POLL_INTERVAL_S)[0] or _has_received_signal.is_set():
            break
        if triton.poll() is not None:
            return "Triton stopped"
        # Triton 2.51 neither replaces a model's dead process nor reports that it is not ready.
        if poll_index % _POLLS_PER_SCAN == 0 and ready_file.exists() and _has_zombie(triton.pid):
            return "A model's process stopped"
    return None


def _has_zombie(parent_pid: int) -> bool:
    for directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            # The state and the parent's ID follow the command's name, which is in parentheses.
            fields = (directory / "stat").read_bytes().rpartition(b")")[2].split()
            if fields[:2] == [b"Z", b"%d" % parent_pid]:
                return True
    return False


def _stop_triton(triton: subprocess.Popen[bytes], grace_s: float, region_prefix: str) -> int:
    """Remove Triton's processes and shared memory regions, and return its exit status."""
    if grace_s:
        triton.terminate()
        with suppress(subprocess.TimeoutExpired):
            triton.wait(grace_s)
    with suppress(ProcessLookupError):
        os.killpg(triton.pid, signal.SIGKILL)
    status = triton.wait()
    with suppress(ChildProcessError):
        while os.wait():
            pass
    for region in Path("/dev/shm").glob(f"{region_prefix}*"):
        if not region.is_dir():
            region.unlink(missing_ok=True)
    return status if status >= 0 else 128 - status


def _notify(text: str) -> None:
    # The parent may have exited, and the cleanup must still run.
    with suppress(OSError):
        os.write(1, f"\n{NOTICE_PREFIX}{text}\n".encode())


if __name__ == "__main__":
    sys.exit(supervise(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]))
