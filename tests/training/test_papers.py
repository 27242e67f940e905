"""The papers' recipes on the tiny backbone, through train, export, serve and predict."""

import csv
import io
import json
import os
import tomllib

import cv2
import numpy as np
import onnx
import pytest

from lungserve import Client
from lungserve.imaging.decoding import decode
from lungserve.imaging.preprocessing import build_input_tensor
from lungserve.inference.thresholds import compute_stage_score
from lungserve.model_card import Preprocessing
from lungserve_cli.app import build_app
from lungserve_deploy.local.server import LocalTriton
from lungserve_export.onnx_conversion import GraphRunner
from lungserve_training.data.dataset import Example
from lungserve_training.data.frames import reload_frames_if_needed
from lungserve_training.fitting import feature_cache
from lungserve_training.fitting.run_directory import RunDirectory
from lungserve_training.recipes import load_recipe
from support.images import encode_image, make_striped_image
from support.proxy import start_proxy

# Random frozen features still separate the stripe patterns.
FROZEN = 'backbone = "tiny"\nfrozen = "all"\nsize = 48\ncached_copies = 1\n'
QUICK = "learning_rate = 0.03\nbatch_size = 16\nhidden = 16\nhidden_batch_norm = true\nepochs = 8\n"
CASCADE = f"""base = "multimodal-vgg19"
{FROZEN}{QUICK}"""
ENSEMBLE = f"""base = "ct-densenet"
name = "ultrasound"
{FROZEN}{QUICK}
[variants]
trained = {{}}
untrained = {{ seed = 1, learning_rate = 1e-9, epochs = 1 }}
ensemble.members = ["trained", "untrained"]
"""


def run_command(*arguments):
    """Run a command in this process, which has already loaded TensorFlow. A failure raises."""
    build_app()([str(argument) for argument in arguments])


def write_recipe(directory, text):
    (directory / "recipe.toml").write_text(text)
    return directory / "recipe.toml"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def cascade(tiny_data, repository, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cascade")
    run_command(
        "train", write_recipe(directory, CASCADE), "--data", tiny_data, "--out", directory / "run"
    )
    run_command("export", directory / "run", "--model-repository", repository)
    return RunDirectory(directory / "run")


@pytest.fixture(scope="module")
def ensemble(tiny_data, repository, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ensemble")
    recipe = [write_recipe(directory, ENSEMBLE), "--variant", "ensemble"]
    run_command("train", *recipe, "--data", tiny_data, "--out", directory / "run")
    run_command("export", directory / "run", "--model-repository", repository)
    return RunDirectory(directory / "run")


@pytest.fixture(scope="module")
def four_classes(tiny_data, repository, tmp_path_factory):
    """Viral pneumonia has diagonal stripes, and one pneumonia patient has no subtype."""
    directory, rng = tmp_path_factory.mktemp("four"), np.random.default_rng(0)
    rows = [
        [path, path.parts[-3], "", path.parent.name] for path in sorted(tiny_data.rglob("*.png"))
    ]
    for row in rows:
        row[2] = "bacterial" if row[1] == "pneumonia" and row[3] != "pneumonia-0" else ""
    for number in range(40):
        cv2.imwrite(str(directory / f"{number}.png"), make_diagonal_stripes(rng))
        rows.append([f"{number}.png", "pneumonia", "viral", f"viral-{number}"])
    with (directory / "data.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([["path", "label", "subtype", "patient"], *rows])
    text = """base = "res-covnet"
        name = "ultrasound"
        earlier_phases = [{ epochs = 3, classes = { normal = ["normal"], bacterial = [
            "pneumonia/bacterial"], viral = ["pneumonia/viral"] } }]
        backbone = "tiny"
        hidden = 16
        dropout = 0.0"""
    options = [
        "--size",
        48,
        "--epochs",
        6,
        "--data",
        directory / "data.csv",
        "--out",
        directory / "run",
    ]
    run_command("train", write_recipe(directory, text), *options)
    run_command("export", directory / "run", "--model-repository", directory / "models")
    return RunDirectory(directory / "run")


def make_diagonal_stripes(rng):
    y, x = np.mgrid[:96, :96] / rng.uniform(2.4, 3.2)
    return np.clip(128 + 80 * np.sin(x + y) + rng.normal(0, 12, x.shape), 0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def server(cascade, ensemble, repository):
    with LocalTriton(repository) as triton:
        yield triton


def predict_accepted(client, images, modality, **options):
    """Return the predictions of the images that the OOD filter accepts."""
    results = client.predict_many(images.values(), modality=modality, **options)
    return {name: result for name, result in zip(images, results, strict=True) if result.label}


def test_cascade_is_served_as_one_graph(server, cascade, repository):
    plan, outcome = cascade.load()
    test = {(e.label, e.path): e.path for e in plan.examples if e.split == "test"}
    with Client(server.url) as client:
        predictions = predict_accepted(
            client, test, "xray", operating_point="screening", heatmap=True
        )
    assert len(predictions) > 25
    assert (
        np.mean([prediction.label == label for (label, _), prediction in predictions.items()]) > 0.7
    )
    for prediction in predictions.values():
        assert sum(prediction.probabilities.values()) == pytest.approx(1, abs=1e-4)
        assert prediction.frame_scores[0].heatmap.shape == (3, 3, 3)
    graph = onnx.load(repository / "xray" / "1" / "model.onnx").graph
    assert sum(node.op_type == "Relu" for node in graph.node) == 4 + 2, "one backbone, two heads"
    assert len(outcome.card.history["1B/held_out_loss"]) == 8


def test_full_size_n_clahe_is_the_same_in_training_and_serving(server, cascade, tmp_path):
    path = tmp_path / "large.png"
    cv2.imwrite(
        str(path), cv2.resize(make_striped_image("covid", np.random.default_rng(1)), (900, 800))
    )
    config, downscaled = cascade.load()[1].card.preprocessing, decode(path).frames[0].pixels
    (enhanced,) = reload_frames_if_needed(config, [Example(str(path), "covid", "1")], [downscaled])
    with start_proxy(server.url) as proxy, Client(proxy.url) as client:
        list(client.predict_many([path], modality="xray"))
    sent = proxy.requests[0].raw_input_contents[0]
    assert sent == build_input_tensor(enhanced, config).tobytes()
    assert sent != build_input_tensor(downscaled, Preprocessing(size=config.size)).tobytes()


def test_full_size_n_clahe_reads_a_pipe_like_a_file(server):
    data = encode_image(make_striped_image("covid", np.random.default_rng(1)), "PNG")
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    with (
        start_proxy(server.url) as proxy,
        Client(proxy.url) as client,
        os.fdopen(reader, "rb") as pipe,
    ):
        list(client.predict_many([io.BytesIO(data), pipe], modality="xray"))
    first, second = (request.raw_input_contents[0] for request in proxy.requests)
    assert first == second


def test_ensemble_abstains_when_members_disagree(server, ensemble, repository):
    plan, outcome = ensemble.load()
    card, paths = outcome.card, {e.path: e.path for e in plan.examples if e.split == "test"}
    graph = GraphRunner(onnx.load(repository / "ultrasound" / "1" / "model.onnx"))
    with Client(server.url) as client:
        predictions = predict_accepted(client, paths, "ultrasound", operating_point="unanimous")
        screened = predict_accepted(client, paths, "ultrasound", operating_point="screening")
    disagreements = set()
    for path, prediction in predictions.items():
        (members,) = graph([build_input_tensor(decode(path).frames[0].pixels, card.preprocessing)])[
            "members"
        ]
        scores = [dict(zip(card.classes, member, strict=True)) for member in members]
        disagreements.add(
            disagree := len({compute_stage_score(card.stages[0], item) >= 0.5 for item in scores})
            > 1
        )
        assert (prediction.label == "inconclusive") == disagree
        assert screened[path].label in card.classes
    assert disagreements == {True, False}


def test_four_class_model_is_served_from_its_card(four_classes):
    plan, outcome = four_classes.load()
    assert outcome.card.classes == ("normal", "bacterial", "viral", "covid")
    assert not any(example.patient == "pneumonia-0" for example in plan.examples)
    with np.load(four_classes.get_checkpoint_path("validation-phase-1")) as first:
        assert list(first.values())[-1].shape == (3,), "the first phase has no COVID-19"
    truth = {e.path: e.label.rpartition("/")[2] for e in plan.examples if e.split == "test"}
    with (
        LocalTriton(four_classes.path.with_name("models")) as triton,
        Client(triton.url) as client,
    ):
        predictions = predict_accepted(client, {path: path for path in truth}, "ultrasound")
    assert {
        prediction.label
        for path, prediction in predictions.items()
        if prediction.label == truth[path]
    } == set(outcome.card.classes)


def test_reproduce_reports_leakage_and_saves_no_model(tiny_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = write_recipe(tmp_path, CASCADE)
    command = ["reproduce", recipe, "--variant", "1B", "--data", tiny_data, "--cache", "cache"]
    # A head on random frozen features needs more pixels and epochs to converge.
    command += ["--epochs", 40, "--size", 64]
    run_command(*command, "--json", "first.jsonl")
    paper, patient = map(json.loads, (tmp_path / "first.jsonl").read_text().splitlines())
    assert (paper["split"], paper["scored"]) == ("paper", 24)
    assert paper["leaked"] > 0.5
    assert patient["leaked"] == 0
    assert patient["figures"]["covid_auc"] > 0.9
    sensitivities = [item["sensitivity"] for item in patient["thresholds"]["covid"].values()]
    assert len(sensitivities) == 6
    assert sensitivities == sorted(sensitivities)
    assert {path.name for path in tmp_path.iterdir()} == {"recipe.toml", "first.jsonl", "cache"}

    monkeypatch.delattr(feature_cache, "build_backbone")
    run_command(*command, "--split", "patient", "--json", "cached.jsonl")
    assert json.loads((tmp_path / "cached.jsonl").read_text()) == patient


def test_sample_size_sweep_finds_sufficient_size(tiny_data, tmp_path, capsys):
    text = f'base = "xray-few-samples"\n{FROZEN}{QUICK}paper.samples = [24, 96, 9000]\n'
    recipe = write_recipe(tmp_path, text)
    run_command("reproduce", recipe, "--data", tiny_data)
    printed = capsys.readouterr().out
    assert "by image, 24 samples: trained on 18 images and tested on 6" in printed
    assert "by patient, 96 samples: trained on 72 images and tested on 36, 0%" in printed
    assert "9000" not in printed
    assert "Smallest sufficient set" in printed


def test_tune_compares_backbones_and_writes_the_best_recipe(tiny_data, tmp_path, capsys):
    recipe = write_recipe(tmp_path, f'base = "xray-few-samples"\n{FROZEN}weights = "random"')
    command = ["tune", recipe, "--data", tiny_data, "--size", 32, "--epochs", 1, "--trials", 2]
    command += ["--backbones", "vgg16,tiny", "--out", tmp_path / "tuned"]
    command += ["--labels", "0=covid", "--drop-copies"]
    run_command(*command)
    printed = capsys.readouterr()
    assert printed.err.count("held-out loss") == 4
    assert printed.out.endswith(f" --data={tiny_data} --labels=0=covid --drop-copies\n")
    header, first, second = (
        line.split()
        for line in printed.out.splitlines()
        if line.startswith(("backbone", "vgg16", "tiny"))
    )
    best_row = dict(zip(header, first, strict=True))
    assert float(best_row["held_out_loss"]) <= float(second[header.index("held_out_loss")])
    best = load_recipe(str(tmp_path / "tuned" / "best.toml"))
    assert (best.backbone, best.size, best.hidden) == (first[0], 32, int(best_row["hidden"]))
    assert tomllib.loads((tmp_path / "tuned" / "best.toml").read_text())["base"] == str(recipe)

    run_command(*command)
    assert "held-out loss" not in capsys.readouterr().err, "a finished search runs no trial"
