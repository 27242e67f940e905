"""The error type of this package."""


class ServeError(Exception):
    """A server cannot be started or changed. The message names the cause and the fix."""
