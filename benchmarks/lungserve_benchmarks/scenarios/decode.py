"""lungserve's decoding and preprocessing, against the same steps at full size."""

from collections.abc import Iterator

import numpy as np

from lungserve.imaging.decoding import decode
from lungserve.imaging.preprocessing import build_input_batch
from lungserve_benchmarks.baselines.full_size import preprocess_at_full_size
from lungserve_benchmarks.context import Context
from lungserve_benchmarks.results import Comparison, DerivedMetric, convert_durations
from lungserve_benchmarks.timing import time_interleaved
from lungserve_loadtest.workload import examples

_PIXEL_COUNT = 12e6


def run_scenario(context: Context) -> Iterator[Comparison]:
    config, image = context.client.card("xray").preprocessing, examples.load_radiograph()
    scale = (_PIXEL_COUNT / image.size) ** 0.5
    image = examples.resize_image(image, round(max(image.shape) * scale))
    # Upscaling removes the noise that makes the JPEG of a real radiograph large and slow.
    noise = np.random.default_rng(0).normal(0, 2, image.shape)
    data = examples.encode_jpeg(np.clip(image + noise, 0, 255).astype(np.uint8))
    variants = {
        "at full size": lambda: preprocess_at_full_size(data, config.size),
        "lungserve": lambda: build_input_batch([decode(data).frames[0].pixels], config),
    }
    rows = convert_durations(time_interleaved(variants, 5 * context.config.round_count))
    yield Comparison(
        key="decode",
        title=f"Decoding and preprocessing a 12-megapixel JPEG of {len(data) / 1e6:.1f} MB",
        unit="ms",
        sides=rows,
        claims=[DerivedMetric(name="speedup", value=rows[0].value / rows[1].value, at_least=5)],
    )
