"""Label-preserving image augmentation."""

import cv2
import numpy as np

from lungserve.utils.types import Array
from lungserve_training.recipes import Augmentation


def augment_frame(frame: Array, limits: Augmentation, rng: np.random.Generator) -> Array:
    """Return a randomly transformed copy of a uint8 `[height, width]` frame."""
    height, width = frame.shape
    degrees = rng.uniform(-1, 1) * limits.rotate_degrees
    zoom = rng.uniform(min(limits.zoom), max(limits.zoom))
    transform: Array = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, zoom)
    shear = np.tan(np.radians(rng.uniform(-1, 1) * limits.shear_degrees))
    transform[0] += shear * (transform[1] - (0, 0, height / 2))
    transform[:, 2] += rng.uniform(-limits.shift, limits.shift, 2) * (width, height)
    frame = cv2.warpAffine(frame, transform, (width, height), borderMode=cv2.BORDER_REPLICATE)
    for is_enabled, axis in ((limits.flip_horizontal, 1), (limits.flip_vertical, 0)):
        if is_enabled and rng.random() < 0.5:
            frame = cv2.flip(frame, axis)
    for _ in range(rng.binomial(limits.blots, 0.35) if limits.blots else 0):
        corner = rng.uniform(-0.1, 0.95, 2) * (width, height)
        size = rng.uniform(0.03, 0.25, 2) * (width, height)
        cv2.rectangle(frame, [*map(int, corner), *map(int, size)], (rng.uniform(0, 255),), -1)
    return _vary_acquisition(frame, rng) if limits.vary_storage else frame


def _vary_acquisition(frame: Array, rng: np.random.Generator) -> Array:
    """Vary resolution, noise, borders and gamma, by which a model could identify the source."""
    if rng.random() < 0.4:
        scale = rng.uniform(0.5, 1)
        frame = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    if rng.random() < 0.3:
        # Noise also makes predictions more stable under recompression.
        noise = rng.standard_normal(frame.shape, np.float32) * rng.uniform(0.5, 2)
        frame = cv2.add(frame, noise, dtype=cv2.CV_8U)
    if rng.random() < 0.3:
        border_widths = rng.integers(0, 4, (2, 2)) * rng.integers(0, 2, (2, 2))
        frame = np.pad(frame, border_widths, constant_values=rng.choice([0, 255]))
    gamma = np.exp(rng.uniform(-0.3, 0.3))
    return cv2.LUT(frame, np.round(255 * np.linspace(0, 1, 256) ** gamma).astype(np.uint8))
