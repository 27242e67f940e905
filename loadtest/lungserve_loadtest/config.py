"""The options of a load test, and the rules for combining them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lungserve_loadtest.errors import ConfigError
from lungserve_loadtest.report.schema import LoadSettings, Slos
from lungserve_loadtest.tuning import Tuning

type Address = tuple[str, int]

_DEFAULT_DURATIONS_S = {"soak": 1200, "search": 10, "sweep": 5}


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadTestConfig:
    """The flags of `lungserve loadtest`. Without `url`, a private Triton is started.

    Raises:
        ConfigError: Two options conflict, or one of `paths` does not exist.
    """

    paths: Sequence[Path] = ()
    url: str | None = None
    model_repository: Path | None = None
    target: str = "tensor"
    shape: str | None = None
    rate: float = 10
    peak_rate: float | None = None
    duration_s: float | None = None
    mix: Mapping[str, float] = field(default_factory=dict)
    batch_size: int = 1
    poisson: bool = False
    timeout_s: float = 10
    slos: Slos = field(default_factory=Slos)
    baseline_path: Path | None = None
    tolerance: float = 0.2
    json_path: Path | None = None
    metrics_addresses: Sequence[str] = ()
    local_worker_count: int = 1
    remote_worker_count: int = 0
    web_address: Address | None = None
    listen_address: Address | None = None
    master_address: Address | None = None
    tunings: Sequence[Tuning] = ()

    def __post_init__(self) -> None:
        self._validate_shape()
        if self.batch_size > 1 and self.target != "tensor":
            raise ConfigError(f"--batch requires --target tensor, not {self.target}.")
        baseline, output = self.baseline_path, self.json_path
        if baseline and output and baseline.resolve() == output.resolve():
            raise ConfigError(f"--json would overwrite the baseline {baseline}.")
        if self.web_address and (self.shape or baseline):
            raise ConfigError("--web takes its rate from the web UI: omit --shape and --baseline.")
        if self.master_address and not self.url:
            raise ConfigError("--join requires the server's --url.")
        if not (self.local_worker_count or self.remote_worker_count):
            raise ConfigError("--processes 0 requires --expect-workers.")
        if missing := [path for path in self.paths if not path.exists()]:
            raise ConfigError(f"{missing[0]} does not exist.")

    def build_settings(self, mix: dict[str, float]) -> LoadSettings:
        """Resolve the defaults that depend on the shape. `mix` is the workload's."""
        shape = "web" if self.web_address else self.shape or "steady"
        return LoadSettings(
            target=self.target,
            shape="search" if shape == "sweep" else shape,
            rate=self.rate,
            peak=(self.peak_rate or 5 * self.rate) if shape == "spike" else 0,
            duration_s=self.duration_s or _DEFAULT_DURATIONS_S.get(shape, 30),
            mix=mix,
            batch=self.batch_size,
            poisson=self.poisson,
        )

    def _validate_shape(self) -> None:
        shape, slos = self.shape, self.slos
        if shape in ("search", "sweep"):
            if not (slos.p50_ms or slos.p95_ms or slos.p99_ms):
                raise ConfigError(f"--shape {shape} requires a latency SLO, such as --p99 250.")
            if slos.allow_overload:
                raise ConfigError(f"omit --allow-overload: a {shape} would pass refused requests.")
        if shape == "sweep":
            if self.url:
                raise ConfigError("--shape sweep restarts Triton, so it requires --local.")
            if self.baseline_path:
                raise ConfigError("--shape sweep takes no --baseline.")
            if any(self.batch_size > (tuning.max_batch_size or 0) for tuning in self.tunings):
                raise ConfigError(f"--batch {self.batch_size} exceeds one of --batch-sizes.")
        if shape == "soak" and self.url and not self.metrics_addresses:
            raise ConfigError("--shape soak checks the server's memory, so it requires --metrics.")
        if self.peak_rate and shape != "spike":
            raise ConfigError("--peak requires --shape spike.")
