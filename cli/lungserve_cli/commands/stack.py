"""`lungserve stack`: the commands of the containers."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

from lungserve_cli.commands.check import Device, NoExample, is_example_enabled, parse_versions
from lungserve_cli.exit_status import CommandError, ExitStatus, exit_on
from lungserve_cli.parameters import ModelRepositoryPath, Port, Seconds, build_integer_range

DEFAULT_VOLUMES = Path("/var/lib/lungserve")
# nginx accepts no larger limit.
CallLimit = Annotated[int, build_integer_range(0, 65535)]

run_stack = App(name="stack", version_flags=())


@run_stack.default
def require_subcommand() -> None:
    raise CommandError("stack needs a subcommand: secrets, plans or serve.", ExitStatus.USAGE)


@run_stack.command(name="secrets")
def run_secrets(
    show: Literal["token", "login", "grafana", "database", "certificate"] | None = None,
    /,
    *,
    directory: Annotated[Path, Parameter(name="--folder")] = Path("/secrets"),
    import_certificate: bool = False,
) -> None:
    """Create the token, the passwords and the certificate.

    Args:
        show: The secret to print.
        directory: Holds a directory for each secret.
        import_certificate: Read a certificate chain and its key from standard input.
    """
    from lungserve_deploy.stack import secrets

    hosts = os.environ.get("LUNGSERVE_HOST", "").replace(",", " ").split()
    with log_and_exit_on_errors():
        if import_certificate:
            secrets.install_certificate(directory, sys.stdin.buffer.read())
        secrets.ensure_secrets(directory, hosts)
        if show:
            print(secrets.read_secret_value(directory, show).strip())
        else:
            print("The secrets exist. To read one: docker compose run --rm secrets token")


@run_stack.command(name="plans")
def run_plans(
    *,
    device: Device,
    serve: tuple[str, ...] = (),
    model_repository: ModelRepositoryPath = None,
    no_example: NoExample = False,
    volumes: Path = DEFAULT_VOLUMES,
) -> None:
    """Stage the models, build their TensorRT plans, and verify them.

    Args:
        device: gpu uses TensorRT, and cpu ONNX Runtime.
        serve: MODEL=VERSION. Default: the version served last, at first the newest. Repeatable.
        volumes: The directory that holds store/ and state/.
    """
    from lungserve.repository.model_repository import ModelRepository
    from lungserve_deploy.stack.rollout import prepare_release
    from lungserve_deploy.stack.state import Volumes

    repository, pinned = ModelRepository(model_repository), parse_versions("--serve", serve)
    with log_and_exit_on_errors():
        release = prepare_release(
            Volumes(volumes), repository, device, pinned, try_example=is_example_enabled(no_example)
        )
    print(f"Ready: {release}.")


@run_stack.command(name="serve")
def run_node(
    *,
    host: Literal["127.0.0.1", "0.0.0.0"] = "127.0.0.1",
    port: Port = 8001,
    tls_port: Port = 8443,
    status_port: Port = 8002,
    certificate: Path | None = None,
    replicas: Annotated[int, build_integer_range(0, 64)] = 0,
    max_in_flight: CallLimit = 0,
    max_bulk_in_flight: CallLimit = 0,
    hang_timeout: Seconds = 15,
    volumes: Path = DEFAULT_VOLUMES,
) -> None:
    """Run Triton behind nginx. It needs LUNGSERVE_TOKEN.

    Args:
        host: The address on which nginx listens.
        port: For gRPC.
        tls_port: For gRPC with TLS.
        status_port: For health checks and metrics.
        certificate: A PEM file with the chain and its key.
        replicas: The number of Tritons. 0 means one for each GPU.
        max_in_flight: Inference calls admitted at once. 0 means 256 a replica, or 64 on a CPU.
        max_bulk_in_flight: How many of those may be bulk calls. 0 means half.
        hang_timeout: Seconds without progress after which a Triton is killed.
        volumes: The directory that holds store/ and state/.
    """
    from lungserve.utils.env import read_secret
    from lungserve_deploy.stack.node import serve_release
    from lungserve_deploy.stack.proxy import ProxyConfig
    from lungserve_deploy.stack.state import Volumes

    with log_and_exit_on_errors(), suppress(KeyboardInterrupt):
        config = ProxyConfig(
            host=host,
            port=port,
            tls_port=tls_port,
            status_port=status_port,
            certificate=certificate,
            token=read_secret("LUNGSERVE_TOKEN") or "",
            max_in_flight=max_in_flight,
            max_bulk_in_flight=max_bulk_in_flight,
        )
        serve_release(Volumes(volumes), config, replicas, hang_timeout)


@contextmanager
def log_and_exit_on_errors() -> Iterator[None]:
    """Configure a container's log, and end the command with status 1 on an expected error."""
    from lungserve import ServerError
    from lungserve.repository.model_repository import RepositoryError
    from lungserve.utils.logging import configure_logging
    from lungserve_deploy.errors import ServeError

    errors = ServeError, ServerError, RepositoryError, OSError, ValueError
    with exit_on(*errors, status=ExitStatus.FAILED):
        configure_logging()
        yield
