"""The client's bound on its own inference calls in flight."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lungserve.engines.base import RequestContext
from lungserve.errors import OverloadedError


class InFlightLimiter:
    """Admits `limit` calls at once. Bulk calls may take half, so interactive ones find a slot."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._slots = threading.Semaphore(limit)
        self._bulk_slots = threading.Semaphore(max(1, limit // 2))

    @contextmanager
    def admit(self, context: RequestContext) -> Iterator[None]:
        """Wait for a slot for as long as the call would retry an overloaded server."""
        if context.is_bulk:
            with (
                self._acquire(self._bulk_slots, context.remaining_s),
                self._acquire(self._slots, context.remaining_s),
            ):
                yield
        else:
            timeout_s = min(context.remaining_s, context.overload_retry_timeout_s)
            with self._acquire(self._slots, timeout_s):
                yield

    @contextmanager
    def _acquire(self, slots: threading.Semaphore, timeout_s: float) -> Iterator[None]:
        if not slots.acquire(timeout=max(timeout_s, 0)):
            raise OverloadedError(
                f"The client is overloaded: it has reached max_in_flight={self._limit}."
            )
        try:
            yield
        finally:
            slots.release()
