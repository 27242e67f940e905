"""Server-side metrics of a run: Triton's batch sizes and queue times, and memory."""

import socket
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import psutil
import urllib3
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import InferenceServerClient
from tritonclient.utils import InferenceServerException
from urllib3.exceptions import HTTPError
from urllib3.util import Url

from lungserve.engines.triton.connection import open_connection
from lungserve_loadtest.errors import ConfigError
from lungserve_loadtest.workload.targets import Target

# Keyed by a model's name and a value of `_COUNTER_NAMES`.
type Counters = Counter[tuple[str, str]]
# By replica, a function that reads its counters.
type Sources = Mapping[str, Callable[[], Counters]]

_COUNTER_NAMES = {
    "nv_inference_count": "images",
    "nv_inference_exec_count": "batches",
    "nv_inference_request_success": "requests",
    "nv_inference_queue_duration_us": "queue_us",
}
_MEMORY_KEY = ("", "memory")
_TIMEOUT_S = 5


@dataclass(frozen=True, slots=True)
class Reading:
    """The increase of all replicas' counters since the last reading. `time` is monotonic."""

    time: float
    counters: Counters
    memory_mb: float | None
    restart_count: int = 0


def measure_memory_mb(pid: int) -> float:
    """Return the proportional set size (PSS) of process `pid` and its descendants."""
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.rss)
    return total / 1e6


def discover_metrics_sources(addresses: Sequence[str]) -> Sources:
    """Return a source for each IP address of a name, and for each entry of a `/targets` list."""
    sources = {}
    for address in addresses:
        try:
            url = urllib3.util.parse_url(address if "://" in address else f"http://{address}")
            path = (url.path or "").rstrip("/") or "/metrics"
            for replica in _list_replica_urls(url._replace(path=path)):
                if not _scrape_counters(replica.url):
                    raise ValueError("it has none of Triton's metrics")
                sources[replica.url] = partial(_scrape_counters, replica.url)
        except (OSError, ValueError, LookupError, HTTPError) as error:
            raise ConfigError(f"cannot read metrics at {address}: {error}") from error
    return sources


def open_grpc_sources(target: Target) -> Sources:
    """Return sources that use Triton's statistics RPC, which needs no second address."""
    credentials = target.load_credentials()
    return {
        url: partial(_fetch_counters, open_connection(url, credentials), credentials.headers)
        for url in target.urls
    }


class Monitor:
    """Polls `sources`. Memory is that of the processes `pids`, else the mean of the hosts'."""

    def __init__(
        self, sources: Sources, pids: Sequence[int] = (), *, may_be_balanced: bool = False
    ) -> None:
        self._sources, self._pids, self._may_be_balanced = sources, pids, may_be_balanced
        self._latest: dict[str, Counters] = {}
        self._is_inconsistent = False

    @property
    def replica_count(self) -> int:
        return 0 if self._is_inconsistent else len(self._latest)

    @contextmanager
    def record_readings(self) -> Iterator[list[Reading]]:
        """Yield a list that receives a reading every second, and a final one on exit."""
        readings: list[Reading] = []
        stop = threading.Event()

        def poll_sources() -> None:
            start = time.monotonic()
            while not stop.wait(1 - (time.monotonic() - start) % 1):
                readings.append(self._take_reading())

        self._latest.clear()
        self._take_reading()
        thread = threading.Thread(target=poll_sources, daemon=True)
        thread.start()
        try:
            yield readings
        finally:
            stop.set()
            thread.join()
        readings.append(self._take_reading())
        if self._is_inconsistent:
            readings.clear()

    def _take_reading(self) -> Reading:
        increase: Counters = Counter()
        restart_count = 0
        for name, read_counters in self._sources.items():
            # A replica that is down is counted once it responds again.
            with suppress(HTTPError, InferenceServerException):
                current = read_counters()
                previous, self._latest[name] = self._latest.get(name, current), current
                # Counters decrease on a restart, and when a load balancer switches replicas.
                decreased = bool((previous - current).keys() - {_MEMORY_KEY})
                self._is_inconsistent |= decreased and self._may_be_balanced
                restart_count += decreased
                increase += current if decreased else current - previous
        del increase[_MEMORY_KEY]
        hosts_mb = [host[_MEMORY_KEY] / 1e6 / len(self._latest) for host in self._latest.values()]
        memory_mb = sum(map(measure_memory_mb, self._pids) if self._pids else hosts_mb)
        return Reading(time.monotonic(), increase, memory_mb or None, restart_count)


def _list_replica_urls(url: Url) -> list[Url]:
    if url.path == "/targets":
        # Prometheus's HTTP service discovery, which the Compose stack's proxy serves.
        groups = urllib3.request("GET", url.url, timeout=_TIMEOUT_S, retries=False).json()
        return [url._replace(path=group["labels"]["__metrics_path__"]) for group in groups]
    if url.scheme == "https":
        return [url]
    by_family = defaultdict(set)
    for family, *_, address in socket.getaddrinfo((url.host or "").strip("[]"), url.port):
        by_family[family].add(str(address[0]))
    # One family only, so that a dual-stack replica is not counted twice.
    hosts = by_family[socket.AF_INET] or {f"[{ip}]" for ip in by_family[socket.AF_INET6]}
    return [url._replace(host=host) for host in sorted(hosts)]


def _scrape_counters(url: str) -> Counters:
    response = urllib3.request("GET", url, timeout=_TIMEOUT_S, retries=False)
    if response.status != 200:
        raise HTTPError(f"status {response.status}")
    counters: Counters = Counter()
    for family in text_string_to_metric_families(response.data.decode()):
        for sample in family.samples:
            if family.name in _COUNTER_NAMES:
                counters[sample.labels["model"], _COUNTER_NAMES[family.name]] += int(sample.value)
            elif family.name == "nv_cpu_memory_used_bytes":
                counters[_MEMORY_KEY] = int(sample.value)
    return counters


def _fetch_counters(triton: InferenceServerClient, headers: Mapping[str, str]) -> Counters:
    counters: Counters = Counter()
    response = triton.get_inference_statistics(headers=headers, client_timeout=_TIMEOUT_S)
    for model in response.model_stats:
        counters[model.name, "images"] += model.inference_count
        counters[model.name, "batches"] += model.execution_count
        counters[model.name, "requests"] += model.inference_stats.queue.count
        counters[model.name, "queue_us"] += model.inference_stats.queue.ns // 1000
    return counters
