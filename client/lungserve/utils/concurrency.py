"""CPU limits, and an ordered, bounded parallel map. Decoders, OpenCV and gRPC release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path


def count_usable_cores() -> int:
    """Return the number of cores that this process may use, a container's quota included."""
    core_count = os.process_cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        core_count = min(core_count, max(1, quota // period))
    return core_count


def map_in_order[T, R](function: Callable[[T], R], items: Iterable[T]) -> Generator[R]:
    """Map on threads, reading at most 64 items ahead of the consumer.

    If iterating `items` raises, the results of the earlier items are yielded first.
    """
    # More threads than cores, because each spends part of its time waiting for the server.
    worker_count = min(32, 2 * count_usable_cores() + 2)
    pending: deque[Future[R]] = deque()
    executor = ThreadPoolExecutor(worker_count, thread_name_prefix="lungserve")
    iteration_error = None

    def iterate_items() -> Iterator[T]:
        nonlocal iteration_error
        try:
            yield from items
        except Exception as error:
            iteration_error = error

    try:
        for item in iterate_items():
            pending.append(executor.submit(function, item))
            while pending and (len(pending) >= 2 * worker_count or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
        if iteration_error:
            raise iteration_error
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
