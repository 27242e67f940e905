"""The mixed-precision graphs of the shipped models, with FP16 rounding simulated on the CPU."""

import csv
import functools

import numpy as np
import onnx
import onnxruntime
import pytest

from lungserve.engines.embedded.onnx_runner import CpuRunner
from lungserve.imaging.decoding import decode
from lungserve.imaging.limits import sample_indices
from lungserve.imaging.preprocessing import build_input_tensor
from lungserve.repository.known_answers import TOLERANCE, generate_image
from lungserve.repository.model_repository import ModelRepository
from lungserve_deploy.stack import fp16
from lungserve_deploy.stack.fp16 import convert_to_fp16, simulate_fp16

REPOSITORY = ModelRepository()
LATEST = {name: versions[-1] for name, versions in REPOSITORY.list_all_versions().items()}
for_each_model = pytest.mark.parametrize("name", LATEST)


def load_model(name):
    return onnx.load_from_string(REPOSITORY.read_graph(name, LATEST[name]))


@functools.cache
def convert_model(name):
    return convert_to_fp16(load_model(name))


def run_model(model, images):
    names = [output.name for output in model.graph.output]
    return CpuRunner(model.SerializeToString(), 1).run(names, images)


def list_fp16_operators(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    return [
        node.op_type for node in graph.node if types.get(node.output[0]) == onnx.TensorProto.FLOAT16
    ]


def sample_manifest(path, name, count):
    with path.open() as file:
        rows = [row for row in csv.DictReader(file) if name in (row["modality"], "router")]
    return [path.parent / rows[index]["path"] for index in sample_indices(len(rows), count)]


@for_each_model
def test_fp16_agrees_with_fp32_on_real_images(name, shared):
    card = REPOSITORY.read_card(name, LATEST[name])
    others = sorted((shared / "samples" / "not_chest").iterdir())
    paths = [others[index] for index in sample_indices(len(others), 4)]
    paths += sample_manifest(shared / "data" / "manifest.csv", name, 18)
    # Among many images, one can lie within any rounding error of the novelty limit.
    exact_rows = slice(len(paths))
    paths += sample_manifest(shared / "data" / "multisite.csv", name, 500)
    images = np.stack(
        [build_input_tensor(decode(path).frames[0].pixels, card.preprocessing) for path in paths]
    )
    expected = run_model(load_model(name), images)
    actual = run_model(simulate_fp16(convert_model(name)), images)
    error = np.abs(actual["probabilities"] - expected["probabilities"]).max()
    print(f"{name}: largest error {error:.4f} on {len(images)} images")
    assert error < 0.01
    if card.gate:
        limit = card.gate.max_novelty
        assert 0 < (expected["novelty"] > limit).sum() < len(paths)
        np.testing.assert_allclose(actual["novelty"], expected["novelty"], 0.005, 0.005 * limit)
        np.testing.assert_array_equal(
            actual["novelty"][exact_rows] > limit, expected["novelty"][exact_rows] > limit
        )


@for_each_model
def test_known_answers_pass_fp16_and_catch_faults(name):
    answers = REPOSITORY.read_known_answers(name, LATEST[name])
    onnx.checker.check_model(convert_model(name), full_check=True)
    outputs = run_model(simulate_fp16(convert_model(name)), answers.generate_images())
    rows = range(len(answers.seeds))
    # Half of the tolerance is left for a GPU's own order of summation.
    assert 0 < max(answers.compute_errors(outputs, rows).values()) < TOLERANCE / 2
    for corrupt in (lambda x: x[::-1], lambda x: x * np.nan, lambda x: x * 0):
        corrupted = {output: corrupt(values) for output, values in outputs.items()}
        assert min(answers.compute_errors(corrupted, rows).values()) > TOLERANCE


@for_each_model
def test_most_convolutions_are_converted_and_novelty_is_not(name):
    operators = list_fp16_operators(convert_model(name))
    total_count = [node.op_type for node in load_model(name).graph.node].count("Conv")
    print(f"{name}: {operators.count('Conv')} of {total_count} convolutions in FP16")
    assert operators.count("Conv") > total_count / 2
    assert not {"MatMul", "ReduceSum", "Sqrt", "Softmax"}.intersection(operators)


def test_error_budget_decides_how_many_convolutions_are_converted(monkeypatch):
    model, counts = load_model("xray"), []
    for budget in (np.inf, 0):
        monkeypatch.setattr(fp16, "MAX_LOGIT_ERROR", budget)
        counts.append(list_fp16_operators(convert_to_fp16(model)).count("Conv"))
    assert counts[0] > [node.op_type for node in model.graph.node].count("Conv") * 0.9
    assert counts[1] == 0


def test_simulated_rounding_survives_graph_optimization():
    simulated = simulate_fp16(convert_model("xray"))
    size = REPOSITORY.read_card("xray", LATEST["xray"]).preprocessing.size
    images = np.stack([generate_image(seed, size) for seed in range(8)])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(simulated.SerializeToString(), options)
    (unoptimized,) = session.run(["probabilities"], {"image": images})
    optimized = run_model(simulated, images)["probabilities"]
    exact = run_model(load_model("xray"), images)["probabilities"]
    errors = [np.abs(np.log(rounded / exact)).mean() for rounded in (optimized, unoptimized)]
    assert errors[0] > errors[1] / 3 > 0
