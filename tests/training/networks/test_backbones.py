"""Builds and converts each family of backbones, at its minimum input size."""

import tomllib
from importlib.resources import files
from pathlib import Path

import keras
import numpy as np
import pytest
from safetensors.numpy import save_file

from lungserve_export import onnx_conversion
from lungserve_training.errors import TrainingError
from lungserve_training.networks import architecture, mobilenet
from lungserve_training.networks.backbones import (
    BACKBONES,
    HUB_REVISIONS,
    download_weights,
    load_pretrained_backbone,
)
from lungserve_training.recipes import RANDOM_WEIGHTS, Recipe, load_recipe

# The smallest member of each, and its input size.
FAMILIES = {
    "vgg16": 32,
    "resnet18": 32,
    "resnet50v2": 32,
    "densenet121": 32,
    "inception_v3": 75,
    "inception_resnet_v2": 75,
    "xception": 71,
    "nasnet_large": 32,
}
# Converting all of these takes minutes. Their blocks repeat, so only the first ones are converted.
DEEP = {"inception_resnet_v2", "nasnet_large"}


def truncate_after_each_layer_type(network):
    first = {}
    for layer in network.layers:
        settings = (getattr(layer, key, None) for key in ("strides", "padding", "activation"))
        first.setdefault((type(layer), *settings), layer)
    return keras.Model(network.input, [layer.output for layer in first.values()][1:])


@pytest.mark.parametrize("name", FAMILIES)
def test_backbone_converts_to_onnx(name, monkeypatch):
    size, frozen = FAMILIES[name], "early" if BACKBONES[name].get_trunk_output else "all"
    recipe = Recipe(name="xray", backbone=name, size=size, frozen=frozen, weights=RANDOM_WEIGHTS)
    network = load_pretrained_backbone(recipe)
    monkeypatch.setattr(architecture, "load_pretrained_backbone", lambda _: network)
    backbone = architecture.build_backbone(recipe)
    assert (backbone.neck or backbone.trunk).output_shape == network.output_shape
    shortened = truncate_after_each_layer_type(network)

    def compute_outputs(image):
        if name not in DEEP:
            return {"maps": backbone.neck(backbone.trunk(image), training=False)}
        rgb = keras.ops.tile(keras.ops.cast(image, "float32") / 255, (1, 1, 1, 3))
        return {f"maps_{n}": maps for n, maps in enumerate(shortened(rgb, training=False))}

    images = np.random.default_rng(0).integers(0, 256, (2, size, size, 1), np.uint8)
    converted = onnx_conversion.GraphRunner(onnx_conversion.convert_to_onnx(compute_outputs, size))(
        images
    )
    for key, expected in compute_outputs(images).items():
        assert np.ptp(expected) > 0
        np.testing.assert_allclose(converted[key], expected, atol=1e-3 * np.abs(expected).max())


def test_grayscale_stem_equals_normalized_rgb_stem():
    rng = np.random.default_rng(0)
    kernel, centre, patch = rng.normal(size=(32, 3, 3, 3)), rng.normal(size=32), rng.random((3, 3))
    mean, std = np.array(mobilenet.IMAGENET_MEAN_STD)[..., None, None]
    expected = (kernel * (patch - mean) / std).sum(axis=(1, 2, 3)) - centre
    folded = mobilenet._convert_to_grayscale(
        {"conv_stem.weight": kernel, "bn1.running_mean": centre}
    )
    gray = (patch - mobilenet.GRAY_MEAN) / mobilenet.GRAY_STD
    actual = (folded["conv_stem.weight"] * gray).sum(axis=(1, 2, 3)) - folded["bn1.running_mean"]
    np.testing.assert_allclose(actual, expected)


def test_weights_load_from_directory_by_backbone_name(tmp_path):
    layers = [0, 2, 5, 7, 10, 12, 14, 16, 19, 21, 23, 25, 28, 30, 32, 34]
    widths = [3, 64, 64, 128, 128, *[256] * 4, *[512] * 8]
    state = {}
    for layer, inner, outer in zip(layers, widths, widths[1:], strict=False):
        state[f"features.{layer}.weight"] = np.full((outer, inner, 3, 3), layer, np.float16)
        state[f"features.{layer}.bias"] = np.zeros(outer, np.float16)
    save_file(state, tmp_path / "vgg19.safetensors")
    network = load_pretrained_backbone(
        Recipe(name="xray", backbone="vgg19", size=32, weights=str(tmp_path))
    )
    assert [kernel.mean() for kernel in network.get_weights()[::2]] == pytest.approx(layers)


@pytest.mark.parametrize("name", ["vgg16", "xception"])
def test_missing_or_wrong_weights_raise(name, tmp_path):
    recipe = Recipe(name="xray", backbone=name, size=75, weights=str(tmp_path))
    with pytest.raises(TrainingError, match=f"weights of {name} are missing"):
        load_pretrained_backbone(recipe)
    save_file({"other": np.zeros(3)}, tmp_path / f"{name}.safetensors")
    with pytest.raises(TrainingError, match=f"Cannot load {name}"):
        load_pretrained_backbone(recipe)


def test_unreachable_hub_raises(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(TrainingError, match=r"timm/vgg19\.tv_in1k.*pass --weights"):
        load_pretrained_backbone(Recipe(name="xray", backbone="vgg19"))


def test_every_built_in_recipe_names_a_known_backbone():
    for file in files("lungserve_training.recipes").glob("*.toml"):
        for variant in tomllib.loads(file.read_text()).get("variants", [None]):
            for network in load_recipe(file.stem, variant).networks:
                assert network.backbone in BACKBONES, network.title


@pytest.mark.parametrize("name", ["vgg19", "resnet50", "resnet101", "resnet152", "densenet201"])
def test_deeper_backbone_splits_at_stride_16(name):
    recipe = Recipe(name="xray", backbone=name, size=64, weights=RANDOM_WEIGHTS)
    backbone = architecture.build_backbone(recipe)
    assert backbone.trunk.output_shape[1:3] == (4, 4)
    assert backbone.neck.output_shape[1:3] == (2, 2)


# The mean output of each eighth of the channels, from timm 1.0.27 with the padding of our networks:
# MobileNetV4's input is padded with `GRAY_MEAN`, and Inception's pools use count_include_pad=False.
TIMM_OUTPUTS = {
    "mobilenet_v4": [0.06176, 0.05429, 0.06848, 0.05563, 0.07848, 0.04709, 0.07607, 0.03473],
    "inception_v3": [1.53787, 0.85829, 0.67563, 0.72594, 0.16238, 0.02278, 0.02142, 1.60327],
}


@pytest.mark.parametrize("name", TIMM_OUTPUTS)
def test_converted_weights_match_timm(name):
    y, x = np.indices((96, 96))
    image = ((x * x + 3 * y * y + x * y) // 16 % 256).astype(np.uint8)
    backbone = architecture.build_backbone(
        Recipe(name="xray", backbone=name, size=96, frozen="all")
    )
    features = np.asarray(backbone.trunk(image[None, ..., None])).mean(axis=(0, 1, 2))
    assert features.reshape(8, -1).mean(axis=1) == pytest.approx(TIMM_OUTPUTS[name], abs=1e-4)


def test_weights_download_at_pinned_revision():
    assert set(HUB_REVISIONS) <= {spec.hub for spec in BACKBONES.values()}
    hub = BACKBONES["mobilenet_v4"].hub
    assert Path(download_weights(hub)).parent.name == HUB_REVISIONS[hub]
