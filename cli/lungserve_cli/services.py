"""Start-up steps of the long-running commands: `gateway`, `demo` and `pacs`."""

import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from lungserve.utils.logging import configure_logging
from lungserve_cli.engines import open_client_factory, wait_for_server
from lungserve_cli.exit_status import CommandError, ExitStatus, exit_on
from lungserve_cli.parameters import EngineOptions
from lungserve_cli.service_parameters import HistoryOptions, HttpOptions
from lungserve_gateway.history.errors import HistoryError
from lungserve_gateway.history.store import History, connect_history, open_history
from lungserve_gateway.http.auth import AuthConfig
from lungserve_gateway.http.server import ServerSettings, open_listener
from lungserve_gateway.http.uploads import MEGABYTE, UploadLimits

# Covers a brief outage. After that, a 503 serves the caller better than a longer wait.
_RETRY_S = 2.0


@dataclass(frozen=True, slots=True)
class HttpService:
    """The arguments of `run_server`, and the addresses to print."""

    settings: ServerSettings
    listener: socket.socket
    history_token: str | None = field(repr=False)

    @property
    def url(self) -> str:
        host, port = self.listener.getsockname()[:2]
        return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"

    @property
    def sign_in_url(self) -> str | None:
        """`url` with the generated token of the history, or None if no token was generated."""
        return self.history_token and f"{self.url}?token={self.history_token}"


@contextmanager
def open_http_service(
    http: HttpOptions,
    port: int,
    history: HistoryOptions,
    engine: EngineOptions,
    *,
    is_service: bool,
) -> Iterator[HttpService]:
    """Run every check that can refuse a start, the fastest first. Ctrl-C ends the block.

    Args:
        is_service: Require an engine option, instead of defaulting to the embedded engine.
    """
    engine.select_engine(is_service=is_service)
    with exit_on(ValueError, status=ExitStatus.USAGE):
        configure_logging()
        auth = AuthConfig.load(http.host)
    limits = UploadLimits(http.max_upload_mb * MEGABYTE, http.max_pending)
    with (
        _open_port(http.host, port) as listener,
        open_selected_history(history) as store,
        open_client_factory(
            engine, is_service=is_service, timeout_s=http.timeout, retry_s=_RETRY_S
        ) as create_client,
    ):
        with create_client() as client:
            wait_for_server(client)
        connect = token = None
        if store and history.address:
            connect = partial(connect_history, history.address, store.retention_days)
            with exit_on(HistoryError, status=ExitStatus.FAILED):
                token = store.get_access_token() if auth.is_open else None
        with suppress(KeyboardInterrupt):
            yield HttpService(ServerSettings(create_client, auth, limits, connect), listener, token)


@contextmanager
def open_selected_history(
    options: HistoryOptions, *, may_be_down: bool = False
) -> Iterator[History | None]:
    """Yield the history that `options` select, or None if it is disabled."""
    address, days = options.address, options.retention_days
    if not address:
        yield None
        return
    with ExitStack() as stack:
        with exit_on(HistoryError, status=ExitStatus.FAILED):
            history = stack.enter_context(open_history(address, days, may_be_down=may_be_down))
        period = f"for {days} days" if days else "until they are deleted"
        print(f"Cases are kept in {history.database.name}, {period}.", file=sys.stderr)
        yield history


def _open_port(host: str, port: int) -> socket.socket:
    try:
        return open_listener(host, port)
    except OSError as error:
        raise CommandError(
            f"Port {port} of {host} cannot be opened: {error.strerror}. "
            "Stop the process that uses it, or choose another with --port or --host.",
            ExitStatus.FAILED,
        ) from error
