"""A small network through the end-to-end trainer, export and prediction."""

import shutil
from copy import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.progress import Progress

from lungserve import Client, NotApplicableError
from lungserve_export.exporter import export_run
from lungserve_training.data.dataset import load_examples
from lungserve_training.data.negatives import load_negatives
from lungserve_training.fitting.end_to_end.trainer import EndToEndTrainer
from lungserve_training.fitting.end_to_end.views import corrupt, simulate_acquisition
from lungserve_training.fitting.feature_cache import FeatureCache
from lungserve_training.fitting.plan import load_training_data
from lungserve_training.fitting.run_directory import RunDirectory
from lungserve_training.fitting.training_run import train_model
from lungserve_training.networks.backbones import BACKBONES
from lungserve_training.recipes import load_recipe
from support.images import make_striped_image

LABELS = ("normal", "pneumonia", "covid")
SETTINGS = {"backbone": "tiny", "frozen": "none", "size": 48, "batch_size": 16}


@pytest.fixture
def trainable_trunk(monkeypatch):
    """Move the first convolution of `tiny` into its trunk, which otherwise has no weights."""
    spec = replace(BACKBONES["tiny"], get_trunk_output=lambda network: network.layers[3].output)
    monkeypatch.setitem(BACKBONES, "tiny", spec)


def write_manifest(directory, name, header, rows):
    """Write `rows`, replacing each one's first cell, an image, with its path."""
    lines = [f"path,{header}"]
    for index, (image, *cells) in enumerate(rows):
        cv2.imwrite(str(directory / f"{name}-{index}.png"), image)
        lines.append(",".join(map(str, [f"{name}-{index}.png", *cells])))
    (directory / f"{name}.csv").write_text("\n".join(lines))
    return directory / f"{name}.csv"


def train_and_export(recipe, manifest, directory, negatives=()):
    examples = load_examples(manifest, recipe.name)
    plan, frames = load_training_data(recipe, examples, negatives=negatives)
    run = RunDirectory(directory / "run")
    train_model(plan, frames, run, Progress(disable=True))
    return export_run(run, directory / "models")[1]


@pytest.fixture
def manifest(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        (make_striped_image(label, rng), label, f"{label}-{index}", f"site-{index % 3}", note)
        for label in LABELS
        for index, note in enumerate([""] * 48 + ["normal-PCR+"])
    ]
    return write_manifest(tmp_path, "data", "label,patient,site,note", rows)


def test_model_is_calibrated_by_site_and_classifies_new_images(trainable_trunk, manifest, tmp_path):
    card = train_and_export(load_recipe("xray", epochs=8, **SETTINGS), manifest, tmp_path)
    assert list(card.quality)[:2] == ["left_out", "left_out/site-0"]
    assert card.quality["left_out"].figures["ill_auc"] > 0.95
    assert card.quality["left_out"].cases + card.quality["test"].cases == 144
    rng = np.random.default_rng(1)
    with Client.embedded(tmp_path / "models") as client:
        results = [client.predict(make_striped_image(x, rng), modality="xray") for x in LABELS]
    assert tuple(max(r.probabilities, key=r.probabilities.get) for r in results) == LABELS
    assert "tumours" in results[0].decide_again(thresholds={"ill": 0.99}).warnings[0]


def test_resumed_fit_equals_uninterrupted_fit(trainable_trunk, manifest, tmp_path):
    recipe = load_recipe("xray", epochs=4, **SETTINGS)
    plan, frames = load_training_data(recipe, load_examples(manifest, "xray"))
    progress, checkpoint = Progress(disable=True), tmp_path / "fit.npz"
    features = FeatureCache(recipe, frames, progress)
    trainer, rows = EndToEndTrainer(recipe, features, plan.examples), np.arange(len(frames))

    def keep_third_checkpoint(message):
        if "epoch 3/4" in message:
            shutil.copy(checkpoint, tmp_path / "interrupted.npz")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(progress.console, "print", keep_third_checkpoint)
        expected = trainer.fit(rows, checkpoint=checkpoint)
    actual = trainer.fit(rows, checkpoint=tmp_path / "interrupted.npz")
    for pair in zip(actual.weights, expected.weights, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)
    assert np.abs(actual.weights[0] - features.backbone.pretrained_trunk_weights[0]).max() > 1e-3


def test_router_rejects_negatives_when_modality_is_named(tmp_path, tiny_repository):
    rng = np.random.default_rng(0)
    rows = [
        (make_striped_image(pattern, rng), "normal", f"{modality}-{index}", modality)
        for modality, pattern in (("xray", "normal"), ("ct", "pneumonia"))
        for index in range(40)
    ]
    manifest = write_manifest(tmp_path, "data", "label,patient,modality", rows)
    rows = [(make_striped_image("covid", rng), "grid") for _ in range(40)]
    negatives = load_negatives(write_manifest(tmp_path, "negatives", "label", rows))
    shutil.copytree(tiny_repository, tmp_path / "models")
    recipe = load_recipe("router", epochs=12, end_to_end={"simulated_views": 2}, **SETTINGS)
    card = train_and_export(replace(recipe, min_confidence=0.6), manifest, tmp_path, negatives)
    assert (card.format, card.classes) == (2, ("ct", "other", "xray"))
    assert card.quality["validation_rejected"].figures == {"grid": 1}
    assert card.quality["test_accepted"].figures == {"all": 1}
    with Client.embedded(tmp_path / "models") as client:
        assert client.predict(make_striped_image("normal", rng)).label == "normal"
        with pytest.raises(NotApplicableError, match="frontal chest X-ray of usable quality"):
            client.predict(make_striped_image("covid", rng), modality="xray")


@given(st.integers(16, 384), st.integers(16, 384), st.floats(0, 2), st.integers(0, 10_000))
def test_views_are_valid_frames_and_leave_original_unchanged(height, width, strength, seed):
    rng = np.random.default_rng(seed)
    frame = rng.integers(0, 256, (height, width), np.uint8)
    frame.flags.writeable = False
    for source in (frame, corrupt(frame, rng)):
        view = simulate_acquisition(source, strength, rng)
        assert (view.dtype, view.ndim) == (np.uint8, 2)
        assert view.size
