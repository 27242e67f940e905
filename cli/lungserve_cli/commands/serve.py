"""`lungserve serve`."""

from contextlib import suppress
from typing import Literal

from lungserve_cli.exit_status import ExitStatus, exit_on, require_extra
from lungserve_cli.parameters import ModelRepositoryPath, Port


def run_serve(
    *,
    grpc_port: Port = 8001,
    metrics_port: Port = 8002,
    model_repository: ModelRepositoryPath = None,
    runtime: Literal["cpu", "cuda"] | None = None,
) -> None:
    """Run Triton on this machine, on loopback.

    Args:
        grpc_port: 0 picks a free port.
        metrics_port: 0 picks a free port.
        runtime: Where ONNX Runtime computes. Default: LUNGSERVE_TRITON_RUNTIME, else cpu.
    """
    with require_extra("serve", ExitStatus.NO_SERVER):
        from lungserve_deploy.errors import ServeError
        from lungserve_deploy.local.server import LocalTriton

    triton = LocalTriton(
        model_repository, grpc_port=grpc_port, metrics_port=metrics_port, grace_s=5, runtime=runtime
    )
    with exit_on(ServeError, status=ExitStatus.NO_SERVER), suppress(KeyboardInterrupt), triton:
        print(
            f"Triton is ready at {triton.url}, on {triton.device}, serving {triton.repository}.\n"
            f"Metrics: http://{triton.metrics_url}/metrics. Stop it with Ctrl-C.",
            flush=True,
        )
        triton.wait()
