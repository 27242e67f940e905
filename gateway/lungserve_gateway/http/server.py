"""Runs an application under uvicorn, in this process or in several workers."""

import multiprocessing
import os
import signal
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import uvicorn
from fastapi import FastAPI
from fastapi.responses import RedirectResponse
from uvicorn.supervisors import Multiprocess

from lungserve import Client, ServerError
from lungserve.utils.logging import configure_logging
from lungserve.utils.processes import call_on_parent_exit
from lungserve_gateway.history.store import History
from lungserve_gateway.http.app import build_app
from lungserve_gateway.http.auth import AuthConfig
from lungserve_gateway.http.prediction_routes import INTERFACE, READINESS_TIMEOUT_S
from lungserve_gateway.http.uploads import UploadLimiter, UploadLimits
from lungserve_gateway.metrics import MULTIPROCESS_VARIABLE
from lungserve_gateway.service import PredictionService

# Longer than nginx's idle timeout, so that it never writes to a connection that is closing.
_KEEP_ALIVE_S = 75


@dataclass(frozen=True, slots=True)
class ServerSettings:
    """What a worker needs to build its application. It must be picklable."""

    create_client: Callable[[], Client]
    auth: AuthConfig
    limits: UploadLimits
    connect_history: Callable[[], History] | None = None

    def build_service(self, *interfaces: str) -> PredictionService:
        client = self.create_client()
        # Loads the embedded models before the first request. A worker also starts during an outage.
        with suppress(ServerError):
            client.wait_until_ready(READINESS_TIMEOUT_S)
        history = self.connect_history() if self.connect_history else None
        return PredictionService(client, interfaces, history)


def open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=2048)
    # Connections inherit it. With Nagle's algorithm, a body waits 40 ms for the headers' ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def build_gateway_app(settings: ServerSettings) -> FastAPI:
    service = settings.build_service(INTERFACE)
    app = build_app(service, UploadLimiter(settings.limits, service.metrics), settings.auth)
    app.add_route("/", RedirectResponse("docs"), include_in_schema=False)  # type: ignore[arg-type]
    return app


def run_server(
    create_app: Callable[[], FastAPI], listener: socket.socket, *, workers: int, grace_s: int
) -> None:
    """Serve until SIGINT or SIGTERM, then give running requests `grace_s` to finish."""
    config = uvicorn.Config(
        partial(_start_worker, create_app),
        factory=True,
        workers=workers,
        ws="none",
        # A URL can contain a token, or the key to a session's results.
        access_log=False,
        # uvicorn's own formatter would print the messages of exceptions.
        log_config=None,
        log_level="warning",
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=grace_s,
        # A worker that is importing on a busy machine is not hung.
        timeout_worker_healthcheck=60,
    )
    if workers == 1:
        uvicorn.Server(config).run([listener])
        return
    with tempfile.TemporaryDirectory(prefix="lungserve-metrics-") as directory:
        os.environ[MULTIPROCESS_VARIABLE] = directory
        Multiprocess(config, [listener]).run()


def _start_worker(create_app: Callable[[], FastAPI]) -> FastAPI:
    configure_logging()
    if parent := multiprocessing.parent_process():
        call_on_parent_exit(partial(os.kill, os.getpid(), signal.SIGTERM), parent.sentinel)
    return create_app()
