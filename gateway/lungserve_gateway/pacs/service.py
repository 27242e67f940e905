"""Runs the SCP, the inference workers, the SCU and the case recorder on one spool."""

import logging
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from prometheus_client import start_http_server

from lungserve import Client
from lungserve.utils.concurrency import count_usable_cores
from lungserve.utils.logging import format_traceback_without_message
from lungserve_gateway.history.cases import NewCase
from lungserve_gateway.history.recorder import CaseRecorder
from lungserve_gateway.history.store import History
from lungserve_gateway.pacs.inference_worker import INTERFACE, InferenceWorker
from lungserve_gateway.pacs.metrics import PacsMetrics
from lungserve_gateway.pacs.settings import PacsError, PacsSettings
from lungserve_gateway.pacs.spool import Spool
from lungserve_gateway.pacs.storage_scp import StorageScp
from lungserve_gateway.pacs.storage_scu import StorageScu
from lungserve_gateway.service import PredictionService

logger = logging.getLogger(__name__)

_EXPIRY_INTERVAL_S = 60
_SHUTDOWN_TIMEOUT_S = 5
_MAX_WORKER_COUNT = 4


class Ports(NamedTuple):
    dicom: int
    metrics: int | None


@contextmanager
def start_pacs_service(
    settings: PacsSettings, client: Client, history: History | None
) -> Iterator[Ports]:
    """Process the spool and accept instances until the block ends.

    Raises:
        PacsError: The spool or a port is not available.
    """
    try:
        spool = Spool(settings.spool_directory, settings.spool_limit_bytes)
    except OSError as error:
        raise PacsError(
            f"cannot use {settings.spool_directory} as the spool: {error.strerror}."
        ) from error
    with closing(spool), ExitStack() as stack:
        service = PredictionService(client, (INTERFACE,), history)
        metrics = PacsMetrics(service.metrics, spool)
        metrics_port = stack.enter_context(_serve_metrics(service, settings))
        scp = StorageScp(settings, spool, metrics)
        for _, directory in spool.list_entries("waiting"):
            # A random delay separates the jobs that were active during a crash.
            crash_count = spool.get_crash_count(directory.name)
            scp.schedule_job(directory.name, random.uniform(0, 2**crash_count - 1))
        worker = InferenceWorker(settings, spool, metrics, service)
        scu = StorageScu(settings, spool, metrics)
        tasks: list[Callable[[], None]] = [scu.run, partial(_expire_entries, spool)]
        tasks += [worker.run] * min(_MAX_WORKER_COUNT, count_usable_cores() + 1)
        if service.recorder:
            tasks.append(partial(_record_cases, spool, service.recorder))
        with _run_tasks(spool, tasks), scp.listen() as port:
            yield Ports(port, metrics_port)


@contextmanager
def _serve_metrics(service: PredictionService, settings: PacsSettings) -> Iterator[int | None]:
    if (port := settings.metrics_port) is None:
        yield None
        return
    try:
        server, _ = start_http_server(port, settings.host, service.metrics.exposed_registry)
    except OSError as error:
        raise PacsError(
            f"cannot serve metrics on {settings.host}:{port} ({error.strerror}). "
            "Check --host and --metrics-port."
        ) from error
    with server:
        yield server.server_port
        server.shutdown()


@contextmanager
def _run_tasks(spool: Spool, tasks: list[Callable[[], None]]) -> Iterator[None]:
    threads = [threading.Thread(target=_run_or_exit, args=(task,), daemon=True) for task in tasks]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        for queue in spool.queues.values():
            queue.close()
        # Work that is interrupted here is repeated at the next start.
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_S
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


def _run_or_exit(task: Callable[[], None]) -> None:
    """Without one of its threads, the service would acknowledge instances and never report."""
    try:
        task()
    except BaseException as error:
        logger.critical("Stopping after %s", format_traceback_without_message(error))
        os._exit(1)


def _expire_entries(spool: Spool) -> None:
    while not spool.queues["waiting"].closed.is_set():
        with suppress(OSError):
            spool.remove_expired_entries()
        spool.queues["waiting"].closed.wait(_EXPIRY_INTERVAL_S)


def _record_cases(spool: Spool, recorder: CaseRecorder) -> None:
    """Runs beside the SCU, so that an outage of the PACS or the database blocks only its own."""
    queue = spool.queues["cases"]
    while name := queue.get():
        file = spool.root / "cases" / name
        try:
            if recorder.save_case(NewCase.model_validate_json(file.read_bytes())):
                file.unlink()
        except (OSError, ValueError) as error:
            logger.error("%s cannot be recorded (%s).", name, type(error).__name__)
        queue.release(name, retry=file.exists())
