"""A queue of named items with individual due times, so that a failing item blocks no other."""

import threading
import time
from collections import Counter

from lungserve.utils.backoff import compute_backoff

INITIAL_BACKOFF_S = 1.0


class WorkQueue:
    """Gives each name to one thread at a time. It is rebuilt from the spool at every start."""

    def __init__(self, max_backoff_s: float) -> None:
        self._max_backoff_s = max_backoff_s
        self._changed = threading.Condition()
        self._due_times: dict[str, float] = {}
        self._active: set[str] = set()
        self._retry_counts: Counter[str] = Counter()
        self.closed = threading.Event()

    def put(self, name: str, delay_s: float = 0) -> None:
        """Add or reschedule `name`. If it is active, it is returned again after its release."""
        with self._changed:
            self._due_times[name] = time.monotonic() + delay_s
            self._changed.notify_all()

    def get(self, *, block: bool = True) -> str | None:
        """Return the most overdue name. None once closed, or if none is due and not `block`."""
        with self._changed:
            while not self.closed.is_set():
                idle = (name for name in self._due_times if name not in self._active)
                name = min(idle, key=self._due_times.__getitem__, default=None)
                if name and self._due_times[name] <= time.monotonic():
                    del self._due_times[name]
                    self._active.add(name)
                    return name
                if not block:
                    break
                self._changed.wait(self._due_times[name] - time.monotonic() if name else None)
        return None

    def release(self, name: str, *, retry: bool = False) -> None:
        """End the work on `name`. With `retry`, it is due again after an exponential backoff."""
        with self._changed:
            self._active.discard(name)
            retry_index = self._retry_counts.pop(name, 0)
            if retry:
                self._retry_counts[name] = retry_index + 1
                delay_s = compute_backoff(retry_index, INITIAL_BACKOFF_S, self._max_backoff_s)
                self._due_times.setdefault(name, time.monotonic() + delay_s)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.closed.set()
            self._changed.notify_all()
