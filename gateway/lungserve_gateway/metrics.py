"""Prometheus metrics: counts and timings, never a file name or other patient data."""

import os
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from lungserve import Client, Failure, InputError, Prediction, ServerError
from lungserve.inference.thresholds import compute_stage_score
from lungserve.model_card import BUCKETS

# Names the directory in which workers share samples. prometheus-client reads it on import.
MULTIPROCESS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_CARD_TIMEOUT_S = 1.0


class Metrics:
    """Register further metrics in `registry`. Serve `exposed_registry`, the sum over workers."""

    def __init__(self, client: Client, interfaces: tuple[str, ...]) -> None:
        self.registry = self.exposed_registry = CollectorRegistry()
        if MULTIPROCESS_VARIABLE in os.environ:
            self.exposed_registry = CollectorRegistry()
            MultiProcessCollector(self.exposed_registry)  # type: ignore[no-untyped-call]
        self.exposed_registry.register(_CardCollector(client))
        counter, histogram = self.create_counter, self._create_histogram
        self._predictions = counter(
            "predictions", "Predictions returned.", "interface", "modality", "label", "version"
        )
        self._refusals = counter("refusals", "Inputs rejected as invalid.", "interface", "kind")
        self._errors = counter("errors", "Inputs that met a server error.", "interface", "kind")
        self._steps = histogram(
            "step_seconds", "Duration of each pipeline step.", _LATENCY_BUCKETS, "step", "modality"
        )
        self._scores = histogram("score", "Stage scores.", BUCKETS, "modality", "version", "stage")
        self._novelty = histogram("novelty", "Novelty scores.", BUCKETS, "modality", "version")
        self._requests = histogram(
            "http_request_seconds", "Latency of POST /v1/predict.", _LATENCY_BUCKETS, "status"
        )
        # rate() misses the first event of a series that did not start at zero.
        for interface in interfaces:
            for metric, base_class in ((self._refusals, InputError), (self._errors, ServerError)):
                for error_class in base_class.__subclasses__():
                    metric.labels(interface, error_class.kind)

    def create_counter(self, name: str, summary: str, *labels: str) -> Counter:
        return Counter(f"lungserve_{name}", summary, labels, registry=self.registry)

    def create_outcome_counter(self, name: str, summary: str, values: tuple[str, ...]) -> Counter:
        """Return a counter with an `outcome` label, initialized to zero for each of `values`."""
        counter = self.create_counter(name, summary, "outcome")
        for value in values:
            counter.labels(value)
        return counter

    def record_result(self, result: Prediction | Failure, interface: str) -> None:
        if isinstance(result, Failure):
            counter = self._errors if isinstance(result.error, ServerError) else self._refusals
            counter.labels(interface, result.error.kind).inc()
            return
        modality, version = result.modality, result.model.version
        self._predictions.labels(interface, modality, result.label, version).inc()
        self._novelty.labels(modality, version).observe(result.novelty)
        for step, seconds in result.timings.items():
            self._steps.labels(step, modality).observe(seconds)
        # Whether or not the decision reached the stage, as in the card's distributions.
        for stage in result.card.stages:
            score = compute_stage_score(stage, result.probabilities)
            self._scores.labels(modality, version, stage.name).observe(score)

    def record_request(self, status: int, seconds: float) -> None:
        self._requests.labels(status).observe(seconds)

    def _create_histogram(
        self, name: str, summary: str, buckets: tuple[float, ...], *labels: str
    ) -> Histogram:
        return Histogram(
            f"lungserve_{name}", summary, labels, buckets=buckets, registry=self.registry
        )


class _CardCollector(Collector):
    """Fetches the cards at each scrape, so that every worker reports the live versions."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            cards = self._client.cards(_CARD_TIMEOUT_S)
        except ServerError:
            cards = {}
        yield GaugeMetricFamily("lungserve_ready", "1 if the engine serves a model.", bool(cards))
        summary = "Fraction of the card's held-out cases at or below le."
        labels = ["modality", "version", "le"]
        novelty = GaugeMetricFamily("lungserve_card_novelty_share", summary, labels=labels)
        scores = GaugeMetricFamily("lungserve_card_score_share", summary, labels=[*labels, "stage"])
        for model, card in cards.items():
            for name, fractions in card.distributions.items():
                for bucket, fraction in zip(BUCKETS, fractions, strict=False):
                    values = [model.name, model.version, floatToGoString(bucket)]  # type: ignore[no-untyped-call]
                    if name == "novelty":
                        novelty.add_metric(values, fraction)
                    else:
                        scores.add_metric([*values, name], fraction)
        yield from (novelty, scores)
