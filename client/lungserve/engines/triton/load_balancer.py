"""Round-robin order over replicas, with ejection of those that time out."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lungserve.engines.triton.replica import Replica

_MIN_EJECTION_S, _MAX_EJECTION_S = 10.0, 300.0


class _Ejection(NamedTuple):
    # The key of the call that timed out.
    key: str | None = None
    end_time: float = -math.inf
    duration_s: float = 0.0


class LoadBalancer:
    def __init__(self, replicas: Sequence[Replica]) -> None:
        self.replicas = list(replicas)
        self._counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._ejections = dict.fromkeys(replicas, _Ejection())

    def order_replicas(self, key: str) -> list[Replica]:
        """Return all replicas in the order in which to try them, with ejected ones last.

        Each `key` rotates separately. With one counter, alternating router and classifier calls
        would each stay on one of two replicas.
        """
        first = next(self._counters[key]) % len(self.replicas)
        return sorted(self.replicas[first:] + self.replicas[:first], key=self.is_ejected)

    def eject(self, replica: Replica, key: str) -> None:
        """Move `replica` to the end of the order, for twice as long as the last time."""
        if not self.is_ejected(replica):
            last_duration_s = self._ejections[replica].duration_s
            duration_s = min(max(2 * last_duration_s, _MIN_EJECTION_S), _MAX_EJECTION_S)
            self._ejections[replica] = _Ejection(key, time.monotonic() + duration_s, duration_s)

    def restore(self, replica: Replica, key: str) -> None:
        """Clear an ejection for `key` only: one model can hang while the others answer."""
        if self._ejections[replica].key == key:
            self._ejections[replica] = _Ejection()

    def is_ejected(self, replica: Replica) -> bool:
        return time.monotonic() < self._ejections[replica].end_time
