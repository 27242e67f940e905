"""`lungserve benchmark`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from lungserve_cli.measurement import (
    BatchSizes,
    InstanceCounts,
    OutputPath,
    build_list_parser,
    open_launcher,
)
from lungserve_cli.parameters import Seconds, TritonOptions, build_integer_range


def run_benchmark(
    *paths: Path,
    server: TritonOptions = TritonOptions(),
    rows: Annotated[tuple[str, ...], build_list_parser(str, "NAME")] = (),
    rounds: Annotated[int, build_integer_range(1, 100)] = 3,
    seconds: Seconds = 3,
    json_path: Annotated[OutputPath, Parameter(name="--json")] = None,
    plots: Path | None = None,
    peers: Path | None = None,
    fp32_model: Path | None = None,
    batch_sizes: BatchSizes = (),
    instances: InstanceCounts = (),
    processes: Annotated[int | None, build_integer_range(1, 256)] = None,
    files: Annotated[int, build_integer_range(1, 10**6)] = 10_000,
) -> None:
    """Measure speed against the paper's pipeline, peer servers and the bare model.

    Args:
        paths: Chest X-rays. Default: pydicom-data's radiograph in three formats.
        rows: The scenarios: paper, peers, tensors, single, decode, others. Default: all but others.
        rounds: Each result is the median of this many rounds.
        seconds: The duration of a round under load.
        json_path: Write the results as JSON.
        plots: Write an SVG plot of each comparison to this directory.
        peers: The directory of the peers' environment, which is created if it is missing.
        fp32_model: For peers, the X-ray model in FP32. Default: the served model.
        batch_sizes: For tensors. Default: 4,8; on a GPU, 32,64,128.
        instances: For tensors. Default: the repository's setting.
        processes: For tensors, the load generators. Default: 1; on a GPU, half of the cores.
        files: For others, the number of files in the large directory.
    """
    from lungserve_benchmarks import runner
    from lungserve_benchmarks.context import BenchmarkConfig

    config = BenchmarkConfig(
        paths=paths,
        url=server.address,
        model_repository=server.model_repository,
        scenarios=rows,
        round_count=rounds,
        round_duration_s=seconds,
        json_path=json_path,
        plot_directory=plots,
        peers_directory=peers,
        fp32_model=fp32_model,
        batch_sizes=batch_sizes,
        instance_counts=instances,
        process_count=processes,
        file_count=files,
    )
    with open_launcher() as launcher, closing(runner.run_benchmark(config, launcher)) as results:
        for comparison in results:
            print(comparison.to_text(), end="\n\n", flush=True)
