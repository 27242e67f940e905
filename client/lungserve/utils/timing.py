"""Durations of the steps of one prediction."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

Step = Literal["read", "preprocess", "infer"]


class Stopwatch:
    """Accumulates the seconds spent in each step. Not thread-safe."""

    def __init__(self) -> None:
        self.seconds: dict[Step, float] = dict.fromkeys(get_args(Step), 0.0)

    @contextmanager
    def measure(self, step: Step) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[step] += time.perf_counter() - start
