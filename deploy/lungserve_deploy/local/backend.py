"""A Python-based Triton backend that replaces `onnxruntime`, which the wheel lacks.

Triton loads this file as `model.py`, beside a copy of `onnx_runner.py`, in the private runtime. It
must therefore run on Python 3.11, and cannot import lungserve.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from onnx_runner import CpuRunner, CudaGraphRunner


def _ignore_capsule_error(unraisable: Any) -> None:
    # Triton 2.51 marks a consumed DLPack capsule with a nonstandard name. NumPy's destructor then
    # reports an error for every output, although Triton owns the tensor and frees it.
    if "PyCapsule_GetPointer" not in str(unraisable.exc_value):
        sys.__unraisablehook__(unraisable)


sys.unraisablehook = _ignore_capsule_error


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        graph = Path(args["model_repository"], args["model_version"], "model.onnx").read_bytes()
        if os.environ["LUNGSERVE_TRITON_RUNTIME"] == "cuda":
            self._runner = CudaGraphRunner(graph, config["max_batch_size"])
        else:
            instance_count = config["instance_group"][0]["count"]
            thread_count = max(1, int(os.environ["LUNGSERVE_THREADS"]) // instance_count)
            self._runner = CpuRunner(graph, thread_count)

    def execute(self, requests: list[Any]) -> list[Any]:
        # Under NumPy 2, Triton 2.51's as_numpy() and Tensor() corrupt tensors. DLPack is safe.
        batches = [
            np.from_dlpack(triton.get_input_tensor_by_name(request, "image"))
            for request in requests
        ]
        requested_names = [request.requested_output_names() for request in requests]
        outputs = self._runner.run(list(set().union(*requested_names)), np.concatenate(batches))
        responses, start = [], 0
        for names, batch in zip(requested_names, batches, strict=True):
            rows = slice(start, start + len(batch))
            tensors = [triton.Tensor.from_dlpack(name, outputs[name][rows]) for name in names]
            responses.append(triton.InferenceResponse(tensors))
            start = rows.stop
        return responses
