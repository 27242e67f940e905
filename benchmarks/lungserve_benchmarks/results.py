"""The results of a benchmark. The field names are the format of `--json`."""

import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Self

from pydantic import BaseModel, computed_field

from lungserve.utils.concurrency import count_usable_cores
from lungserve.utils.tables import format_table

_LIBRARIES = ("lungserve", "onnxruntime", "onnxruntime-gpu", "tensorflow")


class Measurement(BaseModel):
    name: str
    value: float
    is_ours: bool = False
    p99_ms: float | None = None
    detail: str = ""


def convert_durations(durations_s: Mapping[str, float]) -> list[Measurement]:
    """Return measurements in milliseconds."""
    return [
        Measurement(name=name, value=1000 * duration_s, is_ours=name.startswith("lungserve"))
        for name, duration_s in durations_s.items()
    ]


class DerivedMetric(BaseModel):
    """A value that is computed from the measurements, with its target if it has one."""

    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most

    def to_text(self) -> str:
        target = f"at most {self.at_most}" if self.at_least is None else f"at least {self.at_least}"
        verdict = "" if self.met is None else f" ({target}: {'met' if self.met else 'MISSED'})"
        return f"  {self.name}: {self.value:,.2f}{verdict}"


class Comparison(BaseModel):
    """`key` names the plot's file. With `has_ratios`, values are also shown over the first."""

    key: str
    title: str
    unit: str
    sides: list[Measurement]
    claims: list[DerivedMetric] = []
    has_ratios: bool = True

    def to_text(self) -> str:
        rows = []
        for row in self.sides:
            ratio = f"{row.value / self.sides[0].value:.2f}" if self.has_ratios else ""
            p99 = "" if row.p99_ms is None else f"p99 {row.p99_ms:.1f} ms"
            rows.append([row.name, f"{row.value:.2f}", ratio, p99, row.detail])
        table = format_table([self.title, self.unit, "ratio" * self.has_ratios, "", ""], rows)
        return "\n".join([table, *(metric.to_text() for metric in self.claims)])

    def write_plot(self, directory: Path) -> None:
        # Only --plots needs Matplotlib.
        from lungserve_loadtest.report.plots import plot_bars

        values = {row.name: row.value for row in self.sides}
        svg = plot_bars(
            self.title, self.unit, values, [row.name for row in self.sides if row.is_ours]
        )
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"{self.key}.svg").write_text(svg, encoding="utf-8")


class Results(BaseModel):
    processor: str
    cores: int
    device: str
    versions: dict[str, str]
    comparisons: list[Comparison] = []

    @classmethod
    def describe_machine(cls, device: str) -> Self:
        processor, versions = platform.machine(), {"python": platform.python_version()}
        with suppress(OSError, IndexError):
            processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
        for name in _LIBRARIES:
            with suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        cores = count_usable_cores()
        return cls(processor=processor, cores=cores, device=device, versions=versions)
