"""Prefixes input errors with the input's name. Decoders write only the predicate."""

from collections.abc import Iterator
from contextlib import contextmanager

from lungserve.errors import InputError, TooLargeError, UnreadableError


@contextmanager
def add_error_context(subject: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (f"{subject} {error}",)
        raise


@contextmanager
def translate_decoder_errors(subject: str) -> Iterator[None]:
    """Also convert to `InputError`: decoders raise nearly every built-in type on corrupt input."""
    with add_error_context(subject):
        try:
            yield
        except InputError, KeyboardInterrupt, SystemExit, GeneratorExit:
            raise
        except MemoryError as error:
            raise TooLargeError("needs more memory than is available.") from error
        except ImportError as error:
            raise UnreadableError(f"needs a decoder that failed to load: {error}.") from error
        except FileNotFoundError as error:
            raise UnreadableError("does not exist.") from error
        except PermissionError as error:
            raise UnreadableError("cannot be opened: permission denied.") from error
        # A panic in a Rust extension is not an `Exception`.
        except BaseException as error:
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            cause = " ".join(cause.split())[:200].rstrip(".")
            raise UnreadableError(f"is truncated or corrupt: {cause}.") from error
