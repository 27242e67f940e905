"""Stores a graph's convolution kernels in half precision."""

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper


def store_kernels_as_fp16(model: ModelProto) -> None:
    """Halve the file size, in place. Runtimes fold the casts on loading, and compute in FP32."""
    kernel_names = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    for tensor in model.graph.initializer:
        if (name := tensor.name) in kernel_names:
            values = numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(values, f"{name}_fp16"))
            cast = helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT)
            model.graph.node.insert(0, cast)
