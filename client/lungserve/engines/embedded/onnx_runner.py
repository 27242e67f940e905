"""Runs an ONNX graph on batches of images, on the CPU or on CUDA.

The local Triton's backend loads a copy of this file in its private runtime. It must therefore
run on Python 3.11, and import only NumPy and ONNX Runtime.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnxruntime

_CUDA_PROVIDER = "CUDAExecutionProvider"
# A larger batch exceeds the CPU's caches, and grows an arena that is never released.
_CPU_SLICE_SIZE = 2
# The layers of a smaller model are too short to split across threads, so each takes whole images.
_SMALL_MODEL_BYTES = 6 * 2**20


def create_session(graph: bytes, thread_count: int = 0, *, cuda: bool = False) -> Any:
    """Return an `InferenceSession`. A `thread_count` of 0 uses all cores."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Threads that spin between calls take the cores from other models and from the decoders.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[Any] = ["CPUExecutionProvider"]
    if cuda:
        onnxruntime.preload_dlls()
        providers.insert(0, (_CUDA_PROVIDER, {"enable_cuda_graph": 1}))
    session = onnxruntime.InferenceSession(graph, options, providers=providers)
    if cuda and session.get_providers()[0] != _CUDA_PROVIDER:
        raise RuntimeError("ONNX Runtime cannot use CUDA. Check the GPU and its driver.")
    return session


def get_tensor_shapes(session: Any) -> dict[str, list[int]]:
    """Return the shape of the input and of each output, without the batch axis."""
    return {
        tensor.name: list(tensor.shape[1:])
        for tensor in (*session.get_inputs(), *session.get_outputs())
    }


class CpuRunner:
    """Splits a batch into slices that fit the CPU's caches. Thread-safe."""

    def __init__(self, graph: bytes, thread_count: int) -> None:
        self._worker_count = thread_count if len(graph) < _SMALL_MODEL_BYTES else 1
        self.session = create_session(graph, thread_count // self._worker_count)
        self._executor = ThreadPoolExecutor(self._worker_count)

    def run(self, output_names: Sequence[str], images: Any) -> dict[str, Any]:
        """Return the named outputs for uint8 `images` of shape `[batch, height, width, 1]`."""
        slice_size = 1 if self._worker_count > 1 else _CPU_SLICE_SIZE

        def run_slice(start: int) -> Any:
            return self.session.run(output_names, {"image": images[start : start + slice_size]})

        is_parallel = min(self._worker_count, len(images)) > 1
        starts = range(0, len(images), slice_size)
        slices = self._executor.map(run_slice, starts) if is_parallel else map(run_slice, starts)
        outputs = (np.concatenate(parts) for parts in zip(*slices, strict=True))
        return dict(zip(output_names, outputs, strict=True))


class CudaGraphRunner:
    """Replays one CUDA graph per power-of-two batch size, as kernel launches dominate the time.

    Only the thread that created it may use it.
    """

    def __init__(self, graph: bytes, max_batch_size: int) -> None:
        self.session = create_session(graph, 1, cuda=True)
        self._graphs = [self._capture(power) for power in range(_ceil_log2(max_batch_size) + 1)]

    def run(self, output_names: Sequence[str], images: Any) -> dict[str, Any]:
        """Return the named outputs for uint8 `images` of shape `[batch, height, width, 1]`."""
        padded, buffers, binding, options = self._graphs[_ceil_log2(len(images))]
        padded[: len(images)] = images
        buffers["image"].update_inplace(padded)
        # A copy from pageable memory may return before it has reached the GPU.
        binding.synchronize_inputs()
        self.session.run_with_iobinding(binding, options)
        return {name: buffers[name].numpy()[: len(images)] for name in output_names}

    def _capture(self, power: int) -> tuple[Any, dict[str, Any], Any, Any]:
        binding, options = self.session.io_binding(), onnxruntime.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(power + 1))
        arrays = {
            name: np.zeros((2**power, *shape), np.uint8 if name == "image" else np.float32)
            for name, shape in get_tensor_shapes(self.session).items()
        }
        buffers = {}
        for name, array in arrays.items():
            buffers[name] = onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda")
            bind = binding.bind_ortvalue_input if name == "image" else binding.bind_ortvalue_output
            bind(name, buffers[name])
        self.session.run_with_iobinding(binding, options)
        return arrays["image"], buffers, binding, options


def _ceil_log2(value: int) -> int:
    return (value - 1).bit_length()
