"""Converts Keras functions to ONNX graphs, and runs them."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf2onnx
from onnx import ModelProto, TensorProto, helper

from lungserve.engines.embedded.onnx_runner import CpuRunner
from lungserve.utils.concurrency import count_usable_cores
from lungserve.utils.types import Array
from lungserve_training.errors import TrainingError

# Both Triton's ONNX Runtime and TensorRT's parser accept these.
OPSET = 17
IR_VERSION = 8

# Otherwise tf2onnx copies the graph and its weights before each of dozens of optimizer passes.
os.environ.setdefault("TF2ONNX_CATCH_ERRORS", "false")


def convert_to_onnx(function: Callable[[Any], dict[str, Any]], size: int) -> ModelProto:
    """Trace `function` on uint8 `image` `[batch, size, size, 1]`. Its keys name the outputs."""
    signature = [tf.TensorSpec((None, size, size, 1), tf.uint8, name="image")]
    traced = tf.function(function, autograph=False)
    model: ModelProto
    model, _ = tf2onnx.convert.from_function(traced, input_signature=signature, opset=OPSET)
    model.ir_version = IR_VERSION
    # tf2onnx turns constants that a layer captured into graph inputs, which no caller would set.
    if (inputs := [tensor.name for tensor in model.graph.input]) != ["image"]:
        raise TrainingError(f"The converted graph has the inputs {inputs}; expected only 'image'.")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    # tf2onnx loses static shapes after a resize or a reshape, and Triton's config needs them.
    outputs = traced.get_concrete_function(*signature).structured_outputs
    for tensor in model.graph.output:
        shape = ["batch", *outputs[tensor.name].shape[1:]]
        tensor.CopyFrom(helper.make_tensor_value_info(tensor.name, TensorProto.FLOAT, shape))
    return model


class GraphRunner:
    """Returns all outputs of a graph for any number of images, as the embedded engine runs it."""

    def __init__(self, model: ModelProto) -> None:
        self._runner = CpuRunner(model.SerializeToString(), count_usable_cores())
        self._output_names = [tensor.name for tensor in model.graph.output]

    def __call__(self, images: Sequence[Array] | Array) -> dict[str, Array]:
        return self._runner.run(self._output_names, np.asarray(images))
