"""Converts color, alpha and any numeric type to one grayscale channel."""

import cv2
import numpy as np

from lungserve.errors import UnreadableError
from lungserve.utils.types import Array

_OPENCV_TYPES = (np.uint8, np.uint16, np.float32)


def to_grayscale(pixels: Array, conversion: int = cv2.COLOR_RGB2GRAY) -> Array:
    """Convert `[H, W]`, or `[H, W, C]` of gray, gray and alpha, RGB or RGBA, to `[H, W]`."""
    if pixels.dtype not in _OPENCV_TYPES:
        pixels = pixels.astype(np.float32)
    if pixels.dtype == np.float32 and not np.isfinite(pixels).all():
        raise UnreadableError("has pixels that are not finite numbers.")
    if pixels.ndim == 2:
        return pixels
    channel_count = pixels.shape[2]
    gray = cv2.cvtColor(pixels, conversion) if channel_count >= 3 else pixels[..., 0]
    if channel_count in (2, 4):
        alpha = cv2.extractChannel(pixels, channel_count - 1)
        if alpha.min() < (opaque := alpha.max()):
            # Composite over black, as a viewer does.
            return cv2.multiply(gray, alpha, scale=1 / float(opaque))
    return gray
