"""The backbones that a recipe can name, and where their pretrained weights come from."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import keras
import numpy as np
from huggingface_hub import hf_hub_download
from keras import layers
from safetensors.numpy import load_file

from lungserve_training.errors import TrainingError
from lungserve_training.networks import mobilenet
from lungserve_training.recipes import RANDOM_WEIGHTS, Recipe

type Shape = tuple[int, int, int]
type _TensorSelector = Callable[[keras.Model], keras.KerasTensor]

# The commit to download, so that a change upstream cannot change a model. Others follow `main`.
HUB_REVISIONS = {
    "timm/densenet121.tv_in1k": "f0d0f2698a02cb133b09d48396db6e1e46fe9f3b",
    "timm/densenet201.tv_in1k": "8d2e0f14ef7363343a1a15d6535db01e161ab3a9",
    "timm/efficientnet_b0.ra_in1k": "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
    "timm/inception_v3.tv_in1k": "393d84cc85c467d8fbc0dc81a65c04e87a32572c",
    "timm/mobilenetv4_conv_small.e2400_r224_in1k": "331fb803779522b685cf942e15f914fb6741c1eb",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
}
_SUFFIXES = (".safetensors", ".weights.h5", ".h5")


@dataclass(frozen=True, slots=True)
class BackboneSpec:
    # Takes the input shape and a weights file (None: random). The model outputs feature maps.
    build: Callable[[Shape, str | None], keras.Model]
    # Returns the input of the last stage, where `frozen = "early"` ends the trunk.
    get_trunk_output: _TensorSelector | None
    # A Hugging Face repository, `imagenet` for Keras's own download, or "" to train from scratch.
    hub: str
    # The per-channel normalization of its input, on a scale of 0 to 1.
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)


def get_backbone_spec(name: str) -> BackboneSpec:
    if name not in BACKBONES:
        raise TrainingError(f"Unknown backbone {name!r}; choose from {', '.join(BACKBONES)}.")
    return BACKBONES[name]


def find_local_weights(recipe: Recipe) -> Path | None:
    """Return the weights file that `recipe.weights` selects, or None if it selects none."""
    if recipe.weights in ("", RANDOM_WEIGHTS) or not get_backbone_spec(recipe.backbone).hub:
        return None
    path = Path(recipe.weights)
    files = [path / (recipe.backbone + suffix) for suffix in _SUFFIXES] if path.is_dir() else [path]
    if found := next((file for file in files if file.is_file()), None):
        return found
    raise TrainingError(
        f"The weights of {recipe.backbone} are missing: there is no {' or '.join(map(str, files))}."
    )


def load_pretrained_backbone(recipe: Recipe) -> keras.Model:
    """Return the whole backbone. A failed download never falls back to random weights."""
    spec, file = get_backbone_spec(recipe.backbone), find_local_weights(recipe)
    shape = (recipe.size, recipe.size, len(spec.mean))
    is_random = recipe.weights == RANDOM_WEIGHTS or not spec.hub
    try:
        return spec.build(shape, None if is_random else str(file or download_weights(spec.hub)))
    # Keras raises a bare Exception for a failed download, and many types for a wrong file.
    except Exception as error:
        origin = "" if is_random else f" from {file or spec.hub}"
        advice = "" if is_random or file else " Download the weights, and pass --weights."
        raise TrainingError(
            f"Cannot load {recipe.backbone} at {recipe.size} px{origin}: {error}{advice}"
        ) from error


def download_weights(hub: str) -> str:
    """Return the path of the cached weights. Keras downloads and verifies `imagenet` itself."""
    if hub == "imagenet":
        return hub
    return hf_hub_download(hub, "model.safetensors", revision=HUB_REVISIONS.get(hub))


def _build_with_keras_hub(architecture: str, shape: Shape, weights: str | None) -> keras.Model:
    import keras_hub

    # KerasHub loads timm's weights only from a directory that also has timm's config.
    with tempfile.TemporaryDirectory() as directory:
        config = {"architecture": architecture, "pretrained_cfg": {}}
        Path(directory, "config.json").write_text(json.dumps(config))
        if weights:
            Path(directory, "model.safetensors").symlink_to(Path(weights).resolve())
        key = "input_shape" if architecture.startswith("efficientnet") else "image_shape"
        return keras_hub.models.Backbone.from_preset(
            directory, load_weights=bool(weights), **{key: shape}
        )


def _build_keras_application(name: str, shape: Shape, weights: str | None) -> keras.Model:
    return getattr(keras.applications, name)(include_top=False, weights=weights, input_shape=shape)


def _build_inception_v3(shape: Shape, weights: str | None) -> keras.Model:
    """Load timm's weights into Keras's network, as KerasHub cannot convert them."""
    network = _build_keras_application("InceptionV3", shape, None)
    if not weights:
        return network
    state = load_file(weights)
    blocks = [key.removesuffix(".conv.weight") for key in state if key.endswith(".conv.weight")]
    # In the order that Keras creates them: by name, but the 5 x 5 branch before the 3 x 3 ones.
    blocks = sorted((b for b in blocks if "Aux" not in b), key=lambda b: b.replace("5x5", "2"))
    convolutions, norms = (
        sorted(
            (layer for layer in network.layers if isinstance(layer, kind)),
            key=lambda layer: (len(layer.name), layer.name),
        )
        for kind in (layers.Conv2D, layers.BatchNormalization)
    )
    for block, convolution, norm in zip(blocks, convolutions, norms, strict=True):
        kernel, scale, bias, mean, variance = (
            state[f"{block}.{part}"].astype(np.float32)
            for part in ("conv.weight", "bn.weight", "bn.bias", "bn.running_mean", "bn.running_var")
        )
        # Keras's batch normalization has no scale here, so fold it into the kernel.
        convolution.set_weights([kernel.transpose(2, 3, 1, 0) * scale])
        norm.set_weights([bias, mean * scale, variance])
    return network


def _build_tiny(shape: Shape, _weights: str | None) -> keras.Model:
    """Build four convolutions to train from scratch, which suffice for the router."""
    maps = image = keras.Input(shape)
    for filters in (16, 32, 48, 64):
        maps = layers.Conv2D(filters, 3, strides=2, padding="same", use_bias=False)(maps)
        maps = layers.ReLU()(layers.BatchNormalization()(maps))
    return keras.Model(image, maps)


def _select_output(layer_name: str) -> _TensorSelector:
    return lambda network: network.get_layer(layer_name).output


def _select_stride_16(network: keras.Model) -> keras.KerasTensor:
    return network.pyramid_outputs["P4"]


def _define_timm(model: str, selector: _TensorSelector) -> tuple[str, BackboneSpec]:
    name = model.partition(".")[0]
    build = partial(_build_with_keras_hub, name)
    return name, BackboneSpec(build, selector, f"timm/{model}", *mobilenet.IMAGENET_MEAN_STD)


def _define_keras(name: str, selector: _TensorSelector | None) -> BackboneSpec:
    return BackboneSpec(partial(_build_keras_application, name), selector, "imagenet")


BACKBONES: dict[str, BackboneSpec] = dict(
    [
        _define_timm("efficientnet_b0.ra_in1k", _select_output("block5c_add")),
        *(_define_timm(f"vgg{depth}.tv_in1k", _select_output("block4_pool")) for depth in (16, 19)),
        *(
            _define_timm(f"resnet{depth}.a1_in1k", _select_stride_16)
            for depth in (18, 50, 101, 152)
        ),
        *(_define_timm(f"densenet{depth}.tv_in1k", _select_stride_16) for depth in (121, 201)),
    ],
    mobilenet_v4=BackboneSpec(
        mobilenet.build_mobilenet_v4,
        _select_output(mobilenet.STRIDE_16_LAYER),
        "timm/mobilenetv4_conv_small.e2400_r224_in1k",
        mean=(mobilenet.GRAY_MEAN,),
        std=(mobilenet.GRAY_STD,),
    ),
    inception_v3=BackboneSpec(
        _build_inception_v3, _select_output("mixed7"), "timm/inception_v3.tv_in1k"
    ),
    resnet50v2=_define_keras("ResNet50V2", _select_output("conv4_block6_out")),
    xception=_define_keras("Xception", lambda model: model.get_layer("block13_sepconv1_act").input),
    inception_resnet_v2=_define_keras("InceptionResNetV2", _select_output("block17_20_ac")),
    # Each cell reads the two previous cells, so no single tensor separates two stages.
    nasnet_large=_define_keras("NASNetLarge", None),
    tiny=BackboneSpec(_build_tiny, lambda model: model.input, hub="", mean=(0.5,), std=(0.5,)),
)
