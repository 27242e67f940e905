"""Opens the engine that a command's options select."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lungserve import Client, ServerError
from lungserve.client import DEFAULT_TIMEOUT_S
from lungserve_cli.exit_status import ExitStatus, exit_on, require_extra
from lungserve_cli.parameters import EngineOptions
from lungserve_deploy.errors import ServeError

if TYPE_CHECKING:
    from lungserve_deploy.local.server import LocalTriton

# Long enough for a slow handshake, and short enough that a mistyped address fails soon.
CONNECT_TIMEOUT_S = 5
_USE_URL = "Or pass --url to use a running server."
_USE_TRITON = f"That needs Python 3.14. On 3.15, install '.[serve]' and pass --local. {_USE_URL}"


@contextmanager
def open_client(options: EngineOptions) -> Iterator[Client]:
    """Yield a client on the selected engine. A server is ready; embedded models load on use."""
    with open_client_factory(options) as create_client, create_client() as client:
        if options.select_engine() == "remote":
            wait_for_server(client)
        yield client


@contextmanager
def open_client_factory(
    options: EngineOptions,
    *,
    is_service: bool = False,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    retry_s: float | None = None,
) -> Iterator[Callable[[], Client]]:
    """Yield a picklable function that creates clients. A remote server need not be up yet."""
    with ExitStack() as stack:
        connect = partial(Client, timeout_s=timeout_s, retry_s=retry_s)
        match options.select_engine(is_service=is_service):
            case "remote":
                create_client = partial(connect, options.address)
            case "local":
                triton = stack.enter_context(start_private_triton(options.model_repository))
                # Credentials in the environment are meant for another server.
                create_client = partial(connect, triton.url, token="", ca="", cert="", key="")
            case "embedded":
                create_client = partial(
                    Client.embedded, options.model_repository, timeout_s=timeout_s
                )
        with (
            require_extra("embedded", ExitStatus.NO_SERVER, _USE_TRITON),
            exit_on(ValueError, status=ExitStatus.USAGE),
            exit_on(ServerError, status=ExitStatus.NO_SERVER),
        ):
            create_client().close()
        yield create_client


def wait_for_server(client: Client) -> None:
    with exit_on(ServerError, status=ExitStatus.NO_SERVER):
        client.wait_until_ready(CONNECT_TIMEOUT_S)


@contextmanager
def start_private_triton(repository: Path | None) -> Iterator[LocalTriton]:
    """Yield a local Triton on free ports. If it stops for good, the command ends with status 3."""
    with require_extra("serve", ExitStatus.NO_SERVER, _USE_URL):
        from lungserve_deploy.local.server import LocalTriton

    errors: list[ServeError] = []
    is_exiting = threading.Event()

    def interrupt_on_failure() -> None:
        try:
            triton.wait()
        except ServeError as error:
            if not is_exiting.is_set():
                errors.append(error)
                os.kill(os.getpid(), signal.SIGTERM)

    with exit_on(ServeError, status=ExitStatus.NO_SERVER), LocalTriton(repository) as triton:
        print(f"Started a private Triton at {triton.url}, on {triton.device}.", file=sys.stderr)
        threading.Thread(target=interrupt_on_failure, daemon=True).start()
        try:
            yield triton
        finally:
            is_exiting.set()
            if errors:
                raise errors[0]
