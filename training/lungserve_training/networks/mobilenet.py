"""MobileNetV4-Conv-Small (Qin et al., 2024) in Keras, for timm's weights. KerasHub lacks it.

It has only convolutions, ReLU and additions, which CPUs and TensorRT fuse well.
"""

import keras
import numpy as np
from keras import layers
from safetensors.numpy import load_file

from lungserve.utils.types import Array

# The last layer with an output stride of 16.
STRIDE_16_LAYER = "blocks.2.5"
# Normalization of the grayscale input, on a scale of 0 to 1.
GRAY_MEAN, GRAY_STD = 0.449, 0.226
IMAGENET_MEAN_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

# Kernel, stride and channels of the plain convolutions.
_CONV_STAGES = (((3, 2, 32), (1, 1, 32)), ((3, 2, 96), (1, 1, 64)))
# For each stage its channels, and for each block: the depthwise kernel before the expansion, the
# one after it (0 for none), and the expanded channels.
_INVERTED_STAGES = (
    (96, ((5, 5, 192), *[(0, 3, 192)] * 4, (3, 0, 384))),
    (128, ((3, 3, 576), (5, 5, 512), (0, 5, 512), (0, 5, 384), (0, 3, 512), (0, 3, 512))),
)


def build_mobilenet_v4(shape: tuple[int, int, int], weights: str | None) -> keras.Model:
    """Build the network for one input channel, which cuts the cost of the stem by two thirds."""
    state = _convert_to_grayscale(load_file(weights)) if weights else None

    def add_conv_block(
        maps: keras.KerasTensor, names: tuple[str, str], kernel: int, stride: int, channels: int = 0
    ) -> keras.KerasTensor:
        """Apply a convolution, depthwise if `channels` is 0, and batch normalization."""
        if stride > 1:
            # PyTorch pads symmetrically. With a stride, Keras's "same" does not.
            maps = layers.ZeroPadding2D(kernel // 2)(maps)
        options = {"strides": stride, "padding": "valid" if stride > 1 else "same"}
        convolution = (
            layers.Conv2D(channels, kernel, use_bias=False, **options)
            if channels
            else layers.DepthwiseConv2D(kernel, use_bias=False, **options)
        )
        norm = layers.BatchNormalization(epsilon=1e-5)
        maps = norm(convolution(maps))
        if state:
            axes = (2, 3, 1, 0) if channels else (2, 3, 0, 1)
            convolution.set_weights([np.transpose(state[f"{names[0]}.weight"], axes)])
            parts = ("weight", "bias", "running_mean", "running_var")
            norm.set_weights([state[f"{names[1]}.{part}"] for part in parts])
        return maps

    def add_relu(maps: keras.KerasTensor) -> keras.KerasTensor:
        return layers.ReLU()(maps)

    image = keras.Input(shape)
    maps = add_relu(add_conv_block(image, ("conv_stem", "bn1"), 3, 2, 32))
    for stage, conv_blocks in enumerate(_CONV_STAGES):
        for index, sizes in enumerate(conv_blocks):
            block = f"blocks.{stage}.{index}"
            maps = add_relu(add_conv_block(maps, (f"{block}.conv", f"{block}.bn1"), *sizes))
    for stage, (channels, blocks) in enumerate(_INVERTED_STAGES, len(_CONV_STAGES)):
        for index, (start_kernel, mid_kernel, expanded_channels) in enumerate(blocks):
            block, branch = f"blocks.{stage}.{index}", maps
            names = {
                part: (f"{block}.{part}.conv", f"{block}.{part}.bn")
                for part in ("dw_start", "pw_exp", "dw_mid", "pw_proj")
            }
            if start_kernel:
                branch = add_conv_block(branch, names["dw_start"], start_kernel, 1)
            branch = add_relu(add_conv_block(branch, names["pw_exp"], 1, 1, expanded_channels))
            if mid_kernel:
                branch = add_relu(
                    add_conv_block(branch, names["dw_mid"], mid_kernel, 1 if index else 2)
                )
            branch = add_conv_block(branch, names["pw_proj"], 1, 1, channels)
            maps = layers.Add(name=block)([maps, branch]) if index else branch
    return keras.Model(
        image, add_relu(add_conv_block(maps, ("blocks.4.0.conv", "blocks.4.0.bn1"), 1, 1, 960))
    )


def _convert_to_grayscale(state: dict[str, Array]) -> dict[str, Array]:
    """Fold the RGB replication and the per-channel normalization into the stem's weights."""
    mean, std = np.array(IMAGENET_MEAN_STD)[..., None, None]
    kernel = state["conv_stem.weight"] / std
    offset = (kernel * (GRAY_MEAN - mean)).sum(axis=(1, 2, 3))
    return state | {
        "conv_stem.weight": GRAY_STD * kernel.sum(axis=1, keepdims=True),
        "bn1.running_mean": state["bn1.running_mean"] - offset,
    }
