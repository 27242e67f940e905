"""Batching settings, and a temporary copy of a model repository that has them."""

import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lungserve.repository.model_repository import TUNING_FILE, ModelRepository


@dataclass(frozen=True, slots=True)
class Tuning:
    """Overrides of a model's Triton config. None keeps the repository's value."""

    max_batch_size: int | None = None
    queue_delay_ms: float | None = None
    instances: int | None = None

    def __str__(self) -> str:
        delay = f"delay {self.queue_delay_ms or 0:g} ms"
        return f"batch {self.max_batch_size}, {delay}, instances {self.instances}"

    def to_pbtxt(self) -> str:
        delay_us = None if self.queue_delay_ms is None else round(1000 * self.queue_delay_ms)
        lines = {
            "max_batch_size: %d": self.max_batch_size,
            "instance_group { count: %d }": self.instances,
            "dynamic_batching { max_queue_delay_microseconds: %d }": delay_us,
        }
        return "\n".join(line % value for line, value in lines.items() if value is not None)


@contextmanager
def copy_with_tuning(repository: Path, models: Collection[str], tuning: Tuning) -> Iterator[Path]:
    """Yield a copy of `repository` with `tuning` appended to the tuning file of `models`."""
    with tempfile.TemporaryDirectory(prefix="lungserve-models-") as directory:
        shutil.copytree(repository, directory, dirs_exist_ok=True, copy_function=shutil.copyfile)
        for model in models:
            # The last value of a field takes precedence.
            text = f"{ModelRepository(repository).read_tuning(model)}\n{tuning.to_pbtxt()}\n"
            Path(directory, model, TUNING_FILE).write_text(text, encoding="utf-8")
        yield Path(directory)
