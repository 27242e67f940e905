"""Throughput from file to prediction, against the paper's VGG19 pipeline on the same files."""

import math
from collections.abc import Callable, Iterator

from lungserve_benchmarks.baselines.vgg19 import PaperPipeline
from lungserve_benchmarks.context import Context
from lungserve_benchmarks.results import Comparison, DerivedMetric, Measurement
from lungserve_benchmarks.timing import time_interleaved

_BASELINE, _BULK = "paper: VGG19, sequential", "lungserve: predict_many"
# Sizes the bulk job so that filling and draining the pipeline is negligible.
_BULK_IMAGES_PER_SECOND = 70


def run_scenario(context: Context) -> Iterator[Comparison]:
    client, config, paths = context.client, context.config, context.stage_counts
    is_same_cpu, pipeline = not (config.url or context.cuda), PaperPipeline()
    repeat_count = math.ceil(_BULK_IMAGES_PER_SECOND * config.round_duration_s / len(paths))

    def predict_in_bulk() -> None:
        for result in client.predict_many(list(paths) * repeat_count):
            if result.error:
                raise result.error

    variants: dict[str, Callable[[], object]] = {
        _BASELINE: lambda: [pipeline.predict(path, count) for path, count in paths.items()],
        "lungserve: predict, sequential": lambda: [client.predict(path) for path in paths],
        "lungserve: the same, modality given": lambda: [
            client.predict(path, modality="xray") for path in paths
        ],
        _BULK: predict_in_bulk,
    }
    rates = {
        name: len(paths) * (repeat_count if name == _BULK else 1) / duration_s
        for name, duration_s in time_interleaved(variants, config.round_count).items()
    }
    speedup, target = rates[_BULK] / rates[_BASELINE], 50 if is_same_cpu else None
    yield Comparison(
        key="paper",
        title="Against the paper's pipeline" + ("" if is_same_cpu else ", on other hardware"),
        unit="images/s",
        sides=[
            Measurement(name=name, value=rates[name], is_ours=name != _BASELINE) for name in rates
        ],
        claims=[DerivedMetric(name="throughput over the paper's", value=speedup, at_least=target)],
    )
