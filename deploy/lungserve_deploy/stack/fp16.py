"""Converts a graph to mixed precision. TensorRT takes each layer's precision from the graph.

ONNX Runtime's converter is not used: it rounds to FP16 between two layers that it keeps in FP32.
"""

from bisect import bisect_left
from collections.abc import Collection

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from lungserve.engines.embedded.onnx_runner import create_session
from lungserve.repository.known_answers import generate_image
from lungserve.utils.types import Array

# The root mean square error of the logits. A probability moves by a quarter of its logit's error
# at most, so an error of 0.01 in a probability takes ten times this value.
MAX_LOGIT_ERROR = 0.004
_CALIBRATION_IMAGE_COUNT = 15
_FP16, _FP32 = TensorProto.FLOAT16, TensorProto.FLOAT
# Operators whose float inputs and outputs have one type, and which compute no sums of squares.
_FP16_OPERATORS = {
    *("Add", "Clip", "Concat", "Conv", "Div", "Mul", "Sub"),
    *("HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid"),
    *("AveragePool", "GlobalAveragePool", "MaxPool", "ReduceMean"),
    *("Pad", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
}


def convert_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Convert as much of the backbone as `MAX_LOGIT_ERROR` allows on generated images.

    Later layers amplify the rounding errors of earlier ones, so the leading convolutions stay in
    FP32, and a bisection finds how many. The heads, the softmax and novelty always stay in FP32.
    """
    model = onnx.shape_inference.infer_shapes(model)
    _fold_weight_casts(model.graph)
    size = model.graph.input[0].type.tensor_type.shape.dim[1].dim_value
    images = [generate_image(seed, size) for seed in range(_CALIBRATION_IMAGE_COUNT)]
    expected = _compute_log_probabilities(_convert_nodes(model, ()), images)
    backbone = _find_backbone(model.graph)
    starts = [index for index, node in enumerate(backbone) if node.op_type == "Conv"]

    def convert_from(start: int) -> onnx.ModelProto:
        return _convert_nodes(model, {node.output[0] for node in backbone[start:]})

    def is_accurate(start: int) -> bool:
        actual = _compute_log_probabilities(simulate_fp16(convert_from(start)), images)
        errors = np.ptp(actual - expected, axis=-1)
        return bool(np.sqrt(np.mean(errors**2)) <= MAX_LOGIT_ERROR)

    return convert_from([*starts, len(backbone)][bisect_left(starts, True, key=is_accurate)])


def simulate_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return an FP32 graph that rounds each FP16 tensor, as a GPU does if it fuses no layers.

    On a CPU, ONNX Runtime would compute `model` itself in FP32 throughout.
    """
    model = onnx.shape_inference.infer_shapes(model)
    graph, nodes = model.graph, []
    fp16_names = _list_tensors(graph, _FP16)
    for node in graph.node:
        nodes.append(node)
        if (name := node.output[0]) in fp16_names:
            node.output[0] = f"{name}/exact"
            if node.op_type == "Cast":
                node.attribute[0].i = _FP32
            nodes.append(helper.make_node("Cast", node.output, [f"{name}/rounded"], to=_FP16))
            nodes.append(helper.make_node("Cast", [f"{name}/rounded"], [name], to=_FP32))
    weights = [
        _cast_weight(weight, np.float32, weight.name) if weight.data_type == _FP16 else weight
        for weight in graph.initializer
    ]
    return _rebuild_model(model, nodes, weights)


def _convert_nodes(model: onnx.ModelProto, selected: Collection[str]) -> onnx.ModelProto:
    """Convert the nodes whose first output is in `selected`, with casts at the boundaries."""
    graph = model.graph
    weights = {weight.name: weight for weight in graph.initializer}
    # For each float tensor, its name in each type in which it exists so far.
    aliases: dict[str, dict[int, str]] = {
        name: {_FP32: name} for name in _list_tensors(graph, _FP32)
    }
    nodes: list[NodeProto] = []

    def cast_tensor(name: str, data_type: int) -> str:
        if name not in aliases:
            return name
        if data_type not in aliases[name]:
            (source,) = aliases[name].values()
            alias = aliases[name][data_type] = name if data_type == _FP32 else f"{name}/half"
            if name in weights:
                weights[alias] = _cast_weight(weights[name], np.float16, alias)
            else:
                nodes.append(helper.make_node("Cast", [source], [alias], to=data_type))
        return aliases[name][data_type]

    for original in graph.node:
        node = NodeProto.FromString(original.SerializeToString())
        name = node.output[0]
        is_fp16 = node.op_type in _FP16_OPERATORS and name in selected and name in aliases
        node.input[:] = [cast_tensor(input_, _FP16 if is_fp16 else _FP32) for input_ in node.input]
        if is_fp16:
            node.output[0] = f"{name}/half"
            aliases[name] = {_FP16: node.output[0]}
        nodes.append(node)
    for output in graph.output:
        cast_tensor(output.name, _FP32)
    return _rebuild_model(model, nodes, weights.values())


def _compute_log_probabilities(model: onnx.ModelProto, images: list[Array]) -> Array:
    session = create_session(model.SerializeToString(), thread_count=1)
    rows = [session.run(["probabilities"], {"image": image[None]})[0] for image in images]
    return np.asarray(np.log(np.maximum(rows, 1e-12)))


def _find_backbone(graph: onnx.GraphProto) -> list[NodeProto]:
    """Return the nodes whose output reaches a convolution, in graph order."""
    names: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type == "Conv" or names.intersection(node.output):
            names.update(node.input)
    return [node for node in graph.node if node.output[0] in names]


def _fold_weight_casts(graph: onnx.GraphProto) -> None:
    """Replace each kernel that is stored as FP16, and its cast, by an FP32 kernel."""
    weights = {weight.name: weight for weight in graph.initializer}
    for node in list(graph.node):
        is_weight_cast = node.op_type == "Cast" and node.input[0] in weights
        if is_weight_cast and helper.get_node_attr_value(node, "to") == _FP32:
            weight = _cast_weight(weights[node.input[0]], np.float32, node.output[0])
            graph.initializer.append(weight)
            graph.node.remove(node)


def _list_tensors(graph: onnx.GraphProto, data_type: int) -> set[str]:
    values = (*graph.value_info, *graph.output)
    return {value.name for value in values if value.type.tensor_type.elem_type == data_type} | {
        weight.name for weight in graph.initializer if weight.data_type == data_type
    }


def _cast_weight(weight: TensorProto, dtype: type[np.floating], name: str) -> TensorProto:
    # A weight beyond FP16's range becomes infinite, which the calibration then rejects.
    with np.errstate(over="ignore"):
        return numpy_helper.from_array(numpy_helper.to_array(weight).astype(dtype), name)


def _rebuild_model(
    model: onnx.ModelProto, nodes: list[NodeProto], weights: Collection[TensorProto]
) -> onnx.ModelProto:
    used_names = {name for node in nodes for name in node.input}
    used_weights = [weight for weight in weights if weight.name in used_names]
    graph = model.graph
    return helper.make_model(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, used_weights),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
    )
