"""The PACS service's Prometheus metrics, in addition to those of its predictions."""

import time
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from lungserve_gateway.metrics import Metrics
from lungserve_gateway.pacs.spool import DATA_DIRECTORIES, Spool


class PacsMetrics(Collector):
    def __init__(self, metrics: Metrics, spool: Spool) -> None:
        self._spool = spool
        self.instances = metrics.create_outcome_counter(
            "pacs_instances",
            "Instances received.",
            ("stored", "ignored", "not_applicable", "spool_full", "invalid"),
        )
        self.inputs = metrics.create_outcome_counter(
            "pacs_inputs",
            "Attempts to process an image or a series.",
            ("reported", "resent", "not_applicable", "failed", "postponed"),
        )
        self.deliveries = metrics.create_outcome_counter(
            "pacs_deliveries", "Attempts to send a result.", ("delivered", "refused", "unreachable")
        )
        self.rejected_associations = metrics.create_counter(
            "pacs_rejected_associations", "Associations from SCUs that are not allowed."
        )
        metrics.registry.register(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        prefix, spool = "lungserve_pacs_spool", self._spool
        yield GaugeMetricFamily(f"{prefix}_bytes", "Size of the spool.", spool.measure_size())
        yield GaugeMetricFamily(f"{prefix}_limit_bytes", "Limit of the spool.", spool.limit_bytes)
        counts = GaugeMetricFamily(f"{prefix}_items", "Number of entries.", labels=["folder"])
        ages = GaugeMetricFamily(f"{prefix}_oldest_seconds", "Greatest age.", labels=["folder"])
        for directory in DATA_DIRECTORIES:
            entries = spool.list_entries(directory)
            counts.add_metric([directory], len(entries))
            ages.add_metric([directory], time.time() - entries[0][0] if entries else 0)
        yield from (counts, ages)
