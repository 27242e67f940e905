"""Preprocessed tensors through Triton, against bare ONNX Runtime on the same cores or GPU.

Each contender is tried briefly in several variants, and then measured in its best one.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial

from lungserve.engines.embedded.onnx_runner import create_session
from lungserve.utils.concurrency import count_usable_cores
from lungserve.utils.types import Array
from lungserve_benchmarks.baselines.bare_model import get_baseline_name, load_model
from lungserve_benchmarks.context import Context
from lungserve_benchmarks.results import Comparison, DerivedMetric, Measurement
from lungserve_benchmarks.tensor_load import TensorLoad, select_batch
from lungserve_benchmarks.timing import Round, run_closed_loop, summarize_rounds
from lungserve_loadtest.tuning import Tuning, copy_with_tuning
from lungserve_loadtest.workload.examples import make_tensors

# A description, and a function that runs a round of the given duration.
type Variant = tuple[str, Callable[[float], Round]]

_BATCHES, _SINGLE = "Triton: batches", "Triton: single images"
_IMAGE_COUNT = 8
_GPU_MAX_P99_MS = 25
_GPU_CONCURRENCIES = (16, 32, 48, 64, 96, 128, 192, 256)


def run_scenario(context: Context) -> Iterator[Comparison]:
    config, cuda, graph = context.config, context.cuda, context.read_xray_graph()
    batch_sizes = config.batch_sizes or ((32, 64, 128) if cuda else (4, 8))
    process_count = config.process_count or (max(1, count_usable_cores() // 2) if cuda else 1)
    images = make_tensors(_IMAGE_COUNT, context.client.card("xray").preprocessing.size)
    (expected,) = create_session(graph, 1).run(["probabilities"], {"image": images})
    variants = _list_bare_variants(graph, images, batch_sizes, cuda=cuda)
    bare = _measure_best(context, get_baseline_name(cuda=cuda), variants)
    with closing(TensorLoad(process_count, images, expected)) as load:
        results = [
            _measure_triton(context, load, batch_sizes, count)
            for count in config.instance_counts or (None,)
        ]
    batches, single = (_select_best(rows, cuda=cuda) for rows in zip(*results, strict=True))
    name, ratio = "Triton's rate over the bare rate", batches.value / bare.value
    metrics = [DerivedMetric(name=name, value=ratio, at_least=None if cuda else 0.9)]
    if cuda:
        metrics += [
            DerivedMetric(name=_BATCHES, value=batches.value, at_least=20_000),
            DerivedMetric(name=_SINGLE, value=single.value, at_least=10_000),
            DerivedMetric(name="their p99", value=single.p99_ms or 0, at_most=_GPU_MAX_P99_MS),
        ]
    yield Comparison(
        key="tensors-gpu" if cuda else "tensors",
        title="Preprocessed tensors",
        unit="images/s",
        sides=[bare, batches, single],
        claims=metrics,
    )


def _list_bare_variants(
    graph: bytes, images: Array, batch_sizes: Sequence[int], *, cuda: bool
) -> Iterator[Variant]:
    cores = count_usable_cores()
    # On a GPU, one session copies its batch while the other computes.
    for count in (1, 2) if cuda else sorted({1, cores}):
        models = [load_model(graph, cores // count or 1, cuda=cuda) for _ in range(count)]
        for size in batch_sizes if cuda else sorted({1, 2, *batch_sizes}):
            run_round = partial(_run_bare_round, models, select_batch(images, 0, size))
            yield f"{count} sessions, batch size {size}", run_round


def _run_bare_round(
    models: Sequence[Callable[[Array], object]], batch: Array, duration_s: float
) -> Round:
    for run_model in models:
        # On a GPU, the first call with a shape selects its kernels.
        run_model(batch)
    idle_models = list(models)

    def run_idle_model(_: int) -> None:
        run_model = idle_models.pop()
        run_model(batch)
        idle_models.append(run_model)

    return run_closed_loop(run_idle_model, len(models), duration_s, len(batch))


def _measure_triton(
    context: Context, load: TensorLoad, batch_sizes: Sequence[int], instances: int | None
) -> tuple[Measurement, Measurement]:
    # A GPU needs larger batches than the default config allows.
    tuning = Tuning(max_batch_size=max(batch_sizes) if context.cuda else None, instances=instances)
    with (
        copy_with_tuning(context.triton.repository, ["xray"], tuning) as repository,
        context.launcher.start_triton(repository) as triton,
    ):

        def build_variant(size: int, concurrency: int) -> Variant:
            prefix = f"{instances} instances, " if instances else ""
            run_round = partial(load.run_round, triton.url, size, concurrency)
            return f"{prefix}concurrency {concurrency}, batch size {size}", run_round

        cores, count = count_usable_cores(), instances or 1
        batches = [build_variant(size, factor * count) for size in batch_sizes for factor in (2, 4)]
        concurrencies = _GPU_CONCURRENCIES if context.cuda else (2 * cores, 8 * cores)
        single = [build_variant(1, concurrency) for concurrency in concurrencies]
        return _measure_best(context, _BATCHES, batches), _measure_best(context, _SINGLE, single)


def _measure_best(context: Context, name: str, variants: Iterable[Variant]) -> Measurement:
    duration_s, trials = context.config.round_duration_s, []
    for detail, run_round in variants:
        row = summarize_rounds(name, [run_round(duration_s / 3)], detail)
        metrics = f"{row.value:,.0f} images/s, p99 {row.p99_ms or 0:.1f} ms"
        print(f"  {name}, {row.detail}: {metrics}", file=sys.stderr)
        trials.append((row, detail, run_round))
    best = _select_best([row for row, *_ in trials], cuda=context.cuda)
    _, detail, run_round = next(trial for trial in trials if trial[0] is best)
    rounds = [run_round(duration_s) for _ in range(context.config.round_count)]
    return summarize_rounds(name, rounds, detail)


def _select_best(rows: Sequence[Measurement], *, cuda: bool) -> Measurement:
    """Return the fastest. Single images on a GPU must also meet the p99 limit, if any does."""
    if cuda and rows[0].name == _SINGLE:
        lowest_p99 = min(rows, key=lambda row: row.p99_ms or 0)
        rows = [row for row in rows if (row.p99_ms or 0) <= _GPU_MAX_P99_MS] or [lowest_p99]
    return max(rows, key=lambda row: row.value)
