"""ONNX Runtime without a server, in its fastest settings for a process that runs nothing else."""

from collections.abc import Callable

import onnxruntime

from lungserve.utils.types import Array
from lungserve_loadtest.errors import MeasurementError
from lungserve_loadtest.workload.targets import OUTPUT_NAMES


def get_baseline_name(*, cuda: bool) -> str:
    """On a GPU only Triton's backend replays CUDA graphs, so the ratio has no target there."""
    return "bare ONNX Runtime" + (", no CUDA graphs" if cuda else "")


def load_model(graph: bytes, thread_count: int, *, cuda: bool) -> Callable[[Array], list[Array]]:
    # Not `onnx_runner.create_session`: it disables thread spinning, which would slow the baseline.
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.intra_op.allow_spinning", "1")
    # Otherwise the threads keep spinning while the next variant is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if cuda:
        onnxruntime.preload_dlls()
    provider = "CUDAExecutionProvider" if cuda else "CPUExecutionProvider"
    session = onnxruntime.InferenceSession(graph, options, providers=[provider])
    if session.get_providers()[0] != provider:
        raise MeasurementError("Triton uses a GPU, so the baseline requires onnxruntime-gpu.")
    return lambda images: list(session.run(OUTPUT_NAMES, {"image": images}))
