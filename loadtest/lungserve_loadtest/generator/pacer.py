"""Sends each request at its scheduled time, whether or not earlier ones have completed."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from lungserve import LungserveError
from lungserve_loadtest.statistics import NOT_SENT, WRONG_ANSWER, Sample
from lungserve_loadtest.workload.cases import Case, Workload
from lungserve_loadtest.workload.targets import MAX_IN_FLIGHT, Sender

_IDLE_INTERVAL_S = 0.05


class Pacer(threading.Thread):
    """One run of one worker. It ends when every scheduled request has a sample.

    `send_times` are seconds from the construction. None means that nothing is scheduled yet.
    """

    def __init__(
        self, workload: Workload, sender: Sender, send_times: Iterable[float | None], seed: int
    ) -> None:
        super().__init__(daemon=True)
        self._timeout_s, self._sender = workload.timeout_s, sender
        self._send_times, self._cases = send_times, workload.sample_cases(seed)
        self._samples: deque[Sample] = deque()
        self._stopped = threading.Event()
        self._start_time, self._start_cpu_s = time.monotonic(), time.process_time()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def cpu_s(self) -> float:
        return time.process_time() - self._start_cpu_s

    def stop(self) -> None:
        self._stopped.set()

    def drain_samples(self) -> list[Sample]:
        return [self._samples.popleft() for _ in range(len(self._samples))]

    def run(self) -> None:
        pending: set[Future[None]] = set()
        with ThreadPoolExecutor(MAX_IN_FLIGHT) as pool:
            for scheduled_s in self._send_times:
                wait_s = _IDLE_INTERVAL_S if scheduled_s is None else scheduled_s - self.elapsed_s
                if self._stopped.wait(max(0, wait_s)):
                    break
                if scheduled_s is not None:
                    is_queued = len(pending) >= MAX_IN_FLIGHT
                    future = pool.submit(self._time_case, next(self._cases), scheduled_s, is_queued)
                    pending.add(future)
                    future.add_done_callback(pending.discard)

    def _time_case(self, case: Case, scheduled_s: float, was_queued: bool) -> None:
        delay_s = self.elapsed_s - scheduled_s
        error = self._send_case(case, self._timeout_s - delay_s)
        latency_s = self.elapsed_s - scheduled_s
        self._samples.append(Sample(scheduled_s, delay_s, latency_s, case.model, error, was_queued))

    def _send_case(self, case: Case, timeout_s: float) -> str | None:
        """Return the kind of error, or None for a correct response."""
        if timeout_s <= 0:
            return NOT_SENT
        try:
            response = self._sender.send(case.payload, case.model, timeout_s)
        except Exception as error:
            # The pool would discard any exception, and the request would not be counted.
            return error.kind if isinstance(error, LungserveError) else type(error).__name__
        return None if case.accepts(response) else WRONG_ANSWER
