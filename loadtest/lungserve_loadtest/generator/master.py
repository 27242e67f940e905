"""The master: it distributes a schedule to the workers, and collects their samples."""

import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from lungserve.utils.processes import LOOPBACK
from lungserve_loadtest.config import Address
from lungserve_loadtest.errors import MeasurementError
from lungserve_loadtest.generator.locust_adapter import LocustMaster, Message, process_messages
from lungserve_loadtest.schedule import Segment
from lungserve_loadtest.statistics import RunStatistics, Sample
from lungserve_loadtest.workload.cases import Workload

# Called many times per second with the statistics so far.
type ProgressCallback = Callable[[RunStatistics], None]

_JOIN_TIMEOUT_S = 300
# An active worker sends its status four times per second.
_STATUS_TIMEOUT_S = 60


class Master:
    def __init__(self, address: Address, workload: Workload, on_progress: ProgressCallback) -> None:
        self.locust = LocustMaster(address, self._handle_status)
        self._host = LOOPBACK if address[0] == "0.0.0.0" else address[0]
        self._workload, self._on_progress = workload, on_progress
        self._processes: list[subprocess.Popen[bytes]] = []
        self._options_by_worker: dict[str, str] = {}
        # By active worker, the time of its last status.
        self._active: dict[str, float] = {}
        self._run, self._is_web_run = RunStatistics(0), False

    def start_workers(self, local_count: int, remote_count: int) -> None:
        """Start `local_count` processes, and wait for them and for `remote_count` others."""
        if remote_count:
            print(f"Waiting for workers to --join port {self.locust.port}.", file=sys.stderr)
        # A new session shields a worker from Ctrl-C. It exits when its standard input closes.
        command = [sys.executable, "-P", "-m", f"{__package__}.worker"]
        self._processes = [
            subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            for _ in range(local_count)
        ]
        arguments = pickle.dumps((self._workload, (self._host, self.locust.port)))
        for process in self._processes:
            assert process.stdin
            with suppress(BrokenPipeError):
                process.stdin.write(arguments)
                process.stdin.flush()
        expected, deadline = local_count + remote_count, time.monotonic() + _JOIN_TIMEOUT_S
        self._wait_until(
            lambda: len(self._list_workers()) >= expected or time.monotonic() > deadline
        )
        if (count := len(self._list_workers())) < expected:
            raise MeasurementError(f"{count} of {expected} workers joined in {_JOIN_TIMEOUT_S} s.")

    def warm_up_workers(self) -> None:
        """Make the workers reconnect to a restarted server."""
        self._active = dict.fromkeys(self._list_workers(), time.monotonic())
        self.locust.send_message(Message.WARM_UP)
        self._wait_until(lambda: not self._active)

    def run_schedule(self, segments: Sequence[Segment], *, poisson: bool) -> RunStatistics:
        """Return when every request has completed. Ctrl-C ends the schedule early."""
        workers = self._list_workers()
        duration_s = sum(segment.duration_s for segment in segments)
        self._run = RunStatistics(time.monotonic(), duration_s, len(workers))
        self._active = dict.fromkeys(workers, self._run.start_time)
        data = {"segments": segments, "worker_count": len(workers), "poisson": poisson}
        for index, worker in enumerate(workers):
            self.locust.send_message(Message.START_SCHEDULE, data | {"worker_index": index}, worker)
        return self._collect_samples(lambda: not self._active)

    def run_from_web_ui(self) -> RunStatistics:
        """Wait for Start to be pressed, and return after Stop or Ctrl-C."""
        self._wait_until(self.locust.is_web_run_active)
        run = self._run = RunStatistics(time.monotonic(), worker_count=len(self._list_workers()))
        self._is_web_run = True

        def is_finished() -> bool:
            if self.locust.is_web_run_active() and not run.interrupted:
                run.duration_s = time.monotonic() - run.start_time
                return False
            return not self._active

        return self._collect_samples(is_finished)

    def close(self) -> None:
        self.locust.close()
        for process in self._processes:
            process.kill()
            process.communicate()

    def _list_workers(self) -> list[str]:
        return sorted(self._options_by_worker.keys() & self.locust.list_worker_ids())

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        with _defer_interrupts() as interrupts:
            while not (condition() or interrupts):
                self._poll_workers()
        if interrupts:
            raise KeyboardInterrupt

    def _collect_samples(self, is_finished: Callable[[], bool]) -> RunStatistics:
        run = self._run
        with _defer_interrupts() as interrupts:
            while not is_finished():
                self._poll_workers()
                self._on_progress(run)
                if interrupts and not run.interrupted:
                    run.interrupted = True
                    run.duration_s = min(run.duration_s, time.monotonic() - run.start_time)
                    self.locust.send_message(Message.STOP_SCHEDULE)
        return run

    def _poll_workers(self) -> None:
        process_messages(0.05)
        if any(process.poll() is not None for process in self._processes):
            raise MeasurementError("a worker process exited.")
        if any(time.monotonic() - last > _STATUS_TIMEOUT_S for last in self._active.values()):
            raise MeasurementError(f"a worker sent no samples for {_STATUS_TIMEOUT_S} s.")
        expected = self._workload.format_options()
        if others := set(self._options_by_worker.values()) - {expected}:
            raise MeasurementError(f"a worker joined with {min(others)}, but needs {expected}.")

    def _handle_status(self, worker: str, status: dict[str, Any]) -> None:
        run, now = self._run, time.monotonic()
        self._active[worker] = now
        if status["is_done"]:
            del self._active[worker]
        if "options" in status:
            self._options_by_worker[worker] = status["options"]
            return
        # A worker can join a web UI run late, and its times count from when it joined.
        offset_s = now - run.start_time - status["elapsed_s"] if self._is_web_run else 0
        for scheduled_s, *fields in status["samples"]:
            run.add_sample(Sample(max(0, scheduled_s + offset_s), *fields))
        if status["is_done"]:
            run.worker_cpu = max(run.worker_cpu, status["cpu_s"] / status["elapsed_s"])


@contextmanager
def _defer_interrupts() -> Iterator[list[int]]:
    """Record signals whose `KeyboardInterrupt` would be raised in an arbitrary greenlet."""
    received: list[int] = []
    numbers = [
        number
        for number in signal.valid_signals()
        if signal.getsignal(number) is signal.default_int_handler
    ]
    for number in numbers:
        signal.signal(number, lambda signal_number, _: received.append(signal_number))
    try:
        yield received
    finally:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
