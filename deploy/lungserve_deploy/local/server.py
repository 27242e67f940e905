"""A real Triton server on loopback, for the duration of a `with` block."""

import logging
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from lungserve.repository.model_repository import ModelRepository, RepositoryError
from lungserve.utils.concurrency import count_usable_cores
from lungserve.utils.processes import LOOPBACK
from lungserve_deploy.errors import ServeError
from lungserve_deploy.local import supervisor
from lungserve_deploy.local.runtime import RuntimeKind, ensure_runtime
from lungserve_deploy.local.staging import stage_backends, stage_models
from lungserve_deploy.triton_process import TritonProcess, reserve_port

_START_TIMEOUT_S = 120

logger = logging.getLogger(__name__)


class LocalTriton:
    """If Triton or a model's process dies, a supervisor restarts it on the same ports.

    Args:
        repository: The directory of the models. Default: the shipped models.
        grpc_port: 0 picks a free port.
        metrics_port: 0 picks a free port.
        grace_s: How long running requests may take to finish on exit.
        runtime: Default: `LUNGSERVE_TRITON_RUNTIME`, and then `cpu`.
        options: Further arguments of `tritonserver`.

    Raises:
        ServeError: On entry, if the server cannot be started.
    """

    def __init__(
        self,
        repository: Path | None = None,
        *,
        grpc_port: int = 0,
        metrics_port: int = 0,
        grace_s: int = 0,
        runtime: RuntimeKind | None = None,
        options: Sequence[str] = (),
    ) -> None:
        self.repository = ModelRepository(repository).path
        self.grpc_port, self.metrics_port = grpc_port, metrics_port
        self.device = ""
        self._grace_s, self._runtime_kind, self._options = grace_s, runtime, options

    @property
    def url(self) -> str:
        return f"{LOOPBACK}:{self.grpc_port}"

    @property
    def metrics_url(self) -> str:
        return f"{LOOPBACK}:{self.metrics_port}"

    @property
    def pid(self) -> int:
        """The supervisor's process ID. Triton and the models' processes are its descendants."""
        return self._triton.process.pid

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.grpc_port = stack.enter_context(reserve_port(self.grpc_port, "--grpc-port"))
            self.metrics_port = stack.enter_context(
                reserve_port(self.metrics_port, "--metrics-port")
            )
            directory = Path(tempfile.mkdtemp(prefix="lungserve-triton-"))
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            self._triton = self._launch(directory)
            # The supervisor stops Triton once its standard input is closed.
            stack.callback(self._triton.process.wait)
            assert self._triton.process.stdin
            stack.enter_context(self._triton.process.stdin)
            self._triton.wait_until_ready(_START_TIMEOUT_S)
            (directory / supervisor.READY_FILE).touch()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._cleanup.close()

    def wait(self) -> None:
        """Block while the server runs, and raise `ServeError` once the supervisor has exited."""
        self._triton.process.wait()
        raise self._triton.build_error("stopped")

    def _launch(self, directory: Path) -> TritonProcess:
        try:
            stage_models(ModelRepository(self.repository), directory / "models")
        except RepositoryError as error:
            raise ServeError(str(error)) from error
        runtime, thread_count = ensure_runtime(self._runtime_kind), count_usable_cores()
        stage_backends(runtime, directory / "backends")
        self.device = "CUDA" if runtime.kind == "cuda" else f"CPU ({thread_count} threads)"
        command: list[str | Path] = [
            *(sys.executable, "-I", "-S", supervisor.__file__, directory, str(self._grace_s)),
            runtime.server_directory / "bin" / "tritonserver",
            f"--backend-directory={directory / 'backends'}",
            f"--backend-config=python,shm-region-prefix-name={directory.name}",
            f"--exit-timeout-secs={self._grace_s}",
            *self._options,
        ]
        return TritonProcess(
            command,
            directory / "models",
            {"grpc": self.grpc_port, "metrics": self.metrics_port},
            runtime.build_environment() | {"LUNGSERVE_THREADS": str(thread_count)},
            _log_supervisor_notice,
        )


def _log_supervisor_notice(line: str) -> None:
    if line.startswith(supervisor.NOTICE_PREFIX):
        logger.warning("%s", line.removeprefix(supervisor.NOTICE_PREFIX))
