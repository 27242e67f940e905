"""The latency of one image on an idle server, against the bare model."""

from collections.abc import Callable, Iterator

from lungserve.imaging.decoding import decode
from lungserve.imaging.preprocessing import build_input_batch
from lungserve.utils.concurrency import count_usable_cores
from lungserve_benchmarks.baselines.bare_model import get_baseline_name, load_model
from lungserve_benchmarks.context import Context
from lungserve_benchmarks.results import Comparison, DerivedMetric, convert_durations
from lungserve_benchmarks.timing import time_interleaved
from lungserve_loadtest.workload import examples


def run_scenario(context: Context) -> Iterator[Comparison]:
    client, cuda, path = context.client, context.cuda, context.temporary_directory / "1024.jpg"
    path.write_bytes(examples.encode_jpeg(examples.resize_image(examples.load_radiograph(), 1024)))
    run_model = load_model(context.read_xray_graph(), count_usable_cores(), cuda=cuda)
    batch = build_input_batch([decode(path).frames[0].pixels], client.card("xray").preprocessing)
    variants: dict[str, Callable[[], object]] = {
        f"{get_baseline_name(cuda=cuda)}, on a preprocessed tensor": lambda: run_model(batch),
        "lungserve: modality given": lambda: client.predict(path, modality="xray"),
        "lungserve: modality detected": lambda: client.predict(path),
    }
    rows = convert_durations(time_interleaved(variants, 30 * context.config.round_count))
    ratios = [
        DerivedMetric(
            name=f"time over the bare model's, {row.name.partition(': ')[2]}",
            value=row.value / rows[0].value,
            at_most=None if cuda else 1.5,
        )
        for row in rows[1:]
    ]
    title = "One 1024-pixel JPEG on an idle server"
    yield Comparison(key="single", title=title, unit="ms", sides=rows, claims=ratios)
