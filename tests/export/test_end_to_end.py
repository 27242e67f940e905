"""A tiny model through train, export, serve and predict."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from lungserve import Card, Client
from lungserve.repository.model_repository import RepositoryError
from lungserve.repository.writer import add_version
from lungserve_deploy.local.server import LocalTriton
from lungserve_export import exporter
from lungserve_training.data.frames import load_frames
from lungserve_training.errors import TrainingError
from lungserve_training.fitting.feature_cache import FeatureCache
from lungserve_training.fitting.run_directory import RunDirectory
from lungserve_training.fitting.trainer import compute_sample_weights
from support.commands import parse_json_lines, run_lungserve, start_lungserve, wait_until
from support.images import encode_image, make_striped_image
from support.proxy import start_proxy


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def repository(tiny_repository, tmp_path):
    return shutil.copytree(tiny_repository, tmp_path / "models")


def test_trained_model_classifies_new_images(tiny_repository, tmp_path):
    labels = ["covid", "normal", "pneumonia"]
    rng = np.random.default_rng(1)
    for label in labels:
        (tmp_path / f"{label}.png").write_bytes(encode_image(make_striped_image(label, rng), "PNG"))
    process = run_lungserve(
        "predict",
        tmp_path,
        "--json",
        "--modality",
        "xray",
        "--model-repository",
        tiny_repository,
        expect=0,
    )
    assert [line["label"] for line in parse_json_lines(process)] == labels


def test_graph_has_documented_signature(tiny_repository):
    graph = onnx.load(tiny_repository / "xray" / "1" / "model.onnx").graph
    assert [onnx.helper.printable_value_info(tensor) for tensor in graph.input] == [
        "%image[UINT8, batchx64x64x1]"
    ]
    assert {tensor.name for tensor in graph.output} == {"probabilities", "novelty", "heatmap"}


def test_training_and_serving_give_the_same_tensor(tiny_run, tiny_repository):
    plan, _ = RunDirectory(tiny_run).load()
    examples = plan.examples[:1]
    features = FeatureCache(plan.recipe, load_frames(examples), progress=None)
    with (
        LocalTriton(tiny_repository) as triton,
        start_proxy(triton.url) as proxy,
        Client(proxy.url) as client,
    ):
        client.predict(examples[0].path, modality="xray")
    assert proxy.requests[0].raw_input_contents[0] == features.build_inputs([0])[0].tobytes()


def test_sample_weights_balance_classes(tiny_run):
    examples = RunDirectory(tiny_run).load()[0].examples[:70]
    weights, covid = (
        compute_sample_weights(examples),
        np.array([e.label == "covid" for e in examples]),
    )
    assert covid.sum() == 60
    assert weights[covid].sum() == pytest.approx(weights[~covid].sum())


def test_killed_run_resumes_to_same_weights(tiny_arguments, tiny_run, tmp_path):
    with start_lungserve(*tiny_arguments, "--out", tmp_path) as process:
        wait_until(RunDirectory(tmp_path).get_checkpoint_path("validation").exists)
        process.kill()
    with pytest.raises(TrainingError, match="no finished run"):
        RunDirectory(tmp_path).load()
    assert (
        "resuming after epoch" in run_lungserve(*tiny_arguments, "--out", tmp_path, expect=0).stderr
    )
    with (
        np.load(RunDirectory(tmp_path).get_checkpoint_path("final")) as resumed,
        np.load(RunDirectory(tiny_run).get_checkpoint_path("final")) as uninterrupted,
    ):
        for name in uninterrupted:
            np.testing.assert_allclose(resumed[name], uninterrupted[name], atol=1e-5)


def test_other_settings_do_not_resume_a_run(tiny_arguments, tiny_run):
    process = run_lungserve(*tiny_arguments, "--out", tiny_run, "--seed", 1, expect=1)
    assert "other data or settings" in process.stderr


def test_cross_validation_scores_every_image(tiny_data, tmp_path):
    options = ["--backbone", "tiny", "--size", 32, "--epochs", 1, "--cross-validate"]
    run_lungserve("train", "xray", "--data", tiny_data, *options, "--out", tmp_path, expect=0)
    assert RunDirectory(tmp_path).load()[1].card.quality["folds"].cases == 180


def test_near_chance_model_prints_warning(tiny_data, tmp_path):
    images = sorted(tiny_data.glob("normal/*/*.png"))
    rows = [f"{path},{'ab'[n // 3 % 2]},{n // 3}" for n, path in enumerate(images)]
    # Both labels have the same stripe pattern, so they cannot be separated.
    (tmp_path / "data.csv").write_text("\n".join(["path,label,patient", *rows]))
    process = run_lungserve(
        "train",
        "xray",
        "--data",
        tmp_path / "data.csv",
        "--backbone",
        "tiny",
        "--size",
        32,
        "--epochs",
        1,
        "--out",
        tmp_path / "run",
        expect=0,
    )
    assert "little better than chance" in process.stdout
    assert "Warning" not in process.stderr


def test_second_export_adds_version_without_overwriting(tiny_run, repository):
    first = read_tree(repository / "xray" / "1")
    directory, _ = exporter.export_run(RunDirectory(tiny_run), repository)
    assert directory == repository / "xray" / "2"
    assert read_tree(repository / "xray" / "1") == first
    config = (repository / "xray" / "config.pbtxt").read_text()
    assert all(text in config for text in ('"card.1"', '"card.2"', "num_versions: 2"))

    before = read_tree(repository)
    with pytest.raises(RepositoryError, match="never overwritten"):
        exporter.export_run(RunDirectory(tiny_run), repository, version=1)
    assert read_tree(repository) == before


def test_parity_failure_writes_nothing(tiny_run, repository, monkeypatch):
    def scale_kernels(model):
        for tensor in model.graph.initializer:
            if len(tensor.dims) == 4 and tensor.data_type == onnx.TensorProto.FLOAT:
                tensor.CopyFrom(
                    onnx.numpy_helper.from_array(
                        onnx.numpy_helper.to_array(tensor) * 1.2, tensor.name
                    )
                )

    monkeypatch.setattr(exporter, "store_kernels_as_fp16", scale_kernels)
    before = read_tree(repository)
    with pytest.raises(TrainingError, match="ONNX and Keras disagree"):
        exporter.export_run(RunDirectory(tiny_run), repository)
    assert read_tree(repository) == before


def test_failed_write_leaves_repository_unchanged(repository, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("disk full")

    first, before = repository / "xray" / "1", read_tree(repository)
    card = Card(**json.loads((first / "card.json").read_text()))
    monkeypatch.setattr(Path, "rename", raise_disk_full)
    for name in ("xray", "ct"):
        with pytest.raises(OSError, match="disk full"):
            add_version(
                repository,
                card.model_copy(update={"name": name}),
                (first / "model.onnx").read_bytes(),
            )
        assert read_tree(repository) == before
