"""Exit statuses, and the error that ends a command with one."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum


class ExitStatus(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    NO_SERVER = 3
    INTERRUPTED = 130
    PIPE_CLOSED = 141


class CommandError(Exception):
    def __init__(self, message: str, status: ExitStatus) -> None:
        super().__init__(message)
        self.status = status


@contextmanager
def exit_on(*errors: type[Exception], status: ExitStatus) -> Iterator[None]:
    """End the command with the error's message and `status`, and no traceback."""
    try:
        yield
    except BrokenPipeError:
        raise
    except errors as error:
        raise CommandError(str(error), status) from error


@contextmanager
def require_extra(extra: str, status: ExitStatus, alternative: str = "") -> Iterator[None]:
    """End the command with installation advice if the block imports a missing library."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"In a clone of lungserve, run: pip install '.[{extra}]'"
        message = f"{error.name} is not installed. {advice}\n{alternative}"
        raise CommandError(message.strip(), status) from error
