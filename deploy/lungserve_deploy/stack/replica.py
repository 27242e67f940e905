"""One Triton of the stack: its start, verification, watchdog and shutdown."""

import http.client
import logging
import os
import re
import signal
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from lungserve import Client, ServerError
from lungserve.repository.known_answers import generate_image
from lungserve.repository.model_repository import ModelRepository
from lungserve.utils.processes import LOOPBACK, wait_until
from lungserve_deploy.errors import ServeError
from lungserve_deploy.health_check import check_server
from lungserve_deploy.stack.state import SwitchRequest, Volumes
from lungserve_deploy.triton_process import ERROR_LINE, TritonProcess, reserve_port

DRAIN_TIMEOUT_S = 30
_LAST_BATCH_S = 1
_START_TIMEOUT_S = 600
_WATCHDOG_INTERVAL_S = 1.0
_PROBE_INTERVAL_S, _PROBE_TIMEOUT_S, _MAX_FAILED_PROBES = 10.0, 60.0, 3
_COMMAND = (
    "tritonserver",
    "--model-control-mode=none",
    "--strict-readiness=true",
    "--exit-on-error=true",
    f"--exit-timeout-secs={DRAIN_TIMEOUT_S}",
    "--metrics-config=summary_latencies=true",
    # Otherwise every model on the CPU starts a thread for every core.
    "--backend-config=onnxruntime,enable-global-threadpool=1",
)
_REQUEST_METRIC = re.compile(
    r'^nv_inference_(pending|request_success)\w*\{.*?model="([^"]+)".*\} (\S+)$', re.MULTILINE
)

logger = logging.getLogger(__name__)


class Ports(NamedTuple):
    grpc: int
    http: int
    metrics: int


@contextmanager
def reserve_ports() -> Iterator[Ports]:
    with ExitStack() as stack:
        yield Ports(*(stack.enter_context(reserve_port()) for _ in Ports._fields))


def fetch_text(port: int, path: str, timeout_s: float) -> str:
    """Return the body of a GET on loopback, or raise `OSError`."""
    with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=timeout_s)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().read().decode()
        except http.client.HTTPException as error:
            raise OSError(f"GET {path} on port {port} failed: {error!r}") from error


class Replica:
    """Starts Triton and verifies its models. If that raises, no process is left running."""

    def __init__(
        self, volumes: Volumes, request: SwitchRequest, ports: Ports, gpu_index: int = 0
    ) -> None:
        self._ports, self._release = ports, request.release
        self._url, self._is_stopping = f"{LOOPBACK}:{ports.grpc}", threading.Event()
        repository = ModelRepository(volumes.releases / request.release.name)
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": str(gpu_index)}
        self._triton = TritonProcess(
            _COMMAND, repository.path, ports._asdict(), environment, _log_triton_line
        )
        try:
            self._triton.wait_until_ready(_START_TIMEOUT_S)
            self._verify_models(repository, request.try_example)
        except BaseException:
            self.kill()
            raise

    @property
    def is_running(self) -> bool:
        return self._triton.is_running

    def start_watchdog(self, hang_timeout_s: float) -> None:
        """Kill Triton if it hangs or fails every call. nginx then repeats its calls elsewhere."""
        threading.Thread(target=self._watch_progress, args=[hang_timeout_s], daemon=True).start()
        threading.Thread(target=self._probe_inference, daemon=True).start()

    def stop(self) -> None:
        self._is_stopping.set()
        self._triton.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._triton.process.wait(DRAIN_TIMEOUT_S)
        self.kill()

    def drain_and_kill(self) -> None:
        """Wait until the queues are empty, then kill Triton.

        A Triton that is shutting down fails a late call, such as a slow upload, whereas nginx
        repeats a call to a dead one.
        """
        with suppress(OSError):
            wait_until(lambda: not self._read_request_counts(5)[0].total(), DRAIN_TIMEOUT_S, 0.1)
            time.sleep(_LAST_BATCH_S)
        self.kill()

    def kill(self) -> None:
        self._is_stopping.set()
        with suppress(ProcessLookupError):
            os.killpg(self._triton.process.pid, signal.SIGKILL)
        self._triton.process.wait()

    def _verify_models(self, repository: ModelRepository, check_example: bool) -> None:
        failures = []
        for result in check_server(
            self._url,
            repository,
            device=self._release.device,
            expected_versions=self._release.live_versions,
            check_example=check_example,
            use_credentials=False,
        ):
            logger.info("%s", result)
            if not result.passed:
                failures.append(str(result))
        if failures:
            raise ServeError("\n  ".join(["The models failed their health check.", *failures]))

    def _read_request_counts(self, timeout_s: float) -> tuple[Counter[str], Counter[str]]:
        """Return the numbers of queued and of completed requests, by model."""
        counts: dict[str, Counter[str]] = {"pending": Counter(), "request_success": Counter()}
        page = fetch_text(self._ports.metrics, "/metrics", timeout_s)
        for kind, model, value in _REQUEST_METRIC.findall(page):
            counts[kind][model] += int(float(value))
        return counts["pending"], counts["request_success"]

    def _watch_progress(self, hang_timeout_s: float) -> None:
        """An overloaded model has a queue too, but it still completes requests."""
        progress_times = dict.fromkeys(self._release.versions, time.monotonic())
        previous: Counter[str] = Counter()
        while not self._is_stopping.wait(_WATCHDOG_INTERVAL_S) and self.is_running:
            with suppress(OSError):
                pending, completed = self._read_request_counts(hang_timeout_s / 3)
                for model in progress_times:
                    if not pending[model] or completed[model] != previous[model]:
                        progress_times[model] = time.monotonic()
                previous = completed
            if time.monotonic() - min(progress_times.values()) > hang_timeout_s:
                logger.error("Killing a Triton that made no progress for %g s.", hang_timeout_s)
                self.kill()

    def _probe_inference(self) -> None:
        """Call each model periodically.

        A Triton that has lost its CUDA context fails every call, but does not exit. And a model
        that hangs in its only call has no queue for `_watch_progress` until the probe joins it.
        """
        frames, failure_counts = [generate_image(0, 256)[..., 0]], Counter[str]()
        with Client(
            self._url, timeout_s=_PROBE_TIMEOUT_S, retry_s=0, token="", ca="", cert="", key=""
        ) as client:
            while not self._is_stopping.wait(_PROBE_INTERVAL_S):
                for model in self._release.versions:
                    try:
                        client.raw_probabilities(model, frames)
                        failure_counts[model] = 0
                    except ServerError as error:
                        failure_counts[model] += 1
                        if failure_counts[model] == _MAX_FAILED_PROBES and self.is_running:
                            logger.error("Killing a Triton that cannot run %s: %s", model, error)
                            self.kill()


def _log_triton_line(line: str) -> None:
    level = logging.ERROR if ERROR_LINE.match(line) else logging.INFO
    logging.getLogger("lungserve_deploy.triton").log(level, "%s", line)
