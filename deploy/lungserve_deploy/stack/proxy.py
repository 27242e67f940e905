"""nginx before two upstream groups of replicas: authentication, admission control and failover."""

import json
import logging
import re
import signal
import string
import subprocess
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, start_http_server

from lungserve.repository.triton_config import Device
from lungserve.utils.concurrency import count_usable_cores
from lungserve.utils.processes import LOOPBACK, is_port_open, wait_until
from lungserve_deploy.errors import ServeError
from lungserve_deploy.stack.replica import DRAIN_TIMEOUT_S, Ports

_MAX_WORKERS = 8
_START_TIMEOUT_S = 60
_MAX_IN_FLIGHT_PER_REPLICA = {"cpu": 64, "gpu": 256}

logger = logging.getLogger(__name__)


class _Template(string.Template):
    # nginx uses the dollar sign for its own variables.
    delimiter = "@"


@dataclass(frozen=True, slots=True, kw_only=True)
class ProxyConfig:
    """`certificate` is one PEM file with the chain and the key. A limit of 0 means the default."""

    host: str
    port: int
    tls_port: int
    status_port: int
    certificate: Path | None
    token: str = field(repr=False)
    max_in_flight: int = 0
    max_bulk_in_flight: int = 0

    def __post_init__(self) -> None:
        # The token is written into nginx's config, where other characters have a meaning.
        if not re.fullmatch(r"[\w.~+/=-]{16,512}", self.token, re.ASCII):
            raise ServeError("LUNGSERVE_TOKEN must hold 16 or more letters, digits or ._~+/=-")


class Proxy:
    """`groups` holds the ports of each replica of upstream groups 0 and 1."""

    def __init__(
        self,
        config: ProxyConfig,
        directory: Path,
        groups: Sequence[Sequence[Ports]],
        device: Device,
    ) -> None:
        self.groups, self.live_group_index = groups, 0
        self._config, self._directory = config, directory
        self._process: subprocess.Popen[str] | None = None
        self._limit = config.max_in_flight or _MAX_IN_FLIGHT_PER_REPLICA[device] * len(groups[0])
        self._bulk_limit = config.max_bulk_in_flight or max(1, self._limit // 2)
        if self._bulk_limit > self._limit:
            raise ServeError(f"--max-bulk-in-flight must not exceed --max-in-flight={self._limit}.")
        self._get_marker(0).touch()
        # Started as root, nginx runs its workers as another user.
        directory.chmod(0o711)

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        registry = CollectorRegistry()
        rejections = Counter(
            "lungserve_admission_rejections",
            "Inference calls that nginx refused with RESOURCE_EXHAUSTED.",
            ["priority"],
            registry=registry,
        )
        counters = {name: rejections.labels(name) for name in ("interactive", "bulk")}
        metrics_server, _ = start_http_server(0, LOOPBACK, registry)
        path = self._directory / "nginx.conf"
        path.touch(0o600)
        path.write_text(self._render_config(metrics_server.server_port))
        self._process = process = subprocess.Popen(
            ["nginx", "-e", "stderr", "-p", self._directory, "-c", path],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )

        def read_log() -> None:
            # The access log has one line for each refused call, which holds only its priority.
            for line in map(str.rstrip, process.stdout or ()):
                if line in counters:
                    counters[line].inc()
                else:
                    logger.warning("nginx: %s", line)

        reader = threading.Thread(target=read_log, daemon=True)
        reader.start()
        port = self._config.status_port
        wait_until(lambda: not self.is_running or is_port_open(port), _START_TIMEOUT_S)
        if not self.is_running:
            reader.join(1)
            raise ServeError("nginx did not start. Its log above gives the cause.")
        logger.info("Admitting %d calls at once, %d of them bulk.", self._limit, self._bulk_limit)

    def switch_to(self, group_index: int) -> None:
        """Send every new call to that group. The rename is atomic, and needs no free space."""
        self._get_marker(self.live_group_index).rename(self._get_marker(group_index))
        self.live_group_index = group_index

    def stop(self) -> None:
        """Accept no more calls, and wait for the running ones."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()

    def _get_marker(self, group_index: int) -> Path:
        return self._directory / f"group-{group_index}"

    def _render_config(self, metrics_port: int) -> str:
        config, indices = self._config, range(len(self.groups[0]))
        tls = (
            f"listen {config.host}:{config.tls_port} ssl; "
            f'ssl_certificate "{config.certificate}"; ssl_certificate_key "{config.certificate}";'
        )
        targets = [
            {
                "targets": ["$host:$server_port"],
                "labels": {"replica": str(index), "__metrics_path__": f"/metrics/{index}"},
            }
            for index in indices
        ]
        return _Template(Path(__file__).with_name("nginx.conf").read_text()).substitute(
            asdict(config),
            worker_count=min(count_usable_cores(), _MAX_WORKERS),
            drain_timeout_s=DRAIN_TIMEOUT_S,
            limit=self._limit,
            bulk_limit=self._bulk_limit,
            max_stream_count=2 * self._limit + 128,
            tls=tls if config.certificate else "",
            upstreams="\n".join(self._render_upstreams()),
            select_group=f'set $group 0; if (-f "{self._get_marker(1)}") {{ set $group 1; }}',
            targets=json.dumps(targets),
            metrics_port=metrics_port,
            replica_metrics="\n".join(
                f"location = /metrics/{index} "
                f"{{ proxy_pass http://metrics_{index}_$group/metrics; }}"
                for index in indices
            ),
        )

    def _render_upstreams(self) -> Iterator[str]:
        for group, replicas in enumerate(self.groups):
            # A dead replica refuses connections at once on loopback, so it needs no ejection.
            grpc = " ".join(f"server {LOOPBACK}:{ports.grpc} max_fails=0;" for ports in replicas)
            http = " ".join(f"server {LOOPBACK}:{ports.http} max_fails=0;" for ports in replicas)
            yield (
                f"upstream pooled_{group} {{ zone pooled_{group} 256k; least_conn; {grpc} "
                "keepalive 256; keepalive_requests 1000000000; }"
            )
            # A retry must not reuse a connection to the dead replica. nginx 1.29.7 and later pool
            # connections by default.
            yield f"upstream retry_{group} {{ {grpc} keepalive_requests 1; }}"
            yield f"upstream http_{group} {{ {http} }}"
            for index, ports in enumerate(replicas):
                yield f"upstream metrics_{index}_{group} {{ server {LOOPBACK}:{ports.metrics}; }}"
