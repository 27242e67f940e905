"""The latency of each input format, start-up time, and peak memory for a large directory."""

import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import psutil

from lungserve import NotApplicableError
from lungserve_benchmarks import formats
from lungserve_benchmarks.context import Context
from lungserve_benchmarks.results import Comparison, DerivedMetric, Measurement
from lungserve_benchmarks.timing import time_interleaved
from lungserve_loadtest.errors import MeasurementError
from lungserve_loadtest.monitor import measure_memory_mb
from lungserve_loadtest.workload.examples import make_radiographs
from lungserve_loadtest.workload.targets import Target

_TIMEOUT_S = 600


def run_scenario(context: Context) -> Iterator[Comparison]:
    directory = context.temporary_directory
    with (
        context.launcher.start_gateway(context.triton.url, _TIMEOUT_S) as (url, _),
        closing(Target("http", url, is_private=True).open_sender()) as api,
    ):
        predict = partial(context.client.predict, timeout_s=_TIMEOUT_S)
        post = partial(api.send, model="", timeout_s=_TIMEOUT_S)
        for key, subject, paths in [
            ("stills", "radiograph", formats.write_images(directory)),
            ("studies", "clip or volume", formats.write_studies(directory)),
        ]:
            variants = {}
            for name, path in paths.items():
                variants[f"{name}: client"] = partial(_ignore_rejection, predict, path)
                if path.is_file():
                    variants[f"{name}: API"] = partial(_ignore_rejection, post, path)
            yield _time_variants(context, key, f"One {subject}, from file to prediction", variants)
    yield _time_commands(context)
    yield _measure_peak_memory(context)


def _time_commands(context: Context) -> Comparison:
    path, triton = context.temporary_directory / "start.jpg", context.triton
    path.write_bytes(make_radiographs(1)[0])
    embedded = ["predict", str(path), "--model-repository", str(triton.repository)]
    commands = {
        "lungserve --help": ["--help"],
        "predict, on a running server": ["predict", str(path), "--url", triton.url],
        "predict, embedded": embedded,
        "predict, with a private Triton": [*embedded, "--local"],
    }
    variants = {
        name: partial(_run_command, [*context.launcher.command, *arguments])
        for name, arguments in commands.items()
    }
    return _time_variants(context, "start", "A command, from start to exit", variants)


def _measure_peak_memory(context: Context) -> Comparison:
    """The client's memory is its resident set size, and the server's its proportional set size."""
    (directory := context.temporary_directory / "many").mkdir()
    count, images = context.config.file_count, make_radiographs(8, longer_side=512)
    for index in range(count):
        (directory / f"{index:06}.jpg").write_bytes(images[index % len(images)])
    command = [
        *context.launcher.command,
        "predict",
        str(directory),
        "--json",
        "--url",
        context.triton.url,
    ]
    start, client_mb, server_mb = time.monotonic(), 0.0, 0.0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                client_mb = max(client_mb, process.memory_info().rss / 1e6)
                server_mb = max(server_mb, measure_memory_mb(context.triton.pid))
                process.wait(0.5)
    if process.returncode:
        raise MeasurementError(f"`lungserve predict` exited with status {process.returncode}.")
    return Comparison(
        key="folder",
        title=f"Peak memory for {count:,} JPEGs of 512 pixels",
        unit="MB",
        sides=[
            Measurement(name="lungserve predict", value=client_mb, is_ours=True),
            Measurement(name="the local server", value=server_mb, is_ours=True),
        ],
        claims=[
            DerivedMetric(name="files per second", value=count / (time.monotonic() - start)),
            DerivedMetric(name="the client's MB", value=client_mb, at_most=300),
            DerivedMetric(name="the server's MB", value=server_mb, at_most=1000),
        ],
        has_ratios=False,
    )


def _ignore_rejection(predict: Callable[[Path], object], path: Path) -> None:
    """The out-of-distribution filter may reject a generated input, but only after inference."""
    with suppress(NotApplicableError):
        predict(path)


def _run_command(command: list[str]) -> None:
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise MeasurementError(f"a timed command failed: {process.stderr}")


def _time_variants(
    context: Context, key: str, title: str, variants: Mapping[str, Callable[[], object]]
) -> Comparison:
    rows = [
        Measurement(name=name, value=1000 * duration_s, is_ours=not name.endswith("API"))
        for name, duration_s in time_interleaved(variants, context.config.round_count).items()
    ]
    return Comparison(key=key, title=title, unit="ms", sides=rows, has_ratios=False)
