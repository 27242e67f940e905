"""A worker. Over the network it receives only the schedule: no image and no credential."""

import os
import pickle
import random
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from lungserve import LungserveError
from lungserve.utils.processes import call_on_parent_exit
from lungserve_loadtest.config import Address
from lungserve_loadtest.generator.locust_adapter import LocustWorker, Message, process_messages
from lungserve_loadtest.generator.pacer import Pacer
from lungserve_loadtest.schedule import Segment, generate_send_times
from lungserve_loadtest.workload.cases import Workload
from lungserve_loadtest.workload.targets import Sender

_STATUS_INTERVAL_S = 0.25
# Longer than gRPC's backoff before it reconnects to a restarted server.
_WARM_UP_TIMEOUT_S = 2.5


def run_worker(workload: Workload, master_address: Address) -> None:
    """Return when the master exits, or has sent no heartbeat for a minute."""
    with closing(workload.target.open_sender()) as sender:
        _Worker(workload, sender, master_address).run()


class _Worker:
    def __init__(self, workload: Workload, sender: Sender, master_address: Address) -> None:
        self._workload, self._sender = workload, sender
        self._pacer: Pacer | None = None
        handlers: dict[Message, Any] = {
            Message.WARM_UP: self._warm_up,
            Message.START_SCHEDULE: self._start_schedule,
            Message.STOP_SCHEDULE: self._stop_pacer,
        }
        self._locust = LocustWorker(
            master_address, handlers, lambda: self._start_pacer(self._follow_user_count())
        )

    def run(self) -> None:
        try:
            self._warm_up()
            self._locust.wait_until_closed()
        finally:
            self._stop_pacer()

    def _warm_up(self) -> None:
        """Open the connections before the run. If the server is down, the run reports that."""
        workload, deadline = self._workload, time.monotonic() + _WARM_UP_TIMEOUT_S
        for case, *_ in list(workload.cases.values()) * len(workload.target.urls):
            while (remaining_s := deadline - time.monotonic()) > 0:
                try:
                    self._sender.send(case.payload, case.model, remaining_s)
                    break
                except LungserveError:
                    time.sleep(0.1)
        self._locust.send_status(is_done=True, options=workload.format_options())

    def _start_schedule(self, segments: list[list[float]], **options: Any) -> None:
        self._start_pacer(generate_send_times([Segment(*row) for row in segments], **options))

    def _follow_user_count(self) -> Iterator[float | None]:
        start_time, scheduled_s = time.monotonic(), 0.0
        while True:
            if rate := self._locust.get_user_count():
                scheduled_s += 1 / rate
                yield scheduled_s
            else:
                yield None
                # The jitter keeps the workers from sending in phase.
                scheduled_s = time.monotonic() - start_time + random.uniform(0, 0.05)

    def _start_pacer(self, send_times: Iterable[float | None]) -> None:
        self._pacer = pacer = Pacer(
            self._workload, self._sender, send_times, self._locust.get_index()
        )
        pacer.start()
        self._locust.spawn_task(lambda: self._forward_samples(pacer))

    def _stop_pacer(self) -> None:
        if self._pacer:
            self._pacer.stop()

    def _forward_samples(self, pacer: Pacer) -> None:
        is_done = False
        while not is_done:
            process_messages(_STATUS_INTERVAL_S)
            is_done = not pacer.is_alive()
            samples = pacer.drain_samples()
            for sample in samples:
                self._locust.record_sample(self._workload.target.kind, sample)
            self._locust.send_status(
                is_done=is_done, samples=samples, elapsed_s=pacer.elapsed_s, cpu_s=pacer.cpu_s
            )


if __name__ == "__main__":
    # A local worker gets its workload through a pipe, so that no image is written to disk.
    arguments = pickle.load(sys.stdin.buffer)
    call_on_parent_exit(lambda: os._exit(0))
    run_worker(*arguments)
