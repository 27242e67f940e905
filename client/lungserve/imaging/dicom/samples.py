"""Interprets the samples of a decoded frame: their bit layout and their color space."""

from collections.abc import Callable

import numpy as np
from pydicom import Dataset
from pydicom.pixels.processing import convert_color_space

from lungserve.utils.types import Array

# YBR_ICT and YBR_RCT are absent because the JPEG 2000 codec converts them.
YBR_INTERPRETATIONS = ("YBR_FULL", "YBR_FULL_422")

_STRIP_PIXELS = 2**16


def extract_stored_bits(pixels: Array, header: Dataset) -> Array:
    """Keep the BitsStored bits that end at HighBit, in place. The others may hold overlays."""
    word_bits, stored_bits = 8 * pixels.itemsize, header.BitsStored
    if stored_bits >= word_bits or header.BitsAllocated == 1:
        return pixels
    high_bit = header.get("HighBit") or 0
    is_shifted = stored_bits <= high_bit < word_bits and not _is_low_aligned(pixels, header)
    pixels <<= word_bits - (high_bit + 1 if is_shifted else stored_bits)
    pixels >>= word_bits - stored_bits
    return pixels


def convert_ybr_to_rgb(pixels: Array) -> Array:
    """Convert `[rows, columns, 3]` in place."""
    for strip in np.array_split(pixels, min(len(pixels), 1 + pixels.size // _STRIP_PIXELS)):
        strip[:] = convert_color_space(strip, "YBR_FULL", "RGB")
    return pixels


def map_strips(transform: Callable[[Array], Array], pixels: Array) -> Array:
    """Apply a per-pixel `transform` to a few rows at a time, which bounds its temporary arrays."""
    row_count = max(1, _STRIP_PIXELS // pixels.shape[1])
    first = transform(pixels[:row_count])
    output = np.empty((len(pixels), *first.shape[1:]), first.dtype)
    output[:row_count] = first
    for top in range(row_count, len(pixels), row_count):
        output[top : top + row_count] = transform(pixels[top : top + row_count])
    return output


def _is_low_aligned(pixels: Array, header: Dataset) -> bool:
    """Detect a HighBit that is merely wrong: all values fit in the lowest BitsStored bits."""
    level_count = 1 << int(header.BitsStored)
    return -level_count // 2 <= int(pixels.min()) and int(pixels.max()) < level_count
