"""Every error that the client raises, divided into input errors and server errors."""

from typing import ClassVar


class LungserveError(Exception):
    """The base class. `kind` is the stable name that JSON output carries."""

    kind: ClassVar[str]


class InputError(LungserveError):
    """This input cannot be classified. Sending it again will not help."""


class UnreadableError(InputError):
    """Missing, empty, truncated, corrupt, or holding no pixels."""

    kind = "unreadable"


class TooLargeError(InputError):
    """Exceeds a limit on bytes, pixels or frames."""

    kind = "too_large"


class NotApplicableError(InputError):
    """A valid image of an anatomy, view or quality that the models do not support."""

    kind = "not_applicable"


class ServerError(LungserveError):
    """The engine returned no result. The input may be valid."""


class OverloadedError(ServerError):
    """An admission limit refused the call for as long as it could retry."""

    kind = "overloaded"


class UnavailableError(ServerError):
    """The server cannot be reached, or cannot run the model."""

    kind = "unavailable"


class DeadlineError(ServerError):
    """The server did not answer in time."""

    kind = "timeout"


class UnauthorizedError(ServerError):
    """The token or a certificate was refused."""

    kind = "unauthorized"
