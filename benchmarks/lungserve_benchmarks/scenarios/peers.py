"""Throughput from file to prediction against each peer, at equal concurrency on the same cores."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lungserve.utils.concurrency import count_usable_cores
from lungserve_benchmarks.context import Context
from lungserve_benchmarks.peers.handler import Handler, PeerConfig
from lungserve_benchmarks.peers.launcher import COMMANDS, install_peers, start_peer
from lungserve_benchmarks.results import Comparison, DerivedMetric, Measurement
from lungserve_benchmarks.timing import Round, run_closed_loop, summarize_rounds
from lungserve_loadtest.errors import ConfigError, MeasurementError
from lungserve_loadtest.workload.targets import Response, parse_prediction

type ExpectedResponses = Sequence[tuple[Path, Response]]

_TITLES = {
    "paper": "Peers with the FP32 model and the paper's preprocessing",
    "ours": "Peers with lungserve's model and preprocessing",
}
_CONCURRENCY = 4 * count_usable_cores()
_SMALL_BATCH_SIZE, _LARGE_BATCH_SIZE = 2, 8
_WARM_UP_CALLS_PER_WORKER = 40


def run_scenario(context: Context) -> Iterator[Comparison]:
    config = context.config
    assert config.peers_directory
    if context.cuda:
        raise ConfigError("the peers run on the CPU, so set LUNGSERVE_TRITON_RUNTIME=cpu.")
    repository, version = context.triton.repository, context.xray_version
    ours = PeerConfig(variant="ours", repository=repository, version=version)
    fp32_path = (config.fp32_model or ours.graph_path).absolute()
    if any(name in fp32_path.read_bytes() for name in (b"QuantizeLinear", b"QLinearConv")):
        raise MeasurementError(f"{fp32_path} is quantized. Name the FP32 model with --fp32-model.")
    paper = ours.model_copy(update={"variant": "paper", "custom_graph": fp32_path})
    python, paths = install_peers(config.peers_directory), list(context.stage_counts)
    our_responses = _compute_responses(ours, paths)

    def predict_file(path: Path) -> Mapping[str, Any]:
        # The modality is given, because the peers serve only this model.
        return context.client.predict(path, modality="xray").to_dict()

    for base in (paper, ours):
        expected, rows, rounds = _compute_responses(base, paths), [], []
        for peer in COMMANDS:
            rows.append(_tune_peer(context, python, peer, base, expected))
            # Interleaved with the peers, so that background load affects both equally.
            rounds.append(_run_round(predict_file, our_responses, config.round_duration_s))
        yield _build_comparison(base.variant, rows, summarize_rounds("lungserve", rounds))


def _compute_responses(config: PeerConfig, paths: Sequence[Path]) -> ExpectedResponses:
    handler = Handler(config)
    return [
        (path, parse_prediction(handler.infer([handler.preprocess(path.read_bytes())])[0]))
        for path in paths
    ]


def _tune_peer(
    context: Context, python: Path, peer: str, base: PeerConfig, expected: ExpectedResponses
) -> Measurement:
    """Try one worker per core and one for all cores, then the faster with larger batches."""
    cores, duration_s = count_usable_cores(), context.config.round_duration_s
    results: dict[tuple[int, int], Measurement] = {}

    def measure_peer(worker_count: int, batch_size: int) -> None:
        threads = {"worker_count": worker_count, "thread_count": cores // worker_count}
        config = base.model_copy(update=threads | {"batch_size": batch_size})
        with start_peer(python, peer, config, expected[0][0].read_bytes()) as send:
            run_round = partial(_run_round, lambda path: send(path.read_bytes()), expected)
            # Other workers may still be starting, and BentoML's batcher adapts to the first calls.
            call_count = 0
            while call_count < _WARM_UP_CALLS_PER_WORKER * worker_count:
                call_count += run_round(duration_s / 3).latencies.total()
            rounds = [run_round(duration_s)]
            # Only the fastest setting so far gets the remaining rounds.
            if all(rounds[0].rate > row.value for row in results.values()):
                rounds += [run_round(duration_s) for _ in range(context.config.round_count - 1)]
        detail = f"workers {worker_count}, max batch size {batch_size}"
        row = results[worker_count, batch_size] = summarize_rounds(peer, rounds, detail)
        print(f"  {peer}, {detail}: {row.value:.1f} images/s", file=sys.stderr)

    for worker_count in sorted({cores, 1}, reverse=True):
        measure_peer(worker_count, _SMALL_BATCH_SIZE)
    measure_peer(max(results, key=lambda key: results[key].value)[0], _LARGE_BATCH_SIZE)
    return max(results.values(), key=lambda row: row.value)


def _run_round(
    predict: Callable[[Path], Mapping[str, Any]], expected: ExpectedResponses, duration_s: float
) -> Round:
    def predict_and_check(number: int) -> None:
        path, response = expected[number % len(expected)]
        if not parse_prediction(predict(path)).matches(response):
            raise MeasurementError("a response differed from that of the same steps in process.")

    return run_closed_loop(predict_and_check, _CONCURRENCY, duration_s)


def _build_comparison(variant: str, peers: list[Measurement], ours: Measurement) -> Comparison:
    best, *_ = peers = sorted(peers, key=lambda row: -row.value)
    speedup, p99_ratio = ours.value / best.value, (ours.p99_ms or 0) / (best.p99_ms or 1)
    minimum, maximum = (2, 1) if variant == "paper" else (1, None)
    return Comparison(
        key=f"peers-{variant}",
        title=f"{_TITLES[variant]}, concurrency {_CONCURRENCY}",
        unit="images/s",
        sides=[*peers, ours],
        claims=[
            DerivedMetric(name=f"throughput over {best.name}'s", value=speedup, at_least=minimum),
            DerivedMetric(name=f"p99 over {best.name}'s", value=p99_ratio, at_most=maximum),
        ],
    )
