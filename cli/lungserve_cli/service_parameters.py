"""Option groups of the long-running commands: `gateway`, `demo` and `pacs`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from lungserve_cli.exit_status import CommandError, ExitStatus
from lungserve_cli.parameters import Seconds, build_integer_range

_MAX_RETENTION_DAYS = 36500


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class HttpOptions:
    """The options of an HTTP server, except `--port`, whose default depends on the command.

    Args:
        host: The address to listen on. Beyond loopback, set LUNGSERVE_API_TOKEN or LUNGSERVE_LOGIN.
        max_upload_mb: The size limit of a request.
        max_pending: The predictions that a worker accepts at once. The rest get status 503.
        timeout: Seconds allowed for the inference of one input.
    """

    host: str = "127.0.0.1"
    max_upload_mb: Annotated[int, build_integer_range(1, 2**16)] = 512
    max_pending: Annotated[int, build_integer_range(1, 4096)] = 64
    timeout: Seconds = 30


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class HistoryOptions:
    """Enables the case history.

    Args:
        history: Store each case in this SQLite file or at postgresql://...; with no value, in
            ~/.local/state/lungserve/history.db. Default: LUNGSERVE_HISTORY, else nothing is stored.
        history_days: Delete older cases. Default: LUNGSERVE_HISTORY_DAYS, else never.
    """

    history: Annotated[list[str] | None, Parameter(consume_multiple=(0, 1))] = None
    history_days: Annotated[int | None, build_integer_range(1, _MAX_RETENTION_DAYS)] = None

    @property
    def address(self) -> str | None:
        """The file or URL of the history, or None if it is disabled."""
        if self.history is None:
            return read_variable("LUNGSERVE_HISTORY") or None
        return (self.history[-1] or None) if self.history else get_default_history_address()

    @property
    def retention_days(self) -> int | None:
        days = self.history_days
        text = read_variable("LUNGSERVE_HISTORY_DAYS") if days is None else str(days)
        if text and not (text.isdecimal() and 1 <= int(text) <= _MAX_RETENTION_DAYS):
            raise CommandError(
                "--history-days and LUNGSERVE_HISTORY_DAYS must be an integer from 1 to "
                f"{_MAX_RETENTION_DAYS}, not {text!r}.",
                ExitStatus.USAGE,
            )
        return int(text) if text else None


def get_default_history_address() -> str:
    return read_variable("LUNGSERVE_HISTORY") or str(get_state_directory() / "history.db")


def get_state_directory() -> Path:
    # Not Path.home(), which raises for a container's user that has no entry in /etc/passwd.
    root = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(root, "lungserve")


def read_variable(name: str) -> str:
    """Compose passes an unset variable as an empty one, which Cyclopts would take for a value."""
    return os.environ.get(name, "").strip()
