"""The only module that imports Locust and gevent: messaging between processes, and the web UI.

Locust's users are closed-loop, so a `Pacer` sends the requests instead. Monkey patching is off:
the runners use gevent's own sockets, and under gevent, decoding one image would block all other
requests.
"""

import logging
import os
import sys
from collections.abc import Callable, Mapping
from enum import StrEnum, auto
from typing import Any

os.environ["LOCUST_SKIP_MONKEY_PATCH"] = "1"

import gevent
from gevent import pywsgi
from locust import User, constant, task
from locust.env import Environment
from locust.stats import stats_history

from lungserve_loadtest.config import Address
from lungserve_loadtest.errors import MeasurementError
from lungserve_loadtest.statistics import Sample

# The report covers Locust's warnings, such as a worker's high CPU use.
logging.getLogger("locust").setLevel(logging.ERROR)


class Message(StrEnum):
    WARM_UP = auto()
    START_SCHEDULE = auto()
    STOP_SCHEDULE = auto()
    STATUS = auto()


class RequestPerSecond(User):
    """In the web UI, each user represents one request per second."""

    host = "as given by --url"
    wait_time = constant(3600)

    @task
    def do_nothing(self) -> None:
        pass


def process_messages(duration_s: float) -> None:
    """Sleep while Locust's greenlets run."""
    gevent.sleep(duration_s)


class LocustMaster:
    """Calls `on_status` with the worker's ID and the data of each `STATUS` message."""

    def __init__(self, address: Address, on_status: Callable[[str, Any], None]) -> None:
        self._environment = _create_environment()
        try:
            self._runner = self._environment.create_master_runner(*address)
        except Exception as error:
            raise MeasurementError(f"cannot listen at port {address[1]}: {error}") from error
        self._runner.register_message(
            Message.STATUS, lambda msg, **_: on_status(msg.node_id, msg.data)
        )
        self.port: int = self._runner.server.port

    def list_worker_ids(self) -> list[str]:
        return list(self._runner.clients)

    def is_web_run_active(self) -> bool:
        return self._runner.state in ("spawning", "running")

    def send_message(self, message: Message, data: Any = None, worker_id: Any = None) -> None:
        """Without `worker_id`, send to all workers."""
        self._runner.send_message(message, data, worker_id)

    def start_web_ui(self, address: Address) -> str:
        """Return its URL."""
        web_ui = self._environment.create_web_ui(*address, delayed_start=True)
        self._web_server = pywsgi.WSGIServer(address, web_ui.app, log=None)
        try:
            self._web_server.start()
        except OSError as error:
            raise MeasurementError(f"cannot start the web UI: {error.strerror}") from error
        self._runner.greenlet.spawn(stats_history, self._runner)
        return "http://{}:{}/".format(*self._web_server.address)

    def close(self) -> None:
        self._runner.quit()


class LocustWorker:
    """Calls `handlers` with a message's data as keyword arguments.

    The web UI's Start calls `on_web_start`, and its Stop counts as `STOP_SCHEDULE`.
    """

    def __init__(
        self,
        address: Address,
        handlers: Mapping[Message, Callable[..., None]],
        on_web_start: Callable[[], None],
    ) -> None:
        environment: Any = _create_environment()
        self._events = environment.events
        self._events.test_start.add_listener(lambda **_: on_web_start())
        self._events.test_stop.add_listener(lambda **_: handlers[Message.STOP_SCHEDULE]())
        try:
            self._runner = environment.create_worker_runner(*address)
        except ConnectionError as error:
            raise MeasurementError("no load test listens at {}:{}.".format(*address)) from error
        for message in handlers:
            self._runner.register_message(
                message, lambda msg, **_: handlers[msg.type](**(msg.data or {}))
            )

    def get_index(self) -> int:
        return int(self._runner.worker_index)

    def get_user_count(self) -> int:
        return int(self._runner.target_user_count)

    def send_status(self, **status: Any) -> None:
        self._runner.send_message(Message.STATUS, status)

    def record_sample(self, request_type: str, sample: Sample) -> None:
        """Add `sample` to the statistics of the web UI."""
        self._events.request.fire(
            request_type=request_type,
            name=sample.model,
            response_time=1000 * sample.latency_s,
            response_length=0,
            exception=sample.error,
        )

    def spawn_task(self, function: Callable[[], None]) -> None:
        self._runner.greenlet.spawn(function)

    def wait_until_closed(self) -> None:
        self._runner.greenlet.join()


def _create_environment() -> Environment:
    # Locust parses `sys.argv` to fill its forms, and would misread lungserve's options.
    del sys.argv[1:]
    return Environment(user_classes=[RequestPerSecond], host=RequestPerSecond.host)
